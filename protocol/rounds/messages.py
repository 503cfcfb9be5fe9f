"""The messages, requests and responses that the server and the clients exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fedgap.protocol.arrays import Array, Bytes, Doubles, Indices, Keys
from fedgap.protocol.log.row_tables import Columns
from fedgap.protocol.rounds.blocks import Block

BROADCAST = -1  # the client index of a message to all clients


def _create_empty_indices() -> Indices:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Messages:
    """One round's messages in one direction of a block, sorted by client, then federation."""

    clients: Indices = field(default_factory=_create_empty_indices)  # [message], or BROADCAST
    federations: Indices = field(default_factory=_create_empty_indices)  # [message]
    bits: Indices = field(default_factory=_create_empty_indices)  # [message]
    payloads: Bytes = field(default_factory=lambda: np.zeros(0, np.uint8))  # concatenated
    probabilities: Doubles | None = None  # [message], for the log only

    def __len__(self) -> int:
        return len(self.clients)

    @property
    def is_broadcast(self) -> bool:
        """Whether each federation has one message for all its clients."""
        return len(self) > 0 and bool(self.clients[0] == BROADCAST)

    @cached_property
    def offsets(self) -> Indices:
        """[message + 1] The byte offset of each payload."""
        return np.concatenate([[0], np.cumsum((self.bits + 7) // 8)])

    @cached_property
    def fingerprints(self) -> Keys:
        """[message] A 64-bit checksum of each payload."""
        from fedgap.protocol.log.fingerprints import compute_fingerprints

        return compute_fingerprints(self.payloads, self.offsets)

    @staticmethod
    def get_broadcast_addresses(federation_count: int) -> tuple[Indices, Indices]:
        """Return the clients and federations of a broadcast in `federation_count` federations."""
        return np.full(federation_count, BROADCAST), np.arange(federation_count)

    def find_client_indices(self, clients: Indices) -> Indices:
        """Return [message] its client's index in the sorted `clients`, or len(clients) if absent."""
        indices = np.searchsorted(clients, self.clients)
        return np.where(
            np.append(clients, BROADCAST)[indices] == self.clients, indices, len(clients)
        )

    def filter_by_recipient(self, clients: range) -> Self:
        """Return the messages that `clients` receive."""
        start, stop = np.searchsorted(self.clients, [clients.start, clients.stop])
        if self.is_broadcast or stop - start == len(self):
            return self
        return type(self)(
            self.clients[start:stop],
            self.federations[start:stop],
            self.bits[start:stop],
            self.payloads[self.offsets[start] : self.offsets[stop]],
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the messages of consecutive client ranges."""
        parts = [part for part in parts if len(part)] or [cls()]
        if len(parts) == 1:
            return parts[0]
        probabilities = [part.probabilities for part in parts if part.probabilities is not None]
        return cls(
            np.concatenate([part.clients for part in parts]),
            np.concatenate([part.federations for part in parts]),
            np.concatenate([part.bits for part in parts]),
            np.concatenate([part.payloads for part in parts]),
            np.concatenate(probabilities) if probabilities else None,
        )


class RiskKey(NamedTuple):
    """Identifies the risks of the models after `round`, on split `sample`, in `metric`."""

    round: int
    sample: str  # "train", "held-out" or "truth"
    metric: str  # "loss" or "error"


@dataclass(frozen=True)
class ClientReport:
    """The scored clients' results after round m. It goes only to the log, and holds no examples.

    Attributes:
        population_indices: [client, federation] The client's index in the population.
        progress: [client, federation, checkpoint] Its training risk.
        models: The columns of the models table, [client, federation, value]: "model", and
            optionally "centre" and "scaling".
        risks: [client, pair] Each federation's model on each dataset of its evaluation group.
        statistics: The study's optional columns of the reports table, [client, federation] or
            [client, federation, value].
        tables: The row scores. See `row_tables.py`.
        transcripts: [client, federation] The transcript digests, which the runner adds.
        shared_model: Whether all clients have identical `models`, which then have only one row.
    """

    population_indices: Indices
    progress: Array
    models: Columns
    risks: dict[RiskKey, Array]
    statistics: Columns = field(default_factory=dict)
    tables: dict[str, Columns] = field(default_factory=dict)
    transcripts: Keys = field(default_factory=lambda: np.zeros((0, 0), np.uint64))
    shared_model: bool = False

    def deduplicate_models(self) -> Self:
        """Return the report with `shared_model` set if all its clients have identical models."""
        if not all(map(_has_identical_rows, self.models.values())):
            return self
        models = {name: array[:1].copy() for name, array in self.models.items()}
        return replace(self, models=models, shared_model=True)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the deduplicated reports of consecutive client ranges."""
        if len(parts) == 1:
            return parts[0]
        first = parts[0]
        shared_model = all(part.shared_model for part in parts) and all(
            _has_identical_rows([part.models[name] for part in parts]) for name in first.models
        )
        models = [first.models] if shared_model else [part._expand_models() for part in parts]
        return cls(
            population_indices=np.concatenate([part.population_indices for part in parts]),
            progress=np.concatenate([part.progress for part in parts]),
            models=_concatenate_by_key(models),
            risks=_concatenate_by_key([part.risks for part in parts]),
            statistics=_concatenate_by_key([part.statistics for part in parts]),
            tables={
                name: _concatenate_by_key([part.tables[name] for part in parts])
                for name in first.tables
            },
            transcripts=np.concatenate([part.transcripts for part in parts]),
            shared_model=shared_model,
        )

    def _expand_models(self) -> Columns:
        """Return views of `models` with one row per client."""
        return {
            name: np.broadcast_to(array, (len(self.progress), *array.shape[1:]))
            for name, array in self.models.items()
        }


def _has_identical_rows(arrays: Sequence[Array] | Array) -> bool:
    """Return whether all `arrays` are bitwise equal."""
    expected = arrays[0].tobytes()
    return all(array.tobytes() == expected for array in arrays[1:])


def _concatenate_by_key[Key](parts: Sequence[dict[Key, Array]]) -> dict[Key, Array]:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


@dataclass(frozen=True)
class BlockFailure:
    """The error that fails a block, and with it its cell."""

    reason: str


@dataclass(frozen=True)
class RoundRequest:
    """The server's request for the uplink v_t of round t, with the downlink u_{t-1}.

    Round 1 carries no messages, and round m + 1 requests the report.
    """

    cell_index: int
    block: Block
    round_number: int
    downlink: Messages


RoundResponse = Messages | ClientReport | BlockFailure


def merge_responses(parts: Sequence[RoundResponse]) -> RoundResponse:
    """Merge the responses of consecutive client ranges. The first failure takes precedence."""
    for part in parts:
        if isinstance(part, BlockFailure):
            return part
    if reports := [part for part in parts if isinstance(part, ClientReport)]:
        return ClientReport.concatenate(reports)
    return Messages.concatenate([part for part in parts if isinstance(part, Messages)])


def get_client_shard(client_count: int, node_index: int, node_count: int) -> range:
    """Return the clients of node `node_index`. Shards can be empty if nodes outnumber clients."""
    return range(
        client_count * node_index // node_count, client_count * (node_index + 1) // node_count
    )
