"""The interface of a server transform."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedgap.protocol.arrays import Array, Doubles, Floats, Keys
from fedgap.protocol.config.preamble import Preamble
from fedgap.protocol.rounds.channel import Addresses
from fedgap.server.aggregators import RoundUpdates


@dataclass(frozen=True)
class DecodedUplink:
    """One round's decoded uplink. Rows are clients, or participants for an anonymous aggregator."""

    preamble: Preamble
    round_number: int
    vectors: Floats  # [row, federation, coordinate]: updates, then control variates
    weights: Floats  # [row, federation]: n_k over the participants' total
    population_weights: Floats  # [row, federation]: n_k over all clients' total
    keys: Keys  # [federation], for the aggregator

    @cached_property
    def updates(self) -> RoundUpdates:
        """The aggregator's input, before any correction."""
        model_updates = self.vectors[..., self.preamble.layout.model]
        return RoundUpdates(self.round_number, model_updates, self.weights, self.keys)

    @cached_property
    def center(self) -> Floats:
        """[federation, parameter] The mean of `updates`, or their median if outliers may occur."""
        is_robust = self.preamble.tolerated_outliers
        return self.updates.compute_median() if is_robust else self.updates.average()


class ServerTransform:
    """Hooks around the aggregator, listed in the order in which a round calls them.

    Each hook runs on the full chain before the next hook starts. The defaults change nothing.
    """

    def transform_messages(
        self, round_number: int, addresses: Addresses, decoded: Floats
    ) -> Floats:
        """Return the vectors [message, coordinate] that replace `decoded`."""
        return decoded

    def transform_uplink(self, uplink: DecodedUplink) -> DecodedUplink:
        """Return the uplink that all later hooks and the aggregator see."""
        return uplink

    def correct_updates(self, uplink: DecodedUplink, updates: RoundUpdates) -> RoundUpdates:
        """Return the aggregator's input. `updates` has the corrections of earlier transforms."""
        return updates

    def transform_step(self, uplink: DecodedUplink, updates: RoundUpdates, step: Floats) -> Floats:
        """Return the step to send. `step` is [1 or client, federation, parameter]."""
        return step

    def record_downlink(self, uplink: DecodedUplink) -> None:
        """Update the transform's state after the downlink has encoded the step."""

    def get_report_columns(self) -> dict[str, Array]:
        """Return the transform's columns of the reports table, [scored client, federation]."""
        return {}


def compute_inner_products(left: Floats, right: Floats) -> Doubles:
    """Return [federation] the inner products of two [federation, parameter] arrays, in float64."""
    products: Doubles = np.einsum("fp,fp->f", left, right, dtype=np.float64)
    return products
