"""Per-client rows of estimates, and their presentation as tables and figures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.report.document import (
    BLUE,
    GREEN,
    MAX_LABELED_ROWS,
    ORANGE,
    PINK,
    Figure,
    Panel,
    PlotSeries,
    ReportTable,
    TableEntry,
)
from fedgap.analyzer.stats.estimate import (
    ABSENT,
    Estimate,
    make_estimate,
    make_exact_estimate,
    make_unknown_estimate,
)

_NO_TRUTH_REASON = "the true function is not known for this source and loss"
_NOT_SCORED_REASON = (
    "held-out sets are scored only at the last round and at the study's checkpoints"
)
_MAX_UNSORTED_CLIENTS = 10  # More clients than this are sorted by value.
_FIELD_TITLES = {
    "error_gap": "gap in error",
    "constant_test_risk": "constant's test risk",
    "constant_test_error": "constant's test error",
    "held_out_risk": "held-out risk",
    "out_of_sample_gap": "out-of-sample gap",
    "excess_risk_participating": "excess risk, participating",
    "excess_risk_new_clients": "excess risk, new clients",
    "auc": "AUC",
    "attack_auc": "membership test's AUC",
    "top_tenth_share": "top tenth's share of the gap",
    "gap_bound": "bound on the gap",
    "gap_bound_floor": "that bound's floor",
    "error_gap_bound": "bound on the gap in error",
    "error_gap_bound_floor": "its floor",
}
_KEYWORD_COLORS = {"train": BLUE, "test": ORANGE, "participation": PINK, "gap": GREEN}


@dataclass(frozen=True, kw_only=True)
class RiskRow:
    """One client's risks and gaps, or their means over clients. docs/results.md defines them."""

    name: str | None = None
    train_risk: Estimate = ABSENT
    test_risk: Estimate = ABSENT
    gap: Estimate = ABSENT
    out_of_sample_gap: Estimate = ABSENT
    participation_gap: Estimate = ABSENT
    excess_risk_participating: Estimate = ABSENT
    excess_risk_new_clients: Estimate = ABSENT
    constant_train_risk: Estimate = ABSENT
    constant_test_risk: Estimate = ABSENT
    train_error: Estimate = ABSENT
    test_error: Estimate = ABSENT
    error_gap: Estimate = ABSENT
    constant_test_error: Estimate = ABSENT
    train_accuracy: Estimate = ABSENT
    test_accuracy: Estimate = ABSENT
    over_replicates: RiskRow | None = None  # On a table: intervals conditional on its rows.

    def replace_estimates(self, estimates: Mapping[str, Estimate]) -> Self:
        """Return a copy with `estimates`, by field name."""
        return replace(self, **cast(Any, estimates))


def build_risk_row(
    gaps: GapEstimator, errors: GapEstimator | None, index: int, is_final_round: bool = True
) -> RiskRow:
    """Return the risks and gaps of one client, or their means.

    Args:
        gaps: The estimator for the loss.
        errors: The estimator for the error rate, if the model is a classifier.
        index: A client index, or `MEAN_INDEX`.
        is_final_round: Also include the excess risks and the constant predictor's risks.
    """
    cell = gaps.log.cell
    statistics = {"train_risk": gaps.train, "test_risk": gaps.test, "gap": gaps.gap}
    optional_statistics = {
        "out_of_sample_gap": gaps.out_of_sample,
        "participation_gap": gaps.participation,
    }
    if errors:
        statistics |= {
            "train_error": errors.train,
            "test_error": errors.test,
            "error_gap": errors.gap,
        }
    if is_final_round:
        optional_statistics |= {
            "excess_risk_participating": gaps.excess_participating,
            "excess_risk_new_clients": gaps.excess_new,
        }
        if gaps.constant:
            statistics["constant_train_risk"], statistics["constant_test_risk"] = gaps.constant
        if errors and errors.constant:
            statistics["constant_test_error"] = errors.constant[1]
    statistics = {
        key: statistic[index]
        for key, statistic in (statistics | optional_statistics).items()
        if statistic
    }
    derived_estimates = {
        key: make_unknown_estimate(_NO_TRUTH_REASON if "excess" in key else _NOT_SCORED_REASON)
        for key in optional_statistics.keys() - statistics
    }
    derived_estimates |= {} if cell.clients_vary else {"participation_gap": make_exact_estimate(0)}
    conditional_row = None
    if is_final_round and cell.population.drawn_share:
        conditional_row = RiskRow().replace_estimates(
            {
                key: statistic.drop_row_influence().to_estimate()
                for key, statistic in statistics.items()
            }
            | derived_estimates
        )
    row = RiskRow(
        name=cell.client_names[index] if index >= 0 else None, over_replicates=conditional_row
    )
    if errors:
        error_statistics = {"train_accuracy": errors.train, "test_accuracy": errors.test}
        derived_estimates |= {
            key: _compute_complement(statistic[index].to_estimate())
            for key, statistic in error_statistics.items()
        }
    estimates = {
        key: statistic.to_estimate() for key, statistic in statistics.items()
    } | derived_estimates
    if index >= 0 and cell.population.test_rows and not cell.population.test_rows[index]:
        missing_keys = [
            key
            for key, estimate in estimates.items()
            if "train" not in key and not estimate.is_known
        ]
        estimates |= dict.fromkeys(
            missing_keys,
            make_unknown_estimate("no row of the test set is in this client's partition"),
        )
    return row.replace_estimates(estimates)


def _compute_complement(rate: Estimate) -> Estimate:
    return make_estimate(1 - rate.value, 1 - rate.high, 1 - rate.low) if rate.is_known else rate


def get_field_title(key: str) -> str:
    """Return the display name of the field `key`."""
    return _FIELD_TITLES.get(key) or key.replace("_", " ")


def build_series(
    rows: Iterable[object], keys: Sequence[str], x: Sequence[float] = ()
) -> list[PlotSeries]:
    """Return one series for each field in `keys`, in its standard color. A single one has no label."""
    rows = list(rows)
    return [
        PlotSeries(
            get_field_title(key) if len(keys) > 1 else "",
            [getattr(row, key, ABSENT) for row in rows],
            x,
            "line" if x else "dots",
            next((color for word, color in _KEYWORD_COLORS.items() if word in key), ""),
        )
        for key in keys
    ]


class ClientRowsView:
    """Presents per-client rows as a table or a figure.

    Args:
        rows: Objects with a `name` and estimates as attributes.
        mean: The row of means, if any.
        sort_field: More than `_MAX_UNSORTED_CLIENTS` rows are sorted by this field, descending.
    """

    def __init__(self, rows: Sequence[Any], mean: object | None, sort_field: str) -> None:
        self._rows, self._mean, self._order_label = list(rows), mean, ""
        if len(rows) > _MAX_UNSORTED_CLIENTS:
            indices = np.argsort([-getattr(row, sort_field).value for row in rows], kind="stable")
            self._rows = [rows[index] for index in indices]
            self._order_label = f", the highest {get_field_title(sort_field)} first"

    def build_table(self, heading: str, keys: Sequence[str]) -> ReportTable:
        """Return a table with one column for each field in `keys`."""

        def format_entries(name: str, row: object) -> list[TableEntry]:
            values = (getattr(row, key, None) for key in keys)
            return [
                name,
                *(f"{value:,.1f}" if isinstance(value, float) else value for value in values),
            ]

        rows = [format_entries(row.name, row) for row in self._rows]
        total = format_entries("mean", self._mean) if self._mean else ()
        return ReportTable(
            heading + self._order_label, ["client", *map(get_field_title, keys)], rows, total
        )

    def build_figure(
        self,
        name: str,
        caption: str,
        panels: Mapping[str, Sequence[str]],
        required_values: Sequence[float] = (0,),
    ) -> Figure:
        """Return a figure with one panel for each item of `panels`, which maps titles to fields.

        The axes include `required_values`, except in a panel that compares several risks.
        """
        rows, names = self._rows, [row.name for row in self._rows]
        if self._mean and 1 < len(rows) < MAX_LABELED_ROWS:
            rows, names = [*rows, self._mean], [*names, "mean"]
        figure_panels = [
            Panel(
                heading,
                build_series(rows, keys),
                f"clients{self._order_label}",
                required_values=required_values if len(keys) == 1 or "gap" in keys[0] else (),
                names=names,
            )
            for heading, keys in panels.items()
        ]
        return Figure(name, caption, figure_panels)
