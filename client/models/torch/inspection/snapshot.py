"""Everything that a module holds, so that one instance can serve many clients and federations."""

import pickle
import random
from collections import deque
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from fedgap.client.models.torch.vector import get_named_tensors

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_PLAIN_VALUES = (int, float, str, bytes, np.generic, np.ndarray, type(None))
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MAX_DEPTH = 4  # of nested containers, which may be cyclic


class ModuleSnapshot:
    """The attributes and tensors that a module has now.

    Args:
        module: The module. Nothing is copied from it but `copied_names` and its tensor attributes.
        copied_names: The parameters and buffers whose values `restore_module` writes back.
    """

    def __init__(self, module: nn.Module, copied_names: Collection[str]) -> None:
        tensors = get_named_tensors(module)
        attributes = [value for _, value in iterate_attributes(module)]
        self._dictionaries = [
            (dictionary, dict(dictionary))
            for layer in module.modules()
            for dictionary in (vars(layer), layer._parameters, layer._buffers)
        ] + [(value, dict(value)) for value in attributes if type(value) is dict]
        self._sequences = [
            (value, list(value)) for value in attributes if type(value) in (list, deque)
        ]
        self._storages = [
            (tensor, tensor.data, tensor.requires_grad) for tensor in tensors.values()
        ]
        copied = [tensors[name] for name in copied_names]
        copied += [value for value in attributes if isinstance(value, Tensor)]
        self._values = [
            (tensor.data, tensor.data.clone()) for tensor in copied if _is_writable(tensor)
        ]

    def restore_module(self) -> None:
        """Undo what forward passes, `train()` and `eval()` have done to the module since."""
        for dictionary, items in self._dictionaries:
            dictionary.clear()
            dictionary.update(items)
        for sequence, elements in self._sequences:
            sequence.clear()
            sequence.extend(elements)
        for tensor, data, requires_grad in self._storages:
            tensor.data, tensor.grad, tensor.requires_grad = data, None, requires_grad
        for data, values in self._values:
            data.copy_(values)


def iterate_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and value of each attribute that is no parameter, buffer or layer."""
    for path, layer in module.named_modules():
        for name, value in vars(layer).items():
            if name not in _MODULE_INTERNALS:
                yield f"{path}.{name}".lstrip("."), value


def compute_fingerprint(value: Any, depth: int = 0) -> Hashable:
    """Return a key that changes with a tensor, plain data or a generator. Other objects give None."""
    if isinstance(value, Tensor):
        return _compute_tensor_fingerprint(value.detach())
    if isinstance(value, torch.Generator):
        return _compute_tensor_fingerprint(value.get_state())
    if isinstance(value, _PLAIN_VALUES + _GENERATORS):
        return xxhash.xxh3_64_intdigest(pickle.dumps(value))
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple | deque) and depth < _MAX_DEPTH:
        return tuple(compute_fingerprint(element, depth + 1) for element in value)
    return None


def _compute_tensor_fingerprint(tensor: Tensor) -> Hashable:
    if tensor.layout != torch.strided or tensor.is_quantized:
        return None
    if tensor.device.type != "cpu":  # a sum moves one number to the host
        return tensor.shape, repr(tensor.sum().item())
    elements = tensor.contiguous().as_strided([tensor.numel()], [1])
    return tensor.shape, xxhash.xxh3_64_intdigest(elements.view(torch.uint8).numpy().data)


def _is_writable(tensor: Tensor) -> bool:
    """Return False for sparse and expanded tensors, which `copy_` cannot write."""
    return tensor.layout == torch.strided and 0 not in tensor.stride()
