"""A plan: a study resolved into its cells, with the base directory of its relative paths."""

import os
import re
import sysconfig
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError

from fedgap.client.sources.dataset import store
from fedgap.experiments import examples
from fedgap.experiments.planning import plugins
from fedgap.experiments.planning.references import add_reference_cells
from fedgap.experiments.planning.resolve import resolve_cell
from fedgap.experiments.planning.sizing import check_analysis_fits
from fedgap.experiments.planning.sweep import ClientCounter, expand_sweep
from fedgap.protocol.clock import DEFAULT_TIMEOUT_SECONDS
from fedgap.protocol.config.cell import RefusedCell, ResolvedConfig
from fedgap.protocol.config.components import Options, format_suggestion, validate_config
from fedgap.protocol.config.settings import Tables, apply_overrides, read_tables
from fedgap.protocol.config.study import Study
from fedgap.protocol.errors import BudgetError, InputError, MissingInputError
from fedgap.protocol.jit.source import compute_source_checksum
from fedgap.protocol.log.block_checksums import compute_config_hash
from fedgap.protocol.log.manifest import Manifest, check_path_encoding, compute_file_checksum

StudyLike = Study | Mapping[str, Any] | str | PathLike[str]
_PACKAGES = (
    "fedgap",
    "flwr",
    "llvmlite",
    "numba",
    "numpy",
    "pyarrow",
    "ray",
    "scikit-learn",
    "scipy",
    "torch",
)
_get_package_version = cache(metadata.version)  # loaded libraries cannot change


class Plan(Options):
    """Everything that a process needs for any role in a run. It is serialized as JSON."""

    manifest: Manifest
    study_directory: Path
    objects: dict[str, str] = {}  # the plug-ins that were given as Python objects, pickled
    device: str = "cpu"  # where torch modules run
    shared_rows: dict[str, str] = {}  # paths of this machine's shared dataset copies
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS  # before an unresponsive process is replaced

    @property
    def total_macs(self) -> float:
        """The approximate number of multiply-adds in the run."""
        return sum(cell.datasets * cell.description.dataset_work for cell in self.manifest.cells)

    def check_device(self) -> None:
        """Raise `InputError` if this machine lacks `device`."""
        if self.device != "cpu":
            from fedgap.client.models.torch.device import resolve_device

            resolve_device(self.device)

    def prepare_process(self) -> None:
        """Make the plug-ins and shared datasets available in this process.

        Raises:
            InputError: fedgap's source differs from the one that made the plan.
        """
        if compute_source_checksum() != self.manifest.versions["source"]:
            raise InputError(
                "fedgap's source has changed since Python loaded it. Restart Python, and run again."
            )
        store.register_directories(self.shared_rows)
        plugins.make_importable(
            [cell.study for cell in self.manifest.cells], self.study_directory, self.objects
        )


def make_plan(
    study_source: StudyLike,
    settings: Mapping[str, Any] | None = None,
    device: str = "cpu",
    to_run: bool = False,
) -> Plan:
    """Read a study, apply overrides, and resolve and validate every cell.

    Args:
        study_source: A `Study`, a mapping of its tables, a file's path or an example's name.
        settings: Overrides by dotted key.
        device: The torch device for modules.
        to_run: Whether to fail at the first cell at which the analysis would exceed this
            machine's memory.

    Raises:
        InputError: The study or `device` is invalid.
        BudgetError: No cell has a sufficient bit budget.
    """
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", device):
        raise InputError(f"--device: should be cpu, cuda, cuda:N or mps, not {device!r}.")
    name, study_directory, tables = _locate_study(study_source)
    check_path_encoding(study_directory / name)
    study = validate_config(Study, apply_overrides(tables, settings or {}), "")
    tables, sweep = study.model_dump(exclude_unset=True, exclude={"sweep"}), study.sweep
    swept_keys = {key.strip() for entry in sweep for key in entry.split(",")}
    for key in (settings or {}).keys() & swept_keys:
        raise InputError(f"{key} is swept, so setting it does nothing. Set sweep.{key} to a list.")
    if late_rounds := [
        round_number
        for round_number in study.checkpoints or ()
        if round_number > study.rounds and not sweep
    ]:
        raise InputError(
            f"checkpoints: round {late_rounds[0]} comes after the last, {study.rounds}."
        )

    store.clear_datasets()
    cells: list[ResolvedConfig] = []
    refused: list[RefusedCell] = []
    points = expand_sweep(study.sweep)
    client_counter, analysis_bytes = ClientCounter(points, study.clients), 0.0
    for index, (point, changes) in enumerate(points):
        cell_study = validate_config(Study, apply_overrides(tables, changes), "")
        plugins.make_importable([cell_study], study_directory, {})
        try:
            cells.append(resolve_cell(cell_study, study_directory, index, point))
            client_counter.add_cell(changes, cells[-1].preamble.clients)
            if to_run and not cell_study.replicates.precision:  # which may stop long before its cap
                analysis_bytes = check_analysis_fits(cells[-1:], analysis_bytes)
        except BudgetError as error:
            refused.append(RefusedCell(index=index, settings=point, reason=str(error)))
    if not cells:
        raise BudgetError(refused[0].reason)
    if study.references:
        cells = add_reference_cells(cells, study_directory, len(cells) + len(refused))

    inputs = {name: checksum for cell in cells for name, checksum in cell.population.inputs.items()}
    studies = [cell.study for cell in cells]
    inputs |= {
        f"plug-in {name}": compute_file_checksum(path)
        for name, path in plugins.find_source_files(studies).items()
    }
    versions = {package: _get_package_version(package) for package in _PACKAGES}
    versions |= {"python": sysconfig.get_python_version(), "source": compute_source_checksum()}
    if device != "cpu":
        if not any("engine" in cell.description.model_details for cell in cells):
            raise InputError("--device: it is for torch modules, and this study has none. Drop it.")
        versions["device"] = device.partition(":")[0]  # rounding differs by device type
    try:
        cells = [
            cell.model_copy(update={"origin": compute_config_hash(cell, inputs, versions)})
            for cell in cells
        ]
        manifest = Manifest(
            name=name, study=study, cells=cells, refused=refused, inputs=inputs, versions=versions
        )
        # The round trip gives every process identical values, such as lists in place of tuples.
        manifest = Manifest.model_validate_json(manifest.model_dump_json())
    except PydanticSerializationError as error:
        raise InputError(
            f"A study's options must be numbers, text, lists or tables. {error}"
        ) from error
    return Plan(
        manifest=manifest,
        device=device,
        study_directory=study_directory,
        objects=plugins.serialize_objects(studies),
        shared_rows=store.get_directories(),
    )


def _locate_study(study_source: StudyLike) -> tuple[str, Path, Tables]:
    """Return the study's name, its base directory and its tables."""
    if isinstance(study_source, Study):
        return "study", Path.cwd(), study_source.model_dump(exclude_unset=True)
    if isinstance(study_source, Mapping):
        return "study", Path.cwd(), dict(study_source)
    path = Path(study_source)
    if not os.path.isfile(path) and str(study_source) in examples.list_names():  # noqa: PTH113
        return str(study_source), Path.cwd(), read_tables(examples.get_path(str(study_source)))
    if not os.path.lexists(path):
        hint = format_suggestion(str(study_source), examples.list_names())
        raise MissingInputError(f"{study_source}: no such study file or example. {hint}")
    return path.stem, path.resolve().parent, read_tables(path)
