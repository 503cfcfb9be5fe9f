"""A network as a list of operations on indexed values, and the memory layout of those values.

A value is [channel, y, x, example], so it is vectorized over a batch's examples and then over x. A
layer thus fills its vectors however few channels it has, and reads weights in PyTorch's layout. A
flat value has one channel per feature.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from fedgap.protocol.arrays import Array, Floats, Indices

INPUT, RESHAPE, PAD, CONVOLVE, MAX_POOL, MEAN_POOL, GROUP_NORM, BATCH_NORM, LOG_SOFTMAX = range(9)
ADD, MULTIPLY, AFFINE, RELU, CLAMP, TANH, SIGMOID, SILU, GELU, TANH_GELU, ELU, SOFTPLUS = range(
    9, 21
)

_INTEGER_FIELDS = {
    "kind": 0,
    "source": 0,  # `source` and `other` are the indices of the operands
    "other": -1,
    "column": 0,  # for INPUT: the offset in a row of the inputs
    # Offsets in the model's vector. Those past its end index the program's constants.
    **dict.fromkeys(("weights", "biases", "means", "variances"), 0),
    **dict.fromkeys(
        ("size_y", "size_x", "stride_y", "stride_x", "dilation_y", "dilation_x", "groups"), 1
    ),
    **dict.fromkeys(("padding_y", "padding_x"), 0),
    "training": 0,  # for BATCH_NORM: 1 to use the batch's own statistics
    **dict.fromkeys(("channels", "height", "width"), 1),  # of its result
    "requires_grad": 0,  # whether its result depends on a trained parameter
    "last_reader": -1,  # the last operation that reads its result, hence the first in backward
    "offset": 0,  # of its result in memory
    "gradient_offset": 0,  # of its result's gradient
}
# `a` and `b` are the constants of an elementwise function, or a norm's epsilon and momentum.
OPERATION_DTYPE = np.dtype(
    [*((name, np.int64) for name in _INTEGER_FIELDS), ("a", np.float64), ("b", np.float64)]
)


def get_dimensions(shape: Sequence[int]) -> dict[str, int]:
    """Return the channels, height and width of one example's value of `shape`."""
    channels, *spatial_shape = shape or (1,)
    return {
        "channels": channels,
        "height": math.prod(spatial_shape[:-1]),
        "width": math.prod(spatial_shape[-1:]),
    }


@dataclass
class Program:
    """A network in which operation i produces value i, and the last one the flat outputs."""

    parameter_count: int  # the length of a model's vector
    operations: list[dict[str, Any]] = field(default_factory=list)
    constants: list[Floats] = field(default_factory=list)

    def add_operation(self, kind: int, source: int, shape: Sequence[int], **fields: Any) -> int:
        """Append an operation with a result of `shape`, and return its index."""
        operation: dict[str, Any] = (
            _INTEGER_FIELDS
            | {"a": 0.0, "b": 0.0, "kind": kind, "source": source}
            | get_dimensions(shape)
        )
        operation |= fields
        for operand in {operation["source"], operation["other"]} - {-1}:
            operation["requires_grad"] = (
                operation["requires_grad"] or self.operations[operand]["requires_grad"]
            )
            self.operations[operand]["last_reader"] = len(self.operations)
        self.operations.append(operation)
        return len(self.operations) - 1

    def add_constant(self, values: Array) -> int:
        """Store weights that are never trained, and return their offset."""
        self.constants.append(np.array(values, np.float32).reshape(-1))
        return self.parameter_count + sum(map(len, self.constants[:-1]))

    @property
    def activation_count(self) -> int:
        """The number of activations per example."""
        return sum(
            operation["channels"] * operation["height"] * operation["width"]
            for operation in self.operations
        )

    @property
    def input_width(self) -> int:
        """The length of a row of inputs."""
        return sum(
            operation["channels"] for operation in self.operations if operation["kind"] == INPUT
        )

    @property
    def output_width(self) -> int:
        """The length of a row of outputs."""
        return int(self.operations[-1]["channels"])

    @property
    def forward_macs(self) -> int:
        """The number of multiply-adds in one example's forward pass."""
        return sum(
            self.count_weights(operation) * operation["height"] * operation["width"]
            for operation in self.operations
        )

    def count_weights(self, operation: dict[str, Any]) -> int:
        """Return the weight count of a convolution, and 0 for any other operation."""
        inputs = self.operations[operation["source"]]["channels"] // operation["groups"]
        window = inputs * operation["size_y"] * operation["size_x"]
        return int(operation["channels"] * window * (operation["kind"] == CONVOLVE))

    def find_unused_parameters(self, trainable_size: int) -> Indices:
        """Return the indices below `trainable_size` that no operation reads."""
        unused = np.ones(trainable_size, bool)
        for operation in self.operations:
            if operation["kind"] in (CONVOLVE, GROUP_NORM, BATCH_NORM):
                unused[operation["weights"] :][
                    : self.count_weights(operation) or operation["channels"]
                ] = False
                unused[operation["biases"] :][: operation["channels"]] = False
        return np.flatnonzero(unused)

    def is_equivalent(self, other: Program) -> bool:
        """Return whether `other` has the same operations and constants."""
        has_same_operations = (self.parameter_count, self.operations) == (
            other.parameter_count,
            other.operations,
        )
        return has_same_operations and all(
            map(np.array_equal, self.constants, other.constants, strict=True)
        )

    def reorder_relu_and_pooling(self) -> Program:
        """Return an equivalent program in which max-pooling precedes an adjacent ReLU."""
        operations = [dict(operation) for operation in self.operations]
        readers = [operation[key] for operation in operations for key in ("source", "other")]
        for index, (first, second) in enumerate(pairwise(self.operations)):
            is_pooled = (second["kind"], second["source"]) == (MAX_POOL, index)
            if (first["kind"], first["a"]) == (RELU, 0) and is_pooled and readers.count(index) == 1:
                operations[index] = second | {"source": first["source"], "last_reader": index + 1}
                operations[index + 1] = second | {"kind": RELU}
        return Program(self.parameter_count, operations, self.constants)

    def compute_layout(self, batch_size: int) -> tuple[Array, int]:
        """Return the OPERATION_DTYPE records for up to `batch_size` examples, and the memory size."""
        rows = [
            tuple(operation[name] for name in OPERATION_DTYPE.names or ())
            for operation in self.operations
        ]
        records = np.array(rows, OPERATION_DTYPE)
        channel_strides = (records["height"] * records["width"] * batch_size + 31) // 16 * 16
        # The padding allows a vector access to extend past the end of a value.
        sizes = (records["channels"] * channel_strides + 16).tolist()
        owners = self._find_buffer_owners()
        ends = np.cumsum([size * (owners[index] == index) for index, size in enumerate(sizes)])
        records["offset"] = (ends - sizes)[owners]

        # A gradient is live only from the value's last reader back to the value, so buffers are
        # reused.
        last_readers = dict(zip(owners, records["last_reader"].tolist(), strict=True))
        live_buffers: list[tuple[int, int, int]] = []  # (start, end, last reader)
        memory_size = int(ends[-1])
        for owner in dict.fromkeys(owners):
            live_buffers = sorted(buffer for buffer in live_buffers if buffer[2] >= owner)
            offset = int(ends[-1])
            for start, end, _ in live_buffers:
                offset = end if offset + sizes[owner] > start else offset
            live_buffers.append((offset, offset + sizes[owner], last_readers[owner]))
            records["gradient_offset"][owner] = offset
            memory_size = max(memory_size, offset + sizes[owner])
        records["gradient_offset"] = records["gradient_offset"][owners]
        return records, memory_size

    def _find_buffer_owners(self) -> list[int]:
        """Return the owner of each value's buffer. A ReLU runs in place if it is the only reader."""
        readers = [operation[key] for operation in self.operations for key in ("source", "other")]
        return [
            operation["source"]
            if (operation["kind"], operation["a"]) == (RELU, 0)
            and readers.count(operation["source"]) == 1
            and self.operations[operation["source"]]["kind"]
            in (CONVOLVE, GROUP_NORM, BATCH_NORM, ADD)
            else index
            for index, operation in enumerate(self.operations)
        ]


def build_dense_program(widths: Sequence[int], bias: bool) -> Program:
    """Return the program of a ReLU network with `widths`, from features to outputs."""
    program = Program(sum((inputs + bias) * outputs for inputs, outputs in pairwise(widths)))
    value_index, offset = program.add_operation(INPUT, -1, widths[:1]), 0
    for inputs, outputs in pairwise(widths):
        value_index = (
            program.add_operation(RELU, value_index, [inputs]) if value_index else value_index
        )
        biases = offset + inputs * outputs if bias else program.add_constant(np.zeros(outputs))
        value_index = program.add_operation(
            CONVOLVE, value_index, [outputs], weights=offset, biases=biases, requires_grad=True
        )
        offset += (inputs + bias) * outputs
    return program
