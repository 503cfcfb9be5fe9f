"""The kind `table`: a finite set of models, defined by their losses on a finite alphabet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fedgap.client.models.base import OptimizerConfig
from fedgap.client.models.scores import ExampleScores
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.client.sources.synthetic.finite import FiniteDataSpec
from fedgap.protocol.arrays import Array, Doubles, Floats, Indices, Keys
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.distributions import validate_numbers
from fedgap.protocol.config.layout import TensorSpec
from fedgap.protocol.errors import InputError


class LossTableConfig(Options):
    """`losses` is [point][model], or [client][point][model]."""

    losses: list[list[float]] | list[list[list[float]]]

    def build_model(self, shape: DataSpec, samples: Sequence[int]) -> LossTableModel:
        if not isinstance(shape, FiniteDataSpec):
            raise InputError("model.kind: 'table' needs data.source = 'finite'.")
        losses = validate_numbers(self.losses, "model.losses")
        point_count = shape.probabilities.shape[-1]
        if losses.shape[-2] != point_count:
            raise InputError(
                f"model.losses: {losses.shape[-2]} rows for {point_count} points. "
                "Expected one row per point."
            )
        if losses.ndim > 2 and len(losses) != len(samples):
            raise InputError(
                f"model.losses: {len(losses)} tables for {len(samples)} clients. "
                "Expected one table, or one per client."
            )
        if losses.min() < 0:
            raise InputError(f"model.losses: {losses.min():g} is negative. Expected at least 0.")
        return LossTableModel(np.broadcast_to(losses, (len(samples), *losses.shape[-2:])))


@dataclass(frozen=True)
class LossTableModel:
    """A `Model` whose only parameter is an index into the loss table."""

    losses: Doubles  # [client, point, model]
    parameter_count = 1
    metrics = ("loss",)
    is_batch_invariant = True

    @property
    def loss(self) -> Literal["other"]:
        return "other"

    @property
    def model_count(self) -> int:
        """The number of models."""
        return int(self.losses.shape[-1])

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (TensorSpec(name="model", shape=(1,), role="vote", choices=self.model_count),)

    @property
    def forward_macs(self) -> int:
        return self.model_count

    @property
    def details(self) -> dict[str, Any]:
        return {"models": self.model_count, "loss_range": [self.losses.min(), self.losses.max()]}

    def count_point_occurrences(self, data: PackedDatasets) -> Indices:
        """Return each dataset's type [set, point]: the counts that determine its risks."""
        set_count, point_count = len(data.sizes), self.losses.shape[1]
        flat_indices = np.repeat(np.arange(set_count) * point_count, data.sizes) + data.features[
            :, 0
        ].astype(int)
        return np.bincount(flat_indices, minlength=set_count * point_count).reshape(
            set_count, point_count
        )

    def compute_type_risks(self, types: Array, clients: Array | int) -> Doubles:
        """Return L_k of [B] (6) as [set, model]. A fixed summation order makes it reproducible."""
        totals = np.zeros((len(types), self.model_count))
        for point, counts in enumerate(types.T):
            totals += counts[:, None] * self.losses[clients, point]
        risks: Doubles = totals / types.sum(axis=1, keepdims=True)
        return risks

    def compute_risk_table(self, data: PackedDatasets) -> Doubles:
        """Return the risk [set, model] of every model on every dataset."""
        return self.compute_type_risks(
            self.count_point_occurrences(data), data.targets[data.offsets[:-1]].astype(int)
        )

    def compute_report_columns(self, data: PackedDatasets, sets: Indices) -> dict[str, Array]:
        """Return the log columns that the information terms need: the types and risks of `sets`."""
        return {
            "type": self.count_point_occurrences(data).astype(np.int32)[sets],
            "table": self.compute_risk_table(data)[sets],
        }

    def risks(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> Doubles:
        return self.compute_risk_table(data)[sets, parameters[models, 0].astype(int), None]

    def predict(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> Floats:
        return np.repeat(parameters[models], data.sizes[sets], axis=0)

    def scores(
        self, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
    ) -> ExampleScores:
        rows = data.get_row_indices(sets)
        model_indices = self.predict(parameters, data, models, sets)[:, 0]
        entries = np.array([data.targets[rows], data.features[rows, 0], model_indices], int)
        losses = self.losses[tuple(entries)].astype(np.float32)
        return ExampleScores(losses, losses, np.zeros(len(rows), bool))

    def initialize_parameters(self, keys: Keys) -> Floats:
        return np.full((len(keys), 1), -1, np.float32)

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
        raise InputError("model.kind: a table has no gradient. Use client.algorithm = 'gibbs'.")
