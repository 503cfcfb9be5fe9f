"""Tracing of a module's forward pass into a program for the graph kernels.

The program starts at the first use of a trainable parameter, a running statistic or dropout. The
computation before that, the *frozen part*, stays in PyTorch and produces the program's inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedgap.client.models.kernels.graph import program
from fedgap.client.models.torch.dropout import DROPOUT_NAMES, DropoutMask, get_drop_probability
from fedgap.client.models.torch.functional import FunctionalModule
from fedgap.client.models.torch.tracing.translation import RESHAPES, Translator, UnsupportedError
from fedgap.client.models.torch.vector import NamedTensors
from fedgap.protocol.arrays import Keys

# Calls that return a tensor's shape or dtype, and not its values.
_METADATA_CALLS = {
    "get",
    "size",
    "dim",
    "ndimension",
    "numel",
    "len",
    "is_floating_point",
    "is_contiguous",
}


class StopTracingError(Exception):
    """Ends a forward pass early, once its frozen part has run."""


class Tracer(TorchFunctionMode):
    """Traces one forward pass on `features`, or only until it has `max_frozen_inputs` inputs."""

    def __init__(
        self,
        function: FunctionalModule,
        tensors: NamedTensors,
        features: Tensor,
        keys: Keys,
        max_frozen_inputs: int = 0,
    ) -> None:
        self._keys = keys
        self._max_frozen_inputs = max_frozen_inputs
        self._row_count = len(features)
        layout = function.layout
        offsets = {id(tensors[name]): offset for name, offset in layout.offsets.items()}
        module_tensors = [*tensors.values(), *function.module.parameters()]
        self._translator = Translator(
            layout.size, layout.trainable_size, offsets, module_tensors, len(features)
        )
        self.program = self._translator.program
        self.inputs: list[Tensor | DropoutMask] = []  # in the order of their columns
        self.has_raw_inputs = features.dtype == torch.float32  # no frozen part except reshapes
        self._feature_views = [features.clone()]  # the features and their reshaped views
        # For each active module: the operation count on entry, and its reads of tensor values.
        self._call_stack: list[list[int]] = []
        hooks = []
        for layer in function.module.modules() if not max_frozen_inputs else ():
            hooks += [
                layer.register_forward_pre_hook(self._on_module_enter),
                layer.register_forward_hook(self._on_module_exit),
            ]
        try:
            with self:
                self.outputs = function(tensors, self._feature_views[0], None)
            self._translator.finalize_program(self.outputs)
        except StopTracingError:
            pass
        finally:
            for hook in hooks:
                hook.remove()

    @property
    def frozen_inputs(self) -> list[Tensor]:
        """The inputs that come from the frozen part, each [row, width]."""
        return [source for source in self.inputs if isinstance(source, Tensor)]

    def _on_module_enter(self, *_: object) -> None:
        self._call_stack.append([len(self.program.operations), 0])

    def _on_module_exit(self, *_: object) -> None:
        operation_count, read_count = self._call_stack.pop()
        if read_count and len(self.program.operations) > operation_count:
            raise UnsupportedError("it may branch on its values")

    def __torch_function__(
        self, call: Callable[..., Any], _: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options, translator = options or {}, self._translator
        name = getattr(call, "__name__", "").strip("_")
        operands = _collect_tensors([*arguments, *options.values()])
        drop_probability = name in DROPOUT_NAMES and get_drop_probability(*arguments, **options)
        if not drop_probability and not any(map(translator.is_traced, operands)):
            result = call(*arguments, **options)
            if name in RESHAPES and operands and self._is_features(operands[0]):
                self._feature_views.append(result)
            elif (
                operands
                and self._call_stack
                and name not in _METADATA_CALLS
                and _is_plain_value(result)
            ):
                self._call_stack[-1][1] += 1
            return result
        if name in _METADATA_CALLS and not isinstance(
            result := call(*arguments, **options), Tensor
        ):
            return result
        if not torch.is_grad_enabled():
            raise UnsupportedError("it sets its own gradients")
        for operand in operands:
            if translator.is_new(operand):
                self._add_frozen_input(operand)
        if drop_probability:
            if name != "dropout" and operands[0].ndim != int(name[-2]) + 2:
                raise UnsupportedError(f"{name} would treat its rows as channels")
            draw_index = sum(isinstance(operand, DropoutMask) for operand in self.inputs)
            mask = DropoutMask.from_call(name, operands[0], drop_probability, draw_index)
            factors = torch.tensor(mask.draw_factors(self._keys, self._row_count)).view(
                operands[0].shape
            )
            self._add_input(factors, mask)
            call = Tensor.mul_ if options.get("inplace") else torch.mul
            name, arguments, options = "mul", (operands[0], factors), {}
        result = call(*arguments, **options)
        translator.translate_call(name, arguments, options, result)
        return result

    def _is_features(self, tensor: Tensor) -> bool:
        is_view = any(tensor is view for view in self._feature_views)
        return is_view and not tensor._version and tensor.dtype == torch.float32

    def _add_frozen_input(self, tensor: Tensor) -> None:
        """Register a result of the frozen part as an input of the program."""
        if tensor.shape[:1] != (self._row_count,) or tensor.dtype != torch.float32:
            raise UnsupportedError("it uses a tensor that is neither a weight nor float32 rows")
        self.has_raw_inputs &= self._is_features(tensor)
        self._add_input(tensor, tensor.detach().reshape(self._row_count, -1).clone())
        if len(self.frozen_inputs) == self._max_frozen_inputs:
            raise StopTracingError

    def _add_input(self, tensor: Tensor, source: Tensor | DropoutMask) -> None:
        value_index = self.program.add_operation(
            program.INPUT, -1, [tensor[0].numel()], column=self.program.input_width
        )
        self._translator.register_tensor(tensor, value_index)
        self.inputs.append(source)


def _collect_tensors(values: Sequence[Any]) -> list[Tensor]:
    groups = [
        _collect_tensors(value) if isinstance(value, list | tuple) else [value] for value in values
    ]
    return [value for group in groups for value in group if isinstance(value, Tensor)]


def _is_plain_value(result: object) -> bool:
    """Return whether `result` is a non-tensor value on which Python code could branch."""
    return isinstance(
        result, bool | int | float | np.ndarray | list | tuple
    ) and not _collect_tensors([result])
