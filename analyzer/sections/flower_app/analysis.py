"""Analysis of an app's run directory: the sections of a study that one federation supports."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from fedgap.analyzer.analysis import RunResult
from fedgap.analyzer.io.logs import resolve_analysis_table
from fedgap.analyzer.sections.base import CellResult
from fedgap.analyzer.sections.flower_app.ledger import build_app_ledger
from fedgap.analyzer.sections.flower_app.log_reader import AppRun
from fedgap.analyzer.sections.flower_app.losses import MetricNames
from fedgap.analyzer.sections.flower_app.risks import estimate_risks
from fedgap.analyzer.sections.flower_app.trend import analyze_trend
from fedgap.analyzer.sections.system import SystemSection, SystemSummary
from fedgap.protocol.log.app_log import INEXACT_PREFIX, describe_inexact_tensors
from fedgap.protocol.tensor_payloads.node_names import describe_duplicates, format_names

_DESCRIPTION = (
    "This is a Flower app. Risks are the losses that its clients report, in their own unit."
)


def analyze_app(run: AppRun, settings: Mapping[str, Any] | None) -> RunResult:
    """Analyze an app's log.

    Args:
        run: The opened run directory.
        settings: Names of the app's metrics, as in {"analysis.held_out_loss": "val_loss"}.

    Raises:
        InputError: A setting is unknown or invalid.
    """
    manifest, facts = (
        run.manifest,
        SystemSummary(len(run.client_names), run.round_count, run.parameter_count),
    )
    replies = [entry for entry in run.entries if entry.direction == "up" and entry.status == "ok"]
    evaluation_keys = {
        key for reply in replies if reply.action == "evaluate" for key in reply.numbers
    }
    metric_names = resolve_analysis_table(MetricNames, {}, settings).resolve_defaults(
        evaluation_keys
    )
    sections = [
        analyze_trend(run, replies, metric_names),
        estimate_risks(run, replies, metric_names),
        SystemSection(facts, 1, [_DESCRIPTION], notes=list(_iter_notes(run))),
        build_app_ledger(run, run.entries),
    ]
    cell = CellResult(0, {}, "logged", manifest.digest, 1, sections)
    return RunResult(manifest.name, [cell], app=manifest.app)


def _iter_notes(run: AppRun) -> Iterator[str]:
    """Yield notes on failed messages, duplicate client names and data outside the budget."""
    status_counts = Counter(entry.status for entry in run.entries if entry.direction == "up")
    resent_label = "Messages sent again, and paid for again, because a node lost its state"
    counts = {
        "Replies that were errors": status_counts["error"],
        resent_label: status_counts["lost state"],
        "Messages with no reply": len(run.entries) - 2 * status_counts.total(),
    }
    yield from (f"{label}: {count:,}." for label, count in counts.items() if count)
    if duplicates := run.node_names.duplicates:
        yield describe_duplicates(duplicates)
    reused = {name for name, nodes in run.node_names.last_replies.items() if len(nodes) > 1}
    if restarted := reused - duplicates:
        yield (
            "Nodes that ran one after another with the same partition-id count as one client that "
            f"restarted: partition-id {format_names(restarted)}."
        )
    yield from filter(None, [run.describe_oversized_metadata()])
    if inexact := {
        key: entry.round for entry in run.entries for key in entry.numbers if INEXACT_PREFIX in key
    }:
        text = describe_inexact_tensors(key.removeprefix(INEXACT_PREFIX) for key in inexact)
        yield f"{text} That last happened in round {max(inexact.values())}."
