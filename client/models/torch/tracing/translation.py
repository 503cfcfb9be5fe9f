"""Translation of PyTorch functions into operations of the graph kernels.

Each method `on_NAME` takes the arguments of the PyTorch function NAME, and is looked up by that
name.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedgap.client.models.kernels.graph import program as p
from fedgap.client.models.torch.dropout import DROPOUT_NAMES

RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}
RESHAPES |= {"float", "to", "clone"}
_ALIASES = {"iadd": "add", "radd": "add", "rmul": "mul", "imul": "mul", "truediv": "div"}
_ALIASES |= {
    f"{name}1d": f"{name}2d"
    for name in ("conv", "max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
}
_ACTIVATIONS = {  # with their constants a and b
    "relu": (p.RELU, 0, 0),
    "relu6": (p.CLAMP, 0, 6),
    "tanh": (p.TANH, 0, 0),
    "sigmoid": (p.SIGMOID, 0, 0),
    "silu": (p.SILU, 0, 0),
}


class UnsupportedError(Exception):
    """A fast engine cannot run a module. The message gives the reason."""


class Translator:
    """Builds a `Program` from the calls that a tracer intercepts.

    Args:
        parameter_count: The length of a model's vector.
        trainable_size: The number of trainable parameters, which come first in the vector.
        offsets: Each tensor's offset in the vector, by the tensor's id.
        module_tensors: All tensors of the module.
        row_count: The batch size of the traced pass.
    """

    def __init__(
        self,
        parameter_count: int,
        trainable_size: int,
        offsets: Mapping[int, int],
        module_tensors: Sequence[Tensor],
        row_count: int,
    ) -> None:
        self.program = p.Program(parameter_count)
        self._trainable_size, self._offsets, self._row_count = trainable_size, offsets, row_count
        self._module_tensors = {id(tensor): tensor for tensor in module_tensors}
        # By a tensor's id: the tensor, its version, and the index of its value.
        self._values: dict[int, tuple[Tensor, int, int]] = {}
        self._shape: Sequence[int] = ()  # of one example, in the result of the current call

    def is_traced(self, tensor: Tensor) -> bool:
        """Return whether operations on `tensor` belong to the program."""
        return id(tensor) in self._values or id(tensor) in self._offsets

    def is_new(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is neither a tensor of the module nor a value of the program."""
        if (entry := self._values.get(id(tensor))) and entry[1] != tensor._version:
            raise UnsupportedError("it changes a tensor through a view of it")
        return not entry and id(tensor) not in self._module_tensors

    def register_tensor(self, tensor: Tensor, value_index: int) -> None:
        """Associate `tensor` with the program's value `value_index`."""
        self._values[id(tensor)] = tensor, tensor._version, value_index

    def translate_call(
        self, name: str, arguments: Sequence[Any], options: Any, result: Any
    ) -> None:
        """Append the operations of a call that has just returned `result`."""
        has_rows = isinstance(result, Tensor) and result.shape[:1] == (self._row_count,)
        if not has_rows or result.dtype != torch.float32:
            raise UnsupportedError(f"{name} does not give float32 rows")
        self._shape, first_argument = result.shape[1:], arguments[0] if arguments else None
        if name in RESHAPES | DROPOUT_NAMES:
            return self.register_tensor(result, self._get_value_index(first_argument))
        if name in _ACTIVATIONS:
            return self.register_tensor(
                result, self._add_elementwise(first_argument, *_ACTIVATIONS[name])
            )
        options = {
            key: value for key, value in options.items() if key not in ("inplace", "_stacklevel")
        }
        try:
            method = getattr(self, f"on_{_ALIASES.get(name, name)}")
            inspect.signature(method).bind(*arguments, **options)
        except AttributeError, TypeError:
            raise UnsupportedError(f"the kernels lack {name}") from None
        return self.register_tensor(result, method(*arguments, **options))

    def finalize_program(self, outputs: Tensor) -> None:
        """End the program with the flat `outputs`."""
        *earlier_indices, last_index = range(self._get_value_index(outputs, outputs.shape[1:]) + 1)
        operations = self.program.operations
        if last_index != len(operations) - 1 or any(
            operations[i]["last_reader"] < 0 for i in earlier_indices
        ):
            raise UnsupportedError("it computes values that its outputs do not use")

    def _get_value_index(self, tensor: Any, shape: Sequence[int] | None = None) -> int:
        """Return the index of the value of `tensor`, after a RESHAPE if `shape` requires one."""
        if id(tensor) not in self._values:
            raise UnsupportedError("it computes with its weights themselves")
        value_index = self._values[id(tensor)][2]
        operation = self.program.operations[value_index]
        if shape is None or all(
            operation[key] == size for key, size in p.get_dimensions(shape).items()
        ):
            return value_index
        return self.program.add_operation(p.RESHAPE, value_index, shape)

    def _get_weight_offset(self, tensor: Tensor | None, default: float, count: int) -> int:
        if tensor is not None and id(tensor) not in self._module_tensors:
            raise UnsupportedError("it computes its weights")
        if id(tensor) in self._offsets:
            return self._offsets[id(tensor)]
        return self.program.add_constant(
            np.full(count, default) if tensor is None else tensor.numpy()
        )

    def _add_layer(
        self, kind: int, source: int, weight: Tensor | None, bias: Tensor | None, **fields: Any
    ) -> int:
        offsets = {
            "weights": self._get_weight_offset(weight, 1, self._shape[0]),
            "biases": self._get_weight_offset(bias, 0, self._shape[0]),
        }
        _require_support(
            all(
                not self._trainable_size <= offset < self.program.parameter_count
                for offset in offsets.values()
            ),
            "a weight",
        )
        fields["requires_grad"] = (
            fields.get("requires_grad") or min(offsets.values()) < self._trainable_size
        )
        return self.program.add_operation(kind, source, self._shape, **offsets, **fields)

    def _add_elementwise(
        self, x: Any, kind: int, a: float = 0, b: float = 0, other: Any = None
    ) -> int:
        """Append an elementwise operation, and return its index."""
        _require_support(
            all(operand is None or operand.shape[1:] == self._shape for operand in (x, other)),
            "broadcasting",
        )
        _require_support(isinstance(a, int | float) and isinstance(b, int | float), "a constant")
        source = self._get_value_index(x, self._shape)
        second = -1 if other is None else self._get_value_index(other, self._shape)
        return self.program.add_operation(kind, source, self._shape, other=second, a=a, b=b)

    def on_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> int:
        _require_support(x.ndim == weight.ndim == 2, "a linear layer")
        return self._add_layer(p.CONVOLVE, self._get_value_index(x, x.shape[1:]), weight, bias)

    def on_conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> int:
        _require_support(x.ndim == weight.ndim, "a convolution")
        size, strides, dilations = (
            _to_axis_pair(setting, x) for setting in (weight.shape[2:], stride, dilation)
        )
        spans = dilations * (size - 1)
        pads = (
            spans // 2 * (padding == "same")
            if isinstance(padding, str)
            else _to_axis_pair(padding, x, 0)
        )
        window = _split_by_axis(size=size, stride=strides, dilation=dilations, padding=pads)
        source = self._get_value_index(x, x.shape[1:])
        padded_size = (_to_axis_pair(self._shape[1:], x) - 1) * strides + spans + 1
        if pads.any() or strides[1] > 1 or (padded_size > _to_axis_pair(x.shape[2:], x)).any():
            shape = x.shape[1], padded_size[0], -(-padded_size[1] // strides[1]) * strides[1]
            source = self.program.add_operation(p.PAD, source, shape, **window)
        return self._add_layer(p.CONVOLVE, source, weight, bias, groups=groups, **window)

    def _add_pooling(
        self, kind: int, x: Tensor, size: Any, stride: Any = None, padding: Any = 0
    ) -> int:
        window = _split_by_axis(
            size=_to_axis_pair(size, x),
            stride=_to_axis_pair(stride or size, x),
            padding=_to_axis_pair(padding, x, 0),
        )
        return self.program.add_operation(
            kind, self._get_value_index(x, x.shape[1:]), self._shape, **window
        )

    def on_max_pool2d(
        self,
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> int:
        _require_support((_to_axis_pair(dilation, x) == 1).all(), "pooling")
        return self._add_pooling(p.MAX_POOL, x, kernel_size, stride, padding)

    def on_avg_pool2d(
        self,
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> int:
        _require_support(
            not ceil_mode and not divisor_override and (count_include_pad or not np.any(padding)),
            "pooling",
        )
        return self._add_pooling(p.MEAN_POOL, x, kernel_size, stride, padding)

    def on_adaptive_avg_pool2d(self, x: Tensor, output_size: Any, kind: int = p.MEAN_POOL) -> int:
        size, remainder = np.divmod(x.shape[2:], self._shape[1:] or 1)
        _require_support(not remainder.any() and x.shape[1] == self._shape[0], "pooling")
        return self._add_pooling(kind, x, size.tolist())

    def on_adaptive_max_pool2d(
        self, x: Tensor, output_size: Any, return_indices: bool = False
    ) -> int:
        return self.on_adaptive_avg_pool2d(x, output_size, p.MAX_POOL)

    def on_mean(self, x: Tensor, dim: Any, keepdim: bool = False) -> int:
        _require_support(sorted(np.atleast_1d(dim) % x.ndim) == list(range(2, x.ndim)), "a mean")
        return self.on_adaptive_avg_pool2d(x, 1)

    def on_group_norm(
        self, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> int:
        source = self._get_value_index(x, self._shape)
        return self._add_layer(p.GROUP_NORM, source, weight, bias, groups=num_groups, a=eps)

    def on_layer_norm(
        self,
        x: Tensor,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> int:
        _require_support(tuple(normalized_shape) == self._shape, "LayerNorm")
        self._shape = (x[0].numel(),)
        return self.on_group_norm(x, 1, weight, bias, eps)

    def on_batch_norm(
        self,
        x: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> int:
        _require_support(id(running_var) in self._offsets or not training, "BatchNorm")
        means, variances = (
            self._get_weight_offset(operand, 0, 0) for operand in (running_mean, running_var)
        )
        fields = {"training": training, "requires_grad": training, "a": eps, "b": momentum}
        source = self._get_value_index(x, self._shape)
        return self._add_layer(
            p.BATCH_NORM, source, weight, bias, means=means, variances=variances, **fields
        )

    def on_log_softmax(self, x: Tensor, dim: int | None = None, dtype: Any = None) -> int:
        _require_support(x.ndim == 2 and dim in (None, 1, -1), "log_softmax")
        return self.program.add_operation(
            p.LOG_SOFTMAX, self._get_value_index(x, self._shape), self._shape
        )

    def on_add(self, x: Tensor, other: Any, alpha: float = 1) -> int:
        if isinstance(other, Tensor):
            return self._add_elementwise(x, p.ADD, alpha, other=other)
        return self._add_elementwise(x, p.AFFINE, 1, alpha * other)

    def on_sub(self, x: Tensor, other: Any, alpha: float = 1) -> int:
        return self.on_add(x, other, -alpha)

    def on_mul(self, x: Tensor, other: Any) -> int:
        if isinstance(other, Tensor):
            return self._add_elementwise(x, p.MULTIPLY, other=other)
        return self._add_elementwise(x, p.AFFINE, other)

    def on_div(self, x: Tensor, other: Any) -> int:
        return self._add_elementwise(x, p.AFFINE, 1 / other)

    def on_leaky_relu(self, x: Tensor, negative_slope: float = 0.01) -> int:
        return self._add_elementwise(x, p.RELU, negative_slope)

    def on_hardtanh(self, x: Tensor, min_val: float = -1, max_val: float = 1) -> int:
        return self._add_elementwise(x, p.CLAMP, min_val, max_val)

    def on_elu(self, x: Tensor, alpha: float = 1) -> int:
        return self._add_elementwise(x, p.ELU, alpha)

    def on_gelu(self, x: Tensor, approximate: str = "none") -> int:
        return self._add_elementwise(x, p.GELU if approximate == "none" else p.TANH_GELU)

    def on_softplus(self, x: Tensor, beta: float = 1, threshold: float = 20) -> int:
        _require_support(beta == 1 and threshold >= 20, "softplus")
        return self._add_elementwise(x, p.SOFTPLUS)


def _require_support(condition: object, feature: str) -> None:
    if not condition:
        raise UnsupportedError(f"the kernels lack {feature} of this form")


def _to_axis_pair(value: Any, x: Tensor, default: int = 1) -> Any:
    """Return a window's setting as (y, x). A sequence is treated as an image with one row."""
    _require_support(x.ndim in (3, 4) and np.size(value) in (1, x.ndim - 2), "a window")
    return np.array([default, *np.broadcast_to(value, x.ndim - 2)][-2:])


def _split_by_axis(**pairs: Any) -> dict[str, int]:
    return {
        f"{name}_{axis}": int(pair[i])
        for name, pair in pairs.items()
        for i, axis in enumerate("yx")
    }
