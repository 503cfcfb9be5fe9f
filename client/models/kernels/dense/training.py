"""The dense kernels' training loop. Models train one at a time, so each stays in the CPU cache."""

from fedgap.client.models.kernels.dense import network, quadratic
from fedgap.client.models.kernels.dense.passes import (
    DENSE,
    MEAN,
    ScratchLayout,
    pack_parameters,
    unpack_parameters,
)
from fedgap.client.models.optimizer_kernels import (
    CORRECTION,
    MOMENTUM,
    PARAMETERS,
    KernelOptimizerConfig,
    count_steps,
    select_minibatch,
    update_parameters,
)
from fedgap.protocol.arrays import Array, Floats, Indices, Keys
from fedgap.protocol.jit.simd import LANES, add_offset, entry_kernel, prefetch

MAX_PREFETCHED_PARAMETERS = 8192  # several models of this size fit in the CPU cache


@entry_kernel
def train_models(
    layers: Array,
    layout: ScratchLayout,
    memory: Floats,
    config: KernelOptimizerConfig,
    state: Floats,
    order: Indices,
    parameters: Floats,
    corrections: Floats,
    moments: Floats,
    features: Floats,
    targets: Floats,
    offsets: Indices,
    sets: Indices,
    keys: Keys,
    step_offsets: Indices,
    out: Floats,
) -> None:
    """Implement `Model.train`, writing the trained parameters to `out`."""
    size, padded_size = parameters.shape[1], layout.parameter_count
    for model in range(len(sets)):
        pack_parameters(
            layers,
            add_offset(state, PARAMETERS * padded_size),
            add_offset(parameters, model * size),
            size,
        )
        if config.has_corrections:
            pack_parameters(
                layers,
                add_offset(state, CORRECTION * padded_size),
                add_offset(corrections, model * size),
                size,
            )
        moment_step_count, model_moments = 0.0, add_offset(moments, model * moments.shape[1])
        if config.resumes_moments:
            moment_step_count = model_moments[2 * size]
            for row in range(2):
                pack_parameters(
                    layers,
                    add_offset(state, (MOMENTUM + row) * padded_size),
                    add_offset(model_moments, row * size),
                    size,
                )
        first_row = offsets[sets[model]]
        row_count = offsets[sets[model] + 1] - first_row
        steps = count_steps(config, row_count)
        prefetch_size = (size // LANES // max(steps, 1) + 1) * LANES
        for step in range(steps):
            begin, end = select_minibatch(
                config, step_offsets[model], step, keys[model], order, row_count
            )
            batch = first_row, row_count, begin, end, step == 0 or end - begin < row_count
            if layout.kind == DENSE:
                network.compute_gradient(
                    layers, layout, memory, state, features, targets, order, batch
                )
            elif layout.kind == MEAN:
                quadratic.compute_mean_gradient(memory, state, features, order, batch)
            else:
                quadratic.compute_linear_gradient(
                    size, memory, state, features, targets, order, batch
                )
            update_parameters(config, step, moment_step_count, state)
            if size < MAX_PREFETCHED_PARAMETERS:  # spread the next model's prefetch over steps
                for lane in range(
                    step * prefetch_size, min((step + 1) * prefetch_size, size), LANES
                ):
                    prefetch(out, model * size + lane)
                    prefetch(parameters, (model + 1) * size + lane)
        unpack_parameters(
            layers, add_offset(out, model * size), add_offset(state, PARAMETERS * padded_size), size
        )
        if config.resumes_moments:
            model_moments[2 * size] += steps
            for row in range(2):
                unpack_parameters(
                    layers,
                    add_offset(model_moments, row * size),
                    add_offset(state, (MOMENTUM + row) * padded_size),
                    size,
                )
