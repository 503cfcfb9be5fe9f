"""Learning-rate schedules. Each returns the factor of `client.lr` in round t of m, counted from 1."""

import math
from collections.abc import Callable

from fedgap.protocol.config import components
from fedgap.protocol.errors import InputError

SCHEDULES = {name: f"{__name__}:compute_{name}_factor" for name in ("constant", "cosine", "linear")}


def compute_constant_factor(round_number: int, round_count: int) -> float:
    return 1.0


def compute_cosine_factor(round_number: int, round_count: int) -> float:
    """Return (1 + cos(π (t - 1) / m)) / 2, as `CosineAnnealingLR` stepped once per round."""
    return (1 + math.cos(math.pi * (round_number - 1) / round_count)) / 2


def compute_linear_factor(round_number: int, round_count: int) -> float:
    """Return 1 - (t - 1) / m, as `LinearLR` from 1 to 0 stepped once per round."""
    return 1 - (round_number - 1) / round_count


def resolve_schedule(name: str) -> Callable[[int, int], float]:
    """Return the built-in schedule `name`, or import the user's "module:callable"."""
    return components.resolve_factory(name, SCHEDULES, "client.schedule")


def compute_lr_factor(name: str, round_number: int, round_count: int) -> float:
    """Return the learning rate's factor in `round_number` under the schedule `name`.

    Raises:
        InputError: The schedule fails, or its result is negative or not finite.
    """
    schedule = resolve_schedule(name)
    try:
        value = float(schedule(round_number, round_count))
    except Exception as error:  # the user's code
        raise InputError(
            f"client.schedule: {name}(round={round_number}, rounds={round_count}) should return a "
            f"number, but fails with {type(error).__name__}: {error}"
        ) from error
    if not 0 <= value < math.inf:
        raise InputError(
            f"client.schedule: {name} gives {value} in round {round_number}. "
            "Expected a finite number of at least 0."
        )
    return value
