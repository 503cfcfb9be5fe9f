"""The `auto` codec, which selects the scheme with the lowest error for the budget."""

from fedgap.protocol.codecs.base import CodecScheme, validate_positive
from fedgap.protocol.codecs.dense.rotated import RotatedScheme
from fedgap.protocol.codecs.flat import MIN_SPARSE_BITS, FlatScheme
from fedgap.protocol.codecs.lossless import Float32Scheme
from fedgap.protocol.codecs.low_rank.matrices import Shapes
from fedgap.protocol.codecs.low_rank.mode import LowRankMode
from fedgap.protocol.codecs.shaped import ShapedScheme
from fedgap.protocol.codecs.sparse.pyramid import PyramidMode


def build_auto_scheme(
    dimension: int,
    bits: int,
    unbiased: bool,
    bound: float | None = None,
    shapes: Shapes | None = None,
) -> CodecScheme:
    """Build the scheme of the `auto` codec.

    Args:
        dimension: Number of coordinates per vector.
        bits: Budget per message.
        unbiased: Whether to use the unbiased scale instead of the least-squares scale.
        bound: Largest expected norm; see `dense.norm_coding`.
        shapes: Shapes of the vector's tensors. They enable the low-rank and pyramid modes.
    """
    bound = None if bound is None else validate_positive("bound", bound)
    if bits >= 32 * dimension:
        return Float32Scheme(dimension, bits, unbiased)

    def build_dense(bits: int, reserves_prefix: bool) -> RotatedScheme:
        return RotatedScheme(
            _select_quantizer(dimension, bits), dimension, bits, unbiased, bound, reserves_prefix
        )

    def build_flat(bits: int) -> FlatScheme:
        return FlatScheme(build_dense(bits, reserves_prefix=True), bits)

    if shapes is not None:
        if PyramidMode.supports_budget(dimension, bits):
            return ShapedScheme(build_flat(bits), PyramidMode(dimension, bits, unbiased))
        if LowRankMode.supports_budget(shapes, bits):
            return ShapedScheme(
                build_flat(bits), LowRankMode(shapes, bits, build_flat if unbiased else None)
            )
    return build_flat(bits) if bits >= MIN_SPARSE_BITS else build_dense(bits, reserves_prefix=False)


def _select_quantizer(dimension: int, bits: int) -> str:
    """Return the module name of the quantizer with the lowest measured error on Gaussian vectors."""
    rate = bits / dimension
    if dimension < 12 or bits < 16:
        return "lloyd"
    if rate < min(0.9 + 60 / dimension, 1.75):
        return "bit_shift"
    return "trellis" if bits >= 32 else "lloyd"
