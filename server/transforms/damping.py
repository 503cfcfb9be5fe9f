"""Scales the server's step down while the noise of unbiased links would make training diverge.

Let g be the clients' mean update, and m the step that their models then apply. Along m the loss
falls at a rate ⟨g, m⟩ / (1 + v) before the step, where v is the uplink's relative variance in g,
and at ⟨g', m⟩ after it, where g' is the next mean update. So

    overshoot = -(1 + v) ⟨g', m⟩ / ⟨g, m⟩

is -1 for an infinitesimal step, 0 for one that ends at the line's minimum, and 1 for one that does
not lower the loss. 1 + overshoot is proportional to the step's scale. In a large network the noise
lies mostly in flat directions of the loss, and the scale rises within a few rounds.

In those directions the noise still accumulates and inflates the weights, which can make local
training diverge. A network's initial squared norm is proportional to its unit count, about √d for
d parameters. So the scale s also keeps a step's noise, s² V, under √d / 16 times its squared norm.
"""

import math

import numpy as np

from fedgap.protocol.arrays import Doubles, Floats
from fedgap.protocol.config.preamble import ChannelNoise
from fedgap.server.aggregators import RoundUpdates
from fedgap.server.downlink.base import DownlinkEncoder
from fedgap.server.transforms.base import DecodedUplink, ServerTransform, compute_inner_products
from fedgap.server.transforms.compensation import DelayCompensator

TARGET_OVERSHOOT = 0.5
MAX_SCALE_CHANGE = 4.0  # the factor by which a scale may rise or fall in one round


class Damping:
    """Controls each federation's step scale. The initial scale is stable for any loss."""

    def __init__(self, noise: ChannelNoise, parameter_count: int, federation_count: int) -> None:
        self._noise = noise
        self._max_scale = min(math.sqrt(math.sqrt(parameter_count) / 16 / noise.total), 1)
        initial_scale = min((1 + TARGET_OVERSHOOT) / (1 + noise.total), self._max_scale)
        self._scales: Doubles = np.full(federation_count, initial_scale)
        self._previous: tuple[Floats, Doubles] | None = None  # m, and ⟨g, m⟩

    def compute_step_scales(self, update: Floats) -> Floats:
        """Adapt and return the scales [federation, 1]. `update` is g', [federation, parameter]."""
        if self._previous:
            applied_step, previous_slope = self._previous
            slope = -(1 + self._noise.uplink) * compute_inner_products(update, applied_step)
            # Server momentum can make ⟨g, m⟩ negative, and a zero step makes it 0.
            overshoot = np.divide(
                slope, np.abs(previous_slope), out=np.zeros(len(slope)), where=previous_slope != 0
            )
            excess = np.clip(
                (1 + overshoot) / (1 + TARGET_OVERSHOOT), 1 / MAX_SCALE_CHANGE, MAX_SCALE_CHANGE
            )
            self._scales = np.minimum(self._scales / excess, self._max_scale)
        return self._scales.astype(np.float32)[:, None]

    def compute_curvature_scales(self, curvature: Doubles) -> Floats:
        """Return the scales [federation, 1] that give `TARGET_OVERSHOOT` at this `curvature`."""
        unit_overshoot = curvature * (1 + self._noise.total) / (1 + TARGET_OVERSHOOT)
        scales: Floats = (1 / np.maximum(unit_overshoot, 1 / self._max_scale)).astype(np.float32)
        return scales[:, None]

    def record_step(self, update: Floats, applied_step: Floats) -> None:
        """Record g as `update` and m as `applied_step`, both [federation, parameter]."""
        self._previous = applied_step, compute_inner_products(update, applied_step)


class OvershootDamping(ServerTransform):
    """Scales the step by the overshoot that was measured in the previous round."""

    _update: Floats  # the current round's g

    def __init__(self, damping: Damping, downlink: DownlinkEncoder) -> None:
        self._damping, self._downlink = damping, downlink

    def transform_step(self, uplink: DecodedUplink, updates: RoundUpdates, step: Floats) -> Floats:
        # Outliers would dominate the mean update, so a robust aggregator's own step serves as g.
        is_robust = uplink.preamble.tolerated_outliers
        self._update = step.mean(axis=0) if is_robust else updates.average()
        return step * self._damping.compute_step_scales(self._update)

    def record_downlink(self, uplink: DecodedUplink) -> None:
        self._damping.record_step(self._update, self._downlink.get_applied_step(uplink.weights))


class CurvatureDamping(ServerTransform):
    """Scales the step by the estimated curvature, because server momentum overshoots by design."""

    def __init__(self, damping: Damping, compensator: DelayCompensator) -> None:
        self._damping, self._compensator = damping, compensator

    def transform_step(self, uplink: DecodedUplink, updates: RoundUpdates, step: Floats) -> Floats:
        return step * self._damping.compute_curvature_scales(self._compensator.curvature)
