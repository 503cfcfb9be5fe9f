"""A logged model as a state dict, as a module, and as a predictor."""

from __future__ import annotations  # some types are imported only for the type checker

import math
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedgap.client.models import MODELS
from fedgap.experiments.artifacts.coefficients import (
    Coefficient,
    ReplicateModel,
    compute_coefficients,
)
from fedgap.experiments.artifacts.columns import ColumnTransform
from fedgap.experiments.planning.plan import Plan
from fedgap.protocol.arrays import Array, Floats
from fedgap.protocol.config import objects
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor, nn

_PREDICTION_BATCH_SIZE = 512  # rows that are predicted at a time


class ModelIdentity(NamedTuple):
    """Identifies one of a run's logged models."""

    cell: int
    dataset: int
    run: int
    client: str


class LoggedModel:
    """One client's final model in one federation.

    Attributes:
        vector: The flattened parameters.
        columns: The table's encoding, or None unless the study's data is a file.
        identity: The model's cell, dataset, run and client.
        is_personal: Whether clients trained their own models, fully or in part.
    """

    def __init__(
        self,
        cell: ResolvedConfig,
        vector: Floats,
        scaling: Floats | None,
        get_plan: Callable[[], Plan | None],
        get_replicates: Callable[[], Iterable[ReplicateModel]],
        identity: ModelIdentity,
        is_personal: bool,
    ) -> None:
        self.identity, self.is_personal = identity, is_personal
        self.vector, self._cell = vector, cell
        self._get_plan, self._get_replicates = get_plan, get_replicates
        self.columns = ColumnTransform(cell, scaling) if cell.study.data.source == "file" else None

    @property
    def is_linear(self) -> bool:
        """Whether it has `coefficients`: it is the model "linear" or "logistic", on a table."""
        return bool(self.columns) and self._cell.study.model.kind in ("linear", "logistic")

    @property
    def random_constants(self) -> list[str]:
        """The frozen tensors that a new instance of the module would draw differently."""
        return list(self._cell.description.model_details.get("random_constants", ()))

    def coefficients(self) -> list[Coefficient]:
        """Return the coefficients in the columns' units, with statistics over the replicates.

        With an ε, those statistics are NaN.

        Raises:
            InputError: `is_linear` is false.
        """
        if not (self.columns and self.is_linear):
            raise InputError(
                "Only the models 'linear' and 'logistic' on a table have coefficients."
            )
        return compute_coefficients(self._cell, self.vector, self.columns, self._get_replicates())

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors that training changes, by name.

        If the run was opened with a study, this includes the randomly initialized frozen tensors.
        Otherwise it imports none of the user's code.
        """
        if self._cell.study.model.kind in MODELS and not self._cell.preamble.layout.choices:
            return dict(self.module().state_dict())
        tensors = {
            name: tensor.abs() if name.endswith("running_var") else tensor.clone()
            for name, tensor in self._split_vector().items()
        }
        if self.random_constants and self._get_plan():
            from fedgap.client.models.torch.vector import get_named_tensors

            constants = get_named_tensors(self.module().train())  # eval() may alter them
            tensors |= {name: constants[name].detach() for name in self.random_constants}
        return tensors

    def module(self) -> nn.Module:
        """Return a new module with these parameters, in evaluation mode, for inputs as in training.

        Raises:
            InputError: The model is a vote, or a custom module that the study does not build.
        """
        import torch

        from fedgap.client.models.torch import built_in

        kind, details = self._cell.study.model.kind, self._cell.description.model_details
        if kind not in MODELS:
            return self._restore_custom_module()
        if self._cell.preamble.layout.choices:
            raise InputError(f"A table's model is no module, but the index {self.vector[0]:.0f}.")
        module: nn.Module = built_in.LocationModule(len(self.vector))
        if kind != "mean":
            bias = self._cell.study.model.options.get("bias", True)
            bound = details.get("output_bound", math.inf)
            module = built_in.build_dense_module(details["widths"], bias, bound, flat=False)
        torch.nn.utils.vector_to_parameters(torch.tensor(self.vector), module.parameters())
        return module.eval()

    def predict(self, rows: Any) -> Array:
        """Return [row] or [row, target] values in original units, or [row, class] probabilities.

        Args:
            rows: For a table, a file, a data frame or a dict with its original columns. Otherwise
                an array of features.
        """
        import torch

        from fedgap.client.models.torch.objective import convert_to_logits

        features = torch.as_tensor(self.columns.inputs(rows) if self.columns else rows)
        features = features.float() if features.is_floating_point() else features
        module = self.module()
        with torch.no_grad():
            outputs = torch.cat(
                [module(part) for part in torch.split(features, _PREDICTION_BATCH_SIZE)]
            ).float()
        outputs = outputs.reshape(len(features), -1)
        if "error" in self._cell.description.metrics:
            are_probabilities = "probability_outputs" in self._cell.description.model_details
            logits = convert_to_logits(outputs, max(outputs.shape[1], 2), are_probabilities)
            return np.asarray(logits.softmax(1).numpy())
        numbers = self.columns.rescale_outputs(outputs.numpy()) if self.columns else outputs.numpy()
        return numbers[:, 0] if numbers.shape[1] == 1 else numbers

    def _split_vector(self) -> dict[str, Tensor]:
        import torch

        shapes = {
            tensor.name: tensor.shape
            for tensor in self._cell.preamble.layout.tensors
            if tensor.role in ("shared", "personal", "vote")
        }
        parts = torch.split(torch.tensor(self.vector), [*map(math.prod, shapes.values())])
        return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def _restore_custom_module(self) -> nn.Module:
        """Build the module from the caller's study, importing nothing that the logs name."""
        from fedgap.client.models.torch.custom import restore_module
        from fedgap.client.sources import open_source

        logged = self._cell
        if not (plan := self._get_plan()):
            raise InputError(
                f"The module would import {logged.study.model.kind!r}, which the run directory "
                "names. If that is your own code, give the study file too, as "
                "fedgap.open(DIR, study) or with --study."
            )
        cells = [
            cell
            for cell in plan.manifest.cells
            if _describe_model_table(cell) == _describe_model_table(logged)
        ]
        cells.sort(
            key=lambda cell: (
                cell.study.model != logged.study.model,
                cell.study.data != logged.study.data,
            )
        )
        for cell in cells:
            plan.prepare_process()
            table, spec = cell.study.model, open_source(cell.study, plan.study_directory).spec
            module = restore_module(table.kind, table.options, spec, self._split_vector())
            if module is not None:
                return module
        raise InputError(
            f"This study does not make the logged model, which has {len(self.vector):,} parameters "
            f"and [model] {logged.study.model.model_dump()}. Give the settings that the run had."
        )


def _describe_model_table(cell: ResolvedConfig) -> dict[str, str]:
    """Return [model] without its objects' digests, which change with the version of Python."""
    table = cell.study.model.model_dump()
    return {
        key: re.sub(rf"{objects.OBJECT_MODULE_PREFIX}\w+:", "", repr(table[key])) for key in table
    }
