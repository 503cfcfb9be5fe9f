"""A finite federation, enumerated from the distributions that its clients and server sample.

Datasets are merged by type, because a risk depends only on the count of each point. Histories are
merged by the last downlink vote, because clients are myopic and the server is time-invariant. For
each type of z_0, this leaves a Markov chain on the models.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedgap.analyzer.theory import Joint, Mixture
from fedgap.client.models.table import LossTableModel
from fedgap.client.runner.client_components import ClientComponents
from fedgap.client.sources.synthetic.finite import FiniteDataSpec
from fedgap.experiments.exact import limits
from fedgap.experiments.exact.datasets import DatasetDistribution
from fedgap.protocol.arrays import Doubles, Indices
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.errors import InputError
from fedgap.protocol.logspace import compute_logsumexp, to_log_space
from fedgap.server.aggregators import build_aggregator
from fedgap.server.aggregators.votes import count_votes

Points = Sequence[Sequence[int]]  # z_0: each client's points, in any order
_CHUNK_ENTRIES = 1 << 19  # transition probabilities at a time


class WeightedTranscript(NamedTuple):
    """All messages of a federation, and their weight (51)."""

    votes: Indices  # [round, client] v
    replies: Indices  # [round] u
    weight: float


class System:
    """The exact distributions of a finite federation. Clients are identified by index.

    The chain's state is the last downlink vote. With server `none` the only state is -1, no vote.
    Methods that take `points`, each client's sample, raise `InputError` if it cannot occur.
    """

    def __init__(self, cell: ResolvedConfig, study_directory: Path) -> None:
        components, preamble = (
            ClientComponents.from_study(cell.study, study_directory),
            cell.preamble,
        )
        model, source = components.model, components.source.spec
        self._client: Any = components.algorithm
        self._server: Any = build_aggregator(preamble.server, preamble.server_options)
        self._has_server = preamble.uplink is not None
        if not (isinstance(model, LossTableModel) and isinstance(source, FiniteDataSpec)):
            raise InputError("exact: needs data.source = 'finite' and model.kind = 'table'.")
        if cell.study.data.pool:
            raise InputError(
                "data.pool: exact enumerates the source's distribution. Remove this key."
            )
        if not hasattr(self._client, "compute_log_probabilities"):
            raise InputError(
                "client.algorithm: exact needs a `log_law` method, like that of gibbs."
            )
        if self._has_server and not hasattr(self._server, "compute_distribution"):
            raise InputError(
                "server.algorithm: exact needs a `law` method, like that of plurality."
            )
        limits.check_system_size(cell, source)
        self.cell, self.model_count, self.losses = cell, model.model_count, model.losses
        self.datasets = DatasetDistribution(source, preamble.samples)
        self.risks = [
            model.compute_type_risks(types, client)
            for client, types in enumerate(self.datasets.types)
        ]
        # [state] The last downlink vote.
        self.state_votes = np.arange(self.model_count) if self._has_server else np.array([-1])

    def build_joint(self, client: int) -> Joint:
        """Return the joint distribution of (z_0, θ_k), over `datasets.combinations`."""
        local, log_distributions = (
            self.datasets.combinations[client],
            self.client_log_distributions[client][self.state_votes],
        )
        columns = [
            compute_logsumexp(self._log_states + log_distribution.take(local, axis=1), axis=0)
            for log_distribution in np.moveaxis(log_distributions, -1, 0)
        ]
        return Joint(self.datasets.log_weights, np.stack(columns).T, self.risks[client], local)

    def meta_algorithm(self, client: int, points: Points) -> Mixture:
        """Return P(θ_k | z_0) of Lemma 2, with one component for each possible last vote."""
        types = self.datasets.find_type_indices(points)
        weights = self._compute_state_distribution([slice(index, index + 1) for index in types])[
            :, 0
        ]
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        distributions = np.exp(
            self.client_log_distributions[client][self.state_votes[order], types[client]]
        )
        return Mixture("table", weights[order], distributions, self.state_votes[order])

    def weight(self, points: Points, votes: ArrayLike, replies: ArrayLike) -> float:
        """Return the weight (51) of the transcript `votes` [round, client] and `replies` [round].

        Raises:
            InputError: If there is no server, participation is partial, or a message is invalid.
        """
        preamble, types = self.cell.preamble, self.datasets.find_type_indices(points)
        if not self._has_server or preamble.participants < preamble.clients:
            raise InputError("Transcript weights need a server, and full participation.")
        uplink_votes = self._validate_model_indices(
            votes, (preamble.rounds, preamble.clients), "votes"
        )
        downlink_votes = self._validate_model_indices(replies, (preamble.rounds,), "replies")
        previous_votes = np.append(-1, downlink_votes[:-1])
        log_probabilities = [
            distributions[previous_votes, types[client], uplink_votes[:, client]]
            for client, distributions in enumerate(self.client_log_distributions)
        ]
        return math.exp(
            np.sum(log_probabilities)
            + to_log_space(self.server_distribution[(*uplink_votes.T, downlink_votes)]).sum()
        )

    def probability(
        self, points: Points, votes: ArrayLike, replies: ArrayLike, models: ArrayLike
    ) -> float:
        """Return P(θ, u, v | z_0) of Lemma 1, for a transcript and the final `models` [client]."""
        weight, types = self.weight(points, votes, replies), self.datasets.find_type_indices(points)
        model_indices, last_vote = (
            self._validate_model_indices(models, (len(types),), "models"),
            np.asarray(replies)[-1],
        )
        return weight * math.exp(
            sum(
                distributions[last_vote, types[client], model_indices[client]]
                for client, distributions in enumerate(self.client_log_distributions)
            )
        )

    def enumerate_transcripts(self, points: Points) -> Iterator[WeightedTranscript]:
        """Yield every transcript of positive weight. There are up to M^(m (K + 1))."""
        possible_rounds = np.argwhere(self.server_distribution > 0) if self._has_server else ()
        for rounds in itertools.product(possible_rounds, repeat=self.cell.preamble.rounds):
            messages = np.array(rounds)
            if weight := self.weight(points, messages[:, :-1], messages[:, -1]):
                yield WeightedTranscript(messages[:, :-1], messages[:, -1], weight)

    @cached_property
    def client_log_distributions(self) -> list[Doubles]:
        """[client][last vote, type, model] log-probabilities. Index -1 is before any vote."""
        return [
            np.stack(
                [
                    self._client.compute_log_probabilities(
                        risks, np.full(len(risks), last_vote), np.full(len(risks), client)
                    )
                    for last_vote in ((*range(self.model_count), -1) if self._has_server else (-1,))
                ]
            )
            for client, risks in enumerate(self.risks)
        ]

    @cached_property
    def server_distribution(self) -> Doubles:
        """[v_1, ..., v_K, u] P(u | v), averaged over the sets of participants."""
        client_count, participant_count = (
            self.cell.preamble.clients,
            self.cell.preamble.participants,
        )
        votes = np.indices((self.model_count,) * client_count, np.int32).reshape(client_count, -1)
        total = sum(
            self._server.compute_distribution(
                count_votes(votes[list(participants)], np.True_, self.model_count)
            )
            for participants in itertools.combinations(range(client_count), participant_count)
        )
        return np.reshape(
            total / math.comb(client_count, participant_count),
            (self.model_count,) * (client_count + 1),
        )

    @cached_property
    def _log_states(self) -> Doubles:
        """[state, dataset] log P(u_m | z_0): the weights (51), summed over the other messages."""
        counts = [len(types) for types in self.datasets.types]
        chunk_size = max(
            _CHUNK_ENTRIES * counts[0] // (math.prod(counts) * len(self.state_votes) ** 2), 1
        )
        other_slices = [slice(None)] * (len(counts) - 1)
        parts = [
            self._compute_state_distribution([slice(start, start + chunk_size), *other_slices])
            for start in range(0, counts[0], chunk_size)
        ]
        return to_log_space(
            np.concatenate(parts, axis=1).compress(self.datasets.is_possible, axis=1)
        )

    def _compute_state_distribution(self, types: list[slice]) -> Doubles:
        """Return [state, combination] P(u_m | z_0), for each client's slice of `types`."""
        distributions = [
            np.exp(log_distribution[:, type_slice])
            for log_distribution, type_slice in zip(
                self.client_log_distributions, types, strict=True
            )
        ]
        if not self._has_server:
            return np.ones((1, math.prod(distribution.shape[1] for distribution in distributions)))
        transitions = np.stack(
            [
                self._compute_reply_distribution(
                    [distribution[last_vote] for distribution in distributions]
                )
                for last_vote in range(self.model_count + 1)
            ]
        )
        states, transitions, remaining_rounds = (
            transitions[-1],
            transitions[:-1],
            self.cell.preamble.rounds - 1,
        )
        while remaining_rounds > 4 * self.model_count:  # squaring costs as much as M rounds
            if remaining_rounds % 2:
                states = np.einsum("ud,uwd->wd", states, transitions)
            transitions, remaining_rounds = (
                np.einsum("uvd,vwd->uwd", transitions, transitions),
                remaining_rounds // 2,
            )
        for _ in range(remaining_rounds):
            states = np.einsum("ud,uwd->wd", states, transitions)
        return np.asarray(states / states.sum(axis=0))

    def _compute_reply_distribution(self, distributions: list[Doubles]) -> Doubles:
        """Return [u, combination] P(u), from the vote `distributions` [client][type, vote]."""
        summed = reduce(
            lambda table, distribution: np.tensordot(table, distribution, (0, 1)),
            distributions,
            self.server_distribution,
        )
        return summed.reshape(self.model_count, -1)

    def _validate_model_indices(
        self, values: ArrayLike, shape: tuple[int, ...], name: str
    ) -> Indices:
        array = np.asarray(values)
        if array.shape != shape or not ((array >= 0) & (array < self.model_count)).all():
            raise InputError(
                f"{name}: expected model indices from 0 to {self.model_count - 1} with shape {shape}, "
                f"received {array.tolist()}."
            )
        return array.astype(np.int64)
