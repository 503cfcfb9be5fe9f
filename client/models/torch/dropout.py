"""Dropout's masks in the fast engines: from each model's own key, whichever models share a call."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedgap.protocol.arrays import Floats, Keys
from fedgap.protocol.jit.compiler import compile_kernel, mix_bits
from fedgap.protocol.keys import GOLDEN_GAMMA, fold_in

DROPOUT_NAMES = {"dropout", "dropout1d", "dropout2d"}


@dataclass(frozen=True)
class DropoutMask:
    """The factors of one dropout call. Each stands for `repeat_count` of a row's `width` values."""

    draw_index: int
    width: int
    repeat_count: int
    probability: float

    @classmethod
    def from_call(cls, name: str, values: Tensor, probability: float, draw_index: int) -> Self:
        """Return the mask of the function `name`, one of DROPOUT_NAMES, on `values` [row, ...]."""
        repeat_count = 1 if name == "dropout" else math.prod(values.shape[2:])
        return cls(draw_index, values[0].numel(), repeat_count, probability)

    def draw_factors(self, keys: Keys, row_count: int) -> Floats:
        """Return the factors [model and row, width]."""
        count = row_count * self.width // self.repeat_count
        masks = draw_masks(keys, self.draw_index, count, self.probability)
        masks = masks.repeat(self.repeat_count, 1) if self.repeat_count > 1 else masks
        return masks.reshape(-1, self.width)


class KeyedDropout(TorchFunctionMode):
    """Gives a real module the fast engines' masks for one key, so that their results compare."""

    def __init__(self, keys: Keys) -> None:
        self._keys, self._draw_counter = keys, itertools.count()

    def __torch_function__(
        self, call: Callable[..., Any], _: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        name, options = getattr(call, "__name__", ""), options or {}
        if name not in DROPOUT_NAMES or not (p := get_drop_probability(*arguments, **options)):
            return call(*arguments, **options)
        values = arguments[0]
        mask = DropoutMask.from_call(name, values, p, next(self._draw_counter))
        factors = torch.tensor(mask.draw_factors(self._keys, len(values)), dtype=values.dtype)
        multiply = Tensor.mul_ if options.get("inplace") else torch.mul
        return multiply(values, factors.view(values.shape))


def get_drop_probability(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> float:
    """Return the probability with which a dropout function with these arguments drops a value."""
    return p * training


def draw_masks(keys: Keys, draw_index: int, count: int, probability: float) -> Floats:
    """Return the factors [model, count] of one dropout of a forward pass: 0 or 1 / (1 - probability)."""
    masks = np.empty((len(keys), count + count % 2), np.float32)
    factor = np.float32(probability < 1 and 1 / (1 - probability))
    _fill_masks(fold_in(keys, draw_index), np.uint64(probability * 2**32), factor, masks)
    return masks[:, :count]


@compile_kernel()
def _fill_masks(keys: Keys, threshold: np.uint64, factor: np.float32, masks: Floats) -> None:
    """Each half of a random word decides one factor."""
    for model in range(len(keys)):
        key, row = mix_bits(keys[model]), masks[model]
        for pair in range(len(row) // 2):
            word = mix_bits(key + np.uint64(pair + 1) * GOLDEN_GAMMA)
            row[2 * pair] = factor * np.float32(word & np.uint64(2**32 - 1) >= threshold)
            row[2 * pair + 1] = factor * np.float32(word >> np.uint64(32) >= threshold)
