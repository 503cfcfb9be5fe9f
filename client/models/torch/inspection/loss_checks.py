"""Checks of how a loss treats a module's outputs, on a sample of the study's rows."""

import warnings
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from fedgap.client.models.torch.objective import Objective
from fedgap.client.models.torch.seeding import get_generator_states, isolate_generators
from fedgap.client.models.torch.tolerance import is_close
from fedgap.protocol.errors import InputError

Rows = tuple[Tensor, Tensor, Tensor]  # outputs, features and targets, each [row, ...]


def check_rows_are_independent(objective: Objective, rows: Rows) -> None:
    """Reject a loss in which one row's value depends on the other rows of the call.

    The gap and the membership test compare a row's loss between training sets, which has no
    meaning if it changes with the rows that are scored with it.
    """
    half = len(rows[0]) // 2
    indices = torch.arange(2 * half)
    with isolate_generators():
        initial_states = get_generator_states()
        expected = objective.compute_losses(*_select_rows(rows, indices))[:half]
        is_random = get_generator_states() != initial_states
    # A loss that draws random numbers gives the same draws only to a call of the same shape.
    for other_indices in [indices % half] + [indices[:half]] * (not is_random):
        with isolate_generators():
            actual = objective.compute_losses(*_select_rows(rows, other_indices))[:half]
        if not is_close(expected, actual):
            raise InputError(
                "model.loss: one row's loss depends on the other rows of its batch, as in Cox's "
                "partial likelihood or a contrastive loss. The gap is measured row by row, so the "
                "loss of a row must follow from its own outputs and target."
            )


def can_batch_loss(objective: Objective, rows: Rows) -> bool:
    """Return whether `vmap` gives the losses and gradients of separate calls for groups of rows."""
    half, results = len(rows[0]) // 2, []
    rows = _select_rows(rows, torch.arange(2 * half))
    with warnings.catch_warnings(record=True, action="always") as caught, suppress(Exception):
        for objective.can_batch_loss in (False, True):
            with isolate_generators():
                results.append(_differentiate_losses(objective, rows, [half, half]))
        return not caught and all(map(is_close, *results, strict=True))
    return False  # the loss branches on its values, or draws random numbers


def detect_probabilities(objective: Objective, output_samples: Iterable[Tensor]) -> bool:
    """Return whether a classifier's outputs must be read as probabilities.

    Args:
        objective: The classifier's objective.
        output_samples: Its outputs [row, output] under very different parameters.

    Raises:
        InputError: The default loss would take a single probability for a logit.
    """
    is_bounded = True
    for outputs in output_samples:
        if not (is_bounded := not ((outputs < 0) | (outputs > 1)).any()):
            break
    has_one_output = outputs.shape[1] == 1
    if objective.kind == "other":
        return is_bounded or (has_one_output and _has_threshold_at_one_half(objective))
    if is_bounded and has_one_output:
        raise InputError(
            "model.kind: the module returns a probability, and the default loss expects a logit. "
            "Remove its last sigmoid, or set model.loss to a loss on probabilities."
        )
    return False


def check_padding_is_masked(objective: Objective, rows: Rows) -> None:
    """Reject a loss that masks targets by the features' pad value, which they do not have."""
    shape, (outputs, features, targets) = objective.shape, rows
    if shape.target_pad is None or shape.feature_pad in (None, shape.target_pad):
        return
    losses, gradients = _differentiate_losses(objective, rows)
    other_targets = targets.masked_fill(targets == shape.target_pad, shape.feature_pad)
    try:
        other_losses, other_gradients = _differentiate_losses(
            objective, (outputs, features, other_targets)
        )
    except IndexError, RuntimeError:  # that value is no valid target
        return
    is_masked = other_gradients.count_nonzero() <= gradients.count_nonzero() < gradients.numel()
    if is_masked and not is_close(losses, other_losses):
        raise InputError(
            f"data.pad: padded targets are {shape.target_pad:g}, but model.loss masks those that "
            f"are {shape.feature_pad:g}. Mask {shape.target_pad:g} in the loss, or give data.pad "
            "as a table with the target's own value."
        )


def _has_threshold_at_one_half(objective: Objective) -> bool:
    """Return whether the loss is indifferent between two classes at 0.5, as a squared error is."""
    outputs, targets = torch.full((2, 1), 0.5), torch.arange(2)
    losses = objective.compute_losses(outputs, outputs, targets)
    return bool(losses[0] > 0) and is_close(losses[0], losses[1])


def _select_rows(rows: Rows, indices: Tensor) -> Rows:
    return rows[0][indices], rows[1][indices], rows[2][indices]


def _differentiate_losses(
    objective: Objective, rows: Rows, group_sizes: Iterable[int] = ()
) -> tuple[Tensor, Tensor]:
    """Return the losses [row], and the gradient of their sum in the outputs."""
    outputs = rows[0].detach().requires_grad_()
    losses = objective.compute_losses(outputs.clone(), *rows[1:], list(group_sizes))
    return losses, torch.autograd.grad(losses.sum(), outputs)[0]
