"""Any `torch.nn.Module` as a model."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedgap.client.models import arguments
from fedgap.client.models.base import EngineName, OptimizerConfig
from fedgap.client.models.scores import ExampleScores
from fedgap.client.models.torch.batches import fetch_batch
from fedgap.client.models.torch.device import CPU
from fedgap.client.models.torch.engines.reference import ReferenceEngine
from fedgap.client.models.torch.engines.selection import EngineSelector
from fedgap.client.models.torch.inspection.dry_run import profile_module
from fedgap.client.models.torch.objective import Objective
from fedgap.client.models.torch.seeding import isolate_generators
from fedgap.client.models.torch.vector import VectorLayout
from fedgap.client.sources.data import PackedDatasets
from fedgap.protocol.arrays import Doubles, Floats, Indices, Keys
from fedgap.protocol.errors import InputError


class ModuleModel:
    """A `Model` that runs a torch module.

    Args:
        create_module: Returns a new instance in training mode, the same on every call.
        objective: The loss.
        initialize_vectors: Returns a vector of the given layout for each key.
        details: What the manifest should record, besides the engine.
        examples: Some of the study's rows, on which the module is tried.
        name: The study's name for the module.
        engine: The value of `model.engine`.
        weight_bound: B. Every step ends with a projection on [-B, B].
    """

    def __init__(
        self,
        create_module: Callable[[], nn.Module],
        objective: Objective,
        initialize_vectors: Callable[[Keys, VectorLayout], Floats],
        details: Mapping[str, Any],
        examples: PackedDatasets,
        name: str,
        engine: EngineName,
        weight_bound: float = math.inf,
    ) -> None:
        self.create_module = create_module
        self._objective = objective
        self._initialize_vectors = initialize_vectors
        self._name, self._device, self._is_reference_only = name, CPU, engine == "pytorch"
        module = create_module()
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise InputError("model.kind: the module has no parameter to train.")
        with self._run_user_code(with_gradients=True):
            self._profile = profile = profile_module(module, objective, examples, name)
            reference = ReferenceEngine(module, objective, profile)
            self._selector = EngineSelector(
                create_module, objective, profile, weight_bound, reference
            )
            self._engines = engines = self._selector.select_engines(self._is_reference_only)
        layout = profile.state.layout
        self.parameter_count, self.forward_macs = layout.size, engines.forward_macs
        self.tensors = layout.describe_tensors()
        self.loss, self.metrics = objective.kind, objective.metrics
        self.is_batch_invariant = engines.is_batch_invariant
        self.details = {
            **details,
            "trainable": layout.trainable_size,
            "statistics": layout.size - layout.trainable_size,
            "engine": engines.description,
        }
        if objective.has_probability_outputs:
            self.details["probability_outputs"] = True
        if notes := [*details.get("notes", ()), *_describe_state(module, layout), *engines.notes]:
            self.details["notes"] = notes

    def move_to(self, device: torch.device) -> None:
        """Select PyTorch engines on `device` for all later calls."""
        with self._run_user_code(with_gradients=True):
            self._engines = self._selector.select_engines(self._is_reference_only, device)
        self._device, self.is_batch_invariant = device, False

    def initialize_parameters(self, keys: Keys) -> Floats:
        return self._initialize_vectors(keys, self._profile.state.layout)

    def train(
        self,
        parameters: Floats,
        data: PackedDatasets,
        sets: Indices,
        keys: Keys,
        config: OptimizerConfig,
        corrections: Floats | None = None,
        moments: Floats | None = None,
        step_offsets: Indices | None = None,
    ) -> Floats:
        call_arguments = parameters, data, sets, keys, config, corrections, moments, step_offsets
        if network := self._engines.network:
            return network.train(*call_arguments)
        # A mistake in the arguments is no failure of the user's module.
        arguments.prepare_training_arguments(
            self.parameter_count, parameters, corrections, moments, data, sets, keys, step_offsets
        )
        with self._run_user_code(with_gradients=True):
            return self._engines.trainer.train(*call_arguments)

    def risks(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> Doubles:
        if network := self._engines.network:
            return network.risks(parameters, data, models, sets)
        parts = self._evaluate_pairs(
            parameters,
            data,
            models,
            sets,
            lambda *batch: self._objective.compute_metrics(*batch).double().numpy(),
        )
        scores, sizes = np.concatenate([*parts, np.zeros((1, len(self.metrics)))]), data.sizes[sets]
        sums = np.add.reduceat(scores, np.append(0, sizes.cumsum()))[:-1]
        risks: Doubles = np.where(sizes[:, None], sums, 0) / sizes[:, None]
        return risks

    def predict(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> Floats:
        if network := self._engines.network:
            return network.predict(parameters, data, models, sets)
        parts = self._evaluate_pairs(
            parameters,
            data,
            models,
            sets,
            lambda outputs, *_: self._objective.compute_predictions(outputs).numpy(),
        )
        no_rows = np.empty((0, self._profile.output_count))
        return np.concatenate([no_rows, *parts], dtype=np.float32)

    def scores(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> ExampleScores:
        if network := self._engines.network:
            return network.scores(parameters, data, models, sets)
        parts = self._evaluate_pairs(parameters, data, models, sets, self._objective.compute_scores)
        return ExampleScores(*map(np.concatenate, zip(*parts, strict=True)))

    def _evaluate_pairs[Result](
        self,
        parameters: Floats,
        data: PackedDatasets,
        models: Indices,
        sets: Indices,
        measure: Callable[[Tensor, Tensor, Tensor, list[int]], Result],
    ) -> list[Result]:
        """Apply `measure` to the outputs, features, targets and group sizes of the pairs' rows.

        It gets many rows at a time, and one set at a time if the module is not pointwise.
        """
        arguments.prepare_evaluation_arguments(self.parameter_count, parameters, data, models, sets)
        scorer, sizes, results = self._engines.scorer, data.sizes[sets], []
        rows, pair_indices = data.get_row_indices(sets), np.repeat(np.arange(len(sets)), sizes)
        starts = (
            np.arange(0, len(rows), scorer.max_scoring_rows)
            if self._profile.is_pointwise
            else sizes.cumsum() - sizes
        )
        with self._run_user_code(with_gradients=False):
            forward = scorer.create_forward(parameters)
            for start, end in pairwise(np.unique([*starts, len(rows)]).tolist()):
                (features,), (targets,) = fetch_batch(
                    data, rows[None, start:end], None, self._device
                )
                pairs = pair_indices[start:end]
                outputs = forward(models[pairs], features).cpu()
                features = features if self._objective.shape.has_target else features.cpu()
                group_sizes = np.bincount(pairs - pairs[0])
                results.append(
                    measure(outputs, features, targets.cpu(), group_sizes[group_sizes > 0].tolist())
                )
        return results

    @contextmanager
    def _run_user_code(self, with_gradients: bool) -> Iterator[None]:
        """Isolate the generators, and convert any error in the user's code to an `InputError`."""
        try:
            with isolate_generators(), torch.set_grad_enabled(with_gradients):
                yield
        except InputError, MemoryError:
            raise
        except Exception as error:
            shape, cause = self._objective.shape, str(error).partition("\n")[0]
            axes = ", ".join(map(str, shape.feature_shape or [shape.feature_count]))
            hint = " They are standardized, unless you set data.standardize = false."
            hint *= shape.has_rescaled_codes
            if shape.target_pad is not None:
                hint += f" Targets are padded with {shape.target_pad:g}; data.pad can change that."
            raise InputError(
                f"model: {self._name} or its loss fails on features of shape [row, {axes}]: "
                f"{type(error).__name__}: {cause.rstrip('.')}.{hint}"
            ) from error


def _describe_state(module: nn.Module, layout: VectorLayout) -> Iterator[str]:
    """Yield notes on the tensors in the vector that a user may not expect there."""
    parameter_names = dict(module.named_parameters())
    frozen_names = [name for name in layout.statistics if name in parameter_names]
    for names, kind, consequence in (
        (frozen_names, "frozen parameters", "they are sent, unless model.private names them"),
        (layout.counters, "integer tensors", "each client keeps its own"),
    ):
        if names:
            listing = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
            yield f"Training changes the module's {kind} ({listing}), so {consequence}."
