"""A dry run on a few rows, which profiles a module and rejects an invalid one early."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedgap.client.models.torch.batch_norm import get_batch_norms
from fedgap.client.models.torch.batches import fetch_batch
from fedgap.client.models.torch.functional import is_plain_embedding
from fedgap.client.models.torch.inspection import loss_checks
from fedgap.client.models.torch.inspection.module_state import ModuleState, probe_state
from fedgap.client.models.torch.inspection.snapshot import ModuleSnapshot
from fedgap.client.models.torch.objective import Objective, run_module
from fedgap.client.models.torch.seeding import isolate_generators
from fedgap.client.models.torch.tolerance import is_close
from fedgap.client.models.torch.vector import get_named_tensors
from fedgap.client.sources.data import PackedDatasets
from fedgap.protocol.errors import InputError

_ROW_COUNT = 6  # in a call of the module
_SAMPLE_SIZE = 192  # rows for the checks of the loss, and for the engines' trial
_MAX_LOSS_VALUES = 2**20  # outputs in a check of the loss
_PERTURBATION_SCALES = [0.3, -0.3, 1, -1, 3, -3, 10, -10] * 2


@dataclass(frozen=True)
class ModuleProfile:
    """The results of the dry run. Counts are per row."""

    state: ModuleState
    output_count: int
    forward_macs: int  # multiply-adds, in the layers that have a matrix or a filter
    macs_by_layer: Mapping[str, int]  # by the layer's path
    activation_count: int  # the output elements of all layers
    is_pointwise: bool  # in evaluation, a row's outputs depend on no other row and no earlier call
    mixes_in_training: bool  # they depend on the other rows in training, as with BatchNorm
    reference_reason: str | None  # why only a real module gives the right results, if so
    vmap_unsupported_reason: str | None  # why `vmap` does not, where one pass shows it
    sample: PackedDatasets  # one set of the study's rows

    @property
    def can_split_batches(self) -> bool:
        """Whether the gradient of a batch may be accumulated over parts of it."""
        return not (self.mixes_in_training or self.state.layout.statistics or self.reference_reason)


def profile_module(
    module: nn.Module, objective: Objective, examples: PackedDatasets, name: str
) -> ModuleProfile:
    """Run `module` forward and backward, leave it as it was, and complete `objective`.

    Args:
        module: A module in training mode, with at least one trainable parameter.
        objective: Its loss.
        examples: Some of the study's rows.
        name: The study's name for the module.

    Raises:
        InputError: The module or the loss cannot give right results.
    """
    order = np.resize(np.random.default_rng(0).permutation(len(examples.targets)), _SAMPLE_SIZE)
    sample = examples.select_rows(order, np.array([_SAMPLE_SIZE]))
    all_rows = np.arange(_SAMPLE_SIZE)
    # A broken augmentation is rejected now.
    fetch_batch(sample, all_rows[None], np.zeros(1, np.uint64))
    features, targets = (tensor[0] for tensor in fetch_batch(sample, all_rows[None]))
    batch, snapshot = features[:_ROW_COUNT], ModuleSnapshot(module, get_named_tensors(module))

    def compute_outputs(rows: Tensor) -> Tensor:
        with isolate_generators():
            return run_module(module, rows.clone())

    module.eval()
    monitor = _ForwardMonitor(name if objective.shape.has_rescaled_codes else None)
    with ExitStack() as hooks, monitor:
        for path, layer in module.named_modules():
            hooks.enter_context(layer.register_forward_hook(partial(monitor.count_macs, path)))
        outputs = compute_outputs(batch.clone().requires_grad_(objective.shape.has_rescaled_codes))
    outputs = outputs.detach().clone()
    objective.compute_metrics(outputs, batch, targets[:_ROW_COUNT])
    is_pointwise = is_close(outputs[:2], compute_outputs(batch[:2]))
    is_pointwise &= all(layer.running_var is not None for layer in get_batch_norms(module))

    snapshot.restore_module()
    with _ForwardMonitor(None) as training_monitor:
        training_outputs = compute_outputs(batch).detach().clone()
    snapshot.restore_module()
    other_batch = torch.cat([batch[:2], features[_ROW_COUNT : 2 * _ROW_COUNT - 2]])
    mixes_in_training = bool(get_batch_norms(module)) or not is_close(
        training_outputs[:2], compute_outputs(other_batch)[:2]
    )
    snapshot.restore_module()
    state = probe_state(module, snapshot, objective, batch, targets[:_ROW_COUNT])

    def iterate_perturbed_outputs() -> Iterator[Tensor]:
        yield outputs
        generator = torch.Generator().manual_seed(0)
        for scale in _PERTURBATION_SCALES:
            snapshot.restore_module()
            with torch.no_grad():
                for parameter in filter(lambda tensor: tensor.requires_grad, module.parameters()):
                    parameter.add_(torch.rand(parameter.shape, generator=generator), alpha=scale)
                module.eval()
                perturbed_outputs = compute_outputs(batch)
            yield perturbed_outputs

    if objective.shape.class_count:
        objective.has_probability_outputs = loss_checks.detect_probabilities(
            objective, iterate_perturbed_outputs()
        )
        snapshot.restore_module()
    if objective.kind == "other":
        row_count = int(np.clip(_MAX_LOSS_VALUES // outputs.shape[1], _ROW_COUNT, _SAMPLE_SIZE))
        repeated_outputs = outputs[torch.arange(row_count) % (_ROW_COUNT - 1)]
        rows = repeated_outputs, features[:row_count], targets[:row_count]
        loss_checks.check_rows_are_independent(objective, rows)
        loss_checks.check_padding_is_masked(objective, rows)
        objective.can_batch_loss = loss_checks.can_batch_loss(objective, rows)

    macs_by_layer = {path: macs // _ROW_COUNT for path, macs in monitor.macs_by_layer.items()}
    has_hooks = training_monitor.saw_gradient_hook or _has_gradient_hooks(module)
    return ModuleProfile(
        state=state,
        output_count=objective.compute_predictions(outputs).shape[1],
        forward_macs=max(sum(macs_by_layer.values()), state.layout.trainable_size),
        macs_by_layer=macs_by_layer,
        activation_count=max(monitor.activation_count // _ROW_COUNT, 1),
        is_pointwise=is_pointwise,
        mixes_in_training=mixes_in_training,
        reference_reason="it has a gradient hook" if has_hooks else state.unsupported_reason,
        vmap_unsupported_reason="torch.func.vmap gets the gradient of this embedding wrong"
        if monitor.special_lookup_count
        else None,
        sample=sample,
    )


def find_hooked_parameters(module: nn.Module) -> list[str]:
    """Return the names of the parameters that have a hook on their gradient."""
    return [
        name
        for name, parameter in module.named_parameters()
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    ]


def _has_gradient_hooks(module: nn.Module) -> bool:
    """A hook may act on rare gradients alone, so no trial can show that it is harmless."""
    return bool(find_hooked_parameters(module)) or any(
        layer._backward_hooks or layer._backward_pre_hooks for layer in module.modules()
    )


class _ForwardMonitor(TorchFunctionMode):
    """Watches a forward pass for what the results on a few rows might not show.

    Given the module's `name`, it rejects a module that takes standardized features for codes. The
    features then require a gradient, which marks all that is computed from them.
    """

    def __init__(self, name: str | None) -> None:
        self._name = name
        self.macs_by_layer, self.activation_count = Counter[str](), 0
        self.special_lookup_count = 0  # embedding calls whose gradient vmap would get wrong
        self.saw_gradient_hook = False

    def count_macs(self, path: str, layer: nn.Module, inputs: object, outputs: object) -> None:
        outputs = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
        self.special_lookup_count -= is_plain_embedding(layer) and layer.padding_idx is not None
        matrices = [tensor for tensor in layer.parameters(recurse=False) if tensor.ndim > 1]
        if not isinstance(outputs, Tensor) or (any(layer.children()) and not matrices):
            return
        self.activation_count += outputs.numel() * (8 if isinstance(layer, nn.RNNBase) else 1)
        if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
            self.macs_by_layer[path] += outputs[..., 0].numel() * sum(map(Tensor.numel, matrices))
        elif matrices and not any(layer.children()) and not isinstance(layer, nn.Embedding):
            self.macs_by_layer[path] += outputs.numel() * matrices[0][0].numel()

    def __torch_function__(
        self, call: Callable[..., Any], _: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        result, options = call(*arguments, **options or {}), options or {}
        if call is nn.functional.embedding:
            is_special = options["padding_idx"] is not None or options["scale_grad_by_freq"]
            self.special_lookup_count += is_special
        name = getattr(call, "__name__", "").strip("_")
        self.saw_gradient_hook |= name == "register_hook"
        reads_codes = name in ("eq", "ne", "isin", "long", "int", "short", "to", "type", "type_as")
        if (
            self._name
            and reads_codes
            and getattr(arguments[0], "requires_grad", False)
            and isinstance(result, Tensor)
            and not result.is_floating_point()
        ):
            raise InputError(
                f"model.kind: {self._name} reads its features as whole numbers, such as token ids, "
                "but they are standardized by default. Set data.standardize = false to keep them "
                "as they are, or true if that is meant."
            )
        return result
