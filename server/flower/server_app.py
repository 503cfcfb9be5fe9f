"""The Flower ServerApp: the round loop, with a Grid as its transport."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedgap.server.flower.node_pool import NodeLostError, NodePool
from fedgap.server.flower.pipeline import Pipeline
from fedgap.server.retries import run_with_retries
from fedgap.server.rounds import Job, JobOutcome

_MAX_CONSECUTIVE_LOSSES = 10


def create_server_app(run_study: Callable[[NodePool, Context], None]) -> ServerApp:
    """Return a ServerApp that calls `run_study` with its node pool and its Flower context.

    `run_study` is expected to pass the pool and the study's jobs to `execute_jobs`.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        config = context.run_config
        node_pool = NodePool(
            grid,
            timeout_seconds=float(config["patience"]),
            log_message=partial(print, file=sys.stderr, flush=True),
            is_resident="resident" in config,
        )
        run_study(node_pool, context)

    return app


def execute_jobs(
    node_pool: NodePool,
    handshake: Mapping[str, Any],
    node_count: int,
    staging_directory: Path,
    jobs: Sequence[Job],
    report_progress: Callable[[float], None],
) -> Iterator[JobOutcome]:
    """Run `jobs` on Flower nodes and yield their outcomes. A block that loses a node restarts.

    Args:
        node_pool: The connected nodes.
        handshake: The values that each node must share with the server.
        node_count: The number of nodes among which the clients are partitioned.
        staging_directory: The directory in which block directories are created.
        jobs: The jobs to run.
        report_progress: Called after each round trip with the work done in unfinished blocks,
            in federations.

    Raises:
        StoppedError: Nodes stayed missing past the pool's timeout, or were lost repeatedly.
    """

    def run_attempt(unfinished_jobs: Sequence[Job]) -> Iterator[JobOutcome]:
        node_pool.wait_for_nodes(handshake, node_count)
        return Pipeline(node_pool, node_count, staging_directory, report_progress).run(
            unfinished_jobs
        )

    return run_with_retries(
        run_attempt, jobs, NodeLostError, _MAX_CONSECUTIVE_LOSSES, node_pool.log_message
    )
