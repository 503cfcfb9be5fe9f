"""An app's transcript, for the terminal."""

from collections.abc import Iterator
from itertools import groupby

from fedgap.analyzer.report.document import DocumentBlock
from fedgap.analyzer.sections.flower_app.ledger import build_app_ledger
from fedgap.analyzer.sections.flower_app.log_reader import AppRun
from fedgap.analyzer.sections.transcript import MessageRow, build_transcript_tables, format_payload
from fedgap.protocol.errors import InputError
from fedgap.protocol.log.app_log import AppLogEntry


def describe_transcript(run: AppRun, client: str | None) -> Iterator[DocumentBlock]:
    """Yield tables of all messages, or those of `client`, then of their bits by round and client.

    Raises:
        InputError: The run has no client named `client`.
    """
    if client not in (None, *run.client_names):
        client_list = ", ".join(run.client_names)
        raise InputError(f"There is no client {client!r} in this run. It has: {client_list}.")
    rows = (
        _format_row(entry, payload)
        for _, entry, payload in run.read_messages()
        if client in (None, entry.name)
    )
    groups = (list(group) for _, group in groupby(rows, lambda row: row[:3]))
    entries = [entry for entry in run.entries if client in (None, entry.name)]
    names = run.client_names if client is None else [client]
    yield from build_transcript_tables("Transcript", groups, names, run.sum_bits(entries, names))
    yield build_app_ledger(run, entries).build_table()


def _format_row(entry: AppLogEntry, payload: bytes | None) -> MessageRow:
    payload_label = format_payload(payload, entry.fingerprint) if entry.bits else ""
    counts = f"{entry.bits:,}", f"{entry.beside_bits:,}"
    payload_label = payload_label if entry.status == "ok" else entry.status
    return MessageRow(
        str(entry.round), entry.kind, entry.direction, entry.name, *counts, "", payload_label
    )
