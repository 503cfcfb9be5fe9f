"""Delay compensation: keeps server momentum stable on lossy links.

Error feedback delays a step, so clients compute their updates at a stale model and request the same
step again. With curvature c and a mean delay of τ rounds, that adds c τ to the momentum β, and
training oscillates once β + c τ > 1. Unbiased noise of relative variance τ has the same limit.

The server therefore subtracts c times the displacement that the updates do not yet reflect: the
downlink's lag, which it knows, plus a geometric sum of recent applied steps whose weights add up to
`DelayCompensationConfig.delay`. It estimates c from the secant along the last applied steps,

    c = Σ ⟨g / (1 + v) - g', m⟩ / Σ ⟨m, m⟩,

with g, g', m and v as in `damping.py`. Where the loss is flat, c is near 0 and the momentum stays.
"""

from dataclasses import replace

import numpy as np

from fedgap.protocol.arrays import Doubles
from fedgap.protocol.config.preamble import DelayCompensationConfig
from fedgap.server.aggregators import RoundUpdates
from fedgap.server.downlink.base import DownlinkEncoder
from fedgap.server.transforms.base import DecodedUplink, ServerTransform, compute_inner_products

_SECANT_DECAY = 0.8  # per round, of both sums in the estimate of c


class DelayCompensator(ServerTransform):
    """Tracks each federation's curvature estimate, and removes the staleness of its updates."""

    def __init__(
        self,
        config: DelayCompensationConfig,
        downlink: DownlinkEncoder,
        parameter_count: int,
        federation_count: int,
    ) -> None:
        self._downlink, self._uplink_variance = downlink, config.uplink_variance
        self._step_decay = np.float32(config.delay / (1 + config.delay))
        self._applied_step = np.zeros((federation_count, parameter_count), np.float32)  # m
        self._recent_steps = self._stale_displacement = self._applied_step
        self._previous_slope: Doubles = np.zeros(federation_count)  # ⟨g, m⟩ / (1 + v)
        self._secant_sums: Doubles = np.zeros((2, federation_count))
        self.curvature: Doubles = np.ones(federation_count)  # c in [0, 1]; 1 before the first step

    def correct_updates(self, uplink: DecodedUplink, updates: RoundUpdates) -> RoundUpdates:
        step, has_participants = self._applied_step, updates.speakers > 0
        slope_change = self._previous_slope - compute_inner_products(uplink.center, step)
        slope_change *= has_participants
        squared_norm = compute_inner_products(step, step) * has_participants
        self._secant_sums = _SECANT_DECAY * self._secant_sums + [slope_change, squared_norm]
        numerator, denominator = self._secant_sums
        secant = np.divide(numerator, denominator, out=self.curvature, where=denominator > 0)
        self.curvature = np.clip(secant, 0, 1)
        correction = self.curvature.astype(np.float32)[:, None] * self._stale_displacement
        return replace(updates, updates=updates.updates - correction)

    def record_downlink(self, uplink: DecodedUplink) -> None:
        lag = self._downlink.compute_delayed_lag(uplink.weights)
        self._applied_step = step = self._downlink.get_applied_step(uplink.weights)
        slope = compute_inner_products(uplink.center, step)
        self._previous_slope = slope / (1 + self._uplink_variance)
        self._recent_steps = self._step_decay * (self._recent_steps + step)
        self._stale_displacement = self._recent_steps + lag
