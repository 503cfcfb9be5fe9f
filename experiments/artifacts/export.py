"""`fedgap export`: writes a run's tables, figures and one of its models as files."""

import io
import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedgap.analyzer.analysis import RunResult
from fedgap.analyzer.report import paper
from fedgap.analyzer.report.document import ReportTable, TableEntry
from fedgap.analyzer.report.sheets import format_csv
from fedgap.analyzer.result import Analysis
from fedgap.analyzer.sections.flower_app.log_reader import is_app_directory
from fedgap.client.sources.scaling import MIN_ROW_COUNT
from fedgap.experiments.artifacts import export_notes
from fedgap.experiments.artifacts.coefficients import Coefficient
from fedgap.experiments.artifacts.export_directory import write_export
from fedgap.experiments.artifacts.model import LoggedModel
from fedgap.experiments.artifacts.open_run import OpenRun
from fedgap.experiments.planning.plan import StudyLike
from fedgap.protocol.errors import InputError
from fedgap.protocol.log.manifest import Manifest
from fedgap.protocol.paths import check_local_path

COLUMN_WIDTH_INCHES = 3.25  # one column of a two-column paper
_COEFFICIENT_TABLE = "tables/coefficients.tex"


def export(
    folder: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    width: float = COLUMN_WIDTH_INCHES,
    client: str | int = "",
    dataset: int | None = None,
    run: int = 0,
    cell: int | str | None = None,
    predict: Any = None,
    study: StudyLike | None = None,
) -> list[Path]:
    """Export a run, replacing any earlier export in the same directory.

    Args:
        folder: The run directory.
        out: The output directory. The default is export/ in the run directory.
        width: The figures' width in inches, from 2 to 12.
        client: With `dataset`, `run` and `cell`, selects the model, as in `OpenRun.model`.
        dataset: See `client`.
        run: See `client`.
        cell: See `client`.
        predict: A file or data frame whose rows the model predicts.
        study: The user's study, which is required to build a custom module.

    Returns:
        The paths of the written files.

    Raises:
        InputError: An argument is invalid, or the export would replace a file of the user's.
    """
    if not 2 <= width <= 12:
        raise InputError(f"--width: should be from 2 to 12 inches, not {width:g}.")
    check_local_path(out)
    model, files = None, dict[str, bytes]()
    if predict is not None or not is_app_directory(folder):
        model = OpenRun(folder, study).model(client, dataset, run, cell)
    if model and predict is not None:
        if client == "" and model.is_personal:
            raise InputError(
                "--predict: each client has a model of its own. Say whose with --client NAME, and "
                "give only that client's rows."
            )
        files["predictions.csv"] = _render_predictions(model, predict)

    analysis = Analysis.from_directory(folder)
    manifest = analysis.run.manifest if analysis.run else None
    has_privacy = bool(manifest and any(logged.preamble.privacy for logged in manifest.cells))
    notes, warnings = [], [*export_notes.list_result_warnings(analysis.result, has_privacy)]
    for name, content in paper.render_files(analysis.document, width):
        files[name] = _append_comments(content, warnings) if name.endswith(".tex") else content
    if model and manifest:
        model_files, model_warnings = _export_model(model, manifest, analysis.result, has_privacy)
        files, warnings = model_files | files, model_warnings + warnings
        notes.append(export_notes.describe_model(model))
        if model.random_constants and study is None:
            warnings.append(
                f"model.pt lacks frozen tensors that the module drew at random, such as "
                f"{model.random_constants[0]!r}, and gives other outputs without them. Add --study."
            )
        if client == "" and model.is_personal:
            warnings.append(
                f"Each client has its own model, and the exported one is that of "
                f"{model.identity.client!r}. Select another with --client NAME."
            )
    if notes or warnings:
        files["export-notes.txt"] = "".join(f"{line}\n" for line in notes + warnings).encode()

    directory = Path(folder, "export") if out is None else Path(out)
    write_export(directory, files, Path(predict) if isinstance(predict, str | PathLike) else None)
    for warning in warnings:
        logging.getLogger("fedgap").warning(warning)
    return [directory / name for name in files]


def _export_model(
    model: LoggedModel, manifest: Manifest, result: RunResult, has_privacy: bool
) -> tuple[dict[str, bytes], list[str]]:
    """Return the model's files and warnings. `has_privacy` is true if any cell has [privacy]."""
    import torch

    if model.columns and (names := model.columns.find_unsupported_columns(manifest.format)):
        return {}, [
            f"The model's files are omitted: the constants of {', '.join(map(repr, names))} may "
            f"come from under {MIN_ROW_COUNT} rows, and would disclose their values. Run the study "
            f"again with this version of fedgap, on a table of {MIN_ROW_COUNT} rows or more."
        ]
    cell = next(cell for cell in manifest.cells if cell.index == model.identity.cell)
    guarantee = export_notes.get_guarantee(model, cell)
    torch.save(model.state_dict(), content := io.BytesIO())
    files = {"model.pt": content.getvalue()}
    if model.columns:
        client = model.identity.client if model.is_personal else None
        metadata = {"client": client, "privacy": guarantee}
        files["model.json"] = json.dumps(metadata | model.columns.to_json(), indent=1).encode()
    if model.is_linear:
        files |= _render_coefficient_files(model)
    warnings = [export_notes.describe_guarantee(guarantee, [*files])] if has_privacy else []
    if model.is_linear:
        comments = [*warnings, *export_notes.list_result_warnings(result, has_privacy=False)]
        files[_COEFFICIENT_TABLE] = _append_comments(files[_COEFFICIENT_TABLE], comments)
    return files, warnings


def _append_comments(latex: bytes, comments: Sequence[str]) -> bytes:
    """Append `comments` to a LaTeX table, which is often copied without export-notes.txt."""
    text = "".join(f"% {comment}\n" for comment in comments)
    return latex + text.replace("ε", "epsilon").replace("δ", "delta").encode()


def _render_coefficient_files(model: LoggedModel) -> Iterator[tuple[str, bytes]]:
    """Yield coefficients.csv, and a LaTeX table of each coefficient's mean and 95% range.

    With an ε, that table has the single model's coefficients instead.
    """
    assert model.columns
    coefficients, is_classifier = model.coefficients(), bool(model.columns.classes)
    is_private = model.columns.is_private
    headers = [*Coefficient._fields, *["odds_ratio"] * is_classifier]
    with np.errstate(over="ignore"):
        rows = [
            [*term, *[float(np.exp(term.coefficient))] * is_classifier] for term in coefficients
        ]
    rows = [[value if value == value else None for value in row] for row in rows]
    yield "coefficients.csv", _format_csv(model, headers, rows)
    entries: list[list[TableEntry]] = [
        [
            term.column + f": {term.category} against {term.against}" * bool(term.category),
            term.output,
            f"{term.coefficient if is_private else term.mean:.3g}",
            None if math.isnan(term.low) else f"{term.low:.3g} to {term.high:.3g}",
        ]
        for term in coefficients
    ]
    owner_suffix = f" of client {model.identity.client}" * model.is_personal
    titles = [
        "term",
        "log-odds of" if is_classifier else "target",
        ("coefficient" if is_private else "mean") + owner_suffix,
        "95% of the replicates",
    ]
    table = ReportTable(f"Coefficients{owner_suffix}", titles, entries)
    yield _COEFFICIENT_TABLE, paper.format_latex_table(table).encode()


def _render_predictions(model: LoggedModel, rows: Any) -> bytes:
    """Return predictions.csv: each row's zero-based index, and its probabilities or targets."""
    if not (columns := model.columns):
        raise InputError(
            "--predict: this model was not trained on a table. In Python, give its features to "
            "fedgap.open(DIR).model().predict."
        )
    predictions = model.predict(rows)
    names = [f"probability of {name}" for name in columns.classes or ()] or columns.targets
    lines = enumerate(predictions.reshape(len(predictions), -1).tolist())
    return _format_csv(model, ["row", *names], ([row, *numbers] for row, numbers in lines))


def _format_csv(model: LoggedModel, headers: list[str], rows: Iterable[list[Any]]) -> bytes:
    """Format a CSV file, with a final `client` column if `model` is personal."""
    if not model.is_personal:
        return format_csv(headers, rows)
    return format_csv([*headers, "client"], ([*row, model.identity.client] for row in rows))
