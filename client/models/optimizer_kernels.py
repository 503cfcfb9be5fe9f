"""The minibatch schedule and the SGD and Adam updates, shared by the numba and torch engines."""

import math
from typing import NamedTuple

import numpy as np

from fedgap.client.models.base import OptimizerConfig
from fedgap.protocol.arrays import Doubles, Floats, Indices, Keys
from fedgap.protocol.jit.compiler import mix_bits
from fedgap.protocol.jit.simd import (
    LANES,
    broadcast,
    clip_vector,
    entry_kernel,
    fabs,
    inner_kernel,
    load,
    reduce_sum,
    select_if_less,
    sqrt,
    store,
)
from fedgap.protocol.keys import GOLDEN_GAMMA

# The rows of an optimizer state. ANCHOR is the center of the proximal term.
CORRECTION, PARAMETERS, MOMENTUM, SECOND_MOMENT, GRADIENT, ANCHOR = range(6)
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
CLIP_EPSILON = 1e-6  # what clip_grad_norm_ adds to the norm
FLUSH_THRESHOLD = 1e-30  # smaller moments are flushed to 0, since denormal numbers are very slow


class KernelOptimizerConfig(NamedTuple):
    """An `OptimizerConfig` with the fixed types that numba requires."""

    lr: float
    adam: bool
    steps: int
    epochs: int
    batch_size: int
    proximal: float
    momentum: float
    weight_decay: float
    clip: float
    has_corrections: bool
    resumes_moments: bool  # the caller supplies the moments, and gets them back updated
    weight_bound: float  # B: every step ends with a projection on [-B, B]
    masked: bool = False  # the row CORRECTION is 1 where a parameter trains, and 0 elsewhere
    pad_last_batch: bool = (
        False  # an epoch's last minibatch is padded with rows of the previous one
    )


def create_kernel_config(
    config: OptimizerConfig,
    corrections: Floats | None,
    moments: Floats | None,
    weight_bound: float = math.inf,
) -> KernelOptimizerConfig:
    """Convert the arguments of `Model.train` to a `KernelOptimizerConfig`."""
    return KernelOptimizerConfig(
        float(config.lr),
        bool(config.adam),
        int(config.steps or 0),
        int(config.epochs or 0),
        int(config.batch_size or 2**62),
        float(config.proximal),
        float(config.momentum),
        float(config.weight_decay),
        float(config.clip or math.inf),
        corrections is not None,
        moments is not None and bool(config.adam or config.momentum),
        float(weight_bound),
        bool(config.masked),
    )


def has_penalty(config: KernelOptimizerConfig) -> bool:
    """Return whether a term besides the loss gives every parameter a gradient, used or not."""
    return bool(config.proximal) or (config.has_corrections and not config.masked)


def pad_to_lanes(count: int) -> int:
    """Round `count` up to a multiple of LANES."""
    return -(-count // LANES) * LANES


def allocate_aligned(count: int) -> Floats:
    """Allocate `count` zeros aligned to a cache line, so that no vector spans two lines."""
    memory = np.zeros(count + LANES, np.float32)
    return memory[-memory.ctypes.data // 4 % LANES :][:count]


def allocate_states(model_count: int, parameter_count: int) -> Floats:
    """Allocate the optimizer states [model, row, padded parameter] for `update_parameters`."""
    return allocate_aligned(model_count * (ANCHOR + 1) * pad_to_lanes(parameter_count)).reshape(
        model_count, ANCHOR + 1, -1
    )


@entry_kernel
def count_steps(config: KernelOptimizerConfig, row_count: int) -> int:
    """Return the number of steps on a dataset of `row_count` rows."""
    return config.steps + config.epochs * -(-row_count // config.batch_size) if row_count else 0


@entry_kernel
def select_minibatch(
    config: KernelOptimizerConfig,
    step_offset: int,
    step: int,
    key: np.uint64,
    order: Indices,
    row_count: int,
) -> tuple[int, int]:
    """Return the span of `order` for step `step_offset + step`. Call it from `step` 0 onwards.

    Each epoch's order is a Fisher-Yates shuffle seeded by `key` and the epoch number, so training
    can stop after any step and resume later.
    """
    batch_size = config.batch_size
    if row_count <= batch_size:
        for index in range(row_count if step == 0 else 0):
            order[index] = index
        return 0, row_count
    epoch, batch = divmod(step_offset + step, -(-row_count // batch_size))
    if step == 0 or batch == 0:
        epoch_key = mix_bits(mix_bits(key) + np.uint64(epoch + 1) * GOLDEN_GAMMA)
        for index in range(row_count):
            random_bits = mix_bits(epoch_key + np.uint64(index) * GOLDEN_GAMMA) >> np.uint64(11)
            swap_index = int(np.int64(random_bits) * 2.0**-53 * (index + 1))
            order[index] = order[swap_index]
            order[swap_index] = index
    end = min((batch + 1) * batch_size, row_count)
    return end - batch_size if config.pad_last_batch else batch * batch_size, end


@inner_kernel
def _clip_gradient(state: Floats, max_norm: float) -> None:
    """Scale the gradient in `state` so that its norm is at most `max_norm`."""
    size, squares = state.shape[1], 0.0
    first, last = GRADIENT * size, (GRADIENT + 1) * size
    for start in range(first, last, 64 * LANES):  # blockwise summation reduces rounding error
        partial_sum = broadcast(0.0)
        for lane in range(start, min(start + 64 * LANES, last), LANES):
            partial_sum = partial_sum + load(state, lane) * load(state, lane)
        squares += reduce_sum(partial_sum)
    clip_factor = max_norm / (math.sqrt(squares) + CLIP_EPSILON)
    if clip_factor < 1:
        for lane in range(first, last, LANES):
            store(state, lane, clip_factor * load(state, lane))


@entry_kernel
def update_parameters(
    config: KernelOptimizerConfig, step: int, moment_step_count: float, state: Floats
) -> None:
    """Apply one step of SGD or Adam to `state`.

    `step` counts from 0, and the moments already include `moment_step_count` earlier steps.
    """
    size, rate, scale = state.shape[1], config.lr, 1.0
    # Exclude frozen parameters from the norm.
    for lane in range(0, size if config.masked else 0, LANES):
        gradient = load(state, GRADIENT * size + lane) * load(state, CORRECTION * size + lane)
        store(state, GRADIENT * size + lane, gradient)
    if config.clip < math.inf:
        _clip_gradient(state, config.clip)
    if config.adam:
        rate = rate / (1 - BETA_1 ** (moment_step_count + step + 1.0))
        scale = 1 / math.sqrt(1 - BETA_2 ** (moment_step_count + step + 1.0))
    for lane in range(0, size, LANES):
        value = load(state, PARAMETERS * size + lane)
        gradient = load(state, GRADIENT * size + lane)
        if config.proximal:
            if step == 0:
                store(state, ANCHOR * size + lane, value)
            gradient = gradient + config.proximal * (value - load(state, ANCHOR * size + lane))
        if config.has_corrections and not config.masked:
            gradient = gradient + load(state, CORRECTION * size + lane)
        if config.weight_decay:
            gradient = gradient + config.weight_decay * value
        if config.masked:
            gradient = gradient * load(state, CORRECTION * size + lane)
        if config.adam:
            momentum, second_moment = (1 - BETA_1) * gradient, (1 - BETA_2) * gradient * gradient
            if moment_step_count + step:
                momentum = momentum + BETA_1 * load(state, MOMENTUM * size + lane)
                second_moment = second_moment + BETA_2 * load(state, SECOND_MOMENT * size + lane)
            momentum = select_if_less(fabs(momentum), FLUSH_THRESHOLD, 0.0, momentum)
            second_moment = select_if_less(second_moment, FLUSH_THRESHOLD, 0.0, second_moment)
            store(state, MOMENTUM * size + lane, momentum)
            store(state, SECOND_MOMENT * size + lane, second_moment)
            gradient = momentum / (scale * sqrt(second_moment) + EPSILON)
        elif config.momentum:
            if moment_step_count + step:
                gradient = gradient + config.momentum * load(state, MOMENTUM * size + lane)
            gradient = select_if_less(fabs(gradient), FLUSH_THRESHOLD, 0.0, gradient)
            store(state, MOMENTUM * size + lane, gradient)
        value = value - rate * gradient
        if config.weight_bound < math.inf:
            value = clip_vector(value, config.weight_bound)
        store(state, PARAMETERS * size + lane, value)


@entry_kernel
def select_minibatches(
    config: KernelOptimizerConfig, step_offsets: Indices, step: int, keys: Keys, orders: Indices
) -> tuple[int, int]:
    """Apply `select_minibatch` to models with equal dataset sizes and positions in the epoch."""
    span = 0, 0
    for model in range(len(keys)):
        span = select_minibatch(
            config, step_offsets[model], step, keys[model], orders[model], orders.shape[1]
        )
    return span


@entry_kernel
def update_models(
    config: KernelOptimizerConfig, step: int, moment_step_counts: Doubles, states: Floats
) -> None:
    """Apply `update_parameters` to each of `states`."""
    for model in range(len(states)):
        update_parameters(config, step, moment_step_counts[model], states[model])
