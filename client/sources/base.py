"""The inputs of a source: its configuration, and requests for samples."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np

from fedgap.protocol import keys
from fedgap.protocol.arrays import Indices, Keys
from fedgap.protocol.config.cell import Population
from fedgap.protocol.config.preamble import Preamble
from fedgap.protocol.config.study import broadcast_to_clients
from fedgap.protocol.rounds.blocks import Block, concatenate_ranges

DEFAULT_CLIENT_COUNT = 10
DEFAULT_SAMPLE_SIZE = 50


@dataclass(frozen=True)
class SourceConfig:
    """The study's settings that a source needs, apart from its own keys."""

    clients: int | None
    samples: int | list[int] | Literal["all"] | None
    seed: int
    study_directory: Path  # the base of relative paths
    model_kind: str  # determines whether a table's target is a class, a number or unused

    @property
    def client_count(self) -> int:
        """The number of clients, for a source that supports any number."""
        return self.clients or (
            len(self.samples) if isinstance(self.samples, list) else DEFAULT_CLIENT_COUNT
        )

    def resolve_sample_sizes(self, defaults: list[int]) -> tuple[int, ...]:
        """Return [member] n_k from `data.samples`, or `defaults` if that key is not set."""
        assert self.samples != "all"
        sizes = defaults if self.samples is None else self.samples
        return tuple(broadcast_to_clients(sizes, len(defaults), "data.samples"))

    def build_population(self, member_count: int | None = None) -> Population:
        """Return `member_count` numbered members (default: `client_count`) with their sample sizes."""
        sizes = self.resolve_sample_sizes(
            [DEFAULT_SAMPLE_SIZE] * (member_count or self.client_count)
        )
        return Population(names=tuple(map(str, range(len(sizes)))), samples=sizes)


@dataclass(frozen=True)
class SampleRequest:
    """A request for a batch of sample sets. Each set may depend only on its own entries."""

    seed: int
    split: str  # "train"; "held-out", from the same client; or "truth", held-out without noise
    datasets: Indices  # [set]
    clients: Indices  # [set]
    members: Indices  # [set] the client's index in the population
    sizes: Indices  # [set]

    @classmethod
    def from_block(
        cls, preamble: Preamble, seed: int, split: str, block: Block, clients: range
    ) -> Self:
        """Request one set for each of `clients` in each dataset of `block`.

        Set c · datasets + d belongs to the c-th of `clients` in the block's d-th dataset.
        """
        client_offsets, dataset_offsets = np.indices((len(clients), block.dataset_count)).reshape(
            2, -1
        )
        members = preamble.get_population_indices(block)[clients.start : clients.stop].reshape(-1)
        sizes = np.array(preamble.samples)[members]
        return cls(
            seed,
            split,
            dataset_offsets + block.start,
            client_offsets + clients.start,
            members,
            sizes,
        )

    @property
    def dataset_keys(self) -> Keys:
        """[set] Keys shared by all clients of a dataset, in every split."""
        return keys.fold_in(keys.derive_root_key(self.seed, "dataset"), self.datasets)

    @property
    def client_keys(self) -> Keys:
        """[set] Keys for a client's hidden state in a dataset, equal in every split."""
        return keys.fold_in(keys.derive_root_key(self.seed, "client"), self.datasets, self.clients)

    @property
    def set_keys(self) -> Keys:
        """[set] Keys for the examples."""
        return keys.fold_in(
            keys.derive_root_key(self.seed, self.split), self.datasets, self.clients
        )

    @cached_property
    def row_keys(self) -> Keys:
        """[row] A key per example, so that a smaller set is a prefix of a larger one."""
        return keys.fold_in(np.repeat(self.set_keys, self.sizes), concatenate_ranges(self.sizes))
