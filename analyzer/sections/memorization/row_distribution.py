"""The meta-algorithm on one row: the distribution of the model's output, in and out of training.

In the notation of [B], the dataset is the row's membership s, the model is its loss in four bins,
and the risk is s · loss / p, where p is the fraction of datasets that contain the row. Then
(1 - p) g = λ (I + L + J) for the row's gap g. J is the remainder, and near 0 only by coincidence.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.report.document import (
    DocumentBlock,
    Figure,
    Heading,
    Panel,
    PlotSeries,
    ReportTable,
)
from fedgap.analyzer.report.formatting import format_client_name
from fedgap.analyzer.sections.memorization.folds import FOLD_COUNT, compute_jackknife
from fedgap.analyzer.stats.estimate import Estimate, make_unknown_estimate
from fedgap.analyzer.stats.influence import NO_ROW_INFLUENCE
from fedgap.analyzer.stats.statistic import NONNEGATIVE, UNBOUNDED, Statistic, ValueRange
from fedgap.analyzer.theory.joint import Joint
from fedgap.protocol.arrays import Array, Doubles, Floats, Indices, Mask
from fedgap.protocol.config.study import broadcast_to_clients
from fedgap.protocol.errors import InputError
from fedgap.protocol.log.row_tables import RowScoreKey

_QUARTILES = (0.25, 0.5, 0.75)
# Membership is binary, so the mutual information is at most ln 2 nats.
_RANGES = {"mutual_information": ValueRange(0, math.log(2)), "lautum_information": NONNEGATIVE}
_TERM_KEYS = ("gap", "mutual_information", "lautum_information", "j")


@dataclass(frozen=True)
class RowDistribution:
    """One row's margins, one per dataset. Information is in nats; intervals are over datasets."""

    client: str
    row: int
    inside: Floats  # the row's margins under the models that trained on it
    outside: Floats  # and under the other models
    gap: Estimate
    mutual_information: Estimate
    lautum_information: Estimate
    j: Estimate

    @classmethod
    def from_log(
        cls, log: CellLog, row: int, member: int | None = None, model: str = "final"
    ) -> Self:
        """Read the distribution of one row from `log`.

        Args:
            log: The cell's logs.
            row: Zero-based index among the data rows of its file.
            member: Index of its client. Required if several clients' files have such a row.
            model: "final", or "uplink" for the model reconstructed from the last uplink.

        Raises:
            InputError: The row was not scored, or is ambiguous.
        """
        cell = log.cell
        row_scores = log.row_scores.get(RowScoreKey(cell.preamble.rounds, model), {})
        if not row_scores:
            raise InputError(
                f"This run has no row scores of a {model!r} model. They need a table, or data.pool."
            )
        owners = [
            candidate
            for candidate in row_scores
            if member in (None, candidate) and row in log.row_metadata[candidate].row
        ]
        if len(owners) != 1:
            client_suffix = (
                "" if member is None else f" of {format_client_name(cell.population.names[member])}"
            )
            problem = (
                "is in several clients' files: name the client"
                if owners
                else f"is not among the scored rows{client_suffix}, which rows.csv lists"
            )
            raise InputError(f"Row {row} {problem}.")
        scores = row_scores[owners[0]]
        row_index = int(np.flatnonzero(log.row_metadata[owners[0]].row == row)[0])
        trained, margins = scores.trained[:, row_index], scores.margin[:, row_index]
        lambdas = broadcast_to_clients(
            cell.study.analysis.lambda_, cell.preamble.clients, "analysis.lambda"
        )
        terms = _estimate_terms(
            scores.loss[:, row_index], trained, lambdas[0 if cell.draws_clients else owners[0]]
        )
        return cls(
            cell.population.names[owners[0]], row, margins[trained], margins[~trained], *terms
        )

    def build_figure(self) -> Figure:
        """Plot the two empirical distribution functions, which need no bins."""
        series = [
            PlotSeries(
                label,
                (np.arange(len(margins) + 1) / len(margins)).tolist(),
                np.sort([*margins, min(margins)]).tolist(),
                "steps",
            )
            for label, margins in (("trained on it", self.inside), ("did not", self.outside))
            if len(margins)
        ]
        caption = (
            f"The meta-algorithm on row {self.row} of {format_client_name(self.client)}. "
            "A classifier's margin is the logit of the probability that it gives the row's class; "
            "otherwise it is the residual."
        )
        return Figure(
            "row", caption, [Panel("Share of models up to this margin", series, "margin")]
        )

    def build_blocks(self) -> Iterator[DocumentBlock]:
        yield Heading(f"The meta-algorithm on row {self.row} of {format_client_name(self.client)}")
        yield self.build_figure()
        table_rows = [
            [
                label,
                f"{len(margins):,}",
                *(f"{q:.3g}" for q in np.quantile(margins, (0, *_QUARTILES, 1))),
            ]
            for label, margins in (("in", self.inside), ("out", self.outside))
            if len(margins)
        ]
        yield ReportTable(
            "Its margin, when in the training set and when out",
            ["", "datasets", "min", "25%", "median", "75%", "max"],
            table_rows,
        )
        names = ("its gap", "mutual information I", "lautum information L", "J")
        terms = [getattr(self, key) for key in _TERM_KEYS]
        yield ReportTable(
            "Between its membership and its loss, in nats",
            ["", "estimate", ""],
            [[name, term, term.reason] for name, term in zip(names, terms, strict=True)],
        )


def _estimate_terms(losses: Array, trained: Mask, lambda_: float) -> list[Estimate]:
    """Estimate the terms by a jackknife over folds, which also corrects the plug-in bias."""
    folds = np.arange(len(losses)) % FOLD_COUNT
    subsets = [folds >= 0, *(folds != fold for fold in range(FOLD_COUNT))]
    if len(losses) < FOLD_COUNT or any(
        trained[subset].all() or not trained[subset].any() for subset in subsets
    ):
        return [
            make_unknown_estimate("the row was too seldom in, or out: raise replicates.datasets")
        ] * len(_TERM_KEYS)
    bins = np.searchsorted(np.quantile(losses, _QUARTILES), losses)
    bin_means = np.bincount(bins, losses) / np.maximum(np.bincount(bins), 1)
    subset_values = np.array(
        [
            _compute_terms(losses[subset], bins[subset], bin_means, trained[subset], lambda_)
            for subset in subsets
        ]
    )
    estimates = []
    for key, values in zip(_TERM_KEYS, subset_values.T, strict=True):
        if not np.isfinite(values).all():
            estimates.append(
                make_unknown_estimate(
                    "it is infinite in this sample: some losses occur only in, or only out"
                )
            )
            continue
        jackknife = compute_jackknife(values, NO_ROW_INFLUENCE)
        unbiased = Statistic(
            FOLD_COUNT * jackknife.value - (FOLD_COUNT - 1) * values[1:].mean(),
            jackknife.influence_values,
            jackknife.degrees_of_freedom,
        )
        estimates.append(unbiased.attach_bounds(_RANGES.get(key, UNBOUNDED)).to_estimate())
    return estimates


def _compute_terms(
    losses: Array, bins: Indices, bin_means: Doubles, trained: Mask, lambda_: float
) -> list[float]:
    train_fraction = trained.mean()
    conditionals = [
        np.bincount(bins[mask], minlength=len(bin_means)) / mask.sum()
        for mask in (~trained, trained)
    ]
    family = Joint.from_tables(
        [1 - train_fraction, train_fraction],
        conditionals,
        [0 * bin_means, bin_means / train_fraction],
    ).data_dependent(lambda_)
    j = family.j if math.isfinite(family.lautum_information) else math.inf
    gap = losses[~trained].mean(dtype=float) - losses[trained].mean(dtype=float)
    return [gap, family.mutual_information, family.lautum_information, j]
