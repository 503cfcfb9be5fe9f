"""Evaluates the clients' models at checkpoints, and reports the models and their risks to the log.

By Lemma 14 of [B], another replicate's training set is an independent test set. Each model is
therefore evaluated on all datasets of its evaluation group, and that risk matrix determines the gap.
On a table, a model is instead scored once on each of its client's rows, and the matrix is computed
from those scores.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from fedgap.client.algorithms import Choice
from fedgap.client.evaluation.binary import compute_binary_counts
from fedgap.client.evaluation.final_models import adapt_to_unseen_clients, compute_final_models
from fedgap.client.evaluation.row_evaluator import RowEvaluator
from fedgap.client.runner.client_batch import ClientBatch
from fedgap.client.runner.client_state import ClientState, merge_personal_parameters
from fedgap.client.sources.data import PackedDatasets
from fedgap.client.sources.pool import MIN_SUMMARIZED_ROWS
from fedgap.protocol.arrays import Array, Doubles, Floats, Indices
from fedgap.protocol.log.row_tables import Columns
from fedgap.protocol.rounds.blocks import concatenate_ranges
from fedgap.protocol.rounds.messages import ClientReport, RiskKey


class Evaluator:
    """Carries out a cell's `EvaluationDesign` for one client batch, and accumulates the results.

    It only reads the clients' state, so evaluation never affects training.
    """

    def __init__(self, client_batch: ClientBatch) -> None:
        self.client_batch = client_batch
        self._design = client_batch.cell.evaluation_design
        self._risks: dict[RiskKey, Array] = {}
        self._sample_cache: dict[str, PackedDatasets] = {}
        self._progress: list[
            Doubles
        ] = []  # [checkpoint][replica] Train risk, to detect divergence.
        self._models: dict[str, Array] = {}
        self._columns: dict[str, Array] = {}
        pool, row_counts = client_batch.pool, client_batch.cell.scored_rows
        self._row_evaluator = (
            RowEvaluator(client_batch, pool, row_counts) if pool and row_counts else None
        )

    def evaluate_checkpoint(self, state: ClientState, round_number: int) -> None:
        """Evaluate the models if `round_number` is a checkpoint.

        Args:
            state: The clients' state, with the downlink of that round applied.
            round_number: The last completed round, or 0 before training.
        """
        batch, design = self.client_batch, self._design
        if round_number not in batch.cell.checkpoints:
            return
        choice, models = compute_final_models(batch, state, round_number)
        dataset_mask = design.get_scored_dataset_mask(batch.block, round_number)
        row_scored_replicas = np.flatnonzero(dataset_mask[batch.data_replicate_indices])
        replicas = np.arange(len(models)) if design.is_cross_evaluated else row_scored_replicas
        training_sets = batch.dataset_indices[replicas]
        if self._row_evaluator and design.has_row_scores_at(round_number):
            scores = self._row_evaluator.score_models(
                round_number, "final", models, row_scored_replicas
            )
        extra_sample = design.get_extra_sample(round_number)
        unseen_risks = {}
        if design.adapts_to_unseen_clients:
            unseen_risks = self._evaluate_unseen_clients(state, round_number, extra_sample)

        if design.is_cross_evaluated:
            compute_risks = partial(self._compute_risks, models, batch.data)
            train_risks = self._record_group_risks(
                round_number, "train", compute_risks, unseen_risks
            )
        elif round_number == design.final_round:
            compute_risks = partial(self._average_row_scores, scores, models)
            train_risks = self._record_group_risks(round_number, "train", compute_risks)
        else:
            train_risks = np.full(len(models), np.nan)
            risks = self._average_row_scores(scores, models, replicas, training_sets)
            train_risks[replicas] = risks[:, 0]
        if choice.deviation:  # Configured model noise must not count as divergence.
            risks = self._compute_risks(choice.models, batch.data, replicas, training_sets)
            train_risks[replicas] = risks[:, 0]
        self._progress.append(train_risks)

        if extra_sample:
            compute_risks = partial(self._compute_risks, models, self._get_sample(extra_sample))
            self._record_group_risks(round_number, extra_sample, compute_risks, unseen_risks)
        if round_number == design.final_round:
            self._record_final_models(state, choice, models, replicas)

    def build_report(self, state: ClientState) -> ClientReport:
        """Return the report for the log. The last round must have been evaluated."""
        batch = self.client_batch
        columns: dict[str, Array] = {}
        if batch.uplink:
            columns["uplink_distortion"] = state.distortion_sums / np.where(
                state.distortion_counts, state.distortion_counts, np.nan
            )
        columns |= self._columns
        if (targets := self._summarize_targets()) is not None:
            columns["targets"] = targets[batch.dataset_indices]
        federation_count = batch.block.federation_count

        def group_by_client(values: Array) -> Array:
            client_count = len(values) // federation_count
            return values.reshape(client_count, federation_count, *values.shape[1:])

        return ClientReport(
            population_indices=group_by_client(batch.population_indices[batch.dataset_indices]),
            progress=group_by_client(np.stack(self._progress, 1)),
            models={name: group_by_client(values) for name, values in self._models.items()},
            risks=self._risks,
            statistics={name: group_by_client(values) for name, values in columns.items()},
            tables=self._row_evaluator.build_tables() if self._row_evaluator else {},
        )

    def _record_final_models(
        self, state: ClientState, choice: Choice, models: Floats, replicas: Indices
    ) -> None:
        """Record the row scores and report columns that only the last round has."""
        batch, round_number = self.client_batch, self._design.final_round
        if self._row_evaluator and state.uplink_parameters is not None:
            # Of the personal parameters, the server knows only the initial values.
            uplink_models = merge_personal_parameters(
                batch.block_context.is_personal,
                state.uplink_parameters,
                batch.block_context.initial_personal_parameters[batch.federation_indices],
            )
            self._row_evaluator.score_models(round_number, "uplink", uplink_models, replicas)
        if self._row_evaluator and self._design.draws_clients:
            self._evaluate_left_out_members(state, models, replicas)
        self._columns = {**choice.columns, **self._compute_binary_columns(state, models)}
        self._models = {"model": models}
        if choice.deviation:
            self._models["centre"] = choice.models
            self._columns["deviation"] = np.full(len(models), choice.deviation)
        if batch.scaler_statistics:
            statistics = batch.scaler_statistics.concatenate_fields()
            self._models["scaling"] = statistics[batch.data_replicate_indices]
        if choice.law is not None:
            self._columns["law"] = choice.law

    def _get_sample(self, sample: str) -> PackedDatasets:
        if sample not in self._sample_cache:
            self._sample_cache[sample] = self.client_batch.draw_datasets(sample)
        return self._sample_cache[sample]

    def _evaluate_left_out_members(
        self, state: ClientState, models: Floats, replicas: Indices
    ) -> None:
        """Score the rows of non-participating members. Rows used to personalize count as trained."""
        assert self._row_evaluator
        batch, round_number, adaptation_data = self.client_batch, self._design.final_round, None
        if self._design.adapts_to_unseen_clients:
            adaptation_data = batch.draw_datasets("train", self._row_evaluator.absent_members)
            models = adapt_to_unseen_clients(
                batch, state, round_number, adaptation_data, batch.dataset_indices
            )
        self._row_evaluator.score_models(
            round_number, "left-out", models, replicas, adaptation_data
        )

    def _evaluate_unseen_clients(
        self, state: ClientState, round_number: int, extra_sample: str | None
    ) -> dict[str, Doubles]:
        """Return [pair, metric] by sample: risks after personalizing to each other dataset of the group.

        The unseen client personalizes on its training set, so its held-out set replaces that set.
        """
        batch = self.client_batch
        _, pair_datasets, first_pairs, group_sizes = self._list_group_pairs(round_number)
        substitutes = {"train": "held-out"} | ({extra_sample: extra_sample} if extra_sample else {})
        shape = len(pair_datasets), len(batch.cell.description.metrics)
        pair_risks = {sample: np.zeros(shape) for sample in substitutes}
        for shift in range(1, group_sizes.max()):
            replicas = np.flatnonzero(shift < group_sizes)
            offsets = (batch.dataset_indices - pair_datasets[first_pairs] + shift) % group_sizes
            pairs = np.add(first_pairs, offsets, dtype=np.int64)
            datasets = pair_datasets[pairs]
            models = adapt_to_unseen_clients(batch, state, round_number, batch.data, datasets)
            risks = {
                sample: self._compute_risks(
                    models, self._get_sample(sample), replicas, datasets[replicas]
                )
                for sample in set(substitutes.values())
            }
            for sample, substitute in substitutes.items():
                pair_risks[sample][pairs[replicas]] = risks[substitute]
        return pair_risks

    def _compute_binary_columns(self, state: ClientState, models: Floats) -> dict[str, Array]:
        """Return a binary classifier's outcome counts as report columns; empty for other models.

        The counts are on the client's held-out set. Where clients are drawn, they are also computed
        on the training set of the member that fills the same slot in the block's next dataset.
        """
        batch, design = self.client_batch, self._design
        is_binary = batch.components.source.spec.class_count == 2
        if not is_binary or "error" not in batch.cell.description.metrics:
            return {}
        datasets, block_size = batch.dataset_indices, batch.block.dataset_count
        held_out = self._get_sample("held-out")
        columns: dict[str, Array] = {
            "held_out_counts": compute_binary_counts(batch, models, held_out, datasets)
        }
        if design.draws_clients:
            next_datasets = datasets - datasets % block_size + (datasets + 1) % block_size
            data = batch.data
            if design.adapts_to_unseen_clients:
                models = adapt_to_unseen_clients(
                    batch, state, design.final_round, batch.data, next_datasets
                )
                data = held_out
            columns["next_counts"] = compute_binary_counts(batch, models, data, next_datasets)
            columns["next_member"] = batch.population_indices[next_datasets]
        return columns

    def _list_group_pairs(self, round_number: int) -> tuple[Indices, Indices, Indices, Indices]:
        """Pair each replica with each dataset of its evaluation group.

        Returns:
            [pair] replica index, [pair] dataset index, [replica] index of its first pair, and
            [replica] number of its pairs.
        """
        batch, block = self.client_batch, self.client_batch.block
        group_starts, group_sizes = block.get_evaluation_groups(
            batch.cell.checkpoints[round_number]
        )
        group_sizes = group_sizes[batch.federation_indices]
        offsets = (block.dataset_indices - group_starts)[batch.federation_indices]
        replicas = np.repeat(np.arange(len(group_sizes)), group_sizes)
        datasets = (batch.dataset_indices - offsets)[replicas] + concatenate_ranges(group_sizes)
        return replicas, datasets, np.cumsum(group_sizes) - group_sizes, group_sizes

    def _record_group_risks(
        self,
        round_number: int,
        sample: str,
        compute_risks: Callable[[Indices, Indices], Doubles],
        unseen_risks: Mapping[str, Doubles] = {},
    ) -> Doubles:
        """Record each model's risks on its group's datasets. Return [replica] its loss on its own.

        `unseen_risks` has the off-diagonal risks, if an unseen client personalizes the model first.
        """
        batch = self.client_batch
        replicas, datasets, _, _ = self._list_group_pairs(round_number)
        is_diagonal = np.equal(datasets, batch.dataset_indices[replicas])
        if (risks := unseen_risks.get(sample)) is None:
            risks = compute_risks(replicas, datasets)
        else:
            risks[is_diagonal] = compute_risks(replicas[is_diagonal], datasets[is_diagonal])
        client_count = len(batch.replica_indices) // batch.block.federation_count
        for metric, values in zip(batch.cell.description.metrics, risks.T, strict=True):
            key = RiskKey(round_number, sample, metric)
            self._risks[key] = values.astype(np.float32).reshape(client_count, -1)
        losses: Doubles = risks[is_diagonal, 0]
        return losses

    def _compute_risks(
        self, models: Floats, data: PackedDatasets, replicas: Array, datasets: Array
    ) -> Doubles:
        """Return [pair, metric] the risks of `models[replicas]` on the `datasets` of `data`."""
        batch = self.client_batch
        chunks = batch.iter_evaluation_chunks(data, replicas, datasets)
        risks = np.concatenate([batch.components.model.risks(models, *chunk) for chunk in chunks])
        if batch.cell.description.loss == "squared":  # No other loss has a known unit.
            risks[:, 0] *= batch.loss_units[replicas]
        return risks

    def _average_row_scores(
        self, scores: Columns, models: Floats, replicas: Indices, datasets: Indices
    ) -> Doubles:
        """Return [pair, metric] risks from `scores`, or from `models` if a set has no scored row."""
        assert self._row_evaluator
        columns = ("loss", "wrong")[: len(self.client_batch.cell.description.metrics)]
        compute_means = self._row_evaluator.compute_mean_scores
        risks = np.stack([compute_means(scores[name], replicas, datasets) for name in columns], 1)
        if (is_unscored := np.isnan(risks[:, 0])).any():
            risks[is_unscored] = self._compute_risks(
                models, self.client_batch.data, replicas[is_unscored], datasets[is_unscored]
            )
        return risks

    def _summarize_targets(self) -> Doubles | None:
        """Return [dataset, value] sufficient statistics for a constant predictor's risk.

        They are the class frequencies, or the targets' mean and variance. The result is None if they
        do not determine the risk, or if they would reveal the values of a user's rows.
        """
        batch, population = self.client_batch, self.client_batch.cell.population
        data, spec = batch.data, batch.components.source.spec
        if not spec.has_target or spec.target_count > 1 or batch.cell.description.loss == "other":
            return None
        if population.inputs and min(population.samples) < MIN_SUMMARIZED_ROWS:
            return None
        # A pool's targets have the same scale in all datasets.
        targets = (batch.pool.targets[data.rows] if batch.pool else data.targets).astype(float)
        sizes = data.sizes
        row_datasets = np.repeat(np.arange(len(sizes)), sizes)
        if spec.class_count:
            bins = row_datasets * spec.class_count + targets.astype(int)
            counts = np.bincount(bins, minlength=len(sizes) * spec.class_count)
            frequencies: Doubles = counts.reshape(len(sizes), -1) / sizes[:, None]
            return frequencies
        targets *= np.sqrt(population.loss_unit)
        means = np.bincount(row_datasets, targets) / sizes
        variances = np.bincount(row_datasets, (targets - means[row_datasets]) ** 2) / sizes
        return np.stack([means, variances], axis=1)
