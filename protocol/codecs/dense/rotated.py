"""The structure of `fast` and of dense `auto`: rotate, quantize the direction, encode the norm.

A quantized direction q is rescaled to x̂ = q ‖x‖² / <x, q>. Its error is then orthogonal to x, and
the rotation's symmetry makes it unbiased (Vargaftik et al., 2021). The least-squares alternative is
x̂ = q <x, q> / ‖q‖².
"""

import importlib
import math
from typing import Protocol, cast

import numpy as np

from fedgap.protocol.arrays import Bytes, Doubles, Floats, Indices, Keys
from fedgap.protocol.codecs.bit_fields import allocate_words, from_words, to_words
from fedgap.protocol.codecs.dense.norm_coding import NormCoder

MAX_BITS_PER_COORDINATE = 23  # the precision of a float32 rotation


class DirectionQuantizer(Protocol):
    """A module that encodes unit-variance Gaussian rows in bits starts[row] to `stop` of `words`."""

    def quantize_rows(self, rows: Floats, words: Keys, starts: Indices, stop: int) -> Doubles:
        """Write the codes, and return [message, 3]: <row, q>, ‖q‖² and an unbiased ‖row‖²."""

    def dequantize_rows(self, rows: Floats, words: Keys, starts: Indices, stop: int) -> None:
        """Fill `rows` with the directions q. Every bit pattern is valid."""


class RotatedScheme:
    """Message layout: the norm (see `norm_coding`), then the code of the module `quantizer`."""

    def __init__(
        self,
        quantizer: str,
        dimension: int,
        bits: int,
        unbiased: bool,
        bound: float | None,
        reserves_prefix: bool = False,
    ) -> None:
        self.quantizer, self.dimension, self.unbiased = quantizer, dimension, unbiased
        self.length = min(max(bits, 1), MAX_BITS_PER_COORDINATE * dimension + 16)
        self.norm_coder = NormCoder(
            dimension, self.length, unbiased, bound, reserves_prefix, self.estimate_error
        )
        direction_error = self.estimate_error(self.length - self.norm_coder.bounded.width)
        self.variance = direction_error + (1 + direction_error) * self.norm_coder.bounded.variance

    def estimate_error(self, bits: int) -> float:
        """Estimate the unbiased code's relative squared error with `bits` for the direction."""
        rate, free_fraction = max(bits, 0.5) / self.dimension, 1 - 1 / self.dimension
        shannon_limit = free_fraction / math.expm1(rate * math.log(4))
        if self.quantizer != "lloyd":
            return (1.1 + 10 / self.dimension) * shannon_limit
        return (
            free_fraction * (math.pi / 2 / rate - 1)
            if rate < 1
            else min(1.4 + 0.3 * rate, 2.7) * shannon_limit
        )

    def encode(self, vectors: Floats, seeds: Keys) -> Bytes:
        from fedgap.protocol.codecs.dense import rotation

        (rows, scratch), radius = (
            rotation.allocate_workspace(*vectors.shape),
            math.sqrt(self.dimension),
        )
        rows[:] = vectors
        norms = rotation.compute_norms(rows)
        is_full_range = self.norm_coder.needs_full_range(norms)
        rotation.rescale_rows(rows, norms, np.full(len(rows), radius))
        rotation.rotate_rows(rows, scratch, seeds)
        words, starts = (
            allocate_words(len(rows), self.length),
            self.norm_coder.get_widths(is_full_range),
        )
        inner_product, energy, input_energy = (
            self._import_quantizer().quantize_rows(rows, words, starts, self.length).T
        )
        numerator, denominator = (
            (input_energy * np.sqrt(energy), inner_product)
            if self.unbiased
            else (inner_product, np.sqrt(energy))
        )
        gain = np.divide(numerator, denominator, out=np.zeros(len(rows)), where=inner_product > 0)
        self.norm_coder.write_norms(words, gain * norms / radius, is_full_range, seeds)
        return from_words(words, self.length)

    def decode(self, payloads: Bytes, seeds: Keys) -> Floats:
        from fedgap.protocol.codecs.dense import rotation

        words, (rows, scratch) = (
            to_words(payloads),
            rotation.allocate_workspace(len(seeds), self.dimension),
        )
        norms, is_full_range = self.norm_coder.read_norms(words, seeds)
        self._import_quantizer().dequantize_rows(
            rows, words, self.norm_coder.get_widths(is_full_range), self.length
        )
        rotation.rotate_rows(rows, scratch, seeds, inverse=True)
        rotation.rescale_rows(rows, rotation.compute_norms(rows), norms)
        return rows

    def _import_quantizer(self) -> DirectionQuantizer:
        return cast(DirectionQuantizer, importlib.import_module(f"{__package__}.{self.quantizer}"))
