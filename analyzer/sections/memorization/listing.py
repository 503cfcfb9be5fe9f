"""The per-row table rows.csv, and the most memorized rows in it."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.report.document import CsvSheet
from fedgap.analyzer.sections.memorization.folds import ALL_FOLDS, FOLD_COUNT, RowMoments
from fedgap.analyzer.sections.memorization.metrics import MemorizationEstimator
from fedgap.analyzer.stats.estimate import Estimate, make_estimate
from fedgap.protocol.arrays import Array
from fedgap.protocol.log.row_tables import RowScoreKey

_MAX_LISTED_ROWS = 10


class MemorizedRow(NamedTuple):
    client: str
    row: int
    gap: Estimate


def build_row_sheet(log: CellLog, estimator: MemorizationEstimator) -> CsvSheet:
    """Build rows.csv. Each gap has Welch's interval, over the datasets with and without the row."""
    population, parts = log.cell.population, list[dict[str, Array]]()
    classes = population.details.get("target", {}).get("classes")
    for member, scores in sorted(
        log.row_scores[RowScoreKey(log.cell.preamble.rounds, "final")].items()
    ):
        metadata, statistics = log.row_metadata[member], estimator.members.get(member)
        losses = (
            statistics.losses
            if statistics
            else RowMoments.from_values(
                scores.loss, scores.trained, scores.dataset_indices % FOLD_COUNT
            )
        )
        counts, means, squares = (moment[:, ALL_FOLDS] for moment in losses)
        gaps, mean_variances = means[1] - means[0], squares / counts / (counts - 1)
        degrees_of_freedom = mean_variances.sum(axis=0) ** 2 / (
            mean_variances**2 / (counts - 1)
        ).sum(axis=0)
        half_width = stdtrit(np.nan_to_num(degrees_of_freedom, nan=1), 0.975) * np.sqrt(
            mean_variances.sum(axis=0)
        )
        part = {"client": np.full(len(gaps), population.names[member]), "row": metadata.row}
        if metadata.label[0] >= 0:
            part["class"] = np.array(classes)[metadata.label] if classes else metadata.label
        part |= {"gap": gaps, "gap_low": gaps - half_width, "gap_high": gaps + half_width}
        part |= {"loss_in": means[0], "loss_out": means[1]}
        part |= {"times_in": counts[0].astype(int), "times_out": counts[1].astype(int)}
        parts.append(part | {"membership_bits": statistics.bits if statistics else gaps * np.nan})
    return CsvSheet(
        "rows", {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    )


def find_most_memorized_rows(sheet: CsvSheet) -> list[MemorizedRow]:
    """Return the rows with the largest gaps, among those whose intervals lie above 0."""
    columns = {key: np.asarray(values) for key, values in sheet.columns.items()}
    significant = np.flatnonzero(columns["gap_low"] > 0)
    return [
        MemorizedRow(
            str(columns["client"][index]),
            int(columns["row"][index]),
            make_estimate(*(columns[key][index] for key in ("gap", "gap_low", "gap_high"))),
        )
        for index in significant[
            np.argsort(-columns["gap"][significant], kind="stable")[:_MAX_LISTED_ROWS]
        ]
    ]
