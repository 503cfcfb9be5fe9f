"""Per-row scores of the models on their clients' rows of a table.

Each row is in the training sets of some replicates and not of the others, so these scores determine
the gap, its confidence interval and the memorization statistics.
"""

from functools import cached_property

import numpy as np

from fedgap.client.models.scores import ExampleScores
from fedgap.client.runner.client_batch import ClientBatch
from fedgap.client.sources.data import PackedDatasets
from fedgap.client.sources.pool import RowPool
from fedgap.protocol.arrays import Array, Doubles, Floats, Indices, Mask
from fedgap.protocol.log.row_tables import EXAMPLE_METADATA, MODEL_KINDS, RECORDS, SCORES, Columns
from fedgap.protocol.rounds import overflow
from fedgap.protocol.rounds.blocks import concatenate_ranges


class RowEvaluator:
    """Accumulates a client batch's records. A record is one model's scores on one member's rows."""

    def __init__(
        self, client_batch: ClientBatch, pool: RowPool, row_counts: tuple[int, ...]
    ) -> None:
        self._client_batch, self._pool = client_batch, pool
        self._replica_members = client_batch.population_indices[
            client_batch.dataset_indices
        ]  # [replica]
        # [dataset] The member on whose rows a "left-out" model is scored.
        self.absent_members = client_batch.population_indices
        if client_batch.cell.evaluation_design.draws_clients:
            self.absent_members = client_batch.cell.preamble.get_nonparticipant_indices(
                client_batch.block
            )[np.unique(client_batch.client_indices)].ravel()
        self._members = np.union1d(self._replica_members, self.absent_members)
        member_rows = [
            pool.sample_scored_rows(member, row_counts[member], client_batch.cell.study.seed)
            for member in self._members.tolist()
        ]
        self._rows = pool.pack_rows(np.concatenate(member_rows), np.array([*map(len, member_rows)]))
        self._records: list[Columns] = []
        self._scores: list[Columns] = []

    def score_models(
        self,
        round_number: int,
        model_kind: str,
        models: Floats,
        replicas: Indices,
        adaptation_data: PackedDatasets | None = None,
    ) -> Columns:
        """Score models on their members' rows, and record the scores.

        Args:
            round_number: The checkpoint.
            model_kind: One of `MODEL_KINDS`.
            models: [replica, parameter]
            replicas: Indices of the models to score.
            adaptation_data: The sets on which "left-out" models were personalized. Such a model has
                trained on no other rows of its member.

        Returns:
            The score columns, concatenated over `replicas`.
        """
        batch, rows = self._client_batch, self._rows
        members = (
            self.absent_members[batch.dataset_indices]
            if model_kind == "left-out"
            else self._replica_members
        )[replicas]
        datasets = np.searchsorted(self._members, members)
        chunk_scores = [
            batch.components.model.scores(models, *chunk)
            for chunk in batch.iter_evaluation_chunks(rows, replicas, datasets)
        ]
        loss, margin, is_misclassified = ExampleScores(
            *map(np.concatenate, zip(*chunk_scores, strict=True))
        )
        loss_units = np.repeat(batch.loss_units[replicas], rows.sizes[datasets]).astype(np.float32)
        training_masks = (
            self._build_membership_masks(adaptation_data, self.absent_members)
            if adaptation_data
            else self._training_masks
        )
        scores = {
            "trained": np.zeros(len(loss), bool)
            if model_kind == "left-out" and not adaptation_data
            else np.concatenate(
                [training_masks[dataset] for dataset in batch.dataset_indices[replicas]]
            ),
            "loss": loss * loss_units if batch.cell.description.loss == "squared" else loss,
            "margin": margin * np.sqrt(loss_units),
            "wrong": is_misclassified,
        }
        if model_kind == "uplink" and batch.cell.preamble.tolerated_outliers:
            # The loss of an outlier that the aggregator discards can overflow without divergence.
            scores["loss"] = np.fmin(scores["loss"], overflow.LIMIT)
            scores["margin"] = np.fmin(np.fmax(scores["margin"], -overflow.LIMIT), overflow.LIMIT)
        self._scores.append(scores)
        self._records.append(
            {
                "round": np.full(len(replicas), round_number),
                "model": np.full(len(replicas), MODEL_KINDS.index(model_kind)),
                "client": batch.client_indices[replicas],
                "federation": batch.federation_indices[replicas],
                "member": members,
            }
        )
        return scores

    def compute_mean_scores(self, values: Array, replicas: Indices, datasets: Indices) -> Doubles:
        """Return [pair] the mean score of model `replicas[i]` on the training set `datasets[i]`.

        `values` is a column that `score_models` returned for the distinct `replicas`. The mean is over the
        set's scored rows, and is NaN if it has none.
        """
        data, unique_replicas = self._client_batch.data, np.unique(replicas)
        assert data.rows is not None and self._rows.rows is not None
        scored_index_by_row = np.full(len(self._pool.targets), -1)
        scored_index_by_row[self._rows.rows] = concatenate_ranges(self._rows.sizes)
        sizes = self._rows.sizes[
            np.searchsorted(self._members, self._replica_members[unique_replicas])
        ]
        score_offsets = (np.cumsum(sizes) - sizes)[np.searchsorted(unique_replicas, replicas)]
        set_sizes = data.sizes[datasets]
        scored_indices, starts = (
            scored_index_by_row[data.rows[data.get_row_indices(datasets)]],
            np.cumsum(set_sizes) - set_sizes,
        )
        row_values = np.where(
            scored_indices >= 0, values[np.repeat(score_offsets, set_sizes) + scored_indices], 0
        )
        with np.errstate(invalid="ignore"):
            means: Doubles = np.add.reduceat(row_values, starts, dtype=float) / np.add.reduceat(
                scored_indices >= 0, starts
            )
        return means

    def build_tables(self) -> dict[str, Columns]:
        """Return the recorded scores and the rows' metadata, by table name."""
        pool, rows, cell = self._pool, self._rows.rows, self._client_batch.cell
        assert rows is not None
        class_count = self._client_batch.components.source.spec.class_count
        loss, is_misclassified = pool.score_constant_predictor(
            rows, cell.preamble.samples, class_count
        )
        metadata: Columns = {
            "member": np.repeat(self._members, self._rows.sizes),
            "row": pool.file_row_indices[rows],
            "unit": pool.units[rows],
            "label": pool.targets[rows].astype(np.int32) if class_count else np.full(len(rows), -1),
            "constant_loss": (loss * cell.population.loss_unit).astype(np.float32),
            "constant_wrong": is_misclassified,
        }
        return {
            RECORDS: _concatenate_columns(self._records),
            SCORES: _concatenate_columns(self._scores),
            EXAMPLE_METADATA: metadata,
        }

    @cached_property
    def _training_masks(self) -> list[Mask]:
        return self._build_membership_masks(
            self._client_batch.data, self._client_batch.population_indices
        )

    def _build_membership_masks(self, data: PackedDatasets, members: Indices) -> list[Mask]:
        """Return, for each dataset of `data`, a mask of its member's scored rows that it contains."""
        scored = self._rows
        assert data.rows is not None and scored.rows is not None
        masks, is_in_dataset = [], np.zeros(len(self._pool.targets), bool)
        for dataset, member_index in enumerate(np.searchsorted(self._members, members)):
            rows = data.rows[data.offsets[dataset] : data.offsets[dataset + 1]]
            is_in_dataset[rows] = True
            masks.append(
                is_in_dataset[
                    scored.rows[scored.offsets[member_index] : scored.offsets[member_index + 1]]
                ]
            )
            is_in_dataset[rows] = False
        return masks


def _concatenate_columns(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
