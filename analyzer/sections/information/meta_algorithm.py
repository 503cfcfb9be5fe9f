"""A client's meta-algorithm P(θ_k | z_0), reconstructed from the logs ([B] Lemma 2)."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fedgap.analyzer.io.logs import CellLog, RunLog
from fedgap.analyzer.sections.information.estimates import InformationTerm
from fedgap.analyzer.sections.information.table_models import compute_type_keys, has_tables
from fedgap.analyzer.sections.memorization.row_distribution import RowDistribution
from fedgap.analyzer.stats.estimate import Estimate
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.analyzer.theory.measures import NotApplicable
from fedgap.analyzer.theory.mixture import Mixture, MixtureKind
from fedgap.protocol.arrays import Array, Doubles, Indices
from fedgap.protocol.errors import InputError
from fedgap.protocol.log import block_checksums
from fedgap.protocol.log.block_tables import read_table
from fedgap.protocol.logspace import compute_logsumexp, normalize_log_weights
from fedgap.protocol.logspace import to_log_space as logarithm
from fedgap.protocol.paths import check_local_path
from fedgap.protocol.rounds.blocks import Block


class MetaAlgorithm:
    """One client's distribution of final models given all clients' data.

    Datasets are identified by their numbers in the study. Those of a finite source are pooled by
    type.
    """

    def __init__(self, log: CellLog, client: str | int) -> None:
        self._log, self.client = log, log.cell.find_client_index(client)
        self.kind, self.datasets = _get_mixture_kind(log), log.datasets

    @classmethod
    def open(
        cls, run_directory: str | PathLike[str], client: str | int = "", cell: int | None = None
    ) -> Self:
        """Open the meta-algorithm of one client of a finished run.

        Args:
            run_directory: The output directory of the run.
            client: A name or index. The default is the first client that was evaluated.
            cell: The index of a sweep's cell. The default is the first.

        Raises:
            InputError: If the run, cell or client does not exist.
        """
        check_local_path(run_directory)
        return cls(RunLog.open(run_directory).get_cell_log(cell), client)

    def given(self, dataset: int) -> Mixture:
        """Return P(θ_k | z_0): one component per distinct transcript, weighted by frequency.

        Raises:
            InputError: If `dataset` is not in the logs.
        """
        return self._build_merged_mixture(self._find_equal_datasets(dataset))

    def on_row(self, row: int, model: str = "final") -> RowDistribution:
        """Return the distribution of the model's output on `row`, as a member and a non-member.

        Args:
            row: The index in the table of one of the client's rows.
            model: "final", or "uplink" for the model that the server can reconstruct from the last
                uplink.
        """
        return RowDistribution.from_log(
            self._log, row, None if self._log.cell.draws_clients else self.client, model
        )

    def marginal(self) -> Mixture:
        """Return P(θ_k) of (55), over all logged datasets."""
        return self._build_merged_mixture(np.arange(len(self.datasets)))

    def posterior(self, model: ArrayLike) -> Doubles:
        """Return [dataset] P(z_0 | θ_k) of (54) over the logged `datasets`.

        Args:
            model: One index into a table of models, or one parameter vector.

        Raises:
            InputError: If `model` is several models, or has likelihood 0 in every logged run.
        """
        parts = []
        for dataset_indices in np.split(np.arange(len(self.datasets)), self._block_offsets[1:]):
            runs = self._build_run_mixture(dataset_indices)
            if (scores := runs.compute_log_likelihoods(model)).ndim > 1:
                raise InputError(f"model: expected one model, received shape {np.shape(model)}.")
            parts.append(compute_logsumexp(scores.reshape(len(dataset_indices), -1)))
        log_likelihoods = np.concatenate(parts)
        if self.kind == "table":
            pooled = np.bincount(self._type_indices, np.exp(log_likelihoods)) / np.bincount(
                self._type_indices
            )
            log_likelihoods = logarithm(pooled[self._type_indices])
        if np.isneginf(log_likelihoods).all():
            raise InputError("model: no logged run could have given this model.")
        return np.exp(normalize_log_weights(log_likelihoods))

    def get_points(self, dataset: int) -> list[list[int]]:
        """Return [client] the sorted points of a finite source's `dataset`, as `exact` takes them.

        Raises:
            InputError: If `dataset` or its type is not in the logs.
        """
        if not has_tables(self._log):
            raise InputError("Only a client that votes logs the type of its dataset.")
        counts = self._log.reports["type"][:, self._find_dataset_index(dataset), 0]
        return [
            np.repeat(np.arange(len(point_counts)), point_counts).tolist()
            for point_counts in counts
        ]

    def transcript_weights(self, dataset: int) -> Doubles:
        """Return [run] the weight (51) of each full transcript of `dataset`, given the schedule.

        Raises:
            NotApplicable: If the log has no message probabilities.
        """
        block, block_directory = self._find_block(self._find_dataset_index(dataset))
        block_checksums.verify_checksums(
            block_directory, self._log.full_config, block, (block_checksums.MESSAGES_FILE,)
        )
        rows = read_table(
            block_directory / block_checksums.MESSAGES_FILE, ["dataset", "run", "probability"]
        )
        if rows["probability"].null_count or not len(rows):
            raise NotApplicable("The clients and the server did not log message probabilities.")
        is_in_dataset = rows["dataset"].to_numpy() == dataset
        log_probabilities = logarithm(rows["probability"].to_numpy()[is_in_dataset])
        return np.exp(
            np.bincount(rows["run"].to_numpy()[is_in_dataset], log_probabilities, block.runs)
        )

    @cached_property
    def _type_indices(self) -> Indices:
        """[dataset] An index that is equal for datasets that are known to be equal."""
        type_keys = compute_type_keys(self._log)[1] if has_tables(self._log) else self.datasets
        return np.unique(type_keys, return_inverse=True)[1]

    @cached_property
    def _block_offsets(self) -> Indices:
        """[block] The index of its first dataset in `datasets`."""
        return np.searchsorted(self.datasets, [block.start for block in self._log.blocks])

    def _find_dataset_index(self, dataset: int) -> int:
        if dataset not in self.datasets:
            raise InputError(
                f"Dataset {dataset} is not in the logs of cell {self._log.cell.index}."
            )
        return int(np.searchsorted(self.datasets, dataset))

    def _find_block(self, dataset_index: int) -> tuple[Block, Path]:
        return list(self._log.blocks.items())[
            np.searchsorted(self._block_offsets, dataset_index, "right") - 1
        ]

    def _find_equal_datasets(self, dataset: int) -> Indices:
        return np.flatnonzero(
            self._type_indices == self._type_indices[self._find_dataset_index(dataset)]
        )

    def _read_components(self, dataset_indices: Indices) -> Array:
        """Return [dataset, run, model or parameter] the logged distributions, centers or models."""
        if self.kind == "table":
            return np.asarray(self._log.reports["law"][self.client, dataset_indices])
        parts = []
        for indices in np.split(
            dataset_indices, np.searchsorted(dataset_indices, self._block_offsets[1:])
        ):
            if len(indices):
                block, _ = self._find_block(indices[0])
                column = self._log.read_models(block)[
                    "centre" if self.kind == "gaussian" else "model"
                ]
                parts.append(column[self.client, self.datasets[indices] - block.start])
        return np.concatenate(parts)

    def _build_run_mixture(self, dataset_indices: Indices) -> Mixture:
        """Return a mixture with one component for each run."""
        components, deviation = (
            self._read_components(dataset_indices),
            _get_noise_deviation(self._log, self.client),
        )
        labels = self._log.reports["transcript"][self.client, dataset_indices].reshape(-1)
        weights = np.full(len(labels), 1 / len(labels))
        return Mixture(self.kind, weights, components.reshape(len(labels), -1), labels, deviation)

    def _build_merged_mixture(self, dataset_indices: Indices) -> Mixture:
        """Return a mixture that merges the runs with equal transcripts and components.

        Both must match, because under another preamble a transcript can give another distribution.
        """
        runs = self._build_run_mixture(dataset_indices)
        rows = np.hstack([runs.labels[:, None].view(np.uint8), runs.laws.view(np.uint8)])
        _, first_indices, counts = np.unique(
            rows.view(f"V{rows.shape[1]}")[:, 0], return_index=True, return_counts=True
        )
        order = np.lexsort((first_indices, -counts))
        indices, weights = first_indices[order], counts[order] / counts.sum()
        return Mixture(self.kind, weights, runs.laws[indices], runs.labels[indices], runs.deviation)


@dataclass(frozen=True)
class MetaAlgorithmSummary:
    """The summary of one client's meta-algorithm in the cell's JSON."""

    kind: MixtureKind
    components: float  # the mean number of distinct transcripts on one dataset
    deviation: float
    marginal: list[Estimate] | None = None  # P(θ_k), for a table's models


def summarize_meta_algorithms(log: CellLog) -> list[MetaAlgorithmSummary]:
    """Return [client] the summary of each meta-algorithm."""
    reports, kind = log.reports, _get_mixture_kind(log)
    ordered = np.sort(reports["transcript"], axis=2)
    component_counts = 1 + (ordered[..., 1:] != ordered[..., :-1]).sum(axis=2).mean(axis=1)
    results = []
    for client, component_count in enumerate(component_counts.tolist()):
        marginal = None
        if kind == "table":
            frequencies = Statistic.from_mean(
                reports["law"][client].mean(axis=1).T, log.dataset_clusters
            )
            marginal = [
                InformationTerm(frequencies[model]).to_estimate()
                for model in range(len(frequencies.value))
            ]
        results.append(
            MetaAlgorithmSummary(kind, component_count, _get_noise_deviation(log, client), marginal)
        )
    return results


def _get_noise_deviation(log: CellLog, client: int) -> float:
    return (
        float(log.reports["deviation"][client, 0, 0])
        if _get_mixture_kind(log) == "gaussian"
        else 0.0
    )


def _get_mixture_kind(log: CellLog) -> MixtureKind:
    return (
        "table" if "law" in log.reports else "gaussian" if "deviation" in log.reports else "point"
    )
