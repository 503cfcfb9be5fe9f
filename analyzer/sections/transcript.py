"""One federation's transcript and its cell's ledger, as terminal tables."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.report.document import DocumentBlock, ReportTable
from fedgap.analyzer.report.formatting import format_settings
from fedgap.analyzer.sections.base import AnalysisContext
from fedgap.analyzer.sections.ledger import LedgerSection
from fedgap.protocol.arrays import Array
from fedgap.protocol.errors import InputError
from fedgap.protocol.log import block_checksums
from fedgap.protocol.log.block_tables import DIRECTIONS, LoggedMessages, read_messages
from fedgap.protocol.rounds.messages import BROADCAST

_MAX_PAYLOAD_BYTES, _MAX_MESSAGE_ROWS = 16, 24


class MessageRow(NamedTuple):
    """A transcript line. The field names are its headers, and an empty column is omitted."""

    round: str
    kind: str
    direction: str
    client: str
    bits: str
    beside: str
    probability: str
    payload: str


def describe_transcript(
    log: CellLog, dataset: int, run: int, client: int | None
) -> Iterator[DocumentBlock]:
    """Yield the messages of one federation, and then the cell's bits by round and by client.

    Args:
        log: The cell's logs.
        dataset: The federation's dataset index.
        run: Its run index.
        client: Show only this client's messages and the broadcasts.

    Raises:
        InputError: That federation is not logged.
    """
    cell = log.full_config
    block = next((block for block in log.blocks if block.start <= dataset < block.stop), None)
    if block is None or not 0 <= run < block.runs:
        raise InputError(f"Dataset {dataset}, run {run} is not in the logs of cell {cell.index}.")
    if cell.preamble.uplink is None:
        yield f"The reference {cell.preamble.server!r} sends no messages, so it has no transcript."
        return
    block_checksums.verify_checksums(
        log.blocks[block], cell, block, (block_checksums.MESSAGES_FILE,)
    )
    batches = []
    for logged in read_messages(log.blocks[block] / block_checksums.MESSAGES_FILE, block):
        messages = logged.messages
        is_selected = messages.federations == (dataset - block.start) * block.runs + run
        if client is not None:
            is_selected &= np.isin(messages.clients, (client, BROADCAST))
        batches.append(
            [
                _build_message_row(log, logged, index)
                for index in np.flatnonzero(is_selected).tolist()
            ]
        )
    title = ", ".join(
        filter(
            None, [f"Transcript of dataset {dataset}, run {run}", format_settings(cell.settings)]
        )
    )
    names = [*log.cell.client_names, *["all others"] * bool(cell.preamble.scored)]
    yield from build_transcript_tables(
        title, batches, names, log.ledger.bits[None] / log.federation_count
    )
    yield LedgerSection.from_context(AnalysisContext(log)).build_table()


def build_transcript_tables(
    title: str, batches: Iterable[Sequence[MessageRow]], names: Sequence[str], bits: Array
) -> Iterator[ReportTable]:
    """Yield a table of messages, and tables of the bits by round and by client.

    Args:
        title: The first table's title.
        batches: The messages of each round and direction. A long batch is truncated.
        names: [client] Row labels.
        bits: [part, direction, round, client] A Flower app has a second part, for metadata bits.
    """
    rows: list[Sequence[str]] = []
    for batch in batches:
        omitted_count = len(batch) - _MAX_MESSAGE_ROWS
        rows += (
            batch
            if omitted_count < 2
            else [*batch[:_MAX_MESSAGE_ROWS], [f"and {omitted_count:,} more: use --client"]]
        )
    yield ReportTable(title, MessageRow._fields, rows, terminal_rows=len(rows))
    headers = [header for direction in DIRECTIONS for header in (direction, "beside")[: len(bits)]]
    columns = np.concatenate([*bits.swapaxes(0, 1)])  # [header, round, client]
    rounds = [str(round_index + 1) for round_index in range(bits.shape[2])]
    by_round, by_client = (
        [
            [label, *(f"{total:,.0f}" for total in row)]
            for label, row in zip(labels, sums.T, strict=True)
        ]
        for labels, sums in ((rounds, columns.sum(axis=2)), (names, columns.sum(axis=1)))
    )
    title_suffix = ", all clients" * (len(names) > 1)
    yield ReportTable(
        f"Bits by round{title_suffix}", ["round", *headers], by_round, (), len(rounds)
    )
    headers = ["client", *headers]
    yield ReportTable(
        "Bits by client, all rounds", headers, by_client, truncation_hint="in analyze --json"
    )


def format_payload(payload: bytes | None, fingerprint: int) -> str:
    """Return a payload's first bytes in hexadecimal, or its fingerprint if it was not stored."""
    if payload is None:
        return f"not kept; fingerprint {fingerprint:016x}"
    return payload[:_MAX_PAYLOAD_BYTES].hex() + "…" * (len(payload) > _MAX_PAYLOAD_BYTES)


def _build_message_row(log: CellLog, logged: LoggedMessages, index: int) -> MessageRow:
    messages, has_payload = logged.messages, logged.has_payload[index]
    payload = messages.payloads[messages.offsets[index] : messages.offsets[index + 1]].tobytes()
    bits, sender = int(messages.bits[index]), messages.clients[index]
    payload_text = format_payload(payload if has_payload else None, logged.fingerprints[index])
    if has_payload and log.cell.preamble.layout.choices:
        payload_text = f"model {int.from_bytes(payload) >> -bits % 8}"
    name = "all" if sender == BROADCAST else log.full_config.client_names[sender]
    probability = "" if messages.probabilities is None else f"{messages.probabilities[index]:.4g}"
    return MessageRow(
        str(logged.round_number),
        "",
        logged.direction,
        name,
        f"{bits:,}",
        "",
        probability,
        payload_text,
    )
