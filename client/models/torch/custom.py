"""`kind = "module:callable"`: the user's own torch module."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from fedgap.client.models.base import EngineName
from fedgap.client.models.torch.batches import convert_to_float, fetch_batch, needs_float_features
from fedgap.client.models.torch.inspection.dry_run import find_hooked_parameters
from fedgap.client.models.torch.inspection.snapshot import compute_fingerprint
from fedgap.client.models.torch.model import ModuleModel
from fedgap.client.models.torch.objective import Objective, describe_value, run_module
from fedgap.client.models.torch.seeding import isolate_generators
from fedgap.client.models.torch.vector import TensorLoader, VectorLayout, get_named_tensors
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.protocol.arrays import Floats, Keys
from fedgap.protocol.config import components
from fedgap.protocol.errors import InputError

_RESERVED_KEYS = ("loss", "engine")  # of [model]; the factory gets the others


@dataclass(frozen=True)
class _ModuleFactory:
    """The user's function, and how fedgap adapts what it returns."""

    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    examples: PackedDatasets
    scales_uint8: bool = False  # uint8 features become floats on their way in
    casts_to_float32: bool = False
    copies_module: bool = False  # the function returns objects that outlive the call
    random_names: tuple[str, ...] = ()  # the tensors whose initial values depend on the seed

    def call_function(self) -> nn.Module:
        """Return the function's own result."""
        other_keys = ["kind", "private", *_RESERVED_KEYS]
        module = components.instantiate_component(
            self.function, self.arguments, "model", sibling_keys=other_keys
        )
        if not isinstance(module, nn.Module):
            raise InputError(
                f"model.kind: it returned {describe_value(module)}, not a torch module."
            )
        return module

    def create_module(self, seed: int = 0) -> nn.Module:
        """Return an instance in training mode, which shares nothing with another."""
        with isolate_generators(seed):
            module = self.call_function()
            module = copy.deepcopy(module) if self.copies_module else module
            if self.scales_uint8:
                module.register_forward_pre_hook(convert_to_float)
            if any(map(nn.parameter.is_lazy, module.parameters())):
                module.eval()(self.fetch_features())
        (module.float() if self.casts_to_float32 else module).train()
        return module

    def fetch_features(self) -> Tensor:
        """Return the features of a batch of two rows."""
        return fetch_batch(self.examples, np.zeros((1, 2), np.int64))[0][0]


def build_custom_model(
    name: str, function: Callable[..., Any], options: Mapping[str, Any], shape: DataSpec
) -> ModuleModel:
    """Return the model of the module that `function` makes. Each start calls it with a new seed.

    Args:
        name: The value of `model.kind`.
        function: What that name stands for.
        options: The other keys of [model].
        shape: The shape of the study's rows.
    """
    if isinstance(function, nn.Module) or not callable(function):
        raise InputError("model.kind: name the class or function that makes the module.")
    engine: Any = str(options.get("engine", "auto")).lower()
    if engine not in get_args(EngineName):
        raise InputError(f"model.engine: expected 'auto' or 'pytorch', not {options['engine']!r}.")
    loss = None if options.get("loss") is None else str(options["loss"])
    inferred = {"features": shape.feature_count, "outputs": Objective(shape, loss).output_count}
    accepted_names = components.get_signature(function).parameters
    arguments = {key: value for key, value in inferred.items() if key in accepted_names}
    arguments |= {key: value for key, value in options.items() if key not in _RESERVED_KEYS}
    try:
        factory, other_dtypes = _inspect_factory(
            _ModuleFactory(function, arguments, shape.load_examples()), shape.has_target
        )
    except InputError:
        raise
    except Exception as error:  # the user's code
        raise InputError(
            f"model.kind: making the module fails: {type(error).__name__}: {error}"
        ) from error

    def create_model(factory: _ModuleFactory, *notes: str) -> ModuleModel:
        if factory.scales_uint8:
            notes = ("The module fails on uint8 features, so it gets them divided by 255.", *notes)
        # Cached, because every client requests the same seeds.
        create_initial_vectors = lru_cache(1)(partial(_create_initial_vectors, factory))

        def initialize_vectors(keys: Keys, layout: VectorLayout) -> Floats:
            seeds, indices = np.unique(keys, return_inverse=True)
            return create_initial_vectors(tuple(seeds.tolist()), layout)[indices]

        details, objective = {"notes": notes} if notes else {}, Objective(shape, loss)
        model = ModuleModel(
            factory.create_module,
            objective,
            initialize_vectors,
            details,
            factory.examples,
            name,
            engine,
        )
        constant_names = {tensor.name for tensor in model.tensors if tensor.role == "private"}
        if names := [name for name in factory.random_names if name in constant_names]:
            model.details["random_constants"] = names  # an export is incomplete without them
        return model

    if not other_dtypes:
        return create_model(replace(factory, casts_to_float32=True))
    note = f"The module's parameters were cast from {other_dtypes} to float32."
    try:
        return create_model(replace(factory, casts_to_float32=True), note)
    except InputError as error:
        failure = error
    try:  # a module may cast its own inputs, and then it needs its own dtypes
        return create_model(factory)
    except InputError:
        raise InputError(f"{failure} {note} It fails without that cast too.") from failure


def restore_module(
    name: str, options: Mapping[str, Any], shape: DataSpec, values: Mapping[str, Tensor]
) -> nn.Module | None:
    """Return a new module in evaluation mode with `values`, or None if they do not match it.

    Args:
        name: The value of `model.kind`.
        options: The other keys of [model].
        shape: The schema of the study's rows.
        values: The trained tensors, by name.
    """
    model = build_custom_model(
        name, components.resolve_factory(name, {}, "model.kind"), options, shape
    )
    module = model.create_module()
    layout = VectorLayout.from_module(module)
    if not {*layout.trainable} <= values.keys() or any(
        layout.shapes.get(key) != value.shape for key, value in values.items()
    ):
        return None
    TensorLoader(module).load_values(values)
    module.eval()
    return module


def _create_initial_vectors(
    factory: _ModuleFactory, seeds: tuple[int, ...], layout: VectorLayout
) -> Floats:
    vectors = [layout.read_vector(factory.create_module(seed)) for seed in seeds]
    return np.array(vectors, np.float32).reshape(-1, layout.size)


def _inspect_factory(factory: _ModuleFactory, has_target: bool) -> tuple[_ModuleFactory, str]:
    """Return `factory` with the adaptations that it needs, and its dtypes other than float32."""
    with isolate_generators():  # the second call gets other draws
        original, other = factory.call_function(), factory.call_function()
    first_ids, other_ids = (
        {*map(id, module.modules()), *map(id, get_named_tensors(module).values())}
        for module in (original, other)
    )
    other_tensors = get_named_tensors(other)
    random_names = tuple(
        name
        for name, tensor in get_named_tensors(original).items()
        if not (tensor.requires_grad or nn.parameter.is_lazy(tensor))
        and compute_fingerprint(tensor) != compute_fingerprint(other_tensors.get(name))
    )
    factory = replace(factory, copies_module=bool(first_ids & other_ids), random_names=random_names)
    scales_uint8 = has_target and needs_float_features(factory.create_module, factory.examples)
    factory = replace(factory, scales_uint8=scales_uint8)
    if factory.copies_module:
        _check_copy(original, factory)
    dtypes = {tensor.dtype for tensor in original.parameters() if tensor.is_floating_point()}
    return factory, ", ".join(sorted(map(str, dtypes - {torch.float32})))


def _check_copy(original: nn.Module, factory: _ModuleFactory) -> None:
    """Reject a module that must be copied, if `copy.deepcopy` loses a part of it."""
    advice = "Name a function that builds a new module, with all its layers, on every call."
    for name in find_hooked_parameters(original):
        raise InputError(f"model.kind: a copy of the module loses the hook on {name!r}. {advice}")
    parameters = {
        name: parameter
        for name, parameter in original.named_parameters()
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    }
    try:
        with isolate_generators():
            total = run_module(factory.create_module(), factory.fetch_features()).sum()
            gradients = torch.autograd.grad(total, [*parameters.values()], allow_unused=True)
    except Exception:  # the dry run reports it
        return
    for name, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            raise InputError(
                f"model.kind: a copy of the module still uses the original's {name!r}, as through "
                f"a closure. {advice}"
            )
