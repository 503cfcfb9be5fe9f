"""What the recipient of an export must know: whose model it is, what ε covers, and what is missing."""

from collections.abc import Iterator, Sequence
from typing import Any

from fedgap.analyzer.analysis import RunResult
from fedgap.analyzer.sections.privacy import build_guarantee, get_release_warning
from fedgap.experiments.artifacts.model import LoggedModel
from fedgap.protocol.config.cell import ResolvedConfig

_UNCOVERED_REPORT_WARNING = (
    "No ε covers the report's tables and figures. They are computed from the data without noise, "
    "over all replicates."
)


def describe_model(model: LoggedModel) -> str:
    """Return a sentence that identifies `model`."""
    cell, dataset, run, client = model.identity
    owner = f"the personal model of client {client!r}" if model.is_personal else "the shared model"
    return f"This export has {owner} from cell {cell}, dataset {dataset}, run {run}."


def get_guarantee(model: LoggedModel, cell: ResolvedConfig) -> dict[str, Any] | None:
    """Return the key "privacy" of model.json for `model` of `cell`, or None if it has no ε."""
    privacy = build_guarantee(cell)
    if not privacy or privacy.epsilon is None:
        return None
    reason = get_release_warning(cell)
    if model.is_personal or not privacy.covers_final_model:
        reason = reason or "ε does not cover this model, which can learn from its client's data."
    return {
        "epsilon": privacy.epsilon,
        "delta": privacy.delta,
        "covers_model": reason is None,
        "reason": reason,
    }


def describe_guarantee(guarantee: dict[str, Any] | None, model_files: Sequence[str]) -> str:
    """Return what the `guarantee` of `get_guarantee` says about `model_files`."""
    if not guarantee:
        return "No ε covers this model, which was trained without privacy noise."
    budget = f"ε = {guarantee['epsilon']:.3g} and δ = {guarantee['delta']:g}"
    if not guarantee["covers_model"]:
        return f"The federation was trained with {budget}. {guarantee['reason']}"
    return (
        f"{budget} cover, for each client, only this one model: {', '.join(model_files)}. The names "
        "of columns, categories and classes are assumed to be public. Another model from the same "
        "data adds its own ε."
    )


def list_result_warnings(result: RunResult, has_privacy: bool) -> Iterator[str]:
    """Yield the warnings that apply to every table and figure of `result`."""
    if result.finished is False:
        cells = [
            f"cell {cell.index} has {cell.federations:,} federations"
            for cell in result.cells
            if cell.status == "unfinished"
        ]
        yield (
            "The run is unfinished: blocks are missing, and the tables, figures and means over "
            f"replicates use only those that are logged{f' ({", ".join(cells)})' * bool(cells)}."
        )
    if failed := [str(cell.index) for cell in result.cells if cell.status == "failed"]:
        yield f"The tables and figures have no results for these failed cells: {', '.join(failed)}."
    if has_privacy:
        yield _UNCOVERED_REPORT_WARNING
