"""Corrects updates for the lag of a lossy unicast downlink.

Clients train from their decoded copies, so their updates repeat a fraction c of the lag, which the
server's model already contains. That would inflate the model, and with it the noise of every
message. With c times the lag subtracted, the updates descend on the risk of a decoded model.

c is estimated as the fraction of the messages' noise that the updates cancel. It is near 0 where
noise barely raises the loss, as in a neural network.
"""

from dataclasses import replace

import numpy as np

from fedgap.server.aggregators import RoundUpdates
from fedgap.server.downlink.unicast import UnicastDownlink
from fedgap.server.transforms.base import DecodedUplink, ServerTransform, compute_inner_products

_REGRESSION_DECAY = 0.9  # per round, of both sums in the estimate of c


class LagCorrection(ServerTransform):
    """Subtracts c times the mean lag of `downlink` from each participant's update."""

    def __init__(self, downlink: UnicastDownlink, federation_count: int) -> None:
        self._downlink = downlink
        # Σ ⟨update, noise⟩ and Σ ⟨noise, noise⟩
        self._regression_sums = np.zeros((2, federation_count))

    def correct_updates(self, uplink: DecodedUplink, updates: RoundUpdates) -> RoundUpdates:
        noise = self._downlink.mean_noise
        products = [compute_inner_products(vector, noise) for vector in (uplink.center, noise)]
        self._regression_sums = _REGRESSION_DECAY * self._regression_sums + products
        numerator, denominator = self._regression_sums
        ratio = numerator / np.where(denominator > 0, denominator, np.inf)
        fraction = np.clip(ratio, 0, 1).astype(np.float32)
        self._downlink.reduce_lag_discount(fraction)
        correction = (fraction * (updates.weights > 0))[..., None] * self._downlink.mean_lag
        return replace(updates, updates=updates.updates - correction)
