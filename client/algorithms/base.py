"""The interface of client algorithms, with its inputs and outputs ([B] Assumptions 1 and 2).

A *replica* is one client in one federation. Replicas are independent, and are processed in batches.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fedgap.client.models.base import Model, OptimizerConfig
from fedgap.client.sources.data import PackedDatasets
from fedgap.protocol.arrays import Array, Doubles, Floats, Indices, Keys, Mask
from fedgap.protocol.errors import InputError


@dataclass(frozen=True)
class ClientContext:
    """The inputs of one local round, for a batch of replicas. The manual calls it `turn`."""

    round: int
    rounds: int
    model: Model
    data: PackedDatasets
    clients: Indices  # [replica]
    sets: Indices  # [replica] index of the training set in `data`
    held: Floats  # [replica, coordinate] copy of the global model; or the last vote, initially -1
    memory: Array | None  # [replica, ...] the last `Speech.memory`; zeros before the first
    control_variates: Floats  # [replica, variate] cumulative sum of what the server decoded
    batch_keys: Keys  # [replica] RNG keys for a minibatch order specific to this round
    epoch_keys: Keys  # [replica] RNG keys for each epoch's order; constant across rounds
    earlier: Indices  # [replica] number of rounds that the replica has trained in
    step_counts: Indices  # [replica] number of minibatches consumed; `train` advances it
    own_keys: Keys  # [replica] RNG keys private to the client
    is_local_only: bool  # there is no server, so training continues across rounds
    personal: Mask  # [parameter] mask of `model.private`, whose updates are not sent

    def train(
        self,
        start: Array | None = None,
        *,
        anchor: Array | None = None,
        corrections: Array | None = None,
        moments: Floats | None = None,
        advance: bool = True,
        **optimizer_options: Any,
    ) -> Floats:
        """Train each replica on its training set.

        An epoch continues from where the previous call stopped, in this round or an earlier one.
        With `epochs`, training starts at the next epoch boundary.

        Args:
            start: [replica, parameter] The initial parameters. The default is `held`.
            anchor: [replica, parameter] The center of the proximal term. The default is `start`.
            corrections: As in `Model.train`.
            moments: As in `Model.train`.
            advance: If False, the next call gets the same minibatches.
            **optimizer_options: The fields of `OptimizerConfig`.

        Returns:
            [replica, parameter] The trained parameters.

        Raises:
            InputError: Both or neither of `steps` and `epochs` are set.
        """
        config = OptimizerConfig(**optimizer_options)
        if (config.steps is None) == (config.epochs is None):
            raise InputError(
                "client.algorithm: turn.train expects either steps or epochs, but received "
                f"steps={config.steps} and epochs={config.epochs}."
            )
        start = self.held[:, : self.model.parameter_count] if start is None else start
        start = np.ascontiguousarray(start, np.float32)
        if anchor is not None:
            proximal_gradient = config.proximal * (start - anchor)
            corrections = (
                proximal_gradient if corrections is None else corrections + proximal_gradient
            )
        sizes, step_offsets = self.data.sizes[self.sets], self.step_counts.copy()
        if config.epochs:
            step_offsets += -step_offsets % (config.count_steps(sizes) // config.epochs)
        if advance:
            self.step_counts[:] = step_offsets + config.count_steps(sizes)
        return self.model.train(
            start, self.data, self.sets, self.epoch_keys, config, corrections, moments, step_offsets
        )

    def named(self, vectors: Array) -> dict[str, Array]:
        """Return views of `vectors` [..., parameter] by tensor name, each in its tensor's shape."""
        views, start = {}, 0
        for tensor in self.model.tensors:
            if (end := start + math.prod(tensor.shape)) <= self.model.parameter_count:
                views[tensor.name] = vectors[..., start:end].reshape(
                    vectors.shape[:-1] + tensor.shape
                )
            start = end
        return views


class Speech(NamedTuple):
    """A round's client update, before encoding."""

    vectors: Floats  # [replica, coordinate] the change to `held`; or [replica, 1], a vote
    memory: Array | None = None  # [replica, ...] state kept until the replica's next round
    probabilities: Doubles | None = None  # [replica] probability of this message, if known


class Choice(NamedTuple):
    """The final model's distribution: a point mass, a Gaussian, or categorical over a loss table."""

    models: Floats  # [replica, parameter] the point, the mean, or an index sampled from `law`
    deviation: float = 0.0  # the Gaussian's standard deviation; fedgap draws the noise
    law: Doubles | None = None  # [replica, model]
    columns: Mapping[str, Array] = {}  # additional log columns, each [replica] or [replica, value]


class Algorithm:
    """A client algorithm. A plug-in needs only `speak` and `finish`, and gets these defaults."""

    traits: ClassVar[tuple[str, ...]] = ()  # its declared properties ([B] Definitions 7-10)
    sends_control_variates: ClassVar[bool] = False  # they follow the update in each message
    adapts: ClassVar[bool] = False  # it keeps a personal model, which a new client lacks
    needs_private_parameters: ClassVar[bool] = False  # `model.private` must not be empty
    sends_votes: ClassVar[bool] = False  # its messages are indices into a loss table

    def estimate_epochs(self, sample_counts: Array) -> Array:
        """Estimate the epochs per round for each of `sample_counts`, to size blocks."""
        return np.ones_like(sample_counts)

    def check_study(self, model: Model, client_count: int) -> None:
        """Raise `InputError` if the algorithm cannot run with `model` and `client_count`."""

    def speak(self, turn: ClientContext) -> Speech:
        """Compute the message v_t from the messages received in rounds 1 to t - 1."""
        raise NotImplementedError

    def finish(self, turn: ClientContext) -> Choice:
        """Return the final model, as if the protocol ended after `turn.round`."""
        raise NotImplementedError
