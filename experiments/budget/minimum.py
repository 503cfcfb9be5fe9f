"""The minimum bits per message that keep the test risk within the tolerance of float32's.

Each link is searched with the other at float32. Both then get equal extra bits until they suffice
jointly: first by the estimates on the search datasets, then by the intervals on fresh datasets.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.report.document import DocumentBlock, Heading, ReportTable, Summary
from fedgap.analyzer.report.formatting import format_count, format_percent_change
from fedgap.analyzer.sections.privacy import PrivacyGuarantee, build_guarantee
from fedgap.analyzer.stats.estimate import Estimate, make_unknown_estimate
from fedgap.analyzer.stats.statistic import MEAN_INDEX
from fedgap.analyzer.sweeps.budgets import is_within_tolerance
from fedgap.analyzer.sweeps.paired import estimate_gain_lost, estimate_relative_risk, get_naive_risk
from fedgap.experiments.budget.variants import (
    StudyVariant,
    VariantFailure,
    VariantRunner,
    build_link_settings,
    describe_epsilon,
    format_link_lines,
)
from fedgap.protocol.errors import DivergedError

LEVELS_PER_DOUBLING = 4  # of the geometric grid of budgets
MessageBits = int | None  # per message; None is float32


@dataclass(frozen=True)
class BudgetTrial:
    """The comparison of one pair of budgets with float32."""

    uplink: MessageBits
    downlink: MessageBits
    fresh: bool
    relative_risk: Estimate
    gain_lost: Estimate | None
    within: bool | None  # by the estimates in the search; by the intervals on fresh datasets
    reason: str | None  # why it has no results
    _failure_label: str = ""

    def format_row(self, parameter_count: int) -> list[str]:
        """Return the table row, with the budgets also per parameter."""
        budgets = [_format_bits(bits, parameter_count) for bits in (self.uplink, self.downlink)]
        if self.reason:
            return [*budgets, self._failure_label, "", "no"]
        gain_lost = format_percent_change(self.gain_lost) if self.gain_lost else ""
        verdict = {True: "yes", False: "no", None: "cannot tell"}[self.within]
        return [*budgets, format_percent_change(self.relative_risk), gain_lost, verdict]


@dataclass(frozen=True)
class MinBudgetResult:
    """`uplink` and `downlink` suffice jointly, and each `_alone` with the other link at float32."""

    name: str
    parameters: int
    tolerance: float
    datasets: dict[str, int]
    tried: list[BudgetTrial]
    verdict: str
    answer: str
    uplink: MessageBits
    downlink: MessageBits
    uplink_alone: MessageBits
    downlink_alone: MessageBits
    lines: list[str]
    privacy: PrivacyGuarantee | None = None  # of every variant: the links do not change it

    def build_blocks(self) -> Iterator[DocumentBlock]:
        yield Heading(
            f"{self.name}: bits a message for {format_count(self.parameters, 'parameter')}. "
            "Intervals are 95%."
        )
        headers = ["uplink", "downlink", "test risk against float32", "gain lost", "enough"]
        for fresh, title in enumerate(("The search, on {search}", "Confirmed on {fresh} fresh")):
            rows = [
                trial.format_row(self.parameters) for trial in self.tried if trial.fresh == fresh
            ]
            if rows:
                title = f"{title.format(**self.datasets)} datasets"
                yield ReportTable(title, headers, rows, terminal_rows=len(rows))
        yield Summary(self.answer)
        if self.lines:
            yield "\n".join(["Put these in the study, in place of its budgets:", "", *self.lines])


def find_min_budget(runner: VariantRunner) -> MinBudgetResult:
    """Search for the minimum uplink and downlink budgets, and confirm them on fresh datasets."""
    evaluator, cell = _BudgetEvaluator(runner), runner.cell
    parameter_count = cell.preamble.shared_parameter_count
    datasets = {"search": runner.search_dataset_count, "fresh": 0}
    baseline = evaluator.run_baseline(False)
    base_result = MinBudgetResult(
        runner.name,
        parameter_count,
        evaluator.tolerance,
        datasets,
        evaluator.trials,
        verdict="",
        answer="",
        uplink=None,
        downlink=None,
        uplink_alone=None,
        downlink_alone=None,
        lines=[],
        privacy=build_guarantee(baseline.log.full_config),
    )
    naive_name, naive_statistic = get_naive_risk(baseline)
    privacy_text = describe_epsilon(baseline.log.full_config)
    if (
        naive_statistic is not None
        and not (naive_statistic - baseline.test)[MEAN_INDEX].to_estimate().low > 0
    ):
        summary = (
            f"Even at float32 the model is not clearly better than {naive_name} on "
            f"{runner.search_dataset_count} datasets (test risk "
            f"{baseline.test.value[MEAN_INDEX]:.3g} against "
            f"{naive_statistic.value[MEAN_INDEX]:.3g}), so "
            "no budget can be judged. Fix the study, or raise replicates.datasets."
        )
        return replace(base_result, verdict="no-gain", answer=summary + privacy_text)

    def round_bits(bit_count: float) -> MessageBits:
        return round(bit_count) if round(bit_count) < 32 * cell.preamble.dimension else None

    def search_link(is_sufficient: Callable[[MessageBits], bool]) -> float:
        """Return the minimum bits for one link. Level 0 is one bit per parameter."""
        min_level = math.ceil(-LEVELS_PER_DOUBLING * math.log2(parameter_count))
        level = find_min_level(
            lambda level: is_sufficient(
                round_bits(parameter_count * 2 ** (level / LEVELS_PER_DOUBLING))
            ),
            min_level,
            2 * LEVELS_PER_DOUBLING,
        )
        return float(parameter_count * 2 ** (level / LEVELS_PER_DOUBLING))

    uplink_alone = search_link(
        lambda message_bits: evaluator.is_sufficient(message_bits, None, False)
    )
    downlink_alone = search_link(
        lambda message_bits: evaluator.is_sufficient(None, message_bits, False)
    )

    def compute_joint_budgets(level: int) -> tuple[MessageBits, MessageBits]:
        """Return both budgets, whose sum grows by `level` levels, excluding a link at float32."""
        lossy = [
            message_bits
            for message_bits in (uplink_alone, downlink_alone)
            if round_bits(message_bits)
        ] or [0]
        extra = sum(lossy) / len(lossy) * (2 ** (level / LEVELS_PER_DOUBLING) - 1)
        return round_bits(uplink_alone + extra), round_bits(downlink_alone + extra)

    level, step = (
        find_min_level(
            lambda level: evaluator.is_sufficient(*compute_joint_budgets(level), False), 0, 1
        ),
        1.0,
    )
    while not evaluator.is_sufficient(*compute_joint_budgets(level), True):
        level, step = level + int(step), step * 1.5
    uplink, downlink = compute_joint_budgets(level)
    return replace(
        base_result,
        datasets=datasets | {"fresh": runner.fresh_dataset_count},
        verdict="fewest" if uplink or downlink else "none-within",
        answer=_format_summary(
            evaluator,
            (uplink, downlink),
            (round_bits(uplink_alone), round_bits(downlink_alone)),
            parameter_count,
        )
        + privacy_text,
        uplink=uplink,
        downlink=downlink,
        uplink_alone=round_bits(uplink_alone),
        downlink_alone=round_bits(downlink_alone),
        lines=[
            *format_link_lines("uplink", cell.study.uplink, uplink, parameter_count),
            "",
            *format_link_lines("downlink", cell.study.downlink, downlink, parameter_count),
        ],
    )


def find_min_level(is_sufficient: Callable[[int], bool], min_level: int, stride: int) -> int:
    """Return the lowest level from `min_level` for which the monotone `is_sufficient` holds.

    The level is bracketed in steps of at least `stride` from 0, and then found by bisection.
    """
    low, high = -stride, 0
    if is_sufficient(0):
        while low >= min_level and is_sufficient(low):
            low, high = low - stride, low
        low = max(low, min_level - 1)
    else:
        low, high = 0, stride
        while not is_sufficient(high):
            low, high = high, high + max(stride, high)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_sufficient(middle) else (middle, high)
    return high


class _BudgetEvaluator:
    """Compares budgets with float32 by the criteria of a sweep, and records each trial."""

    def __init__(self, runner: VariantRunner) -> None:
        self._runner, self._study = runner, runner.cell.study
        self.tolerance = self._study.analysis.tolerance
        self.trials: list[BudgetTrial] = []
        self.run_baseline = cache(self._run_baseline)
        self.is_sufficient = cache(self._is_sufficient)

    def _run_baseline(self, fresh: bool) -> GapEstimator:
        outcome = self._runner.run_variant(self._build_variant(None, None), fresh)
        if isinstance(outcome, VariantFailure):
            raise DivergedError(f"At float32, {outcome.reason}")
        return outcome.gaps

    def _is_sufficient(self, uplink: MessageBits, downlink: MessageBits, fresh: bool) -> bool:
        if uplink is downlink is None:
            return True
        baseline = self.run_baseline(fresh)
        outcome = self._runner.run_variant(self._build_variant(uplink, downlink), fresh)
        if isinstance(outcome, VariantFailure):
            self.trials.append(
                BudgetTrial(
                    uplink,
                    downlink,
                    fresh,
                    make_unknown_estimate(outcome.reason),
                    None,
                    False,
                    outcome.reason,
                    outcome.label,
                )
            )
            return False
        change, naive_statistic = (
            estimate_relative_risk(outcome.gaps, baseline),
            get_naive_risk(baseline)[1],
        )
        loss = (
            None
            if naive_statistic is None
            else estimate_gain_lost(outcome.gaps, baseline, naive_statistic)
        )
        changes = [change, loss or change]
        is_estimate_within = all(estimate.value <= self.tolerance for estimate in changes)
        is_sufficient = (
            is_within_tolerance(changes, self.tolerance) if fresh else is_estimate_within
        )
        self.trials.append(BudgetTrial(uplink, downlink, fresh, change, loss, is_sufficient, None))
        return bool(is_sufficient)

    def _build_variant(self, uplink: MessageBits, downlink: MessageBits) -> StudyVariant:
        links = {
            "uplink": build_link_settings(self._study.uplink, uplink),
            "downlink": build_link_settings(self._study.downlink, downlink),
        }
        return StudyVariant(f"up-{uplink or 'float32'}-down-{downlink or 'float32'}", links)


def _format_summary(
    evaluator: _BudgetEvaluator,
    joint_budgets: tuple[MessageBits, MessageBits],
    single_budgets: tuple[MessageBits, MessageBits],
    parameter_count: int,
) -> str:
    margin = f"the test risk within {100 * evaluator.tolerance:g}% of float32's"
    fresh_trials = [trial for trial in evaluator.trials if trial.fresh]
    caveat = (
        " The intervals cannot rule out fewer bits: raise replicates.datasets to tell."
        if any(trial.within is None for trial in fresh_trials)
        else ""
    )
    if joint_budgets == (None, None):
        return f"No budget below float32 is confirmed to keep {margin}.{caveat}"
    up, down, up_alone, down_alone = (
        _format_bits(bits, parameter_count, " bits") for bits in (*joint_budgets, *single_budgets)
    )
    return (
        f"The fewest bits found to keep {margin} are {up} up and {down} down. On fresh datasets the "
        f"risk changes by {format_percent_change(fresh_trials[-1].relative_risk)}.{caveat} "
        f"With the other link at float32, the search puts the uplink at {up_alone} and the "
        f"downlink at {down_alone}."
    )


def _format_bits(bits: MessageBits, parameter_count: int, unit: str = "") -> str:
    return f"{bits:,}{unit} ({bits / parameter_count:.3g} a parameter)" if bits else "float32"
