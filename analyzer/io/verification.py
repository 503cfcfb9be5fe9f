"""Verifies a run directory: checksums, round order, schedule and budgets."""

from itertools import product, zip_longest
from pathlib import Path

import numpy as np

from fedgap.analyzer.io.logs import RunLog
from fedgap.protocol.arrays import Indices
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.errors import BudgetError, DamageError, wrap_parse_errors
from fedgap.protocol.log import block_checksums, block_tables
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.channel import Addresses, check_addresses, check_lengths, get_bit_limits
from fedgap.protocol.rounds.ledger import Ledger
from fedgap.protocol.rounds.messages import Messages
from fedgap.protocol.rounds.schedule import Schedule
from fedgap.protocol.rounds.transcripts import TranscriptDigests


def verify_run(run: RunLog) -> str:
    """Verify every block of `run`, and return a summary of what was checked.

    Raises:
        DamageError: A file or message is missing, corrupt or inconsistent. The message names it.
    """
    block_count = message_count = missing_count = 0
    for cell_log in run.cells:
        if cell_log.missing_blocks and cell_log.cell.index not in run.manifest.failures:
            if run.manifest.finished:
                raise DamageError(f"The block {cell_log.missing_blocks[0]} is missing.")
            missing_count += len(cell_log.missing_blocks)
        for block, block_directory in cell_log.blocks.items():
            block_checksums.verify_checksums(block_directory, cell_log.full_config, block)
            # No later check parses these files.
            for name in (block_checksums.RISKS_FILE, block_checksums.MODELS_FILE):
                block_tables.read_table(block_directory / name)
            with wrap_parse_errors(block_directory):
                message_count += _check_messages(cell_log.full_config, block, block_directory)
            block_count += 1
    status = f" The run is unfinished: {missing_count:,} blocks remain." if missing_count else ""
    return format_verification_summary(f"{block_count:,} blocks", message_count) + status


def format_verification_summary(files: str, message_count: int, uncapped: str = "") -> str:
    """Return the summary for a run directory that passed verification.

    Args:
        files: What was checked, such as "3 blocks".
        message_count: The number of messages.
        uncapped: A sentence on what a Flower app sent outside its budget, if anything.
    """
    overhead_clause = f". Their arrays fit the budget, but the messages do not. {uncapped}"
    ending = overhead_clause if uncapped else " and within budget."
    return f"{files} are intact. Their {message_count:,} messages are in order{ending}"


def _check_messages(cell: ResolvedConfig, block: Block, block_directory: Path) -> int:
    """Check a block's messages against its schedule, reports and ledger. Return their number."""
    preamble, path = cell.preamble, block_directory / block_checksums.MESSAGES_FILE
    ledger, message_count, scored_clients = Ledger(preamble), 0, preamble.get_scored_clients()
    transcripts = TranscriptDigests(scored_clients, block.federation_count)
    schedule = Schedule(preamble, block)
    bit_limits = {
        direction: get_bit_limits(channel)
        for direction in block_tables.DIRECTIONS
        if (channel := preamble.get_channel_config(direction))
    }
    expected_batches = (
        (round_number, direction)
        for round_number, direction in product(range(1, preamble.rounds + 1), bit_limits)
        if direction == "down" or len(schedule.get_participants(round_number))
    )
    for expected, logged in zip_longest(expected_batches, block_tables.read_messages(path, block)):
        if expected is None or logged is None or expected != logged[:2]:
            round_number, direction = expected or logged[:2]
            raise DamageError(
                f"{path}: round {round_number}'s {direction}link is missing or out of order."
            )
        if logged.direction == "up":
            addresses = schedule.get_addresses(schedule.get_participants(logged.round_number))
        elif logged.messages.is_broadcast and not preamble.to_participants:
            addresses = Messages.get_broadcast_addresses(block.federation_count)
        else:
            addresses = schedule.get_addresses(schedule.get_recipients(logged.round_number))
        location = f"{path}: round {logged.round_number}, {logged.direction}link"
        _check_message_batch(addresses, bit_limits[logged.direction], block, logged, location)
        ledger.record_messages(*logged[:3])
        transcripts.record_messages(logged.messages, logged.fingerprints)
        message_count += len(logged.messages)

    reported = block_tables.read_client_table(block_directory / block_checksums.REPORTS_FILE, block)
    for client_index, federation in np.argwhere(reported["transcript"] != transcripts.digests)[:1]:
        dataset, run = block.dataset_indices[federation], block.run_indices[federation]
        raise DamageError(
            f"{path}: dataset {dataset}, run {run}: the transcript digest differs from the one that "
            f"client {scored_clients[client_index]} reported."
        )
    if np.any(
        reported.get(block_tables.UNSCORED_TRANSCRIPT_COLUMN, 0) != transcripts.unscored_digests
    ):
        raise DamageError(
            f"{path}: the transcript digest of the clients that are not scored differs from the "
            "reported one."
        )
    ledger_path = block_directory / block_checksums.LEDGER_FILE
    if not np.array_equal(block_tables.read_table(ledger_path)["bits"], ledger.bits.reshape(-1)):
        raise DamageError(f"{ledger_path}: the bit counts differ from those of the messages.")
    return message_count


def _check_message_batch(
    addresses: Addresses,
    bit_limits: Indices,
    block: Block,
    logged: block_tables.LoggedMessages,
    location: str,
) -> None:
    messages = logged.messages
    check_addresses(addresses, messages, location)
    try:
        check_lengths(bit_limits, messages, location)
    except BudgetError as error:
        raise DamageError(str(error)) from error
    if not logged.has_payload.any():
        return
    is_corrupt = logged.has_payload & (messages.fingerprints != logged.fingerprints)
    for index in np.flatnonzero(is_corrupt)[:1]:
        dataset = block.dataset_indices[messages.federations[index]]
        raise DamageError(
            f"{location}: a payload of dataset {dataset} does not match its fingerprint."
        )
