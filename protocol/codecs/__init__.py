"""The codec registry. A codec encodes batches of vectors as fixed-length messages.

Building a codec does not import numba. Its kernels load at the first encode or decode.
"""

import math
import operator
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from fedgap.protocol.codecs.base import Codec, CodecOptionError, CodecScheme, check_budget
from fedgap.protocol.codecs.low_rank.matrices import Shapes
from fedgap.protocol.config import components
from fedgap.protocol.errors import BudgetError, InputError

__all__ = ["CODECS", "Codec", "CodecScheme", "check_budget", "codec"]

CODECS = {
    "auto": "fedgap.protocol.codecs.auto:build_auto_scheme",
    "fast": "fedgap.protocol.codecs.fast:build_fast_scheme",
    "float32": "fedgap.protocol.codecs.lossless:Float32Scheme",
    "index": "fedgap.protocol.codecs.lossless:IndexScheme",
    "qsgd": "fedgap.protocol.codecs.qsgd:QsgdScheme",
    "sign": "fedgap.protocol.codecs.sign:SignScheme",
    "top-k": "fedgap.protocol.codecs.top_k:TopKScheme",
}


def codec(
    name: str,
    dimension: int,
    bits: int,
    unbiased: bool = True,
    *,
    shapes: Shapes | None = None,
    section: str = "codec",
    sibling_keys: Iterable[str] = (),
    **options: Any,
) -> Codec:
    """Build a codec for vectors of `dimension` coordinates, with a budget of `bits` per message.

    Args:
        name: A key of `CODECS`, or a "module:callable" that returns a `CodecScheme` when called
            with `(dimension, bits, unbiased, **options)`.
        dimension: Number of coordinates per vector.
        bits: Budget per message.
        unbiased: False selects the least-squares scale, with which the error's norm never exceeds
            the vector's.
        shapes: Shapes of the tensors that make up the vector, in order. They are passed to a
            factory that has a `shapes` parameter.
        section: Name of the study section, which prefixes error messages.
        sibling_keys: The section's other keys, which are suggested for a misspelled option.
        **options: The codec's options.

    Returns:
        The codec, with its inputs, outputs and budget validated.

    Raises:
        InputError: The name, an argument or an option is invalid.
        BudgetError: `bits` is below the codec's minimum, which the message states.

    >>> import numpy as np
    >>> link = codec("auto", dimension=1000, bits=2000)
    >>> link.encode(np.ones((3, 1000), np.float32), np.arange(3, dtype=np.uint64)).shape
    (3, 250)
    """
    for key, value, minimum in (("dimension", dimension, 1), ("bits", bits, 0)):
        if not isinstance(value, Integral) or value < minimum:
            raise InputError(f"{section}: {key} should be a positive integer, not {value!r}.")
    dimension, bits = int(dimension), int(bits)
    factory = components.resolve_factory(
        name, CODECS, "codec" if section == "codec" else f"{section}.codec"
    )
    if shapes is not None:
        shapes = _validate_shapes(shapes, dimension, section)
        if "shapes" in components.get_signature(factory).parameters:
            options["shapes"] = shapes

    try:
        scheme = components.instantiate_component(
            factory, options, section, dimension, bits, bool(unbiased), sibling_keys=sibling_keys
        )
    except CodecOptionError as error:
        raise InputError(f"{section}: {error}") from None
    wrapped = Codec(scheme, name, dimension, bits, section)
    if wrapped.length > bits:
        raise BudgetError(
            f"{section}: a budget of {bits} bits is too small for {name!r} at dimension "
            f"{dimension}. The least that works is {wrapped.length} bits."
        )
    return wrapped


def _validate_shapes(shapes: Shapes, dimension: int, section: str) -> Shapes:
    try:
        int_shapes = tuple(tuple(map(operator.index, shape)) for shape in shapes)
    except TypeError:
        int_shapes = ((-1,),)
    if any(side < 0 for shape in int_shapes for side in shape):
        raise InputError(f"{section}: shapes should be like [(6, 25), (6,)], not {shapes!r}.")
    if (total := sum(map(math.prod, int_shapes))) != dimension:
        raise InputError(
            f"{section}: the shapes hold {total} numbers, but dimension is {dimension}."
        )
    return int_shapes
