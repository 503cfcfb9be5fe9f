"""Groups jobs into batches that share their round trips through Flower."""

import math
from collections.abc import Iterable, Iterator, Sequence

from fedgap.server.rounds import Job

MEMORY_BUDGET_BYTES = 1e9  # Total over all processes and all concurrent batches.
_MAX_BLOCKS_PER_BATCH = 64  # Every block holds an open file.
_TARGET_MACS_PER_ROUND_TRIP = 4e9  # Multiply-adds per node: about 30 times a round trip's overhead.


def split_into_batches(
    jobs: Sequence[Job], node_count: int, pipeline_depth: int
) -> Iterator[list[Job]]:
    """Yield consecutive jobs in batches of similar size, of which `pipeline_depth` run at once.

    A batch is just large enough to amortize Flower's overhead, because none of its blocks is
    committed to disk before the batch ends.
    """
    fractions = [_compute_batch_fraction(job, node_count, pipeline_depth) for job in jobs]
    total = sum(fractions)
    batch_count = pipeline_depth * math.ceil(total / pipeline_depth) if total > 0.25 else 1
    target_fraction = total / batch_count
    batch: list[Job] = []
    filled_fraction = 0.0
    for job, fraction in zip(jobs, fractions, strict=True):
        if batch and filled_fraction + fraction > 1.25:
            yield batch
            batch, filled_fraction = [], 0.0
        batch.append(job)
        filled_fraction += fraction
        if filled_fraction >= target_fraction * (1 - 1e-9):
            yield batch
            batch, filled_fraction = [], 0.0
    if batch:
        yield batch


def estimate_batch_bytes(jobs: Iterable[Job]) -> float:
    """Return the approximate memory that `jobs` use when they run together."""
    return sum(job.block.dataset_count * job.cell.description.dataset_bytes for job in jobs)


def _compute_batch_fraction(job: Job, node_count: int, pipeline_depth: int) -> float:
    """Return the fraction of a batch that `job` fills: 1 if it needs over half of its memory."""
    memory_fraction = estimate_batch_bytes([job]) * pipeline_depth / MEMORY_BUDGET_BYTES
    if memory_fraction > 0.5:
        return 1
    round_trip_count = job.cell.preamble.rounds + 1
    macs = job.block.dataset_count * job.cell.description.dataset_work
    compute_fraction = macs / (_TARGET_MACS_PER_ROUND_TRIP * round_trip_count * node_count)
    return min(max(memory_fraction, compute_fraction, 1 / _MAX_BLOCKS_PER_BATCH), 1)
