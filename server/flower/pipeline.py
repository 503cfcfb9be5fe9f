"""Interleaves two batches: while the nodes train one, the server aggregates and logs the other."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fedgap.protocol.rounds import wire
from fedgap.protocol.rounds.messages import get_client_shard, merge_responses
from fedgap.server.flower.batching import (
    MEMORY_BUDGET_BYTES,
    estimate_batch_bytes,
    split_into_batches,
)
from fedgap.server.flower.node_pool import NodePool
from fedgap.server.job_queue import JobQueue
from fedgap.server.rounds import Job, JobBatch, JobOutcome

_MAX_CONCURRENT_BATCHES = 2


class _PendingBatch(NamedTuple):
    """A batch whose requests have been sent, and whose responses have not been read."""

    pipeline_slot: int
    batch: JobBatch
    jobs: list[Job]
    message_ids: list[str]


class Pipeline:
    """Runs jobs on a node pool in which every slot is filled. `execute_jobs` has the arguments."""

    def __init__(
        self,
        node_pool: NodePool,
        node_count: int,
        staging_directory: Path,
        report_progress: Callable[[float], None],
    ) -> None:
        self._node_pool, self._node_count = node_pool, node_count
        self._staging_directory, self._report_progress = staging_directory, report_progress
        self._pipeline_depth = _MAX_CONCURRENT_BATCHES if node_pool.is_resident else 1
        self._pending_batches: deque[_PendingBatch] = deque()

    def run(self, jobs: Sequence[Job]) -> Iterator[JobOutcome]:
        """Yield the outcomes of `jobs`. Once a cell has failed, its unstarted jobs are skipped.

        Raises:
            NodeLostError: A node was lost. The logs of the unfinished blocks are discarded.
        """
        self._preambles = {job.cell.index: job.cell.preamble for job in jobs}
        queue = JobQueue(jobs)
        planned_batches = deque(split_into_batches(jobs, self._node_count, self._pipeline_depth))
        try:
            while planned_batches or self._pending_batches:
                if planned_batches and self._has_capacity_for(planned_batches[0]):
                    if batch_jobs := queue.pop_batch(len(planned_batches.popleft())):
                        self._start_batch(batch_jobs)
                    continue
                for outcome in self._advance_oldest_batch():
                    queue.record_outcome(outcome)
                    yield outcome
        finally:
            for pending in self._pending_batches:
                pending.batch.close()

    def _has_capacity_for(self, jobs: list[Job]) -> bool:
        if not self._pending_batches:
            return True
        used_bytes = sum(estimate_batch_bytes(pending.jobs) for pending in self._pending_batches)
        return (
            len(self._pending_batches) < self._pipeline_depth
            and used_bytes + estimate_batch_bytes(jobs) <= 1.25 * MEMORY_BUDGET_BYTES
        )

    def _start_batch(self, jobs: list[Job]) -> None:
        used_slots = {pending.pipeline_slot for pending in self._pending_batches}
        pipeline_slot = min(set(range(self._pipeline_depth)) - used_slots)
        pending = _PendingBatch(pipeline_slot, JobBatch(jobs, self._staging_directory), jobs, [])
        self._pending_batches.append(pending)
        self._send_requests(pending)

    def _advance_oldest_batch(self) -> Iterator[JobOutcome]:
        """Process the responses of the oldest pending batch, and send its next requests."""
        pending = self._pending_batches[0]
        payloads = self._node_pool.receive_responses(pending.message_ids)
        responses_by_job = zip(*map(wire.unpack_responses, payloads), strict=True)
        yield from pending.batch.process_responses(list(map(merge_responses, responses_by_job)))
        self._pending_batches.rotate(-1)
        if pending.batch.requests:
            self._send_requests(pending)
        else:
            self._pending_batches.pop()
        self._report_progress(self._compute_progress())

    def _compute_progress(self) -> float:
        """Return the work done in the unfinished blocks, in federations."""
        return sum(
            request.block.federation_count
            * (request.round_number - 1)
            / (self._preambles[request.cell_index].rounds + 1)
            for pending in self._pending_batches
            for request in pending.batch.requests
        )

    def _send_requests(self, pending: _PendingBatch) -> None:
        requests, node_count = pending.batch.requests, self._node_count
        client_counts = [self._preambles[request.cell_index].clients for request in requests]
        payloads = []
        for slot in range(node_count):
            shards = [get_client_shard(count, slot, node_count) for count in client_counts]
            payloads.append(wire.pack_requests(requests, shards))
        pending.message_ids[:] = self._node_pool.send_requests(payloads, pending.pipeline_slot)
