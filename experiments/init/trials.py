"""Hyperparameter search by short federations on a few train/test splits of the table."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedgap.client.models import build_model
from fedgap.client.models.base import OptimizerConfig
from fedgap.client.sources.base import SampleRequest
from fedgap.client.sources.source import Source
from fedgap.protocol import keys

_ROUND_GRID, _STEP_GRID = (10, 20, 40, 80, 160), (1, 4, 16, 64)
_WEIGHT_DECAY_GRID = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0)
_SEED = 1  # differs from the study's seed, 0, so that the splits differ
# Splits are added until they have `_TARGET_TRAIN_ROWS` training rows in total.
_TARGET_TRAIN_ROWS, _MAX_SPLITS = (6000, 16)
_MAX_TRIAL_MACS = 6e9  # multiply-adds in one trial, past its first rounds
_RISK_TOLERANCE_FACTOR = 1.01  # the cheapest candidate within this factor of the best is selected
_MAX_MLP_RISK_RATIO = 0.95  # an MLP is selected only below this ratio to the other's risk
HIDDEN_SIZES = [16]


class Hyperparameters(NamedTuple):
    """A model kind and training settings, with their held-out risk in the trials."""

    kind: str
    optimizer_config: OptimizerConfig
    rounds: int
    risk: float = np.nan

    @property
    def model_options(self) -> dict[str, Any]:
        """The keys of [model]."""
        return {"hidden": HIDDEN_SIZES} if self.kind == "mlp" else {}


class HyperparameterSearch:
    """Runs FedAvg with uncompressed messages. As in the study, the risk weights clients equally."""

    def __init__(self, source: Source, client_count: int) -> None:
        self._source, self._client_count = source, client_count
        sizes = np.array(source.population.samples)
        self._split_count = int(
            np.clip(_TARGET_TRAIN_ROWS / (client_count * sizes.mean()), 1, _MAX_SPLITS)
        )
        generator = np.random.default_rng(_SEED)
        order = np.array([generator.permutation(len(sizes)) for _ in range(self._split_count)])

        def draw_sample(sample: str, population_indices: Any) -> Any:
            split_indices, client_slots = np.indices(population_indices.shape).reshape(2, -1)
            population_indices = population_indices.reshape(-1)
            return source.draw(
                SampleRequest(
                    _SEED,
                    sample,
                    split_indices,
                    client_slots,
                    population_indices,
                    sizes[population_indices],
                )
            ), split_indices

        self._train_data, self._split_indices = draw_sample("train", order[:, :client_count])
        self._test_sets = [draw_sample("held-out", order[:, :client_count])]
        if client_count < len(sizes):
            self._test_sets.append(draw_sample("train", order[:, client_count : 2 * client_count]))

    def tune_model(self, kind: str, lr: float) -> Hyperparameters:
        """Search the local steps and then the weight decay, each at every number of rounds."""
        base_config = OptimizerConfig(lr, clip=1.0 if kind == "mlp" else None)
        candidates = [
            candidate
            for steps in _STEP_GRID
            for candidate in self._run_trial(kind, replace(base_config, steps=steps))
        ]
        best_config = min(candidates, key=lambda candidate: candidate.risk).optimizer_config
        for decay in _WEIGHT_DECAY_GRID:
            decay_candidates = self._run_trial(kind, replace(best_config, weight_decay=decay))
            candidates += decay_candidates
            if min(candidate.risk for candidate in decay_candidates) > _RISK_TOLERANCE_FACTOR * min(
                candidate.risk for candidate in candidates
            ):
                break
        max_risk = _RISK_TOLERANCE_FACTOR * min(candidate.risk for candidate in candidates)
        acceptable = [candidate for candidate in candidates if candidate.risk <= max_risk]
        return min(
            acceptable,
            key=lambda candidate: (
                candidate.rounds,
                candidate.optimizer_config.steps or 0,
                candidate.risk,
            ),
        )

    def select_model(
        self, learning_rates: dict[str, float]
    ) -> tuple[Hyperparameters, list[Hyperparameters]]:
        """Return the selected hyperparameters, and the best for each kind in `learning_rates`."""
        candidates = [self.tune_model(kind, lr) for kind, lr in learning_rates.items()]
        return candidates[-1] if candidates[-1].risk < _MAX_MLP_RISK_RATIO * candidates[
            0
        ].risk else candidates[0], candidates

    @np.errstate(all="ignore")  # a trial may diverge
    def _run_trial(self, kind: str, optimizer_config: OptimizerConfig) -> list[Hyperparameters]:
        candidate, data, split_indices = (
            Hyperparameters(kind, optimizer_config, 0),
            self._train_data,
            self._split_indices,
        )
        model = build_model(kind, candidate.model_options, self._source.spec, data.sizes.tolist())
        macs_per_round = (
            3 * len(data.targets) * (model.forward_macs + 50) * (optimizer_config.steps or 1)
        )
        if optimizer_config.steps != 1 and _ROUND_GRID[0] * macs_per_round > 2 * _MAX_TRIAL_MACS:
            return []
        max_rounds = max(
            rounds
            for rounds in _ROUND_GRID
            if rounds == _ROUND_GRID[0] or rounds * macs_per_round <= _MAX_TRIAL_MACS
        )
        dataset_indices, weights = (
            np.arange(len(split_indices)),
            data.sizes.reshape(self._split_count, -1, 1),
        )
        seeds, results = keys.fold_in(keys.derive_root_key(_SEED, "start"), split_indices), []
        global_parameters = model.initialize_parameters(seeds[:: self._client_count])
        for round_number in range(1, max_rounds + 1):
            local_parameters = model.train(
                global_parameters[split_indices], data, dataset_indices, seeds, optimizer_config
            )
            local_parameters = local_parameters.reshape(self._split_count, self._client_count, -1)
            global_parameters = (
                (local_parameters * weights).sum(axis=1) / weights.sum(axis=1)
            ).astype(np.float32)
            if round_number in _ROUND_GRID:
                risks = [
                    model.risks(
                        global_parameters, test_data, test_splits, np.arange(len(test_splits))
                    )[:, 0]
                    for test_data, test_splits in self._test_sets
                ]
                risk = np.nan_to_num(np.mean([*map(np.mean, risks)]), nan=np.inf)
                results.append(candidate._replace(rounds=round_number, risk=float(risk)))
                if len(results) > 1 and not risk < 0.999 * results[-2].risk:
                    break  # it has converged, or it overfits or diverges
        return results
