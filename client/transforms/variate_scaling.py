"""Smaller increments of control variates on lossy links."""

from dataclasses import replace

import numpy as np

from fedgap.client.algorithms import ClientContext
from fedgap.client.transforms.base import ClientTransform
from fedgap.protocol.arrays import Floats
from fedgap.protocol.config.cell import ResolvedConfig


class VariateScaling(ClientTransform):
    """A codec spreads its error over the whole message, so an update and its variates perturb each
    other. Variates accumulate that error, and at low rates the loop diverges.

    Training uses `unit` times the decoded sums, which shrinks the updates' error in the variates.
    Their increments are multiplied by `increment`, which shrinks the variates' error in the updates.
    The shared variate stays the mean of the clients', and the fixed point does not change.
    """

    def __init__(self, cell: ResolvedConfig) -> None:
        super().__init__(cell)
        assert cell.preamble.variate_scales
        self._scales = cell.preamble.variate_scales

    @classmethod
    def is_enabled(cls, cell: ResolvedConfig) -> bool:
        return cell.preamble.variate_scales is not None

    def prepare_context(self, context: ClientContext) -> ClientContext:
        parameters, unit = context.held.copy(), np.float32(self._scales.unit)
        parameters[:, context.model.parameter_count :] *= unit
        return replace(context, held=parameters, control_variates=unit * context.control_variates)

    def transform_update(self, update: Floats, state: Floats) -> tuple[Floats, Floats]:
        scaled = update.copy()
        scaled[:, self.layout.variates] *= np.float32(self._scales.increment)
        return scaled, state
