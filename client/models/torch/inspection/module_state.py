"""Finding the state that a module changes while it runs, and deciding where each part lives.

| Changed by                 | State                               | Where it lives                     |
|----------------------------|-------------------------------------|------------------------------------|
| Training                   | A float buffer or frozen parameter  | In the vector, and it is sent      |
| Training                   | An integer or boolean tensor        | In the vector, with its client     |
| `eval()` or an evaluation  | Any tensor                          | Nowhere: it is restored on loading |
| Either                     | An attribute that a call overwrites | Nowhere: it is restored on loading |

A module with any other state is rejected.
"""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fedgap.client.models.torch.inspection.snapshot import (
    ModuleSnapshot,
    compute_fingerprint,
    iterate_attributes,
)
from fedgap.client.models.torch.objective import Objective, run_module
from fedgap.client.models.torch.seeding import get_generator_states, isolate_generators
from fedgap.client.models.torch.tolerance import is_close
from fedgap.client.models.torch.vector import (
    TensorLoader,
    VectorLayout,
    get_named_tensors,
    get_norm_layers,
)
from fedgap.protocol.arrays import Floats
from fedgap.protocol.errors import InputError

_STEP_COUNT = 2
_RELATIVE_STEP = 0.02  # of each parameter tensor's norm


@dataclass(frozen=True)
class ModuleState:
    """The result of `probe_state`."""

    layout: VectorLayout
    volatile_names: tuple[str, ...]  # tensors outside the vector that must be restored on loading
    trained_vector: Floats  # after the probe's steps
    gradient_norm: float  # the largest in those steps
    unsupported_reason: str | None  # why only a real module gives the right results, if so


def probe_state(
    module: nn.Module,
    snapshot: ModuleSnapshot,
    objective: Objective,
    features: Tensor,
    targets: Tensor,
) -> ModuleState:
    """Train and evaluate `module` on a few rows, classify what that changes, and restore `snapshot`.

    Raises:
        InputError: The module carries state from one step to the next that no vector can hold.
    """
    layout, loader = VectorLayout.from_module(module), TensorLoader(module)
    other_names = [name for name in loader.tensors if name not in layout.trainable]
    initial_marks = _mark_tensors(module, other_names)

    with isolate_generators():
        initial_states = get_generator_states()
        gradient_norm = max(
            _take_step(module, objective, features, targets) for _ in range(_STEP_COUNT)
        )
        used_generators = dict(get_generator_states().items() - initial_states.items())
    inert_names = _find_inert_names(module) & set(other_names)
    layout = _extend_layout(layout, module, initial_marks, inert_names)
    trained_vector = layout.read_vector(module)
    ignored_names = {*layout.sizes, *inert_names}
    continued_outputs, continued_state = _observe_module(module, features, ignored_names)
    module.eval()
    marks = _mark_tensors(module, other_names)
    changed_names = {name for name in other_names if marks[name] != initial_marks[name]}

    snapshot.restore_module()
    _check_initial_values(layout, loader)
    loader.load_values(layout.split_vectors(torch.from_numpy(trained_vector)))
    loaded_outputs, loaded_state = _observe_module(module, features, ignored_names)
    snapshot.restore_module()
    carried_names = [
        name for name in loaded_state if continued_state.get(name) != loaded_state[name]
    ]
    if carried_names or not all(map(is_close, continued_outputs, loaded_outputs, strict=True)):
        initial_state = _capture_state(module, ignored_names)
        raise _create_state_error(
            carried_names
            or [name for name in loaded_state if initial_state.get(name) != loaded_state[name]]
        )

    volatile_names = tuple(sorted((changed_names | inert_names) - layout.sizes.keys()))
    unusual_names = [
        name
        for name in sorted(changed_names)
        if isinstance(loader.tensors[name], nn.Parameter)
        or name not in (*layout.statistics, *inert_names)
    ]
    reasons = [f"it changes {name}" for name in unusual_names]
    reasons += [f"it draws from {name}" for name in used_generators if name != "torch"]
    return ModuleState(
        layout, volatile_names, trained_vector, gradient_norm, next(iter(reasons), None)
    )


def _take_step(module: nn.Module, objective: Objective, features: Tensor, targets: Tensor) -> float:
    """Move each parameter a little against its gradient, and return the gradient's norm."""
    losses = objective.compute_losses(run_module(module, features.clone()), features, targets)
    if not losses.requires_grad:
        raise InputError("model: the loss has no gradient in the module's parameters.")
    module.zero_grad()
    torch.autograd.backward(losses.mean())
    norms = []
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.grad is not None and 0 < (norm := parameter.grad.norm().item()) < math.inf:
                length = _RELATIVE_STEP * (parameter.norm().item() or 1)
                parameter.sub_(parameter.grad, alpha=min(length / norm, 1e6))
                norms.append(norm)
    return math.hypot(*norms)


def _mark_tensors(module: nn.Module, names: list[str]) -> dict[str, Hashable]:
    """Return keys that change when these tensors do.

    A few rows may leave a buffer's values as they were, so any write to a float buffer counts.
    """
    tensors, marks = get_named_tensors(module), {}
    for name in names:
        tensor = tensors.get(name)
        marks[name] = compute_fingerprint(tensor)
        if type(tensor) is Tensor and tensor.is_floating_point():
            marks[name] = marks[name], id(tensor), tensor._version
    return marks


def _find_inert_names(module: nn.Module) -> set[str]:
    """Return the tensors that PyTorch's own layers change, although no result depends on that."""
    batch_counts = {
        f"{prefix}num_batches_tracked"
        for prefix, layer in get_norm_layers(module).items()
        if layer.momentum is not None
    }
    renormalized_tables = {
        f"{path}.weight".lstrip(".")
        for path, layer in module.named_modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
    }
    return batch_counts | renormalized_tables


def _extend_layout(
    layout: VectorLayout,
    module: nn.Module,
    initial_marks: dict[str, Hashable],
    inert_names: set[str],
) -> VectorLayout:
    """Return `layout` with the tensors that have changed since `initial_marks`, in their shapes."""
    tensors, marks = get_named_tensors(module), _mark_tensors(module, list(initial_marks))
    tracked_names = {
        f"{prefix}running_{moment}"
        for prefix, layer in get_norm_layers(module).items()
        for moment in ("mean", "var")
        if layer.training
    }
    changed_names = [
        name
        for name in initial_marks
        if name in tensors.keys() - inert_names
        and tensors[name].shape == layout.shapes[name]
        and (marks[name] != initial_marks[name] or name in tracked_names)
    ]
    return replace(
        layout,
        statistics=tuple(name for name in changed_names if tensors[name].is_floating_point()),
        counters=tuple(name for name in changed_names if not tensors[name].is_floating_point()),
    )


def _check_initial_values(layout: VectorLayout, loader: TensorLoader) -> None:
    for name in layout.sizes:
        if not loader.tensors[name].isfinite().all():
            raise InputError(
                f"model.kind: training changes {name!r}, which starts with NaN or infinity. "
                "Messages carry changes, so give it finite initial values."
            )


def _observe_module(
    module: nn.Module, features: Tensor, ignored_names: set[str]
) -> tuple[list[Tensor], dict[str, Hashable]]:
    """Return the outputs of an evaluation and of a training pass, and the state after both."""
    outputs = []
    for is_training in (False, True):
        module.train(is_training)
        with isolate_generators(), torch.set_grad_enabled(is_training):
            outputs.append(run_module(module, features.clone()).detach().clone())
    return outputs, _capture_state(module, ignored_names)


def _capture_state(module: nn.Module, ignored_names: set[str]) -> dict[str, Hashable]:
    """Return fingerprints by name. A list may be a mere log, so only the outputs can judge it."""
    values = dict(iterate_attributes(module)) | get_named_tensors(module)
    return {
        name: compute_fingerprint(value)
        for name, value in values.items()
        if name not in ignored_names and not isinstance(value, list | deque)
    }


def _create_state_error(names: list[str]) -> InputError:
    location = (
        f"in {', '.join(map(repr, names[:3]))}"
        if names
        else "outside its parameters and buffers, such as in a list, a closure or a global variable"
    )
    return InputError(
        f"model.kind: the module carries state from one training step to the next {location}, which "
        "cannot be kept for each client. Keep it in a buffer of fixed shape (register_buffer), and "
        "draw random numbers from the global generators."
    )
