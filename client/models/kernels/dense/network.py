"""A dense network's gradient, risks and outputs."""

from fedgap.client.models.kernels.dense.passes import (
    BatchSpan,
    Chunk,
    ScratchLayout,
    backward,
    forward,
    pack_parameters,
)
from fedgap.client.models.kernels.losses import CHUNK_SIZE, compute_metrics
from fedgap.client.models.optimizer_kernels import GRADIENT, PARAMETERS
from fedgap.protocol.arrays import Array, Doubles, Floats, Indices
from fedgap.protocol.jit.simd import (
    LANES,
    ZERO,
    Pointer,
    add_offset,
    broadcast,
    copy_padded,
    entry_kernel,
    inner_kernel,
    load,
    mask_lanes,
    prefetch,
    reduce_sum,
    store,
)

PREFETCH_DISTANCE = 32  # rows


@inner_kernel
def _copy_row(destination: Pointer, features: Floats, row: int) -> None:
    """Copy one row of `features` to `destination`, padded to full vectors."""
    width = features.shape[1]
    for lane in range(0, width, LANES):
        store(destination, lane, load(features, row * width + lane, width - lane))


@inner_kernel
def _get_contiguous_chunk(
    layers: Array, scratch: Pointer, features: Floats, row: int, count: int
) -> Chunk:
    """Return the chunk that starts at `row`. It is copied only if there is no hidden layer."""
    if len(layers) > 1:
        return add_offset(features, row * features.shape[1]), features.shape[1], count
    inputs, stride = add_offset(scratch, layers[0].inputs_offset), layers[0].input_stride
    for example in range(count):
        _copy_row(add_offset(inputs, example * stride), features, row + example)
    return inputs, stride, count


@inner_kernel
def _prefetch_row(features: Floats, targets: Floats, row: int) -> None:
    """Prefetch a row, since the hardware prefetcher cannot predict a shuffled order."""
    width = features.shape[1]
    for lane in range(0, width + LANES - 1, LANES):
        prefetch(features, row * width + lane)
    prefetch(targets, row)


@inner_kernel
def compute_gradient(
    layers: Array,
    layout: ScratchLayout,
    memory: Floats,
    state: Floats,
    features: Floats,
    targets: Floats,
    order: Indices,
    batch: BatchSpan,
) -> None:
    """Write the gradient of the batch's mean loss into `state`."""
    first_row, row_count, begin, end, is_new = batch
    scratch, chunk_targets = add_offset(memory, 0), add_offset(memory, layout.targets_offset)
    packed_parameters = add_offset(state, PARAMETERS * layout.parameter_count)
    gradient = add_offset(state, GRADIENT * layout.parameter_count)
    inputs, stride = add_offset(memory, layers[0].inputs_offset), layers[0].input_stride
    for start in range(begin, end, CHUNK_SIZE):
        count = min(CHUNK_SIZE, end - start)
        chunk = inputs, stride, count
        if end - begin < row_count:
            for example in range(count):
                if row_count > CHUNK_SIZE and start + example + PREFETCH_DISTANCE < row_count:
                    _prefetch_row(
                        features, targets, first_row + order[start + example + PREFETCH_DISTANCE]
                    )
                row = first_row + order[start + example]
                _copy_row(add_offset(inputs, example * stride), features, row)
                chunk_targets[example] = targets[row]
        elif is_new or count < row_count or len(layers) > 1:
            chunk = _get_contiguous_chunk(layers, scratch, features, first_row + start, count)
            copy_padded(chunk_targets, count, add_offset(targets, first_row + start), count)
        forward(layers, layout, scratch, packed_parameters, chunk)
        backward(
            layers,
            layout,
            scratch,
            packed_parameters,
            chunk,
            1 / (end - begin),
            gradient,
            start == begin,
        )


@entry_kernel
def evaluate_models(
    layers: Array,
    layout: ScratchLayout,
    memory: Floats,
    packed: Floats,
    parameters: Floats,
    features: Floats,
    targets: Floats,
    offsets: Indices,
    models: Indices,
    sets: Indices,
    risks: Doubles,
    predictions: Floats,
) -> None:
    """Implement `Model.predict` if `predictions` has rows, and otherwise `Model.risks`."""
    scratch = add_offset(memory, 0)
    packed_parameters = add_offset(packed, 0)
    last_layer = layers[len(layers) - 1]
    outputs = add_offset(memory, last_layer.outputs_offset)
    output_row = ZERO
    size = parameters.shape[1]
    for pair in range(len(sets)):
        if pair == 0 or models[pair] != models[pair - 1]:
            pack_parameters(
                layers, packed_parameters, add_offset(parameters, models[pair] * size), size
            )
        begin, end = offsets[sets[pair]], offsets[sets[pair] + 1]
        loss = error = 0.0
        for start in range(begin, end, CHUNK_SIZE):
            count = min(CHUNK_SIZE, end - start)
            chunk = _get_contiguous_chunk(layers, scratch, features, start, count)
            forward(layers, layout, scratch, packed_parameters, chunk)
            if len(predictions):
                for example in range(count):
                    for output in range(last_layer.outputs):
                        predictions[output_row + example, output] = outputs[
                            output * CHUNK_SIZE + example
                        ]
                output_row += count
                continue
            losses = errors = broadcast(0.0)
            for example in range(0, count, LANES):
                target_vector = load(targets, start + example, count - example)
                scores = compute_metrics(
                    add_offset(outputs, example), last_layer.outputs, target_vector
                )
                losses = losses + mask_lanes(scores[0], count - example)
                errors = errors + mask_lanes(scores[1], count - example)
            loss, error = loss + reduce_sum(losses), error + reduce_sum(errors)
        risks[pair, 0] = loss / (end - begin)
        if last_layer.outputs > 1:
            risks[pair, 1] = error / (end - begin)
