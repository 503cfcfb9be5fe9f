"""Estimates of a cell's compute, memory and disk use, and its block and group sizes.

The sizes depend only on the study, never on the machine, the worker count or `datasets`.
"""

import bisect
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import numpy as np
import psutil

from fedgap.client.runner.client_components import ClientComponents
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.preamble import Preamble
from fedgap.protocol.config.study import Study
from fedgap.protocol.errors import InputError
from fedgap.protocol.rounds.blocks import Block
from fedgap.server.aggregators import Aggregator, is_anonymous

MAX_BLOCK_BYTES = 6e9
MAX_BLOCK_COUNT = 1_000_000  # per run, since each block is a directory
_TARGET_BLOCK_BYTES = 128e6
_TARGET_BLOCK_MACS = 1.2e10  # multiply-adds: a fraction of a second
_MAX_BLOCK_SIZE, _MAX_GROUP_SIZE = 256, 32
_RESULT_BYTES = 40_000  # of memory, for one client's results in one cell
_MIN_SCORED_ROWS = 16  # per client, for any number of clients
_PREFERRED_MIN_SIZE = 8  # of blocks and groups, if memory allows; small groups widen intervals


@dataclass(frozen=True)
class DatasetCost:
    """The cost of one dataset with all its runs."""

    training: float  # multiply-adds
    scoring: float  # multiply-adds to score its models on one dataset
    messaging: float  # the time to code and log its messages, in multiply-adds
    memory: float  # bytes

    @classmethod
    def from_study(
        cls,
        study: Study,
        preamble: Preamble,
        components: ClientComponents,
        aggregator: Aggregator,
        one_model: bool,
    ) -> Self:
        samples, runs = np.array(preamble.samples), study.replicates.runs
        mean_samples, scored = samples.mean(), len(preamble.get_scored_clients())
        # The numbers of clients that train in a round, and whose data is loaded at once.
        training_clients = preamble.participants if preamble.uses_sparse_client_state else scored
        if preamble.server == "pooled":
            samples, training_clients = (
                np.array([round(mean_samples * preamble.clients)]),
                preamble.clients,
            )
        loaded_clients = max(training_clients, scored)
        epochs = np.average(components.algorithm.estimate_epochs(samples), 0, samples)
        macs_per_epoch = float(runs * mean_samples * components.model.forward_macs)
        spec = components.source.spec  # only flat features are copied for each dataset
        memory = (
            loaded_clients
            * mean_samples
            * (spec.feature_count * spec.is_flat + spec.target_count + 2)
            * 32
        )
        memory += runs * _estimate_state_bytes(preamble, components, aggregator, one_model)
        messaging = runs * preamble.rounds * training_clients * (300 * preamble.dimension + 3e4)
        return cls(
            3 * epochs * preamble.rounds * training_clients * macs_per_epoch,
            scored * macs_per_epoch,
            messaging,
            memory,
        )

    def choose_sizes(self, study: Study) -> tuple[int, int]:
        """Return the numbers of datasets in a block and in a cross-evaluation group."""
        replicates = study.replicates
        affordable_group_size = max(1e7 * replicates.runs, self.training / 16) / max(
            self.scoring, 1
        )
        group = replicates.compared or _round_to_power_of_two(
            affordable_group_size, _PREFERRED_MIN_SIZE, _MAX_GROUP_SIZE
        )
        target_size = min(
            _TARGET_BLOCK_BYTES / self.memory, _TARGET_BLOCK_MACS / max(self.training, 1)
        )
        min_block_size = _round_to_power_of_two(
            8 * _TARGET_BLOCK_BYTES / self.memory, 2, _PREFERRED_MIN_SIZE
        )
        block = _round_to_power_of_two(target_size, min_block_size, _MAX_BLOCK_SIZE)
        block = replicates.block or (
            max(block // group, 1) * group if replicates.compared else block
        )
        if (required_bytes := min(block + 1, replicates.datasets) * self.memory) > MAX_BLOCK_BYTES:
            raise InputError(
                f"A block of {min(block, replicates.datasets)} datasets would need about "
                f"{required_bytes / 1e9:,.1f} GB, past the limit of "
                f"{MAX_BLOCK_BYTES / 1e9:.0f} GB. Use fewer clients, parameters, data.samples or "
                "replicates.runs."
            )
        return block, min(group, block)


def _estimate_state_bytes(
    preamble: Preamble, components: ClientComponents, aggregator: Aggregator, one_model: bool
) -> float:
    """Estimate the memory of one federation's models and messages, on clients and server."""
    uplink, downlink, scored = (
        preamble.uplink,
        preamble.downlink,
        len(preamble.get_scored_clients()),
    )
    width = max(preamble.dimension, preamble.model_size)
    client_bytes = 32 * width + 3000
    for link in filter(None, (uplink, downlink)):  # a message may be wider than float32
        client_bytes += max(max(link.lengths) - 32 * preamble.dimension, 0)
    if not (uplink and downlink and preamble.uses_sparse_client_state):
        return scored * client_bytes
    resident_clients = max(
        preamble.participants, scored / 2 * (preamble.to_participants or not one_model)
    )
    has_equal_copies = preamble.to_participants or len(set(downlink.budgets)) == 1
    if not (has_equal_copies and is_anonymous(preamble.server, aggregator)):
        resident_clients = float(preamble.clients)
    copies = (
        uplink.error_feedback + preamble.layout.has_role("variate") + components.algorithm.adapts
    )
    copies += 2 * (preamble.to_participants and not downlink.is_lossless(preamble.dimension))
    # Of each client that has participated.
    persistent_bytes = 5 * (copies * width + preamble.layout.count_elements("personal"))
    participation_probability = (
        1 - (1 - preamble.participants / preamble.clients) ** preamble.rounds
    )
    return float(
        resident_clients * client_bytes
        + preamble.clients * (participation_probability * persistent_bytes + 100)
        + 3000 * scored
    )


def count_scored_rows(
    max_rows: int, clients: int, row_counts: Sequence[int] | None
) -> tuple[int, ...] | None:
    """Return [member] scored row counts, capped so that a federation has about `max_rows`."""
    if not row_counts or not max_rows:
        return None
    rows, allowed = np.array(row_counts), max_rows * len(row_counts) / clients
    cap = bisect.bisect_right(
        range(1, max(row_counts) + 1), allowed, key=lambda n: np.minimum(rows, n).sum()
    )
    return tuple(np.minimum(rows, max(cap, _MIN_SCORED_ROWS)).tolist())


def estimate_log_bytes(cell: ResolvedConfig, start: int, stop: int) -> float:
    """Estimate, conservatively, the disk use of federations `start` to `stop`."""
    preamble, study, scored = cell.preamble, cell.study, _count_scored_clients(cell)
    messages, bits = (
        preamble.compute_expected_traffic(count_per_recipient=False) if preamble.uplink else (0, 0)
    )
    payloads, copies = bits / 8, 1 if cell.description.one_model else scored
    models = 4 * preamble.model_size * copies * (1 + bool(study.client.noise))
    payload_stop = stop if study.log.payloads is None else min(stop, max(start, study.log.payloads))
    federation_bytes = 20 * messages + models + scored * (_estimate_risk_bytes(cell) + 150)
    blocks = math.ceil((stop - start) / (cell.block * study.replicates.runs))
    block_bytes = 30e3 + 36 * _count_logged_rows(cell) + 40 * preamble.rounds * scored
    return (
        (payload_stop - start) * payloads + (stop - start) * federation_bytes + blocks * block_bytes
    )


def estimate_results_bytes(cells: Sequence[ResolvedConfig]) -> float:
    """Estimate, conservatively, the disk use of the CSV files, figures and report."""
    total = 100e3
    for cell in cells:
        names = cell.population.names
        line_bytes = (
            100 + len(str([*cell.settings.values()])) + len("".join(names).encode()) / len(names)
        )
        # Of results.csv, and then of the per-member and per-row tables.
        line_count = (42.0 + 6 * len(cell.checkpoints)) * (_count_scored_clients(cell) + 1)
        line_count += 12 * len(names) * cell.draws_clients + 1.4 * _count_logged_rows(cell)
        total += line_bytes * line_count + 250e3
    return total


def check_block_count(cells: Sequence[ResolvedConfig]) -> None:
    """Raise `InputError` if `cells` have more than `MAX_BLOCK_COUNT` blocks, without listing them."""
    if (count := sum(math.ceil(cell.datasets / cell.block) for cell in cells)) > MAX_BLOCK_COUNT:
        raise InputError(
            f"The run would have {count:,} blocks, past the limit of {MAX_BLOCK_COUNT:,}. Raise "
            "replicates.block, or lower replicates.datasets."
        )


def check_open_files(count: int) -> None:
    """Raise `OSError` unless this process can open `count` more files or sockets."""
    with ExitStack() as files:
        for _ in range(count):
            files.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def check_analysis_fits(cells: Sequence[ResolvedConfig], other_bytes: float = 0) -> float:
    """Return the analysis's memory use in bytes, including `other_bytes` for earlier cells.

    The analysis holds two copies of every risk matrix, working copies for two clients, and each
    client's results.

    Raises:
        InputError: The total exceeds this machine's memory.
    """
    required_bytes = other_bytes + 2 * sum(
        cell.datasets
        * cell.study.replicates.runs
        * (_count_scored_clients(cell) + 2)
        * _estimate_risk_bytes(cell)
        for cell in cells
    )
    required_bytes += sum(_RESULT_BYTES * _count_scored_clients(cell) for cell in cells)
    if required_bytes > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"The analysis would need about {required_bytes / 1e9:,.0f} GB of memory"
            f"{' for the first cells alone' * bool(other_bytes)}, and this machine has "
            f"{memory / 1e9:,.0f} GB. Use fewer clients or cells, or lower replicates.datasets or "
            "replicates.compared."
        )
    return required_bytes


def _count_scored_clients(cell: ResolvedConfig) -> int:
    return len(cell.preamble.get_scored_clients())


def _count_logged_rows(cell: ResolvedConfig) -> float:
    """Return the expected number of a table's rows with logged scores."""
    fraction = 1 if cell.draws_clients else _count_scored_clients(cell) / cell.preamble.clients
    return fraction * sum(cell.scored_rows or ())


def _estimate_risk_bytes(cell: ResolvedConfig) -> int:
    """Estimate the size of one client's risks in one federation."""
    series = len(cell.description.metrics) * (1 + bool(cell.extra_sample))
    return sum(
        4 * group * series + 16 for group in cell.checkpoints.values()
    ) + _estimate_row_score_bytes(cell)


def _estimate_row_score_bytes(cell: ResolvedConfig) -> int:
    """Estimate the size of one client's row scores in one federation."""
    if not cell.scored_rows:
        return 0
    first_blocks = [
        Block(start, min(start + cell.block, cell.datasets), 1)
        for start in range(0, min(cell.datasets, 16 * cell.block), cell.block)
    ]
    rounds = [cell.preamble.rounds] if cell.draws_clients else cell.checkpoints
    fractions = [
        np.concatenate(
            [cell.get_scored_dataset_mask(block, round_number) for block in first_blocks]
        ).mean()
        for round_number in rounds
    ]
    models = sum(fractions) + bool(cell.preamble.uplink) + cell.draws_clients
    return int(models * (9 * sum(cell.scored_rows) / len(cell.scored_rows) + 30))


def _round_to_power_of_two(value: float, minimum: int, maximum: int) -> int:
    return min(max(1 << max(int(value), 1).bit_length() - 1, minimum), maximum)
