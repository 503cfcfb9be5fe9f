"""The preamble: the parameters that the server and clients share before round 1 ([B] 2.1.1).

It contains no data, and no RNG key for data or for a client's private noise.
"""

from typing import Any, Literal

import numpy as np
from pydantic import model_validator

from fedgap.protocol import keys
from fedgap.protocol.arrays import Indices, Keys
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.layout import MessageLayout, TensorRole, TensorSpec
from fedgap.protocol.rounds.blocks import Block

Direction = Literal["up", "down"]
Sampling = Literal["shuffle", "distinct", "poisson"]


class ChannelConfig(Options):
    """The codec and budgets of one direction of the channel."""

    codec: str
    options: dict[str, Any] = {}
    budgets: tuple[int, ...]  # [client] R, in bits per message
    lengths: tuple[int, ...]  # [client] the fixed length of a message, at most R
    unbiased: bool
    error_feedback: bool = False
    shapes: tuple[tuple[int, ...], ...] | None = None  # passed to the codec; None in format 1

    def is_lossless(self, dimension: int) -> bool:
        """Return whether vectors of length `dimension` are decoded exactly.

        `auto` and `fast` are lossless from 32 bits per coordinate.
        """
        has_full_precision = self.codec in ("auto", "fast") and min(self.lengths) >= 32 * dimension
        return has_full_precision or self.codec in ("float32", "index")


class ChannelNoise(Options):
    """The variance that unbiased links add to a round's step, relative to its square."""

    uplink: float  # in the clients' mean update
    total: float  # in that update after the downlink decodes it


class DelayCompensationConfig(Options):
    """The constants of delay compensation, for server momentum on lossy links."""

    delay: float  # the uplink's mean delay in rounds, plus the relative variance of unbiased links
    uplink_variance: float  # relative, in the clients' mean update; 0 with error feedback


class VariateScales(Options):
    """Factors in (0, 1] that keep control variates stable on lossy links."""

    unit: float  # from the sum of the decoded increments to the variate that training uses
    increment: float  # on each increment, before the codec


class PrivacyConfig(Options):
    """The Gaussian mechanism of DP-FedAvg, and its guarantee for a full run."""

    clip: float
    noise_multiplier: float
    epsilon: float | None  # None without noise
    delta: float


class Preamble(Options):
    """The shared protocol parameters. The references `none` and `pooled` have no links."""

    key: int
    rounds: int
    clients: int
    participants: int  # clients sampled per round; the mean under "poisson"
    # "distinct" has the distribution of "shuffle", and its cost does not depend on `clients`.
    sampling: Sampling = "shuffle"
    dropout: float = 0  # probability that a sampled client sends no update
    to_participants: bool = False  # the downlink goes only to the next round's sampled clients
    scored: tuple[int, ...] | None = None  # the clients that report, if they are only a sample
    privacy: PrivacyConfig | None = None
    samples: tuple[int, ...]  # [member] n_k; with more members than clients, clients are drawn
    layout: MessageLayout
    server: str
    server_options: dict[str, Any] = {}
    uplink: ChannelConfig | None
    downlink: ChannelConfig | None
    noise: ChannelNoise | None = None  # set if the server must damp it
    compensation: DelayCompensationConfig | None = None  # set if the server compensates for delay
    variate_scales: VariateScales | None = None  # set for control variates on lossy links
    tolerated_outliers: int = 0  # how many of all clients' updates the aggregator can discard
    learning_rates: dict[str, float] = {}  # by study key, for the message of a `DivergedError`
    shared_by: int | None = None  # size of the groups of datasets that share RNG keys

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, values: Any) -> Any:
        """Convert the sizes that format 1 stores to a layout in which the model is one tensor."""
        if "dimension" not in values:
            return values
        values = dict(values)
        size, dimension, choices = (values.pop(key) for key in ("parameters", "dimension", "votes"))
        role: TensorRole = "vote" if choices else "shared"
        layout = MessageLayout(
            tensors=(TensorSpec(name="model", shape=(size,), role=role, choices=choices),)
        )
        return values | {"layout": layout.add_variates() if dimension > size else layout}

    @property
    def shared_parameter_count(self) -> int:
        """The number of model parameters that are sent."""
        return int(self.layout.model.stop)

    @property
    def model_size(self) -> int:
        """The number of model parameters, including personal ones."""
        return self.shared_parameter_count + self.layout.count_elements("personal")

    @property
    def uses_sparse_client_state(self) -> bool:
        """Whether state is stored only for clients that have participated, and not for all."""
        is_cross_device = self.clients > 100 and 4 * self.participants <= self.clients
        return bool(self.uplink and (is_cross_device or self.scored or self.to_participants))

    def get_scored_clients(self) -> Indices:
        """Return the sorted indices of the clients whose models are scored and logged."""
        return np.array(self.scored) if self.scored else np.arange(self.clients)

    @property
    def dimension(self) -> int:
        """The length of a message's vector."""
        return int(self.layout.variates.stop)

    def get_channel_config(self, direction: Direction) -> ChannelConfig | None:
        """Return the uplink's or the downlink's configuration."""
        return self.uplink if direction == "up" else self.downlink

    def compute_expected_traffic(self, count_per_recipient: bool = True) -> tuple[float, float]:
        """Return a federation's expected numbers of messages and of bits, in both directions.

        Args:
            count_per_recipient: Whether a broadcast counts once per client, or only once.
        """
        assert self.uplink and self.downlink
        uplink_count, downlink_count = (
            self.rounds * self.participants * (1 - self.dropout),
            self.rounds * self.clients,
        )
        if self.to_participants:
            downlink_count = (self.rounds - 1) * self.participants + len(self.get_scored_clients())
        elif not count_per_recipient and len(set(self.downlink.budgets)) == 1:
            downlink_count = self.rounds
        bits = uplink_count * sum(self.uplink.lengths) + downlink_count * sum(self.downlink.lengths)
        return uplink_count + downlink_count, bits / self.clients

    def derive_keys(self, purpose: str, block: Block) -> Keys:
        """Return [federation] the shared RNG keys of `block` for `purpose`."""
        key_indices = (
            block.get_evaluation_groups(self.shared_by)[0]
            if self.shared_by
            else block.dataset_indices
        )
        return keys.fold_in(keys.derive_root_key(self.key, purpose), key_indices, block.run_indices)

    def get_population_indices(self, block: Block) -> Indices:
        """Return [client, dataset] each client's index in the population."""
        if len(self.samples) == self.clients:
            return np.broadcast_to(
                np.arange(self.clients)[:, None], (self.clients, block.dataset_count)
            )
        return self._shuffle_population(block)[: self.clients]

    def get_nonparticipant_indices(self, block: Block) -> Indices:
        """Return [client, dataset] the population index of a non-participant for each client.

        The population must be larger than `clients`.
        """
        nonparticipants = self._shuffle_population(block)[self.clients :]
        return nonparticipants[np.arange(self.clients) % len(nonparticipants)]

    def _shuffle_population(self, block: Block) -> Indices:
        dataset_keys = keys.fold_in(
            keys.derive_root_key(self.key, "members"), np.arange(block.start, block.stop)
        )
        return keys.draw_permutation(dataset_keys, len(self.samples)).T

    def get_sample_sizes(self, block: Block) -> Indices:
        """Return [client, federation] n_k, the number of training examples."""
        return np.repeat(
            np.array(self.samples)[self.get_population_indices(block)], block.runs, axis=1
        )
