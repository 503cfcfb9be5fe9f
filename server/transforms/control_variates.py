"""The server's part of SCAFFOLD (Karimireddy et al., 2020)."""

import numpy as np

from fedgap.protocol.arrays import Floats
from fedgap.server.aggregators import RoundUpdates
from fedgap.server.transforms.base import DecodedUplink, ServerTransform


class VariateAveraging(ServerTransform):
    """Appends to the step the increment of the control variates, averaged over all clients."""

    def transform_step(self, uplink: DecodedUplink, updates: RoundUpdates, step: Floats) -> Floats:
        increments = uplink.vectors[..., uplink.preamble.layout.variates]
        mean_increment = np.einsum("kf,kfp->fp", uplink.population_weights, increments)
        return np.concatenate([step, np.broadcast_to(mean_increment, step.shape)], axis=-1)
