"""Specs of an app's tensors, and comparisons with bounded memory use."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fedgap.protocol.arrays import Array
from fedgap.protocol.errors import DivergedError

Tensors = Mapping[str, Array]

_SPAN_SIZE = 1 << 16  # values processed at a time


class TensorHeader(NamedTuple):
    """A tensor's name ("RECORD_INDEX/KEY"), dtype and shape."""

    name: str
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float_vector(self) -> bool:
        """Whether it has one float per channel, as with the shapes (64,) and (1, 64, 1, 1)."""
        return self.dtype.kind == "f" and self.size in self.shape

    def find_match(self, tensors: Tensors) -> Array | None:
        """Return the flat tensor with this name and shape and a compatible dtype, or None."""
        match = tensors.get(self.name)
        if match is None or match.shape != self.shape:
            return None
        is_compatible = match.dtype == self.dtype or match.dtype.kind == self.dtype.kind == "f"
        return match.reshape(-1) if is_compatible else None


def get_tensor_key(name: str) -> str:
    """Return the app's key for the tensor `name`, without the record index."""
    return name.partition("/")[2]


def iter_spans(size: int) -> Iterator[slice]:
    """Yield consecutive slices that cover `size` values."""
    return (slice(start, min(start + _SPAN_SIZE, size)) for start in range(0, size, _SPAN_SIZE))


def has_equal_values(tensor: Array, other: Array, tolerance: float = 0) -> bool:
    """Return whether `other`, cast to the dtype of `tensor`, equals it within relative `tolerance`."""
    flat, other_flat, is_float = tensor.reshape(-1), other.reshape(-1), tensor.dtype.kind == "f"
    pairs = ((flat[span], other_flat[span].astype(flat.dtype)) for span in iter_spans(flat.size))
    if is_float and tolerance:
        return all(np.allclose(x, y, tolerance, 0, equal_nan=True) for x, y in pairs)
    return all(np.array_equal(x, y, equal_nan=is_float) for x, y in pairs)


def is_finite(tensor: Array) -> bool:
    """Return False if `tensor` contains NaN or infinity."""
    return tensor.dtype.kind != "f" or bool(
        np.isfinite([tensor.min(initial=0), tensor.max(initial=0)]).all()
    )


def check_divergence(owner: str, name: str, tensor: Array) -> None:
    """Raise DivergedError if a previously finite tensor has NaN or +inf. Masks may gain -inf."""
    if tensor.dtype.kind == "f" and not tensor.max(initial=0) < np.inf:
        raise DivergedError(f"The {owner}'s tensor {get_tensor_key(name)!r} holds NaN or infinity.")
