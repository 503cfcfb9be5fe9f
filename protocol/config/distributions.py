"""Validation of user-supplied probabilities. `name` is the key or argument to name in errors."""

import numpy as np
from numpy.typing import ArrayLike

from fedgap.protocol.arrays import Doubles
from fedgap.protocol.errors import InputError


def validate_numbers(values: ArrayLike, name: str) -> Doubles:
    """Return `values` as a float64 array.

    Raises:
        InputError: `values` is empty, ragged, non-numeric or not finite.
    """
    try:
        array = np.asarray(values, np.float64)
    except ValueError, TypeError:
        raise InputError(f"{name}: should be numbers, in rows of one length.") from None
    if not array.size or not np.isfinite(array).all():
        raise InputError(f"{name}: should hold at least one number, and only finite ones.")
    return array


def validate_weights(values: ArrayLike, name: str) -> Doubles:
    """Return `values` as [..., outcome] non-negative weights.

    Raises:
        InputError: A weight is negative, or a row has zero mass.
    """
    array = np.atleast_1d(validate_numbers(values, name))
    if array.min() < 0:
        raise InputError(f"{name}: {array.min():g} is negative.")
    if not array.any(axis=-1).all():
        raise InputError(f"{name}: a row is all zeros, but its sum should be positive.")
    return array


def validate_distribution(values: ArrayLike, name: str) -> Doubles:
    """Return `values` as [..., outcome] distributions, normalized to remove rounding errors.

    Raises:
        InputError: `values` are invalid weights, or a row's sum differs from 1 by over 1e-6.
    """
    array = validate_weights(values, name)
    totals = array.sum(axis=-1, keepdims=True)
    for position in np.argwhere(np.abs(totals - 1) > 1e-6)[:1]:
        row = "".join(f"[{index}]" for index in position[:-1])
        raise InputError(f"{name}{row}: should add up to 1, not {totals[tuple(position)]:.8g}.")
    normalized: Doubles = array / totals
    return normalized
