"""`fast`: a rotation and a Lloyd-Max quantizer, as in EDEN (Vargaftik et al., 2022), unpadded."""

from fedgap.protocol.codecs.base import CodecScheme, validate_positive
from fedgap.protocol.codecs.dense.rotated import RotatedScheme
from fedgap.protocol.codecs.lossless import Float32Scheme


def build_fast_scheme(
    dimension: int, bits: int, unbiased: bool, bound: float | None = None
) -> CodecScheme:
    """Build the scheme of `fast`. `bound` is the largest expected norm; see `dense.norm_coding`."""
    bound = None if bound is None else validate_positive("bound", bound)
    if bits >= 32 * dimension:
        return Float32Scheme(dimension, bits, unbiased)
    return RotatedScheme("lloyd", dimension, bits, unbiased, bound)
