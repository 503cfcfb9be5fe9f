"""Reads a run directory. Every file's checksum is verified before its contents are used."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fedgap.analyzer.io.client_sample import restrict_to_scored_clients
from fedgap.protocol.arrays import Array, Floats, Indices, Mask
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.components import Options, validate_config
from fedgap.protocol.config.settings import apply_overrides
from fedgap.protocol.config.study import AnalysisTable
from fedgap.protocol.errors import InputError
from fedgap.protocol.log import block_checksums, block_tables
from fedgap.protocol.log.manifest import Manifest, get_block_directory
from fedgap.protocol.log.row_tables import Columns, RowScoreKey
from fedgap.protocol.rounds.blocks import Block, compute_chunk_boundaries
from fedgap.protocol.rounds.ledger import Ledger
from fedgap.protocol.rounds.messages import RiskKey


def resolve_analysis_table[Table: Options](
    table_type: type[Table], stored_keys: Mapping[str, Any], settings: Mapping[str, Any] | None
) -> Table:
    """Return the stored [analysis] table with `settings` applied.

    Raises:
        InputError: A key of `settings` is outside [analysis], or a value is invalid.
    """
    for key in settings or ():
        if not key.startswith("analysis."):
            raise InputError(f"{key}: only analysis.KEY can change once a study has been run.")
    return validate_config(
        table_type,
        apply_overrides({"analysis": stored_keys}, settings or {})["analysis"],
        "analysis",
    )


class EvaluationGroups(NamedTuple):
    """The evaluation groups of one size. Within a group, every model is evaluated on every dataset."""

    dataset_indices: Indices  # [group, dataset] Indices into `CellLog.datasets`.
    risks: Array  # [client, group, training dataset, run, evaluation dataset]


class RowScores(NamedTuple):
    """The scores of one model kind on one member's rows, [dataset, row].

    Losses and errors are means over a dataset's runs. Margins are from its first run.
    """

    dataset_indices: Indices  # [dataset] Indices into `CellLog.datasets`.
    trained: Mask
    loss: Floats
    margin: Floats
    wrong: Array

    def get_metric(self, metric: str) -> Array:
        return self.loss if metric == "loss" else self.wrong


@dataclass(frozen=True)
class RowMetadata:
    """Metadata of one member's scored rows. The fields are log columns; see docs/logs.md."""

    member: int
    row: Indices
    unit: Indices
    label: Indices
    constant_loss: Floats
    constant_wrong: Mask

    @cached_property
    def unit_count(self) -> int:
        """The number of independent units: rows, or row groups."""
        return len(np.unique(self.unit))

    def get_constant_scores(self, metric: str) -> Array:
        return self.constant_loss if metric == "loss" else self.constant_wrong


class CellLog:
    """The finished blocks of one cell. Dataset axes follow `datasets`, the logged datasets.

    `full_config` is the configuration that ran, and `cell` is its restriction to the scored clients. They
    differ only if those are a sample. Messages use the client indices of `full_config`, and everything
    else those of `cell`.

    Args:
        run_directory: The directory that has the manifest.
        cell: The configuration that ran.
        is_test_set: Read the rows of the fixed test set instead of the clients' rows.
        dataset_range: Include only the blocks that start at these datasets.
    """

    def __init__(
        self,
        run_directory: Path,
        cell: ResolvedConfig,
        is_test_set: bool = False,
        dataset_range: range | None = None,
    ) -> None:
        self.full_config, self.cell = cell, restrict_to_scored_clients(cell)
        self.is_test_set = is_test_set
        self._run_directory, self._dataset_range = run_directory, dataset_range
        # Whether only some of the members are scored.
        self.is_client_sample = bool(cell.preamble.scored) and not cell.draws_clients
        selected_blocks = [
            block
            for block in cell.list_blocks()
            if dataset_range is None or block.start in dataset_range
        ]
        directories = {
            block: get_block_directory(run_directory, cell.index, block)
            for block in selected_blocks
        }
        self.blocks = {
            block: directory for block, directory in directories.items() if directory.is_dir()
        }
        self.missing_blocks = [
            directory for block, directory in directories.items() if block not in self.blocks
        ]
        self.federation_count = sum(block.federation_count for block in self.blocks)

    def iter_verified_files(self, name: str) -> Iterator[tuple[Block, Path]]:
        """Yield each block with the path of its file `name`. Raise `DamageError` on a wrong checksum."""
        for block, directory in self.blocks.items():
            block_checksums.verify_checksums(directory, self.full_config, block, (name,))
            yield block, directory / name

    @cached_property
    def datasets(self) -> Indices:
        """[dataset] The index of each logged dataset in the study."""
        return np.concatenate([np.arange(block.start, block.stop) for block in self.blocks])

    @cached_property
    def sampled_client_ids(self) -> Indices:
        """[client, dataset] The participating members, including those that were not scored."""
        return np.hstack(
            [self.full_config.preamble.get_population_indices(block) for block in self.blocks]
        )

    @cached_property
    def dataset_clusters(self) -> Indices | None:
        """[dataset] Labels of the datasets that share a preamble; None if all are independent."""
        if not (size := self.cell.preamble.shared_by):
            return None
        return np.concatenate(
            [block.get_evaluation_groups(size)[0][:: block.runs] for block in self.blocks]
        )

    @cached_property
    def reports(self) -> dict[str, Array]:
        """The clients' reports by column, [client, dataset, run] or [client, dataset, run, value]."""
        parts = [
            block_tables.read_client_table(path, block)
            for block, path in self.iter_verified_files(block_checksums.REPORTS_FILE)
        ]
        columns = {
            name: self._concatenate_blocks([part[name] for part in parts]) for name in parts[0]
        }
        return columns | {"member": self._renumber_members(columns["member"])}

    def read_models(self, block: Block) -> dict[str, Array]:
        """Return one block's model columns, each [client, dataset, run, parameter].

        "model" is the final model, and "centre" its value before any noise. On a table, "scaling" has the
        statistics that standardized the dataset.
        """
        block_checksums.verify_checksums(
            self.blocks[block], self.full_config, block, (block_checksums.MODELS_FILE,)
        )
        columns = block_tables.read_client_table(
            self.blocks[block] / block_checksums.MODELS_FILE, block
        )
        shape = (self.cell.preamble.clients, block.dataset_count, block.runs)
        return {
            name: np.broadcast_to(self._concatenate_blocks([values]), (*shape, values.shape[-1]))
            for name, values in columns.items()
        }

    @cached_property
    def risks(self) -> dict[RiskKey, list[EvaluationGroups]]:
        """The risk matrices, by round, sample and metric."""
        client_count = self.cell.preamble.clients
        parts = [
            block_tables.read_risks(path, block, client_count)
            for block, path in self.iter_verified_files(block_checksums.RISKS_FILE)
        ]
        return {
            key: self._split_into_groups(
                np.concatenate([part.pop(key) for part in parts], axis=1), key.round
            )
            for key in list(parts[0])
        }

    @cached_property
    def test_set(self) -> CellLog | None:
        """A view of these logs on the rows of the fixed test set; None if there is none."""
        if not self.cell.population.test_rows:
            return None
        return CellLog(self._run_directory, self.full_config, True, self._dataset_range)

    @cached_property
    def row_scores(self) -> dict[RowScoreKey, dict[int, RowScores]]:
        """The row scores, by key and member. It is empty if no rows were scored."""
        if not self.cell.scored_rows:
            return {}
        parts: dict[RowScoreKey, dict[int, list[tuple[Indices, Columns]]]] = {}
        for _, path in self.iter_verified_files(block_checksums.SCORES_FILE):
            for key, member, datasets, scores in block_tables.read_scores(
                path, self.full_config.scored_rows or ()
            ):
                member = int(self._renumber_members(member))
                if (rows := self._get_row_slice(member)).start < rows.stop:
                    part = datasets, {name: values[:, rows] for name, values in scores.items()}
                    parts.setdefault(key, {}).setdefault(member, []).append(part)
        return {
            key: {
                member: self._merge_row_scores(member_parts.pop(member))
                for member in sorted(member_parts)
            }
            for key, member_parts in parts.items()
        }

    @cached_property
    def row_metadata(self) -> dict[int, RowMetadata]:
        """The row metadata of each scored member."""
        metadata: dict[int, RowMetadata] = {}
        for _, path in self.iter_verified_files(block_checksums.ROWS_FILE):
            table = block_tables.read_table(path)
            members, *columns = (table[field.name].to_numpy() for field in fields(RowMetadata))
            members = self._renumber_members(members)
            unique_members, starts = np.unique(members, return_index=True)
            for member, start in zip(unique_members.tolist(), starts.tolist(), strict=True):
                rows = self._get_row_slice(member)
                metadata[member] = RowMetadata(
                    member, *(column[start:][rows] for column in columns)
                )
            if len(metadata) == len(self.cell.population.names):
                break
        return dict(sorted(metadata.items()))

    @cached_property
    def ledger(self) -> Ledger:
        """The totals over all logged federations."""
        total = Ledger(self.full_config.preamble)
        for _, path in self.iter_verified_files(block_checksums.LEDGER_FILE):
            table = block_tables.read_table(path, ["messages", "bits"])
            total.messages += table["messages"].to_numpy().reshape(total.messages.shape)
            total.bits += table["bits"].to_numpy().reshape(total.bits.shape)
        return total

    def compute_bits_per_client(self, rounds: int | None = None) -> Array:
        """Return [direction (up, down)] the mean bits per client in the first `rounds` (default: all)."""
        total_bits: Array = self.ledger.bits[:, :rounds].sum(axis=(1, 2))
        return total_bits / self.federation_count / self.full_config.preamble.clients

    @cached_property
    def digest(self) -> str:
        """SHA-256 over the clients' transcript digests, ordered by dataset, run and client.

        A baseline without messages uses the fingerprints of its final models instead.
        """
        column = self.reports["transcript" if self.cell.preamble.uplink else "model_fingerprint"]
        if block_tables.UNSCORED_TRANSCRIPT_COLUMN in self.reports:
            column = np.concatenate(
                [column, self.reports[block_tables.UNSCORED_TRANSCRIPT_COLUMN][:1]]
            )
        return hashlib.sha256(np.moveaxis(column, 0, -1).astype("<u8").tobytes()).hexdigest()

    def _renumber_members(self, members: Any) -> Any:
        """Convert member indices of `full_config` to those of `cell`."""
        return np.searchsorted(self._scored_clients, members) if self.is_client_sample else members

    @cached_property
    def _scored_clients(self) -> Indices:
        return self.full_config.preamble.get_scored_clients()

    def _get_row_slice(self, member: int) -> slice:
        """Return this view's range within the scored rows of `member`. Test rows come last."""
        scored_count, test_counts = (
            (self.cell.scored_rows or ())[member],
            self.cell.population.test_rows,
        )
        client_row_count = scored_count - (test_counts[member] if test_counts else 0)
        return (
            slice(client_row_count, scored_count)
            if self.is_test_set
            else slice(0, client_row_count)
        )

    def _merge_row_scores(self, parts: list[tuple[Indices, Columns]]) -> RowScores:
        all_datasets = np.concatenate([datasets for datasets, _ in parts])
        datasets, starts, run_counts = np.unique(
            all_datasets, return_index=True, return_counts=True
        )
        scores = {
            key: np.concatenate([columns[key] for _, columns in parts]) for key in parts[0][1]
        }
        if run_counts.max() > 1:
            scores = {
                key: np.add.reduceat(values, starts, dtype=np.float32)
                / run_counts[:, None].astype(np.float32)
                if key in ("loss", "wrong")
                else values[starts]
                for key, values in scores.items()
            }
        return RowScores(self.datasets.searchsorted(np.asarray(datasets)), **scores)

    def _concatenate_blocks(self, parts: list[Array]) -> Array:
        values = np.concatenate(parts, axis=1)
        return values.reshape(len(values), -1, self.cell.study.replicates.runs, *values.shape[2:])

    def _split_into_groups(self, values: Array, round_number: int) -> list[EvaluationGroups]:
        max_size, runs = self.cell.checkpoints[round_number], self.cell.study.replicates.runs
        group_sizes = np.concatenate(
            [
                np.diff(compute_chunk_boundaries(block.start, block.stop, max_size))
                for block in self.blocks
            ]
        )
        groups = []
        for size in np.unique(group_sizes):
            dataset_indices = np.flatnonzero(np.repeat(group_sizes == size, group_sizes)).reshape(
                -1, size
            )
            risks = values.compress(np.repeat(group_sizes == size, group_sizes**2 * runs), axis=1)
            groups.append(
                EvaluationGroups(dataset_indices, risks.reshape(len(values), -1, size, runs, size))
            )
        return groups


@dataclass(frozen=True)
class RunLog:
    """A study's run directory. Opening it imports and unpickles nothing that it names."""

    directory: Path
    manifest: Manifest
    cells: list[CellLog]

    @classmethod
    def open(
        cls, directory: str | PathLike[str], settings: Mapping[str, Any] | None = None
    ) -> Self:
        """Read the manifest of `directory`. Blocks are read on demand.

        Args:
            directory: The run directory.
            settings: Overrides of `analysis.*` keys. They are not stored.

        Raises:
            InputError: `directory` is not a run directory, or `settings` are invalid.
            DamageError: The manifest is corrupt.
        """
        run_directory = Path(directory)
        manifest = Manifest.read(run_directory)
        stored_keys = manifest.study.analysis.model_dump(by_alias=True)
        analysis = resolve_analysis_table(AnalysisTable, stored_keys, settings)
        cells = []
        for cell in manifest.cells:
            analysis.check_clients(cell.preamble.clients)
            study = cell.study.model_copy(update={"analysis": analysis})
            cells.append(CellLog(run_directory, cell.model_copy(update={"study": study})))
        return cls(run_directory, manifest, cells)

    def get_cell_log(self, index: int | None = None) -> CellLog:
        """Return the logs of cell `index`, by default the first cell that has any.

        Raises:
            InputError: That cell has no finished block.
        """
        logs_by_index = {log.cell.index: log for log in self.cells if log.blocks}
        if not logs_by_index:
            raise InputError(f"{self.directory} has no finished block yet.")
        if index is not None and index not in logs_by_index:
            raise InputError(
                f"Cell {index} has no logs. Expected one of: {', '.join(map(str, logs_by_index))}."
            )
        return logs_by_index[min(logs_by_index) if index is None else index]
