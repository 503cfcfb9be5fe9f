"""Counter-based random numbers: every draw is a function of a 64-bit key and a position only.

A key identifies (seed, purpose, dataset, run, client, round). The generator is SplitMix64 (Steele,
Lea and Flood, 2014), so a shorter draw is a prefix of a longer one, and no draw depends on the
other keys in its batch. The draw functions take `keys` [...] and return `count` values per key.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedgap.protocol.arrays import Doubles, Indices, Keys

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def mix_bits(word: Any) -> Any:
    """Apply SplitMix64's bijection of uint64 to a NumPy array or, when compiled, to a scalar."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


def derive_root_key(seed: int, purpose: str) -> int:
    """Return the root key for `purpose`. It is a hash, so it reveals neither `seed` nor other keys."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8], "little")


def fold_in(key: ArrayLike, *labels: ArrayLike) -> Keys:
    """Derive child keys from `key` and the integer `labels`. The arguments broadcast."""
    keys = np.atleast_1d(np.asarray(key, np.uint64))
    for label in labels:
        keys = mix_bits(
            keys + (np.atleast_1d(label).astype(np.uint64) + np.uint64(1)) * GOLDEN_GAMMA
        )
    return keys


def draw_bits(keys: Keys, count: int) -> Keys:
    """Return [..., count] uniform 64-bit words."""
    return fold_in(mix_bits(keys)[..., None], np.arange(count))


def uniform(keys: Keys, count: int) -> Doubles:
    """Draw from U(0, 1), excluding 0 and 1.

    Args:
        keys: [...] 64-bit keys. Equal keys give equal draws.
        count: The number of draws per key.

    Returns:
        [..., count] float64 values.
    """
    return convert_to_uniform(draw_bits(keys, count))


def convert_to_uniform(random_words: Keys) -> Doubles:
    """Map uniform 64-bit words to U(0, 1), excluding 0 and 1."""
    return ((random_words >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52


def draw_normal(keys: Keys, count: int) -> Doubles:
    """Return [..., count] draws from N(0, 1)."""
    from scipy.special import ndtri

    draws: Doubles = ndtri(uniform(keys, count))
    return draws


def draw_permutation(keys: Keys, count: int) -> Indices:
    """Return [..., count] uniform permutations of 0, ..., count - 1."""
    return np.argsort(draw_bits(keys, count), axis=-1)


def draw_categorical(keys: Keys, probabilities: Doubles, count: int) -> Indices:
    """Return [..., count] outcomes drawn from `probabilities` [..., outcome].

    An outcome with probability 0 is never drawn.
    """
    cumulative = np.cumsum(probabilities, axis=-1)
    draws = uniform(keys, count) * cumulative[..., -1:]
    outcomes: Indices = (draws[..., None] > cumulative[..., None, :-1]).sum(axis=-1)
    return outcomes
