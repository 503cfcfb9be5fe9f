"""Search the logs for rounds that contradict a server's claimed traits ([B] Definitions 3-6).

Logs can refute a trait, but never prove it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from fedgap.analyzer.sections.traits.server_rounds import ServerRounds
from fedgap.protocol import keys
from fedgap.protocol.arrays import Indices, Keys, Mask
from fedgap.protocol.rounds.blocks import concatenate_ranges

SIGNIFICANCE_LEVEL = 1e-9  # the probability that the statistical test refutes a true claim


class Refutation(NamedTuple):
    """A refuted trait. `round_indices` are the entries of `ServerRounds` that are the evidence."""

    trait: str
    reason: str
    round_indices: list[int]


def find_refutations(rounds: ServerRounds, claimed: list[str]) -> Iterator[Refutation]:
    """Yield at most one refutation for each trait in `claimed`."""
    if "uniform" in claimed and rounds.is_personalized.any():
        reason = "two clients were sent different messages in one round"
        yield Refutation("uniform", reason, [int(rounds.is_personalized.argmax())])
    uplink_keys = keys.fold_in(rounds.received, rounds.round_number)
    deterministic = "deterministic" in claimed
    if deterministic and (
        refutation := _detect_randomness(rounds, keys.fold_in(uplink_keys, rounds.history))
    ):
        deterministic = False
        yield refutation
    if "memoryless" in claimed:
        refutation = _find_contradiction(rounds, uplink_keys, "memoryless", deterministic)
        if refutation := refutation or _detect_history_dependence(rounds, uplink_keys):
            yield refutation
        if "time-invariant" in claimed:
            refutation = refutation or _find_contradiction(
                rounds, rounds.received, "time-invariant", deterministic
            )
            if refutation := refutation or _detect_round_dependence(rounds):
                yield refutation._replace(trait="time-invariant")


def find_untested_traits(rounds: ServerRounds, claimed: list[str]) -> list[str]:
    """Return the traits in `claimed` that `rounds` cannot refute, as no two are comparable."""
    uplink_keys = keys.fold_in(rounds.received, rounds.round_number)
    comparable: dict[str, Callable[[], object]] = {
        "uniform": lambda: True,
        "deterministic": lambda: (
            not np.isnan(rounds.probability).all()
            or _find_conflict(
                keys.fold_in(uplink_keys, rounds.history), np.arange(len(uplink_keys))
            )
        ),
        "memoryless": lambda: (
            rounds.round_number.max() == 1 or _find_conflict(uplink_keys, rounds.history)
        ),
        "time-invariant": lambda: (
            rounds.round_number.max() == 1 or _find_conflict(rounds.received, rounds.round_number)
        ),
    }
    return [trait for trait in claimed if not (trait in comparable and comparable[trait]())]


def _detect_randomness(rounds: ServerRounds, input_keys: Keys) -> Refutation | None:
    if pair := _find_conflict(input_keys, rounds.reply):
        reason = "two federations with the same preamble and messages got different replies"
        return Refutation("deterministic", reason, pair)
    for index in np.flatnonzero(rounds.probability < 1 - 1e-9)[:1]:
        reason = f"it logged a reply's probability as {rounds.probability[index]:.3g}"
        return Refutation("deterministic", reason, [int(index)])
    return None


def _find_contradiction(
    rounds: ServerRounds, input_keys: Keys, trait: str, deterministic: bool
) -> Refutation | None:
    """Refute `trait` if rounds with equal `input_keys` have different reply distributions."""
    when = "in one round" if trait == "memoryless" else "in two rounds"
    if deterministic and (pair := _find_conflict(input_keys, rounds.reply)):
        reason = f"it claims to be deterministic, yet the same uplink {when} got different replies"
        return Refutation(trait, reason, pair)
    logged = np.flatnonzero(~np.isnan(rounds.probability))
    outcome_keys = keys.fold_in(input_keys, rounds.reply)[logged]
    order = logged[np.argsort(outcome_keys, kind="stable")]
    is_different = ~np.isclose(
        rounds.probability[order[1:]], rounds.probability[order[:-1]], rtol=1e-4
    )
    for index in np.flatnonzero(is_different & (np.diff(np.sort(outcome_keys)) == 0))[:1]:
        reason = f"it logged two probabilities for the same reply to the same uplink {when}"
        return Refutation(trait, reason, order[index : index + 2].tolist())
    return None


def _detect_history_dependence(rounds: ServerRounds, uplink_keys: Keys) -> Refutation | None:
    """Test each round number separately, because earlier replies affect later uplinks."""
    histories = (rounds.last_reply, rounds.history)
    is_included = rounds.is_independent & (rounds.round_number > 1)
    level = SIGNIFICANCE_LEVEL / (len(histories) * rounds.round_number.max(initial=1) + 1)
    for history in histories:
        if evidence := _run_sign_test(
            rounds, is_included, uplink_keys, history, rounds.round_number, level
        ):
            reason = (
                f"on the same uplink, its replies depend on the earlier messages ({evidence[0]})"
            )
            return Refutation("memoryless", reason, evidence[1])
    return None


def _detect_round_dependence(rounds: ServerRounds) -> Refutation | None:
    """Test one random round of each federation, so that the observations are independent."""
    round_count = rounds.round_number.max(initial=1)
    is_sampled = (
        keys.fold_in(0, rounds.dataset, rounds.run) % np.uint64(round_count)
        == rounds.round_number - 1
    )
    is_included, test_indices = (
        rounds.is_independent & is_sampled,
        np.zeros_like(rounds.round_number),
    )
    evidence = _run_sign_test(
        rounds,
        is_included,
        rounds.received,
        keys.fold_in(0, rounds.round_number),
        test_indices,
        SIGNIFICANCE_LEVEL / 3,
    )
    if not evidence:
        return None
    reason = f"on the same uplink, its replies depend on the round ({evidence[0]})"
    return Refutation("time-invariant", reason, evidence[1])


def _find_conflict(input_keys: Keys, replies: Keys | Indices) -> list[int]:
    """Return the indices of two rounds with equal `input_keys` and different `replies`, or []."""
    order = np.argsort(input_keys)
    conflicts = np.flatnonzero((np.diff(input_keys[order]) == 0) & (np.diff(replies[order]) != 0))
    return sorted(order[conflicts[0] : conflicts[0] + 2].tolist()) if len(conflicts) else []


def _run_sign_test(
    rounds: ServerRounds,
    is_included: Mask,
    strata: Keys,
    factors: Keys,
    test_indices: Indices,
    level: float,
) -> tuple[str, list[int]] | None:
    """Run an exact sign test that replies are i.i.d. within a stratum, regardless of `factors`.

    Each comparison takes two pairs (a, b) and (c, d) of one stratum, each pair with one factor
    value. Under the null hypothesis b and c are exchangeable, so replies agree within pairs as
    often as across them.

    Returns:
        The win and loss counts as text, and the indices of four example rounds; or None if no test
        rejects at `level`.
    """
    candidates = np.flatnonzero(is_included)
    _, stratum_indices, counts = np.unique(
        strata[candidates], return_inverse=True, return_counts=True
    )
    candidates = candidates[counts[stratum_indices] >= 4]
    order = candidates[np.lexsort((factors[candidates], strata[candidates]))]
    sizes = _compute_run_lengths(keys.fold_in(strata[order], factors[order]))
    rank = concatenate_ranges(sizes)
    second = np.flatnonzero(rank % 2)
    pairs = np.stack([order[second - 1], order[second]])
    sizes = _compute_run_lengths(strata[pairs[0]])
    half = np.repeat(sizes // 2, sizes)
    first = np.flatnonzero(concatenate_ranges(sizes) < half)
    quads = np.vstack([pairs[:, first], pairs[:, first + half[first]]])
    a, b, c, d = rounds.reply[quads]
    agreement_excess = np.sum([a == b, c == d], axis=0) - np.sum([a == c, b == d], axis=0)
    wins, losses = (
        np.bincount(test_indices[quads[0]], side, 1).astype(int)
        for side in (agreement_excess > 0, agreement_excess < 0)
    )
    p_values = np.where(wins, bdtrc(np.maximum(wins - 1, 0), wins + losses, 0.5), 1)
    if p_values[worst := p_values.argmin()] > level:
        return None
    example = quads[:, np.where(test_indices[quads[0]] == worst, agreement_excess, 0).argmax()]
    return f"{wins[worst]:,} comparisons against {losses[worst]:,}", example.tolist()


def _compute_run_lengths(values: Keys) -> Indices:
    """Return the lengths of the runs of equal consecutive `values`."""
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1])[: len(values)])
    return np.diff(starts, append=len(values))
