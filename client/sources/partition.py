"""Partitioning the rows of one table among clients, once per study."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import AfterValidator, model_validator

from fedgap.protocol import keys
from fedgap.protocol.arrays import Array, Indices
from fedgap.protocol.config import components
from fedgap.protocol.config.study import Count, Positive
from fedgap.protocol.errors import InputError

_LABEL_PARTITIONS = ("dirichlet", "shards")
_PARTITION_BY_OPTION = {"concentration": "dirichlet", "balanced": "dirichlet", "shards": "shards"}
_QUANTILE_COUNT = 10  # bins that serve as labels for a numeric target
_MIN_CLIENT_ROWS = 10  # with random sizes; at most a quarter of the mean size


def _validate_partition_name(name: str) -> str:
    if name not in (choices := ("iid", "quantity", *_LABEL_PARTITIONS)) and ":" not in name:
        raise ValueError(f"there is no {name!r}. {components.format_suggestion(name, choices)}")
    return name


PartitionName = Annotated[str, AfterValidator(_validate_partition_name)]


class PartitionConfig(components.Options):
    """The keys of [data] that assign rows to clients."""

    partition: PartitionName | None = None  # None means iid
    concentration: Positive = 0.5
    balanced: bool = True  # whether "dirichlet" gives all clients equally many rows
    shards: Count = 2  # per client

    PARTITION_KEYS: ClassVar = {"partition", *_PARTITION_BY_OPTION}

    @model_validator(mode="after")
    def _validate_partition_options(self) -> Self:
        for key in sorted(self.model_fields_set & _PARTITION_BY_OPTION.keys()):
            if self.partition is None:  # any partition is accepted, since a sweep may vary it
                raise ValueError(f'{key} needs partition = "{_PARTITION_BY_OPTION[key]}".')
        return self

    def partition_rows(
        self,
        targets: Array | None,
        class_count: int,
        row_count: int,
        client_count: int,
        seed: int,
        groups: Indices | None = None,
    ) -> dict[str, Indices]:
        """Return each client's row indices, by client name.

        Args:
            targets: [row] or [row, ...], or None.
            class_count: The number of classes, or 0 for a numeric target.
            row_count: The number of rows.
            client_count: The number of clients.
            seed: The study's seed.
            groups: [row] group IDs. A group is assigned as a unit, by the label of its first row.

        Raises:
            InputError: There are too few rows or groups, the partition needs a single target, or a
                plug-in fails.
        """
        generator = np.random.default_rng(keys.derive_root_key(seed, "partition"))
        if ":" in (self.partition or ""):
            plugin_targets = (
                targets.astype(np.int64) if class_count and targets is not None else targets
            )
            return _partition_with_plugin(
                str(self.partition), plugin_targets, row_count, client_count, generator
            )
        if self.partition in _LABEL_PARTITIONS and (targets is None or targets.ndim > 1):
            raise InputError(
                f'data.partition: "{self.partition}" partitions by label, so it needs a target, '
                "and only one."
            )
        labels = compute_partition_labels(targets, class_count, row_count)
        if groups is None:
            return _index_by_client_name(self._partition_labels(labels, client_count, generator))
        _, first_rows, groups = np.unique(groups, return_index=True, return_inverse=True)
        if len(first_rows) < 2 * client_count:
            raise InputError(
                f"clients: {len(first_rows)} groups can serve at most {len(first_rows) // 2} clients, not "
                f"{client_count}."
            )
        owners = np.empty(len(first_rows), np.int64)
        for client, client_rows in enumerate(
            self._partition_labels(labels[first_rows], client_count, generator)
        ):
            owners[client_rows] = client
        return _index_by_client_name(group_rows(owners[groups]))

    @property
    def has_equal_sizes(self) -> bool:
        """Whether the clients' row counts are those of `compute_equal_sizes`."""
        return self.partition in (None, "iid") or (self.partition == "dirichlet" and self.balanced)

    def _partition_labels(
        self, labels: Indices, client_count: int, generator: np.random.Generator
    ) -> list[Indices]:
        order, sizes = (
            generator.permutation(len(labels)),
            compute_equal_sizes(len(labels), client_count),
        )
        if self.partition in (None, "iid"):
            return np.split(order, np.cumsum(sizes)[:-1])
        rows_by_label = [order[labels[order] == label] for label in np.unique(labels)]
        if self.partition == "shards":
            return _partition_shards(
                np.concatenate(rows_by_label), client_count, self.shards, generator
            )
        if self.has_equal_sizes:
            return _partition_balanced_dirichlet(
                rows_by_label, sizes, self.concentration, generator
            )
        rows_by_label = [order] if self.partition == "quantity" else rows_by_label
        return _partition_unbalanced_dirichlet(
            rows_by_label, client_count, self.concentration, generator
        )


def compute_equal_sizes(row_count: int, client_count: int) -> list[int]:
    """Return [client] row counts that differ by at most one.

    Raises:
        InputError: There are fewer than two rows per client.
    """
    if row_count < 2 * client_count:
        raise InputError(
            f"clients: {row_count} rows can serve at most {row_count // 2} clients, not {client_count}."
        )
    return [
        row_count // client_count + (client < row_count % client_count)
        for client in range(client_count)
    ]


def compute_partition_labels(targets: Array | None, class_count: int, row_count: int) -> Indices:
    """Return [row] the class, or the decile of a numeric target; 0 with no target or several."""
    if targets is None or targets.ndim > 1:
        return np.zeros(row_count, np.int64)
    if class_count:
        return targets.astype(np.int64)
    return np.searchsorted(
        np.quantile(targets, np.arange(1, _QUANTILE_COUNT) / _QUANTILE_COUNT), targets
    )


def group_rows(codes: Indices, min_group_count: int = 0) -> list[Indices]:
    """Return [group] row indices, from [row] group `codes`, for at least `min_group_count` groups."""
    ends = np.cumsum(np.bincount(codes, minlength=min_group_count))
    return np.split(np.argsort(codes, kind="stable"), ends[:-1])


def partition_test_rows(
    labels: Indices, train_labels: Sequence[Indices], seed: int
) -> list[Indices]:
    """Return [client] test row indices, splitting each label as the training rows split it.

    Counts are rounded up for the clients with the largest accumulated rounding deficit.

    Args:
        labels: [test row] Its label.
        train_labels: [client] The labels of its training rows.
        seed: The study's seed.
    """
    generator = np.random.default_rng(keys.derive_root_key(seed, "test"))
    all_train_labels, train_owners = (
        np.concatenate(train_labels),
        np.repeat(np.arange(len(train_labels)), [*map(len, train_labels)]),
    )
    owners, deficits = np.empty(len(labels), np.int64), np.zeros(len(train_labels))
    for label in np.unique(labels):
        label_rows = generator.permutation(np.flatnonzero(labels == label))
        counts = np.bincount(
            train_owners[all_train_labels == label] if label in all_train_labels else train_owners,
            None,
            len(train_labels),
        )
        exact_counts = counts * len(label_rows) / counts.sum()
        rounded_counts = np.floor(exact_counts).astype(np.int64)
        priorities = np.where(
            exact_counts > rounded_counts, deficits + exact_counts - rounded_counts, -np.inf
        )
        rounded_counts[
            np.argsort(-priorities, kind="stable")[: len(label_rows) - rounded_counts.sum()]
        ] += 1
        deficits += exact_counts - rounded_counts
        owners[label_rows] = np.repeat(np.arange(len(train_labels)), rounded_counts)
    return group_rows(owners, len(train_labels))


def _index_by_client_name(partitions: list[Indices]) -> dict[str, Indices]:
    return {str(client): client_rows for client, client_rows in enumerate(partitions)}


def _partition_balanced_dirichlet(
    rows_by_label: list[Indices],
    sizes: list[int],
    concentration: float,
    generator: np.random.Generator,
) -> list[Indices]:
    """Give each client label proportions from a symmetric Dirichlet (Hsu et al., 2019).

    A client draws its `sizes[client]` rows from those that remain, so every split is possible and no
    client is empty.
    """
    remaining, partitions = np.array([len(label_rows) for label_rows in rows_by_label]), []
    for size in sizes:
        proportions = generator.dirichlet(np.full(len(rows_by_label), concentration)) + 1e-12
        initial = remaining.copy()
        while unfilled_count := size - (initial - remaining).sum():
            weights = proportions * (remaining > 0)
            remaining -= np.minimum(
                generator.multinomial(unfilled_count, weights / weights.sum()), remaining
            )
        row_ranges = zip(rows_by_label, remaining, initial, strict=True)
        partitions.append(
            np.concatenate([label_rows[low:high] for label_rows, low, high in row_ranges])
        )
    return partitions


def _partition_unbalanced_dirichlet(
    rows_by_label: list[Indices],
    client_count: int,
    concentration: float,
    generator: np.random.Generator,
) -> list[Indices]:
    """Split each label's rows in symmetric Dirichlet proportions (Yurochkin et al., 2019).

    A client with too few rows takes some from the largest. The usual rejection sampling would not
    terminate at a small `concentration`.
    """
    parts = []
    for label_rows in rows_by_label:
        edges = np.cumsum(generator.dirichlet(np.full(client_count, concentration)))[:-1]
        parts.append(np.split(label_rows, np.rint(edges * len(label_rows)).astype(int)))
    partitions = [np.concatenate(client_parts) for client_parts in zip(*parts, strict=True)]
    sizes = np.array([*map(len, partitions)])
    min_size = int(np.clip(sizes.sum() // client_count // 4, 2, _MIN_CLIENT_ROWS))
    for client in np.flatnonzero(sizes < min_size):
        while sizes[client] < min_size:
            donor = sizes.argmax()
            count = min(min_size - sizes[client], sizes[donor] - min_size)
            moved_rows, partitions[donor] = np.split(
                generator.permutation(partitions[donor]), [count]
            )
            partitions[client] = np.append(partitions[client], moved_rows)
            sizes[[client, donor]] += count, -count
    return partitions


def _partition_shards(
    sorted_rows: Indices, client_count: int, shards_per_client: int, generator: np.random.Generator
) -> list[Indices]:
    """Split the label-sorted rows into equal shards, assigned at random (McMahan et al., 2017)."""
    if client_count * shards_per_client > len(sorted_rows):
        raise InputError(
            f"data.shards: {len(sorted_rows):,} rows cannot make {shards_per_client:,} shards for each of "
            f"{client_count:,} clients."
        )
    shards = np.array_split(sorted_rows, client_count * shards_per_client)
    assignment = generator.permutation(len(shards)).reshape(client_count, shards_per_client)
    return [
        np.concatenate([shards[shard] for shard in client_shards]) for client_shards in assignment
    ]


def _partition_with_plugin(
    name: str,
    targets: Array | None,
    row_count: int,
    client_count: int,
    generator: np.random.Generator,
) -> dict[str, Indices]:
    """Call the user's function `name` with (targets, clients, generator), and validate its result."""
    function = components.resolve_factory(name, {}, "data.partition")
    try:
        result: Any = function(
            np.zeros(row_count) if targets is None else targets.copy(), client_count, generator
        )
        if not isinstance(result, dict) and np.ndim(next(iter(result))) == 0:
            names, owners = np.unique(np.asarray(result), return_inverse=True)
            if len(owners) != row_count:
                raise ValueError(
                    f"it names the clients of {len(owners):,} rows, not of {row_count:,}"
                )
            result = dict(zip(names.tolist(), group_rows(owners), strict=True))
        pairs = result.items() if isinstance(result, dict) else enumerate(result)
        partitions = {str(client): np.asarray(client_rows) for client, client_rows in pairs}
    except Exception as error:  # the user's code
        raise InputError(
            f"data.partition: {name}(targets, clients, generator) fails: "
            f"{type(error).__name__}: {error}"
        ) from error
    for client, client_rows in partitions.items():
        if (
            client_rows.ndim != 1
            or not len(client_rows)
            or client_rows.dtype.kind not in "iu"
            or not 0 <= client_rows.min() <= client_rows.max() < row_count
        ):
            raise InputError(
                f"data.partition: client {client} must get a list of rows, numbered from 0 to "
                f"{row_count - 1}."
            )
    partitions = {
        client: client_rows.astype(np.int64) for client, client_rows in partitions.items()
    }
    for row in np.flatnonzero(np.bincount(np.concatenate([*partitions.values()])) > 1)[:1]:
        raise InputError(f"data.partition: {name} assigns row {row} more than once.")
    return partitions
