"""Format the study as commented TOML, and as a summary. Text from the user's table is escaped."""

import textwrap
from typing import Any

from fedgap.client.sources.file.data_warnings import format_list
from fedgap.experiments.init.roles import ColumnRoles
from fedgap.experiments.init.tuning import TuningResult
from fedgap.protocol.tables.formats import escape_toml_controls, format_toml

_LINE_WIDTH = 100
_BITS_PER_PARAMETER, _MIN_MESSAGE_BITS = (4, 32)
_KEY_COMMENTS = {
    "clients": "in one federation; any others stand for new clients",
    "# clients": "leaves one out in turn, as a new client",
    "references": "also run: each client alone, all rows in one place, and no bit budget",
    "datasets": "draws of the training rows",
    "samples": "rows that each client trains on",
    "# samples": "rows that each client trains on; half of its rows if not set",
    "steps": "full-batch steps a round",
    "lr": "stable for every client, with this model and these features",
    "clip": "the greatest norm of a gradient",
}


def format_study(roles: ColumnRoles, tuning: TuningResult) -> str:
    """Return the text of the study file. A key that starts with # is a suggestion."""
    selected, references = tuning.selected, ["none", "pooled", "float32"]
    uses_all_clients = tuning.table.clients and tuning.client_count == tuning.population_size
    clients = (
        {"# clients": tuning.population_size - 1 or None}
        if uses_all_clients
        else {"clients": tuning.client_count}
    )
    samples = {"samples": tuning.samples} if tuning.samples else {"# samples": 20}
    optimizer_settings = {
        key: getattr(selected.optimizer_config, key)
        for key in ("steps", "lr", "weight_decay", "clip")
    }
    meets_min_bits = _BITS_PER_PARAMETER * tuning.parameter_count >= _MIN_MESSAGE_BITS
    budget, bits = (
        ("bits_per_parameter", _BITS_PER_PARAMETER)
        if meets_min_bits
        else ("bits", _MIN_MESSAGE_BITS)
    )
    tables: dict[str, dict[str, Any]] = {
        "": {"seed": 0, **clients, "rounds": selected.rounds, "references": references},
        "replicates": {"datasets": tuning.dataset_count},
        "data": {"source": "file", **roles.settings, **samples},
        "model": {"kind": selected.kind, **selected.model_options},
        "client": {"algorithm": "sgd", **optimizer_settings},
        "server": {"algorithm": "fedavg"},
        "uplink": {budget: bits},
        "downlink": {budget: bits},
    }
    exclusions = [
        f"Left out: {format_toml(names)[1:-1]} ({reason})."
        for reason, names in roles.excluded_columns.items()
    ]
    comments = (
        _KEY_COMMENTS
        | roles.comments
        | {"features": "\n".join(exclusions), "kind": _format_trial_risks(tuning)}
    )
    lines = _wrap_paragraphs(
        [f"{_format_size(tuning)} Check what was guessed.", *tuning.table.warnings], "# ", "# "
    )
    for name, settings in tables.items():
        lines += ["", f"[{name}]"] if name else []
        for key, value in settings.items():
            if value is not None:
                lines += _format_setting(key, value, comments.get(key, ""))
    sweep = f'# "uplink.{budget}" = [{bits // 2}, {bits}, {2 * bits}]'
    return "\n".join([*lines, "", "# [sweep]  # to compare several budgets", sweep, ""])


def format_summary(roles: ColumnRoles, tuning: TuningResult) -> str:
    """Return what was inferred, excluded and selected, in a few lines for a table of any width."""
    selected, lines = tuning.selected, [_format_size(tuning)]
    for key, comment in roles.comments.items():
        value = f"{tuning.population_size} files" if key == "path" else roles.settings[key]
        value = (
            [f"{column}: {codes}" for column, codes in value.items()]
            if isinstance(value, dict)
            else value
        )
        value_text = format_list(value) if isinstance(value, list) else value
        lines.append(f"{key} = {value_text} ({comment}).")
    lines.append(f"Features: {format_list(roles.options.features or [])}.")
    lines += [
        f"Left out: {format_list(names)} ({reason})."
        for reason, names in roles.excluded_columns.items()
    ]
    lines.append(
        f"Model: {selected.kind}, with rounds = {selected.rounds}, "
        f"steps = {selected.optimizer_config.steps} and "
        f"weight_decay = {selected.optimizer_config.weight_decay:g}. {_format_trial_risks(tuning)}"
    )
    lines += [f"Note: {note}" for note in tuning.table.warnings]
    return "\n".join(_wrap_paragraphs(lines, "", "  "))


def _format_size(tuning: TuningResult) -> str:
    return f"A first study of {len(tuning.table.features):,} rows and {tuning.population_size:,} clients."


def _format_trial_risks(tuning: TuningResult) -> str:
    unit = tuning.table.target.loss_unit
    risks = ", ".join(
        f"{candidate.kind} {candidate.risk * unit:.4g}" for candidate in tuning.candidates
    )
    return f"Held-out risk in short trials: {risks}." if risks else ""


def _format_setting(key: str, value: Any, comment: str) -> list[str]:
    """Return the lines of one setting.

    A long list has one line per item. A comment that does not fit inline precedes the setting.
    """
    assignment, comment_lines = (
        f"{key} = {format_toml(value)}",
        _wrap_paragraphs(comment.splitlines(), "# ", "# "),
    )
    if len(assignment) > _LINE_WIDTH and isinstance(value, list):
        return [*comment_lines, f"{key} = [", *(f"    {format_toml(item)}," for item in value), "]"]
    if (
        len(comment_lines) == 1
        and len(inline := f"{assignment:26}  {comment_lines[0]}") <= _LINE_WIDTH
    ):
        return [inline]
    return [*comment_lines, assignment]


def _wrap_paragraphs(
    paragraphs: list[str], initial_indent: str, subsequent_indent: str
) -> list[str]:
    wrapper = textwrap.TextWrapper(
        _LINE_WIDTH, initial_indent, subsequent_indent, break_on_hyphens=False
    )
    return [line for text in paragraphs for line in wrapper.wrap(escape_toml_controls(text))]
