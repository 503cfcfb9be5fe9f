"""Risks and gaps: by client, by gap component and by round."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.report.document import (
    DocumentBlock,
    Explanation,
    Figure,
    Heading,
    KeyMetric,
    OmissionReason,
    Panel,
    ReportTable,
    Summary,
)
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.analyzer.sections.new_clients import NewClientsSection
from fedgap.analyzer.sections.rows import (
    ClientRowsView,
    RiskRow,
    build_risk_row,
    build_series,
    get_field_title,
)
from fedgap.analyzer.stats.estimate import make_unknown_estimate
from fedgap.analyzer.stats.statistic import MEAN_INDEX

_RISK_KEYS = ("train_risk", "test_risk", "gap")
_ERROR_KEYS = ("train_error", "test_error", "error_gap")
_ACCURACY_KEYS = ("train_accuracy", "test_accuracy")
_GAP_COMPONENT_KEYS = ("out_of_sample_gap", "participation_gap")
_EXCESS_RISK_KEYS = ("excess_risk_participating", "excess_risk_new_clients")
CUMULATIVE_BITS_LABEL = "bits a client so far, both ways"


@dataclass(frozen=True)
class CurvePoint:
    """A point of the learning curve. `clients` is set only for the study's explicit checkpoints."""

    round: int
    bits_per_client: float
    mean: RiskRow
    clients: Sequence[RiskRow] | None = None

    @classmethod
    def from_estimators(
        cls, round_number: int, gaps: GapEstimator, errors: GapEstimator | None
    ) -> Self:
        log, clients = gaps.log, gaps.log.cell.preamble.clients
        bits = log.compute_bits_per_client(round_number).sum()
        is_requested = round_number in (log.cell.study.checkpoints or ())
        rows = (
            [build_risk_row(gaps, errors, client, False) for client in range(clients)]
            if is_requested
            else None
        )
        return cls(round_number, float(bits), build_risk_row(gaps, errors, MEAN_INDEX, False), rows)


@dataclass(frozen=True)
class RiskSection(Section):
    """Each client's risks and gaps, their means, and the means at each checkpoint."""

    clients: Sequence[RiskRow]
    mean: RiskRow
    curve: Sequence[CurvePoint] = ()
    _clients_vary: bool = False  # Test data comes from an unseen client.
    _members: Sequence[RiskRow] = ()  # Shown instead of `clients`, if those are client slots.
    _has_test_set: bool = False  # Test data is a fixed test set.

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self:
        indices = [*range(context.cell.preamble.clients), MEAN_INDEX]
        *clients, mean = (build_risk_row(context.gaps, context.errors, index) for index in indices)
        curve = [
            CurvePoint.from_estimators(
                round_number,
                gaps,
                context.errors and GapEstimator(context.log, "error", round_number),
            )
            for round_number, gaps in context.curve.items()
        ]
        unseen_section = context.get_section(NewClientsSection)
        assert unseen_section
        has_test_set = bool(context.cell.population.test_rows)
        return cls(
            clients,
            mean,
            curve,
            context.cell.clients_vary,
            unseen_section.new_clients.members,
            has_test_set,
        )

    @classmethod
    def from_failure(cls, reason: str) -> Self:
        """Return the section of a cell without results, with `reason` in every estimate."""
        estimates = dict.fromkeys(
            (*_RISK_KEYS, *_GAP_COMPONENT_KEYS, *_EXCESS_RISK_KEYS), make_unknown_estimate(reason)
        )
        return cls([], RiskRow().replace_estimates(estimates))

    def build_blocks(self) -> Iterator[DocumentBlock]:
        mean, clients = self.mean, self._members or self.clients
        yield from map(Summary, self._summarize_results())
        yield KeyMetric("Test risk", mean.test_risk, show_in_sweep=True)
        if self._has_test_set and mean.test_accuracy.is_known:
            yield KeyMetric("Test accuracy", mean.test_accuracy, show_in_sweep=True)
        yield KeyMetric("Gap", mean.gap, show_in_sweep=True)
        yield KeyMetric("Train risk", mean.train_risk)
        if self._clients_vary and mean.excess_risk_new_clients.is_known:
            yield KeyMetric(
                "Excess risk, new clients", mean.excess_risk_new_clients, show_in_sweep=True
            )
        if any(row.train_risk.is_known for row in (mean, *clients)):
            yield from self._describe_clients(ClientRowsView(clients, mean, "gap"))
            yield from self._describe_learning_curves()
        for reason, gap in {row.gap.reason: row.gap for row in clients}.items():
            if reason and reason != mean.gap.reason:
                status = "are not known" if gap.observed is None else "have no interval"
                yield OmissionReason(f"The gaps of some clients {status}: {reason}.")

    def _summarize_results(self) -> Iterator[str]:
        mean, gap = self.mean, self.mean.gap
        test_data = "a new client's data" if self._clients_vary else "fresh data"
        if gap.observed is not None:
            yield f"The observed gap is {gap}: {gap.reason}."
        elif not gap.is_known:
            yield f"The gap is not known: {gap.reason}."
        elif gap.low <= 0 <= gap.high:
            yield (
                f"The gap is not distinguishable from zero: it is {gap}. The model's loss on {test_data} "
                f"may be the same as on its training data, or up to {float(f'{gap.high:.2g}'):g} higher."
            )
        else:
            yield (
                f"The model does {'worse' if gap.value > 0 else 'better'} on {test_data} than on its "
                f"training data ({mean.test_risk.value:.3g} against {mean.train_risk.value:.3g}): "
                f"its generalization gap is {gap}."
            )
        if self._has_test_set and mean.test_accuracy.is_known:
            accuracy = mean.test_accuracy
            yield (
                f"Its accuracy is {accuracy.value:.2%} on the test set ({accuracy.low:.2%} to "
                f"{accuracy.high:.2%}), and {mean.train_accuracy.value:.2%} on its training data."
            )
        elif mean.test_error.is_known and mean.train_error.is_known:
            yield (
                f"It misclassifies {mean.test_error.value:.1%} of fresh points, and "
                f"{mean.train_error.value:.1%} of those it trained on."
                + f" Predicting the majority class misclassifies {mean.constant_test_error.value:.1%}."
                * mean.constant_test_error.is_known
            )
        if (
            self._clients_vary
            and mean.out_of_sample_gap.is_known
            and mean.participation_gap.is_known
        ):
            yield (
                f"New points of a client that took part account for {mean.out_of_sample_gap} of "
                f"the gap, and never having taken part for {mean.participation_gap}."
            )

    def _describe_clients(self, view: ClientRowsView) -> Iterator[DocumentBlock]:
        yield Heading("The gap, client by client")
        yield Explanation(
            "A client's train risk is its model's mean loss on the data that it trained on, and its "
            "test risk that on fresh data. The gap is their difference."
            + " The constant predictor ignores the features."
            * self.mean.constant_test_risk.is_known
        )
        caption = "{} on training and on fresh data, and the gap."
        yield view.build_figure(
            "gaps", caption.format("Risk"), {"Risk": _RISK_KEYS[:2], "Gap": _RISK_KEYS[2:]}
        )
        yield view.build_table("Loss", (*_RISK_KEYS, "constant_test_risk"))
        if self.mean.error_gap.is_known:
            panels = {"Error rate": _ERROR_KEYS[:2], "Gap in error": _ERROR_KEYS[2:]}
            yield view.build_figure("error-rates", caption.format("Error rate"), panels)
            yield view.build_table("Error rate", (*_ERROR_KEYS, "constant_test_error"))
        if self._clients_vary:
            excess = _EXCESS_RISK_KEYS if self.mean.excess_risk_new_clients.is_known else ()
            yield Heading("The gap's two parts")
            yield Explanation(
                "The out-of-sample gap is what the model loses on new points of a client that took "
                "part. The participation gap is what it loses beyond that on a client that never did."
                + " An excess risk is the squared distance to the true function."
                * bool(excess)
            )
            yield view.build_figure(
                "parts", "The two parts add up to the gap.", {"Gap": _GAP_COMPONENT_KEYS}
            )
            yield view.build_table("The gap's two parts", (*_GAP_COMPONENT_KEYS, *excess))

    def _describe_learning_curves(self) -> Iterator[DocumentBlock]:
        if len(self.curve) < 2:
            return
        nonzero_points = [point for point in self.curve if point.bits_per_client]
        panels = _build_curve_panels(self.curve, [point.round for point in self.curve], "round")
        if len(nonzero_points) > 1:
            panels += _build_curve_panels(
                nonzero_points,
                [point.bits_per_client for point in nonzero_points],
                CUMULATIVE_BITS_LABEL,
            )
        yield Heading("Learning curves")
        caption = "Means over clients, had the protocol stopped at that point."
        yield Figure("learning-curves", caption, panels)
        keys = (*_RISK_KEYS, *_ACCURACY_KEYS)
        rows = [
            [
                str(point.round),
                f"{point.bits_per_client:,.0f}",
                *(getattr(point.mean, key) for key in keys),
            ]
            for point in self.curve
        ]
        headers = ["round", "bits a client", *map(get_field_title, keys)]
        is_requested = self._has_test_set or any(point.clients for point in self.curve)
        yield ReportTable(
            "Mean over clients, by round", headers, rows, terminal_rows=is_requested * len(rows)
        )


def _build_curve_panels(curve: Sequence[CurvePoint], x: Sequence[float], label: str) -> list[Panel]:
    means, log_x = [point.mean for point in curve], label == CUMULATIVE_BITS_LABEL
    return [
        Panel("Risk", build_series(means, _RISK_KEYS[:2], x), label, log_x, "auto"),
        Panel("Gap", build_series(means, ["gap"], x), label, log_x, required_values=[0]),
        Panel("Accuracy", build_series(means, _ACCURACY_KEYS, x), label, log_x),
    ]
