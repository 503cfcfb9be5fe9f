"""The interface of models. Parameters are flat float32 vectors, and each call handles many models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

import numpy as np

from fedgap.client.models.scores import ExampleScores
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.protocol.arrays import Array, Doubles, Floats, Indices, Keys
from fedgap.protocol.config.layout import TensorSpec

if TYPE_CHECKING:
    import torch

EngineName = Literal["auto", "pytorch"]  # the values of `model.engine`


@dataclass(frozen=True)
class OptimizerConfig:
    """Local training settings. The loss's gradient is clipped to the norm `clip`.

    The optimizer then receives gradient + proximal (θ - θ_initial) + correction + weight_decay θ.
    """

    lr: float
    adam: bool = False  # torch.optim.Adam's defaults; moments start at 0 unless passed in
    steps: int | None = None  # exactly one of steps and epochs is set
    epochs: int | None = None
    batch_size: int | None = None  # None for the full batch; otherwise reshuffled every epoch
    proximal: float = 0.0
    momentum: float = 0.0  # as in torch.optim.SGD; moments start at 0 unless passed in
    weight_decay: float = 0.0
    clip: float | None = None  # as in torch.nn.utils.clip_grad_norm_
    masked: bool = False  # `corrections` is a mask: 1 for trainable parameters, 0 for frozen ones

    def count_steps(self, sample_counts: Array) -> Array:
        """Return the number of steps on datasets of sizes `sample_counts`."""
        batch_counts = -(-sample_counts // (self.batch_size or sample_counts))
        steps: Array = (
            self.epochs * batch_counts if self.epochs else np.full_like(sample_counts, self.steps)
        )
        return steps


class Model(Protocol):
    """A stateless model: every result is a pure function of the call's arguments."""

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """The tensors of a parameter vector in order, followed by those that are never sent."""

    @property
    def parameter_count(self) -> int:
        """The length of a parameter vector."""

    @property
    def loss(self) -> Literal["squared", "cross-entropy", "other"]:
        """The kind of loss."""

    @property
    def metrics(self) -> tuple[str, ...]:
        """("loss",), or ("loss", "error") for a classifier."""

    @property
    def forward_macs(self) -> int:
        """The approximate number of multiply-adds in one example's forward pass."""

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a model's results are bitwise independent of the other models in a call."""

    @property
    def details(self) -> Mapping[str, Any]:
        """JSON metadata for the manifest, possibly empty. "notes" lists messages for the user."""

    def initialize_parameters(self, keys: Keys) -> Floats:
        """Return initial parameters [model, parameter], one vector for each RNG key."""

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
        """Train model i on the dataset `sets[i]`.

        Args:
            parameters: [model, parameter] The initial parameters, which are not modified.
            data: The datasets.
            sets: [model] Indices of datasets in `data`.
            keys: [model] RNG keys for shuffling.
            config: The optimizer settings.
            corrections: [model, parameter] Added to each gradient, or a mask if `config.masked`.
            moments: [model, 2 * parameter_count + 1] First moments, second moments and step count,
                to resume Adam or momentum. Initially zeros, and updated in place.
            step_offsets: [model] The steps that earlier calls took with the same keys. The epoch
                continues from there.

        Returns:
            [model, parameter] The trained parameters.
        """

    def risks(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> Doubles:
        """Return the mean metrics [pair, metric] of model `models[i]` on dataset `sets[i]`.

        Args:
            parameters: [model, parameter] The models' parameters.
            data: The datasets.
            models: [pair] Sorted indices into `parameters`.
            sets: [pair] Indices of datasets in `data`.
        """

    def predict(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> Floats:
        """Return the concatenated outputs or logits [row, output] for the arguments of `risks`."""

    def scores(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> ExampleScores:
        """Return the concatenated per-example losses and margins for the arguments of `risks`."""


@runtime_checkable
class DeviceModel(Protocol):
    """A model that can run on a torch device. Testing for it does not import torch."""

    def move_to(self, device: torch.device) -> None:
        """Run all later calls on `device`."""


class ModelConfig(Protocol):
    """A built-in `model.kind`: a pydantic model whose fields are the keys of [model]."""

    def build_model(self, shape: DataSpec, samples: Sequence[int]) -> Model:
        """Build the model, without importing numba or torch.

        Args:
            shape: The schema of the data.
            samples: n_k for each client.

        Raises:
            InputError: This kind does not suit the data. The message names one that does.
        """
