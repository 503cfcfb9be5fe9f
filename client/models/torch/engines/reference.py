"""The reference engine: a real module, run as an ordinary script runs it, one model at a time.

It defines what a study computes. Every other engine must agree with it.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from fedgap.client.models import optimizer_kernels
from fedgap.client.models.torch.batch_norm import patch_batch_norms
from fedgap.client.models.torch.device import CPU
from fedgap.client.models.torch.dropout import KeyedDropout
from fedgap.client.models.torch.engines import base
from fedgap.client.models.torch.engines.frozen import LayerCache
from fedgap.client.models.torch.engines.torch_optimizer import TorchOptimizer
from fedgap.client.models.torch.inspection.dry_run import ModuleProfile
from fedgap.client.models.torch.inspection.snapshot import ModuleSnapshot, compute_fingerprint
from fedgap.client.models.torch.objective import Objective, run_module
from fedgap.client.models.torch.seeding import seed_generators
from fedgap.client.models.torch.vector import TensorLoader, get_named_tensors
from fedgap.protocol.arrays import Doubles, Floats, Indices
from fedgap.protocol.errors import InputError

_MIN_SCORING_ROWS = 16


class ReferenceEngine:
    """Takes over `module`, which is in training mode, and moves it to `device`.

    Attributes:
        uses_keyed_dropout: Dropout takes the fast engines' masks, for a trial.
        caches: The outputs of frozen layers to reuse, by whether the module is training.
    """

    def __init__(
        self,
        module: nn.Module,
        objective: Objective,
        profile: ModuleProfile,
        device: torch.device = CPU,
    ) -> None:
        self.module, self._objective, self._device = module.to(device), objective, device
        self._layout, self._is_pointwise = profile.state.layout, profile.is_pointwise
        patch_batch_norms(module)
        self._snapshot = ModuleSnapshot(module, profile.state.volatile_names)
        self._loader = TensorLoader(module)
        changing_names = {*self._layout.sizes, *profile.state.volatile_names}
        self._constant_names = [name for name in self._layout.shapes if name not in changing_names]
        self._fingerprints: dict[str, Hashable] = {}
        capacity = (1 if device == CPU else base.GPU_CAPACITY_FACTOR) / profile.activation_count
        self.max_training_rows = max(int(capacity * base.MAX_MICROBATCH_ELEMENTS), 1)
        self.max_scoring_rows = max(int(capacity * base.MAX_VMAP_ELEMENTS), _MIN_SCORING_ROWS)
        self.uses_keyed_dropout = False
        self.caches: dict[bool, LayerCache] = {}

    def load_vector(self, vector: Floats, is_training: bool) -> None:
        """Give the module the state of a new instance with these values, and then set its mode."""
        self._snapshot.restore_module()
        values = torch.from_numpy(np.require(vector, np.float32, "W")).to(self._device)
        self._loader.load_values(self._layout.split_vectors(values))
        self.module.train(is_training)
        self._cache = self.caches.get(is_training)

    def get_group_size(self, row_count: int) -> int:
        return 1

    @contextmanager
    def start_training(
        self, config: optimizer_kernels.KernelOptimizerConfig, states: Floats, step_counts: Doubles
    ) -> Iterator[base.Step]:
        (state,), layout = states, self._layout
        self.load_vector(state[optimizer_kernels.PARAMETERS], is_training=True)
        self._fingerprints = self._fingerprints or self._fingerprint_constants()
        optimizer = TorchOptimizer(
            config, self._loader.tensors, layout, state, float(step_counts[0])
        )

        def take_step(_: int, parts: Iterable[base.Minibatch]) -> None:
            for (features,), (targets,), keys, weight in parts:
                seed_generators(int(keys[0]), self._device)
                with KeyedDropout(keys) if self.uses_keyed_dropout else nullcontext():
                    outputs = self._compute_outputs(features)
                losses = self._objective.compute_losses(outputs, features, targets)
                torch.autograd.backward(losses.sum() * weight)
            optimizer.step()

        yield take_step
        self._check_constants()
        state[optimizer_kernels.PARAMETERS, : layout.size] = layout.read_vector(self.module)
        optimizer.write_state()

    def create_forward(self, parameters: Floats) -> base.Forward:
        loaded_model = None

        def run_model(model: int, features: Tensor) -> Tensor:
            nonlocal loaded_model
            if model != loaded_model or not self._is_pointwise:
                self.load_vector(parameters[loaded_model := model], is_training=False)
                seed_generators(0, self._device)
            return self._compute_outputs(features).clone()  # it may be a view of a parameter

        def forward(models: Indices, features: Tensor) -> Tensor:
            distinct_models, row_counts = np.unique(models, return_counts=True)
            groups = features.split_with_sizes(row_counts.tolist())
            return torch.cat(list(map(run_model, distinct_models.tolist(), groups, strict=True)))

        return forward

    def _compute_outputs(self, features: Tensor) -> Tensor:
        with self._cache.patch_layer_outputs(features) if self._cache else nullcontext():
            return run_module(self.module, features.clone())

    def _fingerprint_constants(self) -> dict[str, Hashable]:
        tensors = get_named_tensors(self.module) if self._constant_names else {}
        return {name: compute_fingerprint(tensors.get(name)) for name in self._constant_names}

    def _check_constants(self) -> None:
        """Reject a change that the dry run was too short to see. It would reach other clients."""
        for name, fingerprint in self._fingerprint_constants().items():
            if fingerprint != self._fingerprints[name]:
                raise InputError(
                    f"model.kind: training changed the frozen tensor {name!r}, which the first steps "
                    "left constant, so it is neither sent nor kept for each client. Make it a float "
                    "buffer that every training step writes to."
                )
