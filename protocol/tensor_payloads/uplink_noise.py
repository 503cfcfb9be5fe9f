"""The quantization noise in the mean of a round's updates, computed from their log entries.

Noise of relative variance V makes a step of c times the distance to the optimum diverge once
c (1 + V) > 2. With weights w and relative variances q of the updates, V is Σ w² q.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fedgap.protocol.codecs import CODECS
from fedgap.protocol.config.study import LinkTable
from fedgap.protocol.errors import BudgetError
from fedgap.protocol.log.app_log import QUANTIZED_COUNT, AppLogEntry
from fedgap.protocol.tensor_payloads.chunking import ChunkPlanner

MAX_STABLE_VARIANCE = 2 / 3  # V at c = 1.2
_NOISELESS_RATE = 8  # bits for each quantized value, from which q is negligible


class UplinkNoise(NamedTuple):
    """V for the mean of `update_count` updates, sent at `rate` bits a parameter."""

    variance: float
    update_count: int
    rate: float

    def format_warning(self) -> str:
        """Return a warning with a sufficient rate, given that q falls at least as fast as 1 / rate."""
        stable_rate = math.ceil(100 * self.rate * self.variance / MAX_STABLE_VARIANCE) / 100
        return (
            f"The uplink's noise can make training diverge: with {self.update_count:,} "
            f"node{'s' * (self.update_count != 1)} a round at {self.rate:.2g} bits a parameter, its "
            f"variance is {self.variance:.2g} times the squared update, and the stable limit is "
            f"{MAX_STABLE_VARIANCE:.2g}. Raise the uplink's bits_per_parameter to at least "
            f"{stable_rate:g}, or train more nodes in each round."
        )


def is_update(entry: AppLogEntry) -> bool:
    """Return whether `entry` is a training reply that carries arrays."""
    return entry.direction == "up" and entry.action == "train" and entry.parameters > 0


def find_excess_noise(uplink: LinkTable, updates: Sequence[AppLogEntry]) -> UplinkNoise | None:
    """Return the noise of a round's `updates` under FedAvg's weights, or None if it is stable."""
    weights = [
        entry.numbers.get("num-examples", entry.numbers.get("num_examples", 0)) for entry in updates
    ]
    if not 0 < sum(map(abs, weights)) < math.inf:
        weights = [1] * len(updates)
    total_weight = sum(map(abs, weights))
    variance = sum(
        (weight / total_weight) ** 2 * _compute_variance(uplink, update)
        for weight, update in zip(weights, updates, strict=True)
    )
    if variance <= MAX_STABLE_VARIANCE:
        return None
    rate = sum(entry.bits for entry in updates) / sum(entry.parameters for entry in updates)
    return UplinkNoise(variance, len(updates), rate)


def _compute_variance(uplink: LinkTable, update: AppLogEntry) -> float:
    """Return q of one update: 0 for a biased codec, and for a plug-in, which is never imported."""
    value_count = int(update.numbers.get(QUANTIZED_COUNT, update.parameters))
    if not 0 < update.bits < _NOISELESS_RATE * value_count or uplink.codec not in CODECS:
        return 0
    chunks = ChunkPlanner(uplink, "up", [(value_count,)]).plan_chunks(
        {0: value_count}, update.bits // 8
    )
    try:
        return next(chunks).codec.variance
    except BudgetError:  # the update had unchanged tensors, and its entry lacks QUANTIZED_COUNT
        return 0
