"""Run variants of one study on the same data draws, each in its own run directory.

A search uses only the first datasets. Its choice is then evaluated on later, fresh datasets, which
avoids selection bias.
"""

import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.sections.base import AnalysisContext
from fedgap.analyzer.sections.privacy import get_release_warning
from fedgap.experiments.execution.run import print_rows_warning, run_plan
from fedgap.experiments.planning.plan import StudyLike, make_plan
from fedgap.experiments.runtimes import Runtime, validate_runtime_options
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.study import LinkTable
from fedgap.protocol.errors import BudgetError, InputError
from fedgap.protocol.log.manifest import MANIFEST_FILE, Manifest
from fedgap.protocol.paths import check_local_path

SEARCH_FRACTION, MIN_DATASETS = 1 / 4, 4  # of the study's datasets; the minimum for an interval


class StudyVariant(NamedTuple):
    """The name of a variant's directory, and its overrides of the study."""

    name: str
    settings: Mapping[str, Any]


class VariantFailure(NamedTuple):
    """Why a variant has no results: in full, and as the label in a table's row."""

    reason: str
    label: str


class VariantRunner:
    """Runs variants, resuming any whose run directories exist."""

    def __init__(
        self,
        study: StudyLike,
        settings: Mapping[str, Any],
        out: str | PathLike[str] | None,
        runtime: str | Runtime,
        workers: int | None,
        quiet: bool,
        device: str,
    ) -> None:
        check_local_path(out)
        validate_runtime_options(runtime, workers)
        settings = {**settings, "references": []}
        manifest = make_plan(study, settings, device).manifest
        if manifest.study.sweep:
            raise InputError("sweep: a budget is for one study. Add --set 'sweep={}' to drop it.")
        self.name, self.cell = manifest.name, manifest.cells[0]
        if not self.cell.preamble.uplink or self.cell.preamble.layout.choices:
            payload = "exact votes" if self.cell.preamble.uplink else "nothing"
            raise InputError(f"This study's clients send {payload}, so there is no budget to find.")
        self.fresh_dataset_count = max(manifest.study.replicates.datasets, MIN_DATASETS)
        min_search_count = max(math.ceil(self.fresh_dataset_count * SEARCH_FRACTION), MIN_DATASETS)
        block_size = min(self.cell.block, min_search_count)
        self.search_dataset_count = math.ceil(min_search_count / block_size) * block_size
        self._study, self._runtime, self._workers, self._device = study, runtime, workers, device
        self._settings = {
            **settings,
            "checkpoints": None,
            "replicates.block": block_size,
            "replicates.precision": None,
            "log.payloads": manifest.study.log.payloads or 0,
        }
        self._output_directory = Path("runs", f"{self.name}-budget") if out is None else Path(out)
        try:
            self._output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot use {self._output_directory} for the runs: {error.strerror}."
            ) from error
        if (self._output_directory / MANIFEST_FILE).exists():
            raise InputError(
                f"{self._output_directory} is the directory of one run. Choose another --out."
            )
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        print_rows_warning(self._console, self._output_directory, manifest)

    def run_variant(
        self, variant: StudyVariant, fresh: bool = False
    ) -> AnalysisContext | VariantFailure:
        """Return the context of `variant` on the search or `fresh` datasets, or why it failed."""
        run_directory, stop = (
            self._output_directory / variant.name,
            self.search_dataset_count + fresh * self.fresh_dataset_count,
        )
        existing_replicates = (
            Manifest.read(run_directory).study.replicates
            if (run_directory / MANIFEST_FILE).exists()
            else None
        )
        datasets = {
            "replicates.datasets": max(
                stop, existing_replicates.datasets if existing_replicates else 0
            )
        }
        try:
            plan = make_plan(
                self._study, self._settings | datasets | dict(variant.settings), self._device
            )
        except BudgetError as error:
            return VariantFailure(str(error), "too few bits")
        self._console.print(f"{'Confirming' if fresh else 'Trying'} {variant.name}")
        run_plan(
            plan, run_directory, self._runtime, self._workers, self._console, warn_about_rows=False
        )
        manifest = Manifest.read(run_directory)
        log = CellLog(
            run_directory,
            manifest.cells[0],
            dataset_range=range(fresh * self.search_dataset_count, stop),
        )
        if log.missing_blocks:
            return VariantFailure(manifest.failures[0], "diverged or failed")
        return AnalysisContext(log)


def describe_epsilon(cell: ResolvedConfig) -> str:
    """Return sentences to append to an answer, on the ε of a search's `cell`; "" if it has none."""
    privacy = cell.preamble.privacy
    if not privacy or privacy.epsilon is None:
        return ""
    return f" Privacy is held fixed at ε = {privacy.epsilon:.3g} and δ = {privacy.delta:g}. " + (
        get_release_warning(cell) or "ε covers one federation's model, and not this search."
    )


def build_link_settings(table: LinkTable, bits: int | None) -> dict[str, Any]:
    """Return the settings of the link `table` with a budget of `bits`. None means float32."""
    if bits is None:
        return {}
    other_settings = table.model_dump(exclude_unset=True, exclude={"bits", "bits_per_parameter"})
    return other_settings | {"bits": bits} | ({"codec": "auto"} if table.codec == "float32" else {})


def format_link_lines(
    section: str, table: LinkTable, bits: int | None, parameter_count: int
) -> list[str]:
    """Return the settings that `build_link_settings` changes, as lines of TOML."""
    if bits is None:
        return [f"[{section}]", 'codec = "float32"']
    rate = f"{bits / parameter_count:.3g} bits a parameter"
    codec = ['codec = "auto"'] * (table.codec == "float32")
    return [f"[{section}]", *codec, f"bits = {bits}  # {rate}"]
