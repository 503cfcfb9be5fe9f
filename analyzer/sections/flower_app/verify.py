"""Verification of an app's run directory: checksums, message order and budgets."""

from fedgap.analyzer.io.verification import format_verification_summary
from fedgap.analyzer.sections.flower_app.log_reader import AppRun
from fedgap.protocol.errors import DamageError
from fedgap.protocol.log.app_log import AppLogEntry, to_messages


def verify_app_run(run: AppRun) -> str:
    """Verify every message of `run`, and return a summary of what was checked.

    Raises:
        DamageError: A message is out of order, over budget or corrupt. The error names its file.
    """
    pending: dict[int, tuple[int, int]] = {}  # the round and the client, by message
    sent_count = 0
    for part, entry, payload in run.read_messages():
        if entry.direction == "down":
            sent_count, pending[entry.message] = sent_count + 1, (entry.round, entry.client)
            is_in_order = entry.message == sent_count
        else:
            is_in_order = pending.pop(entry.message, None) == (entry.round, entry.client)
        if fault := _find_fault(run, entry, payload) if is_in_order else "is out of order":
            raise DamageError(
                f"{part}: round {entry.round}, {entry.direction}link: client {entry.name}'s "
                f"message {entry.message} {fault}."
            )
    pending_note = f" {len(pending):,} of the server's have no reply." if pending else ""
    return (
        format_verification_summary(
            f"{len(run.part_paths):,} parts", len(run.entries), run.describe_oversized_metadata()
        )
        + pending_note
    )


def _find_fault(run: AppRun, entry: AppLogEntry, payload: bytes | None) -> str | None:
    budget = run.manifest.get_link(entry.direction).compute_uniform_budget(entry.parameters)
    if budget is not None and entry.bits > budget:
        return f"is over its budget: it has {entry.bits:,} bits, not {budget:,}"
    if payload is not None and 8 * len(payload) != entry.bits:
        return "holds other than the bits that it declares"
    if payload is not None and to_messages(entry, payload).fingerprints[0] != entry.fingerprint:
        return "does not match its fingerprint"
    return None
