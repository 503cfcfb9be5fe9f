"""The best split of a client's total uplink bits between rounds and message length.

The total number of local steps is fixed, as in Chor, Sefidgaran and Zaidi (2023). So is ε: each
split gets the noise multiplier that its number of rounds requires.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral

from fedgap.analyzer.report.document import DocumentBlock, Heading, ReportTable, Summary, TableEntry
from fedgap.analyzer.report.formatting import format_count
from fedgap.analyzer.sections.base import AnalysisContext
from fedgap.analyzer.sections.cell_differences import compute_row_differences
from fedgap.analyzer.sections.memorization import MemorizationSection
from fedgap.analyzer.sections.privacy import PrivacyGuarantee, build_guarantee, format_epsilon_label
from fedgap.analyzer.stats.estimate import Estimate, make_unknown_estimate
from fedgap.analyzer.stats.statistic import MEAN_INDEX
from fedgap.client.algorithms.sgd import DEFAULT_STEPS
from fedgap.experiments.budget.variants import (
    StudyVariant,
    VariantFailure,
    VariantRunner,
    build_link_settings,
    describe_epsilon,
    format_link_lines,
)
from fedgap.experiments.planning.privacy import compute_noise_for_rounds
from fedgap.protocol.config.study import ClientTable
from fedgap.protocol.errors import DivergedError, InputError

FINALIST_COUNT = 2


@dataclass(frozen=True)
class SplitTrial:
    """One split, with its results averaged over clients."""

    rounds: int
    steps: int  # per round; epochs, if the study sets `client.epochs`
    bits: int
    fresh: bool
    test_risk: Estimate
    gap: Estimate
    membership_bits: Estimate
    reason: str | None  # why it has no results
    privacy: PrivacyGuarantee | None
    _failure_label: str = ""

    def format_row(self) -> list[TableEntry]:
        """Return the table row. It ends with ε and the noise multiplier, if there is an ε."""
        row: list[TableEntry] = [f"{number:,}" for number in (self.rounds, self.steps, self.bits)]
        if self.reason:
            return [*row, self._failure_label]
        row += [self.test_risk, self.gap, self.membership_bits]
        if self.privacy and self.privacy.epsilon is not None:
            row += [f"{self.privacy.epsilon:.3g}", f"{self.privacy.noise_multiplier:.4g}"]
        return row


@dataclass(frozen=True)
class BestSplitResult:
    """The result of the search. `rounds`, `steps` and `bits` are those of the best split."""

    name: str
    total: int
    unit: str  # what `steps` counts: "steps" or "epochs"
    datasets: dict[str, int]
    tried: list[SplitTrial]
    verdict: str
    answer: str
    rounds: int
    steps: int
    bits: int
    lines: list[str]
    privacy: PrivacyGuarantee | None = None

    def build_blocks(self) -> Iterator[DocumentBlock]:
        yield Heading(f"{self.name}: {self.total:,} bits from each client. Intervals are 95%.")
        headers = ["rounds", f"{self.unit} a round", "bits a message"]
        headers += ["test risk", "gap", "membership bits"]
        covers_release = bool(self.privacy and self.privacy.covers_release)
        headers += [format_epsilon_label(covers_release), "noise multiplier"]  # omitted if empty
        for fresh, title in enumerate(("The search, on {search}", "The best, on {fresh} fresh")):
            rows = [trial.format_row() for trial in self.tried if trial.fresh == fresh]
            yield ReportTable(f"{title.format(**self.datasets)} datasets", headers, rows)
        yield Summary(self.answer)
        yield "\n".join(["Put these in the study, in place of its own:", "", *self.lines])


def find_best_split(runner: VariantRunner, total: int) -> BestSplitResult:
    """Search the splits of `total` bits, and compare the best on fresh datasets."""
    if not isinstance(total, Integral) or total < 1:
        raise InputError(
            f"--total: expected a positive integer number of bits, received {total!r}."
        )
    study, preamble = runner.cell.study, runner.cell.preamble
    unit, steps_per_round = _get_local_work(study.client)
    tried: list[SplitTrial] = []
    has_epsilon = preamble.privacy is not None and preamble.privacy.epsilon is not None
    # Where the study sets privacy.epsilon, each variant resolves its own noise from that.
    adjusts_noise = has_epsilon and study.privacy.epsilon is None

    def run_split(
        rounds: int, steps: int, fresh: bool
    ) -> tuple[SplitTrial, AnalysisContext | VariantFailure]:
        bits = min(total // rounds, 32 * preamble.dimension)
        overrides = {
            "rounds": rounds,
            f"client.{unit}": steps,
            "uplink": build_link_settings(study.uplink, bits),
        }
        if adjusts_noise:
            overrides["privacy.noise_multiplier"] = compute_noise_for_rounds(runner.cell, rounds)
        outcome = runner.run_variant(
            StudyVariant(f"rounds-{rounds}-{unit}-{steps}-up-{bits}", overrides), fresh
        )
        tried.append(_summarize_split(rounds, steps, bits, fresh, outcome))
        return tried[-1], outcome

    splits = [split for split in list_splits(study.rounds * steps_per_round) if split[0] <= total]
    searched = _sort_by_risk([run_split(*split, fresh=False) for split in splits])
    finalists = _sort_by_risk(
        [run_split(trial.rounds, trial.steps, fresh=True) for trial, _ in searched[:FINALIST_COUNT]]
    )
    best, best_context = finalists[0]
    verdict = "best"
    summary = f"The lowest test risk, {best.test_risk}, comes from {_format_split(best)}."
    for second, second_context in finalists[1:]:
        excess = compute_row_differences(second_context, best_context, [MEAN_INDEX])[0].test_risk
        if excess.low > 0:
            summary += (
                f" On the same fresh datasets, that of {_format_split(second)} is {excess} higher."
            )
        else:
            verdict = "cannot-tell"
            summary += (
                f" The intervals cannot tell it from {_format_split(second)}, at {excess} more."
            )
    lines = [f"rounds = {best.rounds}", "", "[client]", f"{unit} = {best.steps}", ""]
    lines += format_link_lines("uplink", study.uplink, best.bits, preamble.shared_parameter_count)
    if adjusts_noise:
        noise_multiplier = compute_noise_for_rounds(runner.cell, best.rounds)
        lines += ["", "[privacy]", f"noise_multiplier = {noise_multiplier!r}  # keeps ε"]
    summary += describe_epsilon(best_context.log.full_config)
    datasets = {"search": runner.search_dataset_count, "fresh": runner.fresh_dataset_count}
    return BestSplitResult(
        runner.name,
        int(total),
        unit,
        datasets,
        tried,
        verdict,
        summary,
        best.rounds,
        best.steps,
        best.bits,
        lines,
        best.privacy,
    )


def list_splits(total_steps: int) -> list[tuple[int, int]]:
    """Return (rounds, steps) pairs with rounds near 1, 2, 4, ... and a product near `total_steps`.

    The product is exact if a divisor of `total_steps` is near the power of two.
    """
    divisors = {
        divisor
        for factor in range(1, math.isqrt(total_steps) + 1)
        for divisor in (factor, total_steps // factor)
    }
    round_counts = {total_steps}
    for power in range(total_steps.bit_length()):
        distances = {
            divisor: abs(math.log2(divisor) - power)
            for divisor in divisors
            if total_steps % divisor == 0
        }
        nearest = min(distances, key=lambda divisor: (distances[divisor], divisor))
        round_counts.add(
            nearest
            if distances[nearest] < 0.5
            else round(total_steps / round(total_steps / 2**power))
        )
    return [(rounds, round(total_steps / rounds)) for rounds in sorted(round_counts)]


def _get_local_work(client: ClientTable) -> tuple[str, int]:
    """Return the key that sets the length of local training in a round, and its value."""
    for unit in ("epochs", "steps"):
        if isinstance(value := client.options.get(unit), int):
            return unit, value
    if ":" in client.algorithm:
        raise InputError(
            "--total: set client.steps or client.epochs, which it divides among the rounds."
        )
    return "steps", DEFAULT_STEPS


def _summarize_split(
    rounds: int, steps: int, bits: int, fresh: bool, outcome: AnalysisContext | VariantFailure
) -> SplitTrial:
    if isinstance(outcome, VariantFailure):
        unavailable = make_unknown_estimate(outcome.reason)
        estimates = unavailable, unavailable, unavailable
        return SplitTrial(
            rounds, steps, bits, fresh, *estimates, outcome.reason, None, outcome.label
        )
    risk, gap = (
        statistic[MEAN_INDEX].to_estimate() for statistic in (outcome.gaps.test, outcome.gaps.gap)
    )
    membership_bits = MemorizationSection.from_context(outcome).why.membership_bits
    privacy = build_guarantee(outcome.log.full_config)
    return SplitTrial(rounds, steps, bits, fresh, risk, gap, membership_bits, None, privacy)


def _sort_by_risk(
    outcomes: list[tuple[SplitTrial, AnalysisContext | VariantFailure]],
) -> list[tuple[SplitTrial, AnalysisContext]]:
    """Return the splits that have results, in ascending order of test risk."""
    finished = [
        (trial, outcome) for trial, outcome in outcomes if isinstance(outcome, AnalysisContext)
    ]
    if not finished:
        raise DivergedError(
            f"No split has results. With {_format_split(outcomes[0][0])}: {outcomes[0][0].reason}"
        )
    return sorted(finished, key=lambda pair: float(pair[1].gaps.test.value[MEAN_INDEX]))


def _format_split(trial: SplitTrial) -> str:
    return f"{format_count(trial.rounds, 'round')} of {format_count(trial.bits, 'bit')}"
