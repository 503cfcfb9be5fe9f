"""The `flower` runtime: a server, a SuperLink and node processes on a free loopback port."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache, partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from fedgap.experiments.deployment.handshake import count_used_nodes
from fedgap.experiments.deployment.loopback import LoopbackDeployment
from fedgap.experiments.planning.plan import Plan
from fedgap.experiments.runtimes import JobExecutor, ProgressCallback, WorkerLostError
from fedgap.experiments.runtimes.local import PROCESS_BYTES, limit_process_count
from fedgap.experiments.runtimes.supervision.supervisor import execute_with_retries
from fedgap.server.rounds import Job, JobOutcome

_NODE_OVERHEAD_MACS = 2e9  # What one more node adds to a round trip, in multiply-adds.


@contextmanager
def start_runtime(
    plan: Plan, staging_directory: Path, worker_count: int | None
) -> Iterator[JobExecutor]:
    """Yield an executor that runs jobs on `worker_count` nodes, which start on first use.

    If `worker_count` is None, use one node per core, limited by memory and by the plan's work.
    """
    plan.check_device()
    round_trip_count = max(cell.preamble.rounds for cell in plan.manifest.cells) + 1
    optimal_count = (plan.total_macs / round_trip_count / _NODE_OVERHEAD_MACS) ** 0.5 + 1
    node_count = worker_count or limit_process_count(
        optimal_count if plan.device == "cpu" else 1,
        2 * PROCESS_BYTES,  # Half is reserved for the node's data.
    )
    plan.prepare_process()
    # The output of a plug-in aggregator must not mix with the results.
    with threadpool_limits(1), redirect_stdout(sys.stderr), ExitStack() as exit_stack:

        @cache
        def get_deployment() -> LoopbackDeployment:
            used_count = count_used_nodes(plan, node_count)
            return LoopbackDeployment(exit_stack, plan, staging_directory, used_count)

        def run_attempt(
            jobs: Sequence[Job], report_progress: ProgressCallback
        ) -> Iterator[JobOutcome]:
            try:
                yield from get_deployment().execute_jobs(jobs, report_progress)
            except WorkerLostError:
                # The running blocks span all nodes, so every process is restarted.
                exit_stack.close()
                get_deployment.cache_clear()
                raise

        yield partial(execute_with_retries, run_attempt)
