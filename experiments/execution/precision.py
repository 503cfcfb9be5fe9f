"""`replicates.precision`: running in stages, until every client's gap interval is narrow enough."""

import math
from collections.abc import Iterator

from fedgap.experiments.execution.run_directory import RunDirectory
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.log.manifest import Manifest

_FIRST_STAGE_DATASETS = 32  # fewer would estimate an interval's width too imprecisely
_MAX_GROWTH_FACTOR = 4


def iterate_stages(run_directory: RunDirectory) -> Iterator[Manifest]:
    """Yield the manifest of each stage. The caller must finish a stage before requesting the next.

    The stages depend only on the logs, so a resumed run stops at the same stage as a fresh one.
    """
    cells = [
        _set_min_datasets(cell, _FIRST_STAGE_DATASETS) if cell.study.replicates.precision else cell
        for cell in run_directory.manifest.cells
    ]
    while True:
        yield run_directory.manifest.model_copy(update={"cells": cells})
        previous, cells = cells, [_extend_cell(run_directory, cell) for cell in cells]
        if previous == cells:
            return


def _extend_cell(run_directory: RunDirectory, cell: ResolvedConfig) -> ResolvedConfig:
    target_precision = cell.study.replicates.precision
    if not target_precision or cell.index in run_directory.manifest.failures:
        return cell
    from fedgap.analyzer.estimators.gaps import GapEstimator, compute_max_relative_half_width
    from fedgap.analyzer.io.logs import CellLog

    width_ratio = (
        compute_max_relative_half_width(GapEstimator(CellLog(run_directory.path, cell)))
        / target_precision
    )
    if width_ratio <= 1:
        return cell
    return _set_min_datasets(
        cell, cell.datasets * min(max(width_ratio**2, 1.2), _MAX_GROWTH_FACTOR)
    )


def _set_min_datasets(cell: ResolvedConfig, min_count: float) -> ResolvedConfig:
    """Return `cell` with `min_count` datasets, rounded up to full blocks, up to the study's cap."""
    rounded_count = math.ceil(min_count / cell.block) * cell.block
    max_count = cell.study.replicates.datasets
    return cell.model_copy(
        update={"datasets": rounded_count if rounded_count < max_count - 1 else max_count}
    )
