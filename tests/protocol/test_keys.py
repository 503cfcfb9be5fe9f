import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedgap.protocol import keys
from fedgap.protocol.log.fingerprints import compute_fingerprints
from fedgap.protocol.rounds.blocks import compute_chunk_boundaries

KEYS = keys.fold_in(keys.derive_root_key(0, "test"), np.arange(4000))


def test_draws_follow_their_distributions_and_adjacent_keys_are_independent():
    draws = keys.draw_normal(KEYS, 5)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 1e-3
    assert abs(np.corrcoef(draws[:-1, 0], draws[1:, 0])[0, 1]) < 4 / np.sqrt(len(KEYS))
    assert abs(np.corrcoef(draws[:-1, 1], draws[1:, 0])[0, 1]) < 4 / np.sqrt(len(KEYS))
    counts = np.bincount(
        keys.draw_categorical(KEYS, np.array([0.0, 0.25, 0.0, 0.75, 0.0]), 1)[:, 0], minlength=5
    )
    assert counts[[0, 2, 4]].sum() == 0
    assert stats.binomtest(counts[1], len(KEYS), 0.25).pvalue > 1e-3


def test_a_draw_depends_on_its_key_and_position_alone():
    assert np.array_equal(keys.uniform(KEYS[7:9], 3), keys.uniform(KEYS, 10)[7:9, :3])


def test_labels_do_not_commute_or_collide():
    grid = keys.fold_in(1, *np.indices((40, 40, 40)).reshape(3, -1))
    assert len(np.unique(grid)) == grid.size


@given(st.integers(2, 300), st.integers(2, 40))
def test_blocks_have_two_datasets_and_extension_changes_only_the_last(datasets, size):
    boundaries = compute_chunk_boundaries(0, datasets, size)
    assert (boundaries[0], boundaries[-1]) == (0, datasets)
    assert 2 <= np.diff(boundaries).min() <= np.diff(boundaries).max() <= size + 1
    assert np.array_equal(
        compute_chunk_boundaries(0, datasets + 50, size)[: len(boundaries) - 1], boundaries[:-1]
    )


@given(st.binary(min_size=1, max_size=70), st.binary(max_size=9), st.data())
def test_fingerprint_detects_bit_flips_and_ignores_neighbors(payload, before, data):
    flipped = bytearray(payload)
    flipped[data.draw(st.integers(0, len(payload) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    strings = [payload, before, payload, bytes(flipped), payload + b"\0"]
    offsets = np.cumsum([0, *map(len, strings)])
    first, _, again, other, longer = compute_fingerprints(
        np.frombuffer(b"".join(strings), np.uint8), offsets
    )
    assert first == again
    assert first not in (other, longer)
