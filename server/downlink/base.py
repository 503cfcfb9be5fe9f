"""The interface of a downlink encoder, and the stability limit of its error feedback."""

from typing import Protocol

import numpy as np

from fedgap.protocol.arrays import Doubles, Floats
from fedgap.protocol.config.preamble import Preamble
from fedgap.protocol.rounds.messages import Messages

# Training is stable while a round's step is at most this multiple of the distance to the optimum.
_MAX_ROUND_GAIN = 1.25


class DownlinkEncoder(Protocol):
    """The server's end of the downlink.

    The *lag* is the server's model minus a client's decoded copy. `weights` are the round's
    aggregation weights, [row, federation].
    """

    def encode_step(
        self, round_number: int, step: Floats, weights: Floats, probabilities: Doubles | None
    ) -> Messages:
        """Add `step` [1 or client, federation, coordinate] to the model, and return u_t.

        `probabilities` [federation] are those of the step, if the aggregator reports them.
        """

    def encode_for_evaluation(self, round_number: int, messages: Messages) -> Messages:
        """Extend the round's `messages` so that every scored client can evaluate its model."""

    def get_applied_step(self, weights: Floats) -> Floats:
        """Return [federation, parameter] the last change of the model that clients train from."""

    def compute_delayed_lag(self, weights: Floats) -> Floats:
        """Return [federation, parameter] the part of the mean lag that acts as a delay."""

    def compute_mean_distortion(self) -> Doubles:
        """Return [scored client, federation] the mean relative squared error of all messages."""


def compute_residual_decay(distortion: Doubles, gain: float) -> Doubles:
    """Return the largest stable fraction β ≤ 1 of the lag to carry over, at `distortion` q.

    Model the codec as a random projection that drops each direction with probability q, and a round
    as a step of c = `gain` times the distance to the optimum. The mean squared distance then
    shrinks if and only if c (1 + βq) < 2 (1 - β²q). That gives β = 1 above about 1.25 bits per
    parameter.
    """
    q = np.maximum(distortion, 1e-3)
    root = (np.sqrt(gain**2 + 8 * (2 - gain) / q) - gain) / 4
    return np.minimum(root, 1.0)


def compute_round_gain(preamble: Preamble) -> float:
    """Return the `gain` for `compute_residual_decay`.

    An uplink with error feedback, at b bits per coordinate, delivers only about 1 - 2^(-2b) of a
    step in each round.
    """
    uplink = preamble.uplink
    if uplink is None or not uplink.error_feedback:
        return _MAX_ROUND_GAIN
    delivered_fraction: float = 1 - 4 ** (-max(uplink.lengths) / preamble.dimension)
    return _MAX_ROUND_GAIN * min(2 * delivered_fraction, 1)
