"""The loss of a torch module: the default one for the data, or the user's own."""

import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedgap.client.models.scores import ExampleScores
from fedgap.client.sources.data import DataSpec
from fedgap.protocol.config import components
from fedgap.protocol.errors import InputError


class Objective:
    """Scores outputs [row, output]. Where rows have no target, their features are the target.

    Attributes:
        has_probability_outputs: The classifier returns probabilities, and not logits.
        can_batch_loss: `torch.func.vmap` can apply the user's loss to several groups of rows.
    """

    def __init__(self, shape: DataSpec, loss: str | None) -> None:
        self.shape = shape
        self.output_count = shape.class_count or (
            shape.target_count if shape.has_target else shape.feature_count
        )
        self.metrics = ("loss", "error") if shape.class_count else ("loss",)
        self.kind: Literal["squared", "cross-entropy", "other"] = (
            "other" if loss else "cross-entropy" if shape.class_count else "squared"
        )
        self._custom_loss = None if loss is None else _import_loss(loss)
        self.has_probability_outputs = self.can_batch_loss = False

    def compute_predictions(self, outputs: Tensor) -> Tensor:
        """Return a classifier's logits [row, class], and otherwise `outputs` themselves."""
        if self.shape.class_count:
            outputs = convert_to_logits(
                outputs, self.shape.class_count, self.has_probability_outputs
            )
        if outputs.shape[1] != self.output_count and (
            self.shape.class_count or not self._custom_loss
        ):
            raise InputError(
                f"model.kind: the module gives {outputs.shape[1]} outputs for a point, and this "
                f"data needs {self.output_count}."
            )
        return outputs

    def compute_losses(
        self, outputs: Tensor, features: Tensor, targets: Tensor, group_sizes: Sequence[int] = ()
    ) -> Tensor:
        """Return each row's loss [row].

        `group_sizes` divides the rows among federations or datasets, if there are several. The
        user's loss sees one group at a time.
        """
        if self.shape.class_count:
            targets = targets.long()
        elif not self.shape.has_target:
            targets = features
        if not self._custom_loss:
            predictions = self.compute_predictions(outputs)
            if self.shape.class_count:
                return cross_entropy(predictions, targets, reduction="none")
            return (predictions - self._mask_padding(outputs, targets)).square().sum(1)
        if len(group_sizes) < 2:
            return self._apply_custom_loss(outputs, targets)
        losses, start = [], 0
        for size, equal_groups in itertools.groupby(group_sizes):
            count = len(list(equal_groups))
            arguments = [
                torch.unflatten(tensor[start : start + count * size], 0, (count, size))
                for tensor in (outputs, targets)
            ]
            if self.can_batch_loss and count > 1:
                losses.append(torch.func.vmap(self._apply_custom_loss)(*arguments).flatten())
            else:
                losses += map(self._apply_custom_loss, *arguments, strict=True)
            start += count * size
        return torch.cat(losses)

    def compute_metrics(
        self, outputs: Tensor, features: Tensor, targets: Tensor, group_sizes: Sequence[int] = ()
    ) -> Tensor:
        """Return [row, metric]: each row's loss, and for a classifier its error."""
        losses = self.compute_losses(outputs, features, targets, group_sizes)
        if not self.shape.class_count:
            return losses[:, None]
        is_wrong = self.compute_predictions(outputs).argmax(1) != targets
        return torch.stack([losses, torch.where(losses.isfinite(), is_wrong, torch.nan)], 1)

    def compute_scores(
        self, outputs: Tensor, features: Tensor, targets: Tensor, group_sizes: Sequence[int] = ()
    ) -> ExampleScores:
        """Return each row's scores. Where outputs do not match the target, the margin is the loss."""
        losses = self.compute_losses(outputs, features, targets, group_sizes).float().numpy()
        predictions = self.compute_predictions(outputs).float()
        targets = (targets if self.shape.has_target else features).float()
        if self.shape.class_count:
            return ExampleScores.from_logits(predictions.numpy(), targets.numpy())._replace(
                loss=losses
            )
        if predictions.numel() != targets.numel():
            return ExampleScores(losses, losses, np.zeros(len(losses), bool))
        targets = self._mask_padding(predictions, targets)
        return ExampleScores.from_regression_outputs(predictions.numpy(), targets.numpy())._replace(
            loss=losses
        )

    def _mask_padding(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return `targets` in the shape of `outputs`, with a residual of 0 at padded positions."""
        targets = targets.reshape(outputs.shape)
        if self.shape.target_pad is None:
            return targets
        return torch.where(targets == self.shape.target_pad, outputs.detach(), targets)

    def _apply_custom_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        assert self._custom_loss
        # Outputs [row, 1] minus targets [row] would be a square, so neither keeps such an axis.
        losses = self._custom_loss(
            *(tensor.squeeze(1) if tensor.ndim > 1 else tensor for tensor in (outputs, targets))
        )
        row_count = len(outputs)
        if not isinstance(losses, Tensor) or losses.shape not in [(row_count,), (row_count, 1)]:
            raise InputError(
                "model.loss: it must return a tensor with one loss for each point, but for "
                f"{row_count} points it returned {describe_value(losses)}."
            )
        return losses.flatten()


def convert_to_logits(outputs: Tensor, class_count: int, are_probabilities: bool) -> Tensor:
    """Return a classifier's logits [row, class]. One output for two classes becomes two."""
    if class_count == 2 and outputs.shape[1] == 1:
        logits = outputs.logit(torch.finfo().eps) if are_probabilities else outputs
        return torch.cat([torch.zeros_like(logits), logits], 1)
    return outputs.clamp(min=torch.finfo().tiny).log() if are_probabilities else outputs


def run_module(module: nn.Module, features: Tensor) -> Tensor:
    """Return the float32 outputs [row, output] of `module` on `features` [row, ...]."""
    return flatten_outputs(module(features), len(features))


def flatten_outputs(outputs: object, row_count: int) -> Tensor:
    """Return what a module returned for `row_count` rows as float32 [row, output]."""
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != (row_count,):
        raise InputError(
            "model.kind: the module must return a tensor with one row for each point, but for "
            f"{row_count} points it returned {describe_value(outputs)}."
        )
    return outputs.reshape(row_count, -1).float()


def describe_value(value: object) -> str:
    """Describe what the user's code returned, for an error message."""
    return (
        f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    )


def _import_loss(name: str) -> functools.partial[Tensor]:
    if ":" not in name:
        raise InputError(f'model.loss: should be "module:callable", not {name!r}.')
    loss = components.resolve_factory(name, {}, "model.loss")
    if inspect.isclass(loss) or not callable(loss):
        raise InputError(
            f"model.loss: {name!r} is not a function of (outputs, targets), as "
            "'torch.nn.functional:l1_loss' is."
        )
    reduces = (
        not inspect.isbuiltin(loss) and "reduction" in components.get_signature(loss).parameters
    )
    return functools.partial(loss, **({"reduction": "none"} if reduces else {}))
