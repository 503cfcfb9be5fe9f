"""Compilation of a module to a `CompiledEngine`, which must then pass the trial."""

import warnings

import numpy as np
import torch
from torch import Tensor

from fedgap.client.models.kernels.dense.model import DenseNetwork
from fedgap.client.models.kernels.graph.program import build_dense_program
from fedgap.client.models.torch.dropout import DropoutMask
from fedgap.client.models.torch.engines.compiled import CompiledEngine
from fedgap.client.models.torch.engines.frozen import (
    MIN_CACHED_MACS,
    ActivationCache,
    create_input_part,
)
from fedgap.client.models.torch.functional import FunctionalModule
from fedgap.client.models.torch.inspection.dry_run import ModuleProfile
from fedgap.client.models.torch.objective import Objective
from fedgap.client.models.torch.seeding import get_generator_states
from fedgap.client.models.torch.tolerance import is_close
from fedgap.client.models.torch.tracing.tracer import Tracer
from fedgap.client.models.torch.tracing.translation import UnsupportedError


def compile_module(
    function: FunctionalModule,
    objective: Objective,
    profile: ModuleProfile,
    features: Tensor,
    is_training: bool,
    scorer: CompiledEngine | None = None,
) -> CompiledEngine:
    """Return the engine for one mode of the module, traced on `features`.

    For training it shares the frozen part of `scorer`, where that gives the same inputs.

    Raises:
        UnsupportedError: The kernels cannot run the module.
    """
    function.module.train(is_training)
    vector = torch.from_numpy(profile.state.trained_vector)
    trace, subset_trace = (
        _trace_forward(function, vector, rows) for rows in (features, features[1:3])
    )
    program = trace.program
    if not program.is_equivalent(subset_trace.program) or not all(
        is_close(inputs[1:3], subset_inputs)
        for inputs, subset_inputs in zip(
            trace.frozen_inputs, subset_trace.frozen_inputs, strict=True
        )
    ):
        raise UnsupportedError("what it does depends on the batch")
    masks = [source if isinstance(source, DropoutMask) else None for source in trace.inputs]
    if any(masks) and not is_training:
        raise UnsupportedError("it draws while it is scored")
    frozen_part = (
        None if trace.has_raw_inputs else create_input_part(function, len(trace.frozen_inputs))
    )
    is_augmented = is_training and profile.sample.augment is not None
    if (
        frozen_part
        and profile.forward_macs - program.forward_macs > MIN_CACHED_MACS
        and not is_augmented
    ):
        frozen_part = ActivationCache(frozen_part).deduplicate_with(
            scorer.frozen_part if scorer else None, features
        )
    return CompiledEngine(
        program.reorder_relu_and_pooling(),
        masks,
        frozen_part,
        objective,
        function.layout.trainable_size,
    )


def find_dense_network(
    trainer: CompiledEngine, scorer: CompiledEngine, weight_bound: float
) -> DenseNetwork | None:
    """Return the equivalent `DenseNetwork`, whose kernels are faster, or None."""
    program = trainer.program
    layers = program.operations[1::2]
    widths = tuple(layer["channels"] for layer in [program.operations[0], *layers])
    has_bias = layers[0]["biases"] < program.parameter_count
    expected = build_dense_program(widths, has_bias)
    is_dense = expected.is_equivalent(program) and expected.is_equivalent(scorer.program)
    return DenseNetwork(widths, has_bias, weight_bound) if is_dense else None


def _trace_forward(function: FunctionalModule, vector: Tensor, features: Tensor) -> Tracer:
    """Trace a forward pass whose only side effects may be dropout and running statistics."""
    layout, tensors = function.layout, function.bind_vectors(vector.clone())
    for name in layout.trainable if function.module.training else ():
        tensors[name].requires_grad_()
    names = [
        name for name in tensors if name not in layout.statistics and "num_batches" not in name
    ]

    def get_side_effects() -> tuple[object, ...]:
        versions = [(id(tensors[name]), tensors[name]._version) for name in names]
        return get_generator_states(), versions

    initial_side_effects = get_side_effects()
    try:
        with warnings.catch_warnings(action="ignore"):  # the user did not request this pass
            trace = Tracer(function, tensors, features, np.ones(1, np.uint64))
    except UnsupportedError:
        raise
    except Exception as error:  # the module has already run without tracing
        raise UnsupportedError(f"recording it fails: {error}") from error
    if get_side_effects() != initial_side_effects:
        raise UnsupportedError("it draws random numbers or changes its own tensors")
    return trace
