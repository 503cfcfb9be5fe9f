"""Engine selection: the fastest engines that agree with the reference engine in a trial.

The selection depends only on the module and the study's rows.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn

from fedgap.client.models.kernels.dense.model import DenseNetwork
from fedgap.client.models.torch.device import CPU
from fedgap.client.models.torch.engines import frozen
from fedgap.client.models.torch.engines.base import (
    GPU_CAPACITY_FACTOR,
    EvaluationEngine,
    TrainingEngine,
)
from fedgap.client.models.torch.engines.compilation import compile_module, find_dense_network
from fedgap.client.models.torch.engines.compiled import CompiledEngine
from fedgap.client.models.torch.engines.reference import ReferenceEngine
from fedgap.client.models.torch.engines.stacked import MAX_ROW_MACS, StackedEngine
from fedgap.client.models.torch.engines.training_loop import TrainingLoop
from fedgap.client.models.torch.engines.trial import EngineTrial
from fedgap.client.models.torch.functional import FunctionalModule
from fedgap.client.models.torch.inspection.dry_run import ModuleProfile
from fedgap.client.models.torch.objective import Objective
from fedgap.client.models.torch.tracing.translation import UnsupportedError

_CACHE_DESCRIPTION = ", after a frozen part that is computed once a row"
_SLOW_NOTE = "The module cannot be batched, so its models train one at a time, more slowly ({})."
_STACKED_MODEL_COUNT = 3  # in a trial: two together, and one alone


class SelectedEngines(NamedTuple):
    """The engines that train and evaluate a module."""

    trainer: TrainingLoop
    scorer: EvaluationEngine
    description: str
    forward_macs: int  # as in `Model`
    network: DenseNetwork | None = None  # a built-in network that replaces both engines
    is_batch_invariant: bool = False
    notes: tuple[str, ...] = ()


@dataclass
class EngineSelector:
    """Selects among the engines for the modules that `create_module` makes."""

    create_module: Callable[[], nn.Module]
    objective: Objective
    profile: ModuleProfile
    weight_bound: float
    reference: ReferenceEngine  # on the CPU

    def select_engines(
        self, is_reference_only: bool, device: torch.device = CPU
    ) -> SelectedEngines:
        """Return the engines for `device`. With `is_reference_only`, nothing is optimized."""
        reference = self.reference
        if device != CPU:
            reference = ReferenceEngine(self.create_module(), self.objective, self.profile, device)
        else:
            self._trial.check_export(self.create_module)
        if is_reference_only:
            loop = TrainingLoop(reference, self.profile, self.weight_bound, device)
            return SelectedEngines(loop, reference, "PyTorch", self.profile.forward_macs)
        if device != CPU:
            return self._select_pytorch(reference, reference, f"it runs on {device}", device)
        if reason := self.profile.reference_reason:
            return self._select_pytorch(reference, reference, reason)
        function, scorer = FunctionalModule(self.create_module(), self.profile.state.layout), None
        with suppress(UnsupportedError):
            candidate = self._compile_module(function, is_training=False)
            self._trial.check_evaluation(candidate)
            scorer = candidate
        try:
            return self._select_compiled(function, scorer)
        except UnsupportedError as error:
            return self._select_pytorch(reference, scorer or reference, str(error))

    @cached_property
    def _trial(self) -> EngineTrial:
        return EngineTrial(self.reference, self.profile, self.weight_bound)

    def _compile_module(
        self, function: FunctionalModule, is_training: bool, scorer: CompiledEngine | None = None
    ) -> CompiledEngine:
        features = self._trial.features
        return compile_module(function, self.objective, self.profile, features, is_training, scorer)

    def _select_compiled(
        self, function: FunctionalModule, scorer: CompiledEngine | None
    ) -> SelectedEngines:
        trainer, network = self._compile_module(function, True, scorer), None
        is_invariant = bool(
            scorer and trainer.uses_default_loss and not (trainer.frozen_part or scorer.frozen_part)
        )
        has_plain_rows = self.objective.shape.is_flat and self.profile.sample.targets.ndim == 1
        if scorer and is_invariant and has_plain_rows:
            network = find_dense_network(trainer, scorer, self.weight_bound)
        loop = self._create_loop(trainer)
        self._trial.check_training((network or loop).train, 1, uses_keyed_dropout=True)
        is_cached = isinstance(trainer.frozen_part, frozen.ActivationCache)
        macs = trainer.program.forward_macs if is_cached else self.profile.forward_macs
        description = f"compiled{_CACHE_DESCRIPTION * is_cached}"
        if not scorer:
            self._add_layer_cache(is_training=False)
        return SelectedEngines(
            loop, scorer or self.reference, description, macs, network, is_invariant
        )

    def _select_pytorch(
        self,
        reference: ReferenceEngine,
        scorer: EvaluationEngine,
        reason: str,
        device: torch.device = CPU,
    ) -> SelectedEngines:
        """Return the stacked or reference engine. `reason` explains why the kernels are not used."""
        macs, notes = self.profile.forward_macs, tuple[str, ...]()
        capacity_factor = 1 if device == CPU else GPU_CAPACITY_FACTOR
        if macs < capacity_factor * MAX_ROW_MACS:
            try:
                stacked = self._create_stacked(capacity_factor)
            except UnsupportedError as error:
                notes = (_SLOW_NOTE.format(error),)
            else:
                stacked.move_to(device)
                loop = self._create_loop(stacked, device)
                return SelectedEngines(loop, scorer, f"PyTorch under vmap, since {reason}", macs)
        if device == CPU:
            if scorer is reference:
                self._add_layer_cache(is_training=False)
            self._add_layer_cache(is_training=True)
        description = f"PyTorch{_CACHE_DESCRIPTION * (True in reference.caches)}, since {reason}"
        return SelectedEngines(
            self._create_loop(reference, device), scorer, description, macs, notes=notes
        )

    def _create_stacked(self, capacity_factor: int) -> StackedEngine:
        if reason := self.profile.reference_reason or self.profile.vmap_unsupported_reason:
            raise UnsupportedError(reason)
        function = FunctionalModule(self.create_module(), self.profile.state.layout)
        stacked = StackedEngine(function, self.objective, self.profile, capacity_factor)
        train = self._create_loop(stacked).train
        self._trial.check_training(train, _STACKED_MODEL_COUNT, uses_keyed_dropout=True)
        return stacked

    def _create_loop(self, trainer: TrainingEngine, device: torch.device = CPU) -> TrainingLoop:
        profile = self.profile
        return TrainingLoop(trainer, profile, self.weight_bound, device, profile.can_split_batches)

    def _add_layer_cache(self, is_training: bool) -> None:
        """Have the reference engine reuse the outputs of costly frozen layers, if they pass the trial."""
        profile, reference = self.profile, self.reference
        is_augmented = is_training and profile.sample.augment is not None
        is_eligible = profile.is_pointwise and not (is_augmented or profile.reference_reason)
        if profile.forward_macs < frozen.MIN_CACHED_MACS or not is_eligible:
            return
        features, layout = self._trial.features[:2], profile.state.layout
        reference.load_vector(profile.state.trained_vector, is_training)
        layers_by_path = frozen.find_frozen_layers(reference.module, layout, features)
        prefixes = tuple(f"{path}." for path in layers_by_path)
        frozen_macs = sum(
            macs for path, macs in profile.macs_by_layer.items() if f"{path}.".startswith(prefixes)
        )
        if frozen_macs < max(frozen.MIN_CACHED_MACS, profile.forward_macs / 4):
            return
        layers, candidate = list(layers_by_path.values()), copy.copy(reference)
        with suppress(Exception):  # on any failure, the module runs without the cache
            outputs = frozen.ActivationCache(frozen.create_layer_part(reference.module, layers))
            outputs(features)  # from other trained weights than the trial's
            if (scoring_cache := reference.caches.get(False)) and scoring_cache.layers == layers:
                outputs = outputs.deduplicate_with(scoring_cache.outputs, features)
            candidate.caches = {is_training: frozen.LayerCache(layers, outputs)}
            if is_training:
                train = TrainingLoop(candidate, profile, self.weight_bound).train
                self._trial.check_training(train, 1, uses_keyed_dropout=False)
            else:
                self._trial.check_evaluation(candidate)
            reference.caches |= candidate.caches
