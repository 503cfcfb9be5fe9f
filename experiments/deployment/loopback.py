"""The processes of the `flower` runtime. The main process is the server, and starts the others."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from fedgap.experiments.deployment.credentials import RoleCredentials, ensure_credentials
from fedgap.experiments.deployment.handshake import build_handshake
from fedgap.experiments.planning.plan import Plan
from fedgap.experiments.planning.sizing import check_open_files
from fedgap.experiments.runtimes import ProgressCallback
from fedgap.experiments.runtimes.local import SINGLE_THREAD_ENVIRONMENT
from fedgap.experiments.runtimes.supervision.supervisor import ProcessSupervisor
from fedgap.server.rounds import Job, JobOutcome

# By default, glibc returns the memory of every large message to the OS, and maps it again.
_MALLOC_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


class LoopbackDeployment:
    """SuperLink and `node_count` nodes on a free loopback port, until `exit_stack` is closed.

    Their credentials are stored in `staging_directory`, so they are valid only for this run.
    """

    def __init__(
        self, exit_stack: ExitStack, plan: Plan, staging_directory: Path, node_count: int
    ) -> None:
        # Without enough file descriptors, SuperLink drops every connection and reports no error.
        check_open_files(24 + 4 * node_count)
        self._plan, self._staging_directory, self._node_count = plan, staging_directory, node_count
        self._process_errors: list[Exception] = []
        environment = os.environ | SINGLE_THREAD_ENVIRONMENT | _MALLOC_ENVIRONMENT
        self._supervisor = exit_stack.enter_context(
            ProcessSupervisor(environment, plan.timeout_seconds, on_loss=self._on_process_lost)
        )
        link_process = self._supervisor.start_process(
            "SuperLink", f"{__package__}.link_server:run_link_process"
        )
        node_processes = [
            self._supervisor.start_process("a node", f"{__package__}.node_loop:run_node_process")
            for _ in range(node_count)
        ]
        ensure_credentials(credentials_directory := staging_directory / "credentials")
        link_process.send_message((credentials_directory,))

        # Import Flower only now, in parallel with the child processes.
        from fedgap.experiments.deployment.connection import LinkConnection
        from fedgap.experiments.deployment.flower_clients import LinkGrid
        from fedgap.server.flower.node_pool import NodePool

        try:
            address = link_process.receive_message()
        finally:
            self._check_processes()
        for process in node_processes:
            process.send_message((plan, address, credentials_directory))
        credentials = RoleCredentials.from_directory(credentials_directory, "server")
        connection = LinkConnection(
            address, credentials, stall_seconds=None, check_link=self._check_processes
        )
        exit_stack.enter_context(closing(connection.http))
        self._node_pool = NodePool(LinkGrid(connection), math.inf, lambda _: None, is_resident=True)

    def execute_jobs(
        self, jobs: Sequence[Job], report_progress: ProgressCallback
    ) -> Iterator[JobOutcome]:
        """Run `jobs` on the nodes and yield their outcomes.

        Raises:
            WorkerLostError: SuperLink or a node was lost.
        """
        from fedgap.server.flower.server_app import execute_jobs

        return execute_jobs(
            self._node_pool,
            build_handshake(self._plan),
            self._node_count,
            self._staging_directory,
            jobs,
            report_progress,
        )

    def _on_process_lost(self, error: Exception) -> None:
        """Record `error`, and kill SuperLink to interrupt the server's blocked request."""
        self._process_errors.append(error)
        if self._supervisor.processes:
            self._supervisor.processes[0].kill_tree()

    def _check_processes(self) -> None:
        if self._process_errors:
            raise self._process_errors[0]
