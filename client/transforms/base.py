"""The interface of a client transform. The default of each hook changes nothing."""

from fedgap.client.algorithms import ClientContext
from fedgap.protocol.arrays import Floats
from fedgap.protocol.config.cell import ResolvedConfig


class ClientTransform:
    """Arrays are [replica, coordinate]. All of a transform's mutable state is in `state`."""

    # Whether it needs `update_state`, which requires decoding every message.
    needs_decoded_update = False

    def __init__(self, cell: ResolvedConfig) -> None:
        self.layout = cell.preamble.layout

    @classmethod
    def is_enabled(cls, cell: ResolvedConfig) -> bool:
        """Return whether the study of `cell` enables the transform."""
        return True

    def create_state(self, global_parameters: Floats) -> Floats:
        """Return the state before round 1."""
        return global_parameters[:, :0].copy()

    def adjust_parameters(self, global_parameters: Floats, state: Floats) -> Floats:
        """Return the parameters that local training starts from."""
        return global_parameters

    def prepare_context(self, context: ClientContext) -> ClientContext:
        """Return the algorithm's input for a round that ends in an uplink message."""
        return context

    def transform_update(self, update: Floats, state: Floats) -> tuple[Floats, Floats]:
        """Return the transformed update and the new state."""
        return update, state

    def update_state(self, decoded: Floats, state: Floats) -> Floats:
        """Return the new state, where `decoded` is the update as the server decodes it."""
        return state
