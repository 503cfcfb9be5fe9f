"""The round loop. A runtime only transports its requests and responses."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.errors import CellError
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.messages import (
    BlockFailure,
    ClientReport,
    Messages,
    RoundRequest,
    RoundResponse,
)
from fedgap.server.block_server import BlockServer
from fedgap.server.divergence import check_divergence
from fedgap.server.transforms.privacy import create_noise_source
from fedgap.server.writer import BlockWriter


class Job(NamedTuple):
    """A block to run. Only the server's process receives a job; clients receive round requests."""

    cell: ResolvedConfig
    block: Block
    noise_secret: bytes | None = None  # From the run directory, if privacy noise is secret.


class JobOutcome(NamedTuple):
    """The result of a job: its finished block directory in the staging directory, or a failure."""

    cell: int
    block: Block
    result: Path | BlockFailure


def run_round_loop(job: Job, staging_directory: Path) -> Generator[RoundRequest, Any, Path]:
    """Run one block's m + 1 exchanges: preamble → v_1, u_1 → v_2, ..., u_m → report.

    The generator yields each request, and must be sent the clients' response to it. It returns
    the finished block directory, which it creates in `staging_directory`.
    """
    cell, block, noise_secret = job
    preamble, log = cell.preamble, BlockWriter(staging_directory, cell, block)
    try:
        server = None
        if preamble.uplink:
            server = BlockServer(preamble, block, create_noise_source(cell, noise_secret))
        downlink = Messages()
        for round_number in range(1, preamble.rounds + 1):
            uplink: Messages = yield RoundRequest(cell.index, block, round_number, downlink)
            if server:
                downlink = server.process_uplink(round_number, uplink)
                log.write_messages(round_number, "up", uplink)
                log.write_messages(round_number, "down", downlink)
                if round_number in cell.checkpoints and round_number < preamble.rounds:
                    downlink = server.get_evaluation_downlink(round_number, downlink)
        report: ClientReport = yield RoundRequest(cell.index, block, preamble.rounds + 1, downlink)
        check_divergence(cell, block, report)
        return log.finalize_block(report, server.get_report_columns() if server else {})
    except BaseException:
        log.discard_block()
        raise


class JobBatch:
    """Jobs that advance in lockstep, so that they share their round trips."""

    def __init__(self, jobs: Iterable[Job], staging_directory: Path) -> None:
        self._loops = [run_round_loop(job, staging_directory) for job in jobs]
        try:
            self._pending_requests = {loop: next(loop) for loop in self._loops}
        except BaseException:
            self.close()
            raise

    @property
    def requests(self) -> list[RoundRequest]:
        """The next request of every unfinished job."""
        return list(self._pending_requests.values())

    def process_responses(self, responses: Sequence[RoundResponse]) -> Iterator[JobOutcome]:
        """Apply one response for each of `requests`, and yield the outcomes of the finished jobs."""
        pending_requests = list(self._pending_requests.items())
        for (loop, request), response in zip(pending_requests, responses, strict=True):
            result = _advance_loop(loop, response)
            if isinstance(result, RoundRequest):
                self._pending_requests[loop] = result
            else:
                del self._pending_requests[loop]
                yield JobOutcome(request.cell_index, request.block, result)

    def close(self) -> None:
        """Discard the logs of the unfinished jobs."""
        for loop in self._loops:
            loop.close()


def _advance_loop(
    loop: Generator[RoundRequest, Any, Path], response: RoundResponse
) -> RoundRequest | Path | BlockFailure:
    """Send `response` to `loop`, and return its next request, its block directory or a failure."""
    if isinstance(response, BlockFailure):
        loop.close()
        return response
    try:
        with np.errstate(over="ignore", invalid="ignore"):  # Reported as divergence instead.
            return loop.send(response)
    except StopIteration as stop:
        return Path(stop.value)
    except CellError as error:
        return BlockFailure(str(error))
