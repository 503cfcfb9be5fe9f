"""The section that reports an increase in an app's held-out loss, and its likely cause."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedgap.analyzer.report.document import DocumentBlock, Summary
from fedgap.analyzer.sections.base import Section
from fedgap.analyzer.sections.flower_app.log_reader import AppRun
from fedgap.analyzer.sections.flower_app.losses import MetricNames
from fedgap.protocol.log.app_log import AppLogEntry
from fedgap.protocol.tensor_payloads.uplink_noise import find_excess_noise, is_update

# The minimum relative increases that are reported: over the first evaluation, and over a later one.
_START_TOLERANCE, _LATER_TOLERANCE = 0.01, 0.05
_SIGNIFICANCE_LEVEL = 0.01
_LOW_DOWNLINK_RATE = 1  # bits per parameter

EvaluationKey = tuple[int, str]  # a round and a client's name
MetricHistory = dict[EvaluationKey, float]  # one metric, NaN where it was not reported


class LossComparison(NamedTuple):
    """Earlier and final evaluations whose mean losses are comparable."""

    earlier: Sequence[EvaluationKey]
    final: Sequence[EvaluationKey]

    def compute_means(self, history: MetricHistory) -> tuple[float, float]:
        """Return the earlier and the final mean of `history`."""
        before, after = (sum(history[key] for key in item) / len(item) for item in self)
        return before, after


@dataclass(frozen=True)
class LossTrendSection(Section):
    """`loss_increase` opens the summary. The note is about the uplink's noise."""

    loss_increase: str | None = None

    def build_blocks(self) -> Iterator[DocumentBlock]:
        if self.loss_increase:
            yield Summary(self.loss_increase)


def analyze_trend(
    run: AppRun, replies: Sequence[AppLogEntry], names: MetricNames
) -> LossTrendSection:
    """Detect an increase in the held-out loss. This also applies to an app with no gap estimate."""
    updates = defaultdict[int, list[AppLogEntry]](list)
    for entry in filter(is_update, replies):
        updates[entry.round].append(entry)
    noises = [
        *filter(None, (find_excess_noise(run.manifest.uplink, item) for item in updates.values()))
    ]
    notes = [max(noises).format_warning()] if noises else []
    # An evaluation before any training is logged in round 1, but it scores the initial model.
    start_message = min((item.message for item in replies if item.action == "train"), default=0)
    evaluations = {
        (0 if item.message < start_message else item.round, item.name): item.numbers
        for item in replies
        if names.accepts_reply(item) and names.held_out_loss in item.numbers
    }
    held_out, train = (
        {
            evaluation_key: numbers.get(metric, math.nan)
            for evaluation_key, numbers in evaluations.items()
        }
        for metric in (names.held_out_loss, names.train_loss)
    )
    if not (increase := _find_increase(held_out)):
        return LossTrendSection(notes=notes)

    before, after = increase.compute_means(held_out)
    train_before, train_after = increase.compute_means(train)
    downlink_budget = run.manifest.downlink.compute_uniform_budget(run.parameter_count) or math.inf
    if train_after <= train_before:
        cause = f"overfitting: the training loss went from {train_before:.3g} to {train_after:.3g}"
    elif 2 * len(noises) > len(updates):
        rate = max(noises).rate
        cause = f"the uplink's noise: {rate:.2g} bits a parameter is too low for the node count"
    elif downlink_budget < _LOW_DOWNLINK_RATE * run.parameter_count:
        rate = downlink_budget / run.parameter_count
        cause = f"the downlink's low rate of {rate:.2g} bits a parameter, or the learning rate"
    elif math.isnan(train_after) and math.isfinite(after):
        cause = "overfitting, or a learning rate that is too high"
    else:
        cause = "a learning rate that is too high"
    is_from_start = increase.earlier[0][0] == min(held_out)[0]
    return LossTrendSection(
        f"The held-out loss {'ended above its start' if is_from_start else 'rose'}: from "
        f"{before:.3g} at {_format_rounds(increase.earlier)} to {after:.3g} at "
        f"{_format_rounds(increase.final)}. The likely cause is {cause}.",
        notes=notes,
    )


def _find_increase(history: MetricHistory) -> LossComparison | None:
    """Return the increase since the first evaluation, or else since the minimum. NaN counts."""
    first_round, increases = min(history, default=(0,))[0], []
    for comparison in _list_comparisons(history):
        before, after = comparison.compute_means(history)
        is_from_start = comparison.earlier[0][0] == first_round
        tolerance = _START_TOLERANCE if is_from_start else _LATER_TOLERANCE
        if math.isfinite(before) and not after <= before + tolerance * abs(before):
            increases.append((not is_from_start, before, comparison))
    return min(increases)[-1] if increases else None


def _list_comparisons(history: MetricHistory) -> Iterator[LossComparison]:
    """Yield the comparisons that the sampling of clients cannot explain.

    A round is compared with the last one on their common clients, if those are over half of all
    clients. Otherwise the first two thirds of the rounds are each compared with the last third, if a
    rank test shows an increase or a final loss is not finite.
    """
    clients = defaultdict[int, set[str]](set)
    for round_number, name in history:
        clients[round_number].add(name)
    rounds, client_count = sorted(clients), len({name for _, name in history})
    paired_rounds = set()
    for round_number in rounds[:-1]:
        if 2 * len(common := sorted(clients[round_number] & clients[rounds[-1]])) > client_count:
            paired_rounds.add(round_number)
            yield LossComparison(
                *(
                    [(compared_round, name) for name in common]
                    for compared_round in (round_number, rounds[-1])
                )
            )
    if len(rounds) < 2 or rounds[0] in paired_rounds:
        return
    from scipy.stats import mannwhitneyu  # its import is slow

    *earlier_windows, final = (
        [
            (round_number, name)
            for round_number in window.tolist()
            for name in sorted(clients[round_number])
        ]
        for window in np.array_split(rounds, min(len(rounds), 3))
    )
    for earlier in earlier_windows:
        before, after = ([history[key] for key in window] for window in (earlier, final))
        p_value = mannwhitneyu(after, before, alternative="greater").pvalue
        if p_value < _SIGNIFICANCE_LEVEL or not np.isfinite(after).all():
            yield LossComparison(earlier, final)


def _format_rounds(evaluation_keys: Sequence[EvaluationKey]) -> str:
    first, last = evaluation_keys[0][0], evaluation_keys[-1][0]
    return f"round {first}" if first == last else f"rounds {first}-{last}"
