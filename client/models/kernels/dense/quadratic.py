"""Kernels for the mean, and for least squares where z = (features, 1, target) fits in one vector.

The losses are quadratic, so they depend on a batch only through its moments, and further steps on
the same batch cost almost nothing. They are 2 to 6 times as fast as the dense kernels with no
hidden layer.
"""

import numpy as np

from fedgap.client.models.kernels.dense.passes import BatchSpan
from fedgap.client.models.kernels.losses import CHUNK_SIZE
from fedgap.client.models.kernels.matrices import ADD, WRITE, multiply_matrices
from fedgap.client.models.optimizer_kernels import GRADIENT, PARAMETERS
from fedgap.protocol.arrays import Doubles, Floats, Indices, Mask
from fedgap.protocol.jit.simd import (
    LANES,
    ONE,
    add_offset,
    broadcast,
    entry_kernel,
    inner_kernel,
    load,
    make_nonliteral,
    mask_lanes,
    multiply_add,
    reduce_sum,
    store,
)

STRIDE = make_nonliteral(LANES)
SCRATCH_SIZE = (1 + LANES + CHUNK_SIZE) * LANES  # a zero vector, the Gram matrix, and a chunk


@inner_kernel
def compute_mean_gradient(
    batch_mean: Floats, state: Floats, features: Floats, order: Indices, batch: BatchSpan
) -> None:
    """Write the gradient 2 (θ - batch_mean) into `state`."""
    first_row, _, begin, end, is_new = batch
    width, size = features.shape[1], state.shape[1]
    for lane in range(0, width, LANES):
        if is_new:
            total = broadcast(0.0)
            # Blockwise summation reduces rounding error.
            for start in range(begin, end, CHUNK_SIZE):
                partial_sum = broadcast(0.0)
                for index in range(start, min(start + CHUNK_SIZE, end)):
                    partial_sum = partial_sum + load(
                        features, (first_row + order[index]) * width + lane, width - lane
                    )
                total = total + partial_sum
            store(batch_mean, lane, total / float(end - begin))
        gradient = 2.0 * (load(state, PARAMETERS * size + lane) - load(batch_mean, lane))
        store(state, GRADIENT * size + lane, gradient)


@inner_kernel
def compute_linear_gradient(
    size: int,
    memory: Floats,
    state: Floats,
    features: Floats,
    targets: Floats,
    order: Indices,
    batch: BatchSpan,
) -> None:
    """Write the gradient 2 mean(z zᵀ) (θ, -1) of `size` parameters into `state`."""
    first_row, _, begin, end, is_new = batch
    zeros = add_offset(memory, 0)
    gram = add_offset(memory, LANES)
    chunk = add_offset(memory, (1 + LANES) * LANES)
    width, weights, ones = features.shape[1], add_offset(state, PARAMETERS * LANES), broadcast(1.0)
    # One-hot vectors for the intercept's lane and the target's lane.
    intercept = mask_lanes(ones, size) - mask_lanes(ones, width)
    target = mask_lanes(ones, size + 1) - mask_lanes(ones, size)
    for start in range(begin, end if is_new else begin, CHUNK_SIZE):
        count, epilogue = min(CHUNK_SIZE, end - start), WRITE if start == begin else ADD
        for example in range(count):
            row = first_row + order[start + example]
            feature_vector = load(features, row * width, width) + intercept
            store(chunk, example * LANES, multiply_add(target, targets[row], feature_vector))
        multiply_matrices(gram, STRIDE, size + 1, count, chunk, ONE, STRIDE, chunk, zeros, epilogue)
    gradient = 0.0 - load(gram, size * LANES)
    for feature in range(size):
        gradient = multiply_add(load(gram, feature * LANES), weights[feature], gradient)
    store(state, GRADIENT * LANES, mask_lanes(gradient * (2 / (end - begin)), size))


@entry_kernel
def compute_mean_risks(
    means: Doubles,
    scatters: Doubles,
    parameters: Floats,
    features: Floats,
    targets: Floats,
    offsets: Indices,
    models: Indices,
    sets: Indices,
    out: Doubles,
) -> None:
    """Implement `Model.risks` as scatter + ‖mean - θ‖². A negative scatter is not yet computed."""
    for pair in range(len(sets)):
        dataset = sets[pair]
        if scatters[dataset] < 0:
            begin, end, scatter = offsets[dataset], offsets[dataset + 1], 0.0
            for row in range(begin, end):
                for feature in range(features.shape[1]):
                    means[dataset, feature] += features[row, feature]
            for feature in range(features.shape[1]):
                means[dataset, feature] /= end - begin
            for row in range(begin, end):
                for feature in range(features.shape[1]):
                    deviation = features[row, feature] - means[dataset, feature]
                    scatter += deviation * deviation
            scatters[dataset] = scatter / (end - begin)
        risk = scatters[dataset]
        for feature in range(features.shape[1]):
            deviation = parameters[models[pair], feature] - means[dataset, feature]
            risk += deviation * deviation
        out[pair, 0] = risk


@entry_kernel
def compute_linear_risks(
    columns: Floats,
    is_transposed: Mask,
    parameters: Floats,
    features: Floats,
    targets: Floats,
    offsets: Indices,
    models: Indices,
    sets: Indices,
    out: Doubles,
) -> None:
    """Implement `Model.risks`, vectorized over examples by transposing each dataset once."""
    width, size = features.shape[1], parameters.shape[1]
    for pair in range(len(sets)):
        first_row = offsets[sets[pair]]
        row_count = offsets[sets[pair] + 1] - first_row
        transposed = add_offset(columns, first_row * width)
        weights = add_offset(parameters, models[pair] * size)
        if not is_transposed[sets[pair]]:
            is_transposed[sets[pair]] = True
            dataset_features = add_offset(features, first_row * width)
            for example in range(row_count):
                for feature in range(width):
                    transposed[feature * row_count + example] = dataset_features[
                        example * width + feature
                    ]
        intercept, loss = weights[width] if size > width else np.float32(0), 0.0
        for example in range(0, row_count, LANES):
            count = row_count - example
            residual = intercept - load(targets, first_row + example, count)
            for feature in range(width):
                column = load(transposed, feature * row_count + example, count)
                residual = multiply_add(column, weights[feature], residual)
            loss += reduce_sum(mask_lanes(residual * residual, count))
        out[pair, 0] = loss / row_count
