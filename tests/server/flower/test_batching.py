"""Grouping jobs into batches that share their round trips."""

import pytest

from fedgap.experiments.planning.plan import make_plan
from fedgap.server.flower.batching import (
    MEMORY_BUDGET_BYTES,
    estimate_batch_bytes,
    split_into_batches,
)
from fedgap.server.rounds import Job


@pytest.mark.parametrize("pipeline_depth", [1, 2])
@pytest.mark.parametrize(("datasets", "dimension"), [(8, 20), (200, 20), (3000, 20), (400, 20_000)])
def test_batches_partition_the_jobs_within_the_memory_budget(
    make_small_study, datasets, dimension, pipeline_depth
):
    settings = {"replicates.datasets": datasets, "data.dimension": dimension}
    (cell,) = make_plan(make_small_study(settings)).manifest.cells
    jobs = [Job(cell, block) for block in cell.list_blocks()]
    batches = list(split_into_batches(jobs, 2, pipeline_depth))
    assert [job for batch in batches for job in batch] == jobs
    assert all(
        pipeline_depth * estimate_batch_bytes(batch) <= 1.25 * MEMORY_BUDGET_BYTES
        and len(batch) <= 80
        for batch in batches
    )
    assert len(batches) == 1 if datasets == 8 else len(batches) >= pipeline_depth
