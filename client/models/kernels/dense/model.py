"""The `Model` classes on the dense kernels, which are imported lazily since numba loads slowly."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from fedgap.client.models import arguments
from fedgap.client.models.base import OptimizerConfig
from fedgap.client.models.scores import ExampleScores
from fedgap.client.sources.data import PackedDatasets
from fedgap.protocol.arrays import Array, Doubles, Floats, Indices, Keys
from fedgap.protocol.config.layout import TensorSpec
from fedgap.protocol.keys import uniform

if TYPE_CHECKING:
    from fedgap.client.models.kernels.dense.passes import ScratchLayout


@dataclass(frozen=True)
class DenseNetwork:
    """A ReLU network, with squared loss for one output and softmax cross-entropy for more.

    Parameters are in PyTorch's order: layer by layer, weights [output, input] and then biases.
    """

    widths: tuple[int, ...]  # the features, the hidden layers, the outputs
    bias: bool = True
    weight_bound: float = math.inf  # B
    output_bound: float = math.inf  # R
    sizing: dict[str, Any] | None = None  # the theorem's quantities, if it determined the widths
    is_batch_invariant = True

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """The tensors, named as in an `nn.Sequential` of alternating Linear and ReLU layers."""
        return tuple(
            TensorSpec(name=f"{2 * layer}.{name}", shape=shape)
            for layer, (inputs, outputs) in enumerate(pairwise(self.widths))
            for name, shape in [("weight", (outputs, inputs)), ("bias", (outputs,))][
                : 1 + self.bias
            ]
        )

    @property
    def parameter_count(self) -> int:
        return sum((inputs + self.bias) * outputs for inputs, outputs in pairwise(self.widths))

    @property
    def loss(self) -> Literal["squared", "cross-entropy"]:
        return "squared" if self.widths[-1] == 1 else "cross-entropy"

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("loss",) if self.widths[-1] == 1 else ("loss", "error")

    @property
    def forward_macs(self) -> int:
        return self.parameter_count

    @property
    def details(self) -> dict[str, Any]:
        """The widths, and L, W, B and R of Chakraborty and Bartlett's Definition 2."""
        bounds = {"weight_bound": self.weight_bound, "output_bound": self.output_bound}
        details = {
            "widths": list(self.widths),
            "depth": len(self.widths) - 1,
            "weights": self.parameter_count,
        } | {name: bound for name, bound in bounds.items() if bound < math.inf}
        return details | ({"sizing": self.sizing} if self.sizing else {})

    def initialize_parameters(self, keys: Keys) -> Floats:
        """Sample uniformly within ±1/√inputs, as `nn.Linear` does, and clip to the weight bound."""
        inputs, outputs = np.array(self.widths[:-1]), np.array(self.widths[1:])
        limits = np.repeat(inputs**-0.5, (inputs + self.bias) * outputs)
        out = np.empty((len(keys), len(limits)), np.float32)
        chunk_size = 2**14 // len(limits) + 1  # keeps the temporaries in the CPU cache
        for start in range(0, len(keys), chunk_size):
            draws = uniform(keys[start : start + chunk_size], len(limits))
            out[start : start + chunk_size] = (2 * draws - 1) * limits
        return out.clip(-self.weight_bound, self.weight_bound, out=out)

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
        from fedgap.client.models import optimizer_kernels
        from fedgap.client.models.kernels.dense import training

        layers, layout = self._training_layout
        kernel_arguments = arguments.prepare_training_arguments(
            self.parameter_count, parameters, corrections, moments, data, sets, keys, step_offsets
        )
        kernel_config = optimizer_kernels.create_kernel_config(
            config, corrections, moments, self.weight_bound
        )
        memory = optimizer_kernels.allocate_aligned(layout.scratch_size)
        state = optimizer_kernels.allocate_states(1, layout.parameter_count)[0]
        order = np.empty(data.sizes.max(initial=0), np.int64)
        out = np.empty(parameters.shape, np.float32)
        data_arrays = arguments.prepare_data_arrays(data, self.widths[0])
        training.train_models(
            layers,
            layout,
            memory,
            kernel_config,
            state,
            order,
            *kernel_arguments[:3],
            *data_arrays,
            *kernel_arguments[3:],
            out,
        )
        return out

    def risks(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> Doubles:
        return self._evaluate_pairs(parameters, data, models, sets, 0)[0]

    def predict(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> Floats:
        return self._evaluate_pairs(parameters, data, models, sets, int(data.sizes[sets].sum()))[1]

    def scores(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> ExampleScores:
        compute_scores = (
            ExampleScores.from_regression_outputs
            if self.widths[-1] == 1
            else ExampleScores.from_logits
        )
        return compute_scores(
            self.predict(parameters, data, models, sets), data.targets[data.get_row_indices(sets)]
        )

    def _evaluate_pairs(
        self,
        parameters: Floats,
        data: PackedDatasets,
        models: Indices,
        sets: Indices,
        prediction_count: int,
    ) -> tuple[Doubles, Floats]:
        from fedgap.client.models import optimizer_kernels
        from fedgap.client.models.kernels.dense import network

        layers, layout = self._layout
        kernel_arguments = self._prepare_pairs(parameters, data, models, sets)
        memory = optimizer_kernels.allocate_aligned(layout.scratch_size)
        packed = optimizer_kernels.allocate_aligned(layout.parameter_count)
        risks = np.empty((len(sets), len(self.metrics)))
        predictions = np.empty((prediction_count, self.widths[-1]), np.float32)
        network.evaluate_models(
            layers, layout, memory, packed, *kernel_arguments, risks, predictions
        )
        return risks, predictions

    def _prepare_pairs(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> tuple[Floats, Floats, Floats, Indices, Indices, Indices]:
        parameters, models, sets = arguments.prepare_evaluation_arguments(
            self.parameter_count, parameters, data, models, sets
        )
        return parameters, *arguments.prepare_data_arrays(data, self.widths[0]), models, sets

    @cached_property
    def _layout(self) -> tuple[Array, ScratchLayout]:
        from fedgap.client.models.kernels.dense.passes import compute_layout

        return compute_layout(self.widths, self.bias, float(self.output_bound))

    @property
    def _training_layout(self) -> tuple[Array, ScratchLayout]:
        return self._layout


class LeastSquares(DenseNetwork):
    """A network with no hidden layer and one output, on kernels specialized for few features."""

    max_features = 14  # a vector also holds the intercept's 1 and the target

    def risks(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> Doubles:
        from fedgap.client.models.kernels.dense import quadratic

        kernel_arguments = self._prepare_pairs(parameters, data, models, sets)
        columns, out = np.empty(data.features.size, np.float32), np.empty((len(sets), 1))
        quadratic.compute_linear_risks(
            columns, np.zeros(len(data.offsets), np.bool_), *kernel_arguments, out
        )
        return out

    @property
    def _training_layout(self) -> tuple[Array, ScratchLayout]:
        from fedgap.client.models.kernels.dense import passes, quadratic

        layout = passes.ScratchLayout(
            int(quadratic.STRIDE), int(quadratic.SCRATCH_SIZE), kind=passes.LEAST_SQUARES
        )
        return np.empty(0, passes.LAYER_DTYPE), layout


class MeanModel(DenseNetwork):
    """The mean: θ has one parameter per feature, starts at 0, and is the output for every input."""

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (TensorSpec(name="location", shape=(self.parameter_count,)),)

    @property
    def details(self) -> dict[str, Any]:
        return {}

    def initialize_parameters(self, keys: Keys) -> Floats:
        return np.zeros((len(keys), self.parameter_count), np.float32)

    def risks(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> Doubles:
        from fedgap.client.models.kernels.dense import quadratic

        kernel_arguments = self._prepare_pairs(parameters, data, models, sets)
        set_count, out = len(data.offsets) - 1, np.empty((len(sets), 1))
        quadratic.compute_mean_risks(
            np.zeros((set_count, self.parameter_count)),
            np.full(set_count, -1.0),
            *kernel_arguments,
            out,
        )
        return out

    def predict(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> Floats:
        return np.repeat(parameters[models], data.sizes[sets], axis=0)

    def scores(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> ExampleScores:
        outputs = self.predict(parameters, data, models, sets)
        return ExampleScores.from_regression_outputs(
            outputs, data.features[data.get_row_indices(sets)]
        )

    @property
    def _training_layout(self) -> tuple[Array, ScratchLayout]:
        from fedgap.client.models.kernels.dense import passes
        from fedgap.client.models.optimizer_kernels import pad_to_lanes

        size = pad_to_lanes(self.parameter_count)
        return np.empty(0, passes.LAYER_DTYPE), passes.ScratchLayout(size, size, kind=passes.MEAN)
