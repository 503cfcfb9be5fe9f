"""Error feedback (Seide et al., 2014), with error reset (Xie et al., 2020)."""

import numpy as np

from fedgap.client.transforms.base import ClientTransform
from fedgap.protocol.arrays import Floats
from fedgap.protocol.config.cell import ResolvedConfig


class ErrorFeedback(ClientTransform):
    """Sends Δ + e, and then stores the residual e ← Δ + e - decoded.

    Local training also starts from the global parameters + e. From the global parameters alone, the
    client would repeat the undelivered step in every round, and diverge at low rates.
    """

    needs_decoded_update = True

    @classmethod
    def is_enabled(cls, cell: ResolvedConfig) -> bool:
        return bool(cell.preamble.uplink and cell.preamble.uplink.error_feedback)

    def create_state(self, global_parameters: Floats) -> Floats:
        return np.zeros_like(global_parameters)

    def adjust_parameters(self, global_parameters: Floats, state: Floats) -> Floats:
        return global_parameters + state

    def transform_update(self, update: Floats, state: Floats) -> tuple[Floats, Floats]:
        corrected = update + state
        return corrected, corrected

    def update_state(self, decoded: Floats, state: Floats) -> Floats:
        residual = state - decoded
        residual[:, self.layout.variates] = 0  # their next increment is relative to the decoded sum
        return residual
