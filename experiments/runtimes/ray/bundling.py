"""Builds the bundle for Ray nodes: the plan, its data files, its plug-ins and fedgap's source.

Ray's `runtime_env` cannot replace this, because docs/deployment.md promises that the copies are removed
within seconds of a run's end. On Ray 2.61, the files of a `working_dir` were still in the node's
cache 60 s after the job had ended, with mode 644. Ray also limits such a package to 512 MiB.
"""

import os
import sys
from pathlib import Path
from typing import Any

from fedgap.experiments.planning import plugins
from fedgap.experiments.planning.plan import Plan
from fedgap.experiments.runtimes.local import SINGLE_THREAD_ENVIRONMENT
from fedgap.experiments.runtimes.ray.bootstrap import JobBundle
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.memory_tables import is_memory_table
from fedgap.protocol.config.objects import is_installed
from fedgap.protocol.errors import InputError
from fedgap.protocol.jit import source


def create_local_bundle(plan: Plan) -> JobBundle:
    """Return the bundle for a private cluster, whose workers see this process's files."""
    sys_path = [str(Path(entry).absolute()) for entry in sys.path]
    return JobBundle(
        plan.model_dump_json(), plan.timeout_seconds, {"HOME": str(Path.home())}, sys_path
    )


def create_remote_bundle(plan: Plan) -> JobBundle:
    """Return the bundle for nodes with no shared file system. Plug-ins go in the study directory.

    Raises:
        InputError: A relative data path leads above the root directory.
    """
    cells, study_directory = plan.manifest.cells, plan.study_directory
    remote_directory = study_directory.relative_to("/")
    user_files = {
        str(remote_directory / name): path
        for name, path in plugins.find_source_files(cell.study for cell in cells).items()
        if not is_installed(str(path))
    }
    file_cells = [cell for cell in cells if cell.study.data.source != "dataset"]
    for name in {name for cell in file_cells for name in cell.population.inputs}:
        if is_memory_table(name):  # An in-memory table is serialized in the plan.
            continue
        remote_path = remote_directory / _to_relative_path(name, study_directory)
        if os.path.normpath(remote_path).startswith(".."):
            raise InputError(f"data: {name} leads above the root directory. Use an absolute path.")
        user_files[str(remote_path)] = study_directory / name
    remote_cells = [_rewrite_data_paths(cell, study_directory) for cell in cells]
    manifest = plan.manifest.model_copy(update={"cells": remote_cells})
    remote_plan = plan.model_copy(update={"manifest": manifest, "shared_rows": {}})
    return JobBundle(
        remote_plan.model_dump_json(),
        plan.timeout_seconds,
        SINGLE_THREAD_ENVIRONMENT,
        source_files=source.read_source_files(),
        user_files=user_files,
    )


def _to_relative_path(path: str, study_directory: Path) -> str:
    """Return `path` relative to `study_directory`, so that it is valid in any copy of the tree."""
    return "../" * len(study_directory.parents) + path.lstrip("/") if path.startswith("/") else path


def _rewrite_data_paths(cell: ResolvedConfig, study_directory: Path) -> ResolvedConfig:
    """Return `cell` with relative paths for its data files, their directories and their globs."""
    input_paths = list(map(Path, cell.population.inputs))

    def rewrite_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: rewrite_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [rewrite_value(item) for item in value]
        if (
            isinstance(value, str)
            and value.startswith("/")
            and any(Path(value) in (path, path.parent) or path.match(value) for path in input_paths)
        ):
            return _to_relative_path(value, study_directory)
        return value

    fields = cell.model_dump()
    fields["study"]["data"] = rewrite_value(fields["study"]["data"])
    return ResolvedConfig.model_validate(fields)
