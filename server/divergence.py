"""Detects from a block's report that a risk has diverged, even if it is still finite."""

import math

import numpy as np

from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.errors import DivergedError
from fedgap.protocol.log.row_tables import RECORDS, SCORES
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.messages import ClientReport

MAX_RISK_GROWTH = 100  # relative to the magnitude of the initial risk


def check_divergence(cell: ResolvedConfig, block: Block, report: ClientReport) -> None:
    """Raise DivergedError if a federation's risk is not finite, or exceeds `MAX_RISK_GROWTH`.

    One diverged federation fails the cell, because dropping it would bias every estimate.
    """
    progress = report.progress  # [client, federation, checkpoint]
    if not cell.cross_scored:  # a federation that was not scored takes the first one's risk
        is_scored = np.stack(
            [
                cell.get_scored_dataset_mask(block, round_number)
                for round_number in cell.checkpoints
            ],
            1,
        )
        progress = np.where(is_scored.repeat(block.runs, axis=0), progress, progress[:, :1])
    limit = np.full(len(progress), np.inf)
    if 0 in cell.checkpoints:
        # A user's loss may be negative, or start at 0 and fall from there.
        magnitudes = np.abs(progress).mean(axis=1)  # [client, checkpoint]
        min_risk = np.fmin.reduce(progress.mean(axis=1), axis=1)
        magnitude = np.fmax(magnitudes[:, magnitudes.any(axis=0).argmax()], -min_risk)
        limit = MAX_RISK_GROWTH * np.fmax(magnitude, magnitude.mean())
    is_diverged = progress > limit[:, None, None]
    is_diverged &= is_diverged.sum(axis=0) > _count_tolerated_clients(cell, len(progress))
    is_diverged |= ~np.isfinite(progress)
    for checkpoint in np.flatnonzero(is_diverged.any(axis=(0, 1)))[:1]:
        risks = np.where(
            is_diverged[..., checkpoint], np.nan_to_num(progress[..., checkpoint], nan=np.inf), 0
        )
        worst = np.unravel_index(risks.argmax(), risks.shape)
        raise DivergedError(
            cell.describe_divergence(
                int(report.population_indices[worst]),
                f"by round {list(cell.checkpoints)[checkpoint]}",
                f"its training risk reached {risks[worst]:.3g}",
            )
        )
    for key, risks in report.risks.items():
        for client in np.flatnonzero(~np.isfinite(risks).all(axis=1))[:1]:
            member = int(report.population_indices[client, 0])
            raise DivergedError(
                cell.describe_divergence(
                    member, f"by round {key.round}", "its test risk is not finite"
                )
            )
    if report.tables and not np.isfinite(report.tables[SCORES]["loss"]).all():
        records, score_index = (
            report.tables[RECORDS],
            np.isfinite(report.tables[SCORES]["loss"]).argmin(),
        )
        record = np.cumsum(np.array(cell.scored_rows)[records["member"]]).searchsorted(
            score_index, "right"
        )
        when = f"by round {records['round'][record]}"
        raise DivergedError(
            cell.describe_divergence(
                records["member"][record], when, "its loss on a row is not finite"
            )
        )


def _count_tolerated_clients(cell: ResolvedConfig, scored_count: int) -> int:
    """Return how many of a federation's `scored_count` clients may exceed the risk limit.

    An aggregator that discards a client's updates does not fit that client's data, so the shared
    model's risk there can grow without a divergence. A personal model's risk cannot.
    """
    if "downlink-only" not in cell.description.client_traits:
        return 0
    return math.ceil(cell.preamble.tolerated_outliers * scored_count / cell.preamble.clients)
