"""`fedgap init`: write a first study for a user's table."""

import itertools
import os
import tomllib
from os import PathLike
from pathlib import Path
from typing import Any

from fedgap.protocol.config.components import format_suggestion, validate_config
from fedgap.protocol.config.memory_tables import is_memory_table
from fedgap.protocol.config.study import Study
from fedgap.protocol.errors import InputError
from fedgap.protocol.paths import check_local_path

MODEL_KINDS = ("linear", "logistic", "mlp", "mean")


def init(
    files: Any,
    out: str | PathLike[str] | None = None,
    *,
    clients: int | None = None,
    model: str | None = None,
    quiet: bool = False,
    **data: Any,
) -> Path:
    """Write a commented study that runs. An existing file is never overwritten.

    Args:
        files: One table, or a list with one per client. A table is a file, a data frame or an
            array.
        out: The path of the study. By default, an unused name in the working directory.
        clients: The number of clients in one federation.
        model: "linear", "logistic", "mlp" or "mean". By default, it is chosen by short trials.
        quiet: Whether to suppress the printed summary of the choices.
        **data: Keys of [data], such as `target`, `client_column` and `columns`. Missing keys are
            inferred, and marked as such in the study.

    Returns:
        The path of the study.

    Raises:
        InputError: If an argument or the table is invalid, or `out` exists or cannot be written.
    """
    from fedgap.client.sources.file.options import FileOptions
    from fedgap.client.sources.file.paths import locate_inputs
    from fedgap.experiments.init.formatting import format_study, format_summary
    from fedgap.experiments.init.roles import ColumnRoles
    from fedgap.experiments.init.tuning import tune_study
    from fedgap.experiments.planning.resolve import resolve_cell

    check_local_path(out)
    if model is not None and model not in MODEL_KINDS:
        raise InputError(f"--model: init has no {model!r}. {format_suggestion(model, MODEL_KINDS)}")
    path_setting = validate_config(FileOptions, {"path": files}, "data").path
    paths = [file.path for file in locate_inputs(path_setting, Path())]
    path = _find_unused_path(paths) if out is None else Path(out)
    if os.path.lexists(path):
        raise InputError(f"{path} exists already. Choose another --out.")
    study_directory = path.parent.resolve()
    if not study_directory.is_dir():
        raise InputError(f"--out: there is no directory {path.parent}.")
    relative_paths = [
        str(table_path)
        if is_memory_table(str(table_path))
        else os.path.relpath(table_path.parent.resolve() / table_path.name, study_directory)
        for table_path in paths
    ]
    path_list = relative_paths if len(paths) > 1 else relative_paths[0]
    relative_setting = (
        dict(zip(path_setting, relative_paths, strict=True))
        if isinstance(path_setting, dict)
        else path_list
    )
    data = {key: value for key, value in data.items() if value is not None}
    samples = data.pop("samples", None)
    roles = ColumnRoles({"path": relative_setting} | data, study_directory, model)
    tuning = tune_study(roles, study_directory, model, clients, samples)
    text = format_study(roles, tuning)
    try:
        content = text.encode()
        resolve_cell(validate_config(Study, tomllib.loads(text), ""), study_directory, 0, {})
        with path.open("xb") as file:
            file.write(content)
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"Cannot write {path}: {error}") from error
    if not quiet:
        print(format_summary(roles, tuning))
    return path


def _find_unused_path(paths: list[Path]) -> Path:
    """Return an unused path in the working directory, named after the file or common directory."""
    common_path = Path(os.path.commonpath([path.resolve() for path in paths]))
    stem = (paths[0].stem if len(paths) == 1 else common_path.name) or "study"
    stem = "study" if is_memory_table(str(paths[0])) else stem
    names = (
        Path(f"{stem}-{number}.toml" if number > 1 else f"{stem}.toml")
        for number in itertools.count(1)
    )
    return next(name for name in names if not os.path.lexists(name))
