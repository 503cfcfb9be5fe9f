"""A fixed table whose rows belong to clients. Each dataset samples it without replacement."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedgap.client.sources.base import SampleRequest, SourceConfig
from fedgap.client.sources.data import Augment, PackedDatasets, RowView
from fedgap.client.sources.scaling import ScalerStatistics, TableScaler
from fedgap.protocol import keys
from fedgap.protocol.arrays import Doubles, Floats, Indices, Mask
from fedgap.protocol.config.cell import Population
from fedgap.protocol.errors import InputError

MIN_SUMMARIZED_ROWS = 3  # the mean and variance of a smaller set reveal its values
TABLE_NOTE = (
    "Each dataset draws its training rows from one table. The results assume that a client's rows "
    "are exchangeable: that their order, such as time, does not matter."
)


class RowPool:
    """A table and the rows of each member. The defaults suit a table with no file or groups."""

    def __init__(
        self,
        features: Floats,  # [row, input], or of any shape and dtype
        targets: Floats,  # [row], or [row, target...]
        member_rows: Sequence[Indices],  # [member] its row indices
        file_row_indices: Indices | None = None,  # [row] its index among its file's data rows
        units: Indices | None = None,  # [row] a unique ID, or its group's ID
        scaling: TableScaler | None = None,
        augment: Augment | None = None,
    ) -> None:
        self.features, self.targets = features, targets
        self.member_rows, self.scaling = member_rows, scaling
        self.file_row_indices = (
            np.arange(len(targets)) if file_row_indices is None else file_row_indices
        )
        self.units = self.file_row_indices if units is None else units
        self.augment = augment
        self.test_rows: Sequence[Indices] = ()  # [member] its test rows, which follow all others
        self.is_flat = features.ndim == 2 and features.dtype == np.float32 and not augment

    def draw_datasets(self, request: SampleRequest) -> PackedDatasets:
        """Return the sets of `request`.

        Held-out sets are the test rows if there are any, and otherwise the rows that follow the
        training rows in the same shuffle.
        """
        if self.test_rows and request.split != "train":
            test_rows = [self.test_rows[member] for member in request.members]
            return self.pack_rows(np.concatenate(test_rows), np.array([*map(len, test_rows)]))
        return self.pack_rows(*self.choose_rows(request))

    def choose_rows(self, request: SampleRequest) -> tuple[Indices, Indices]:
        """Return the concatenated row indices of `request`, and the size of each set."""
        return choose_member_items(self.member_rows, request, request.sizes)

    def pack_rows(self, rows: Indices, sizes: Indices) -> PackedDatasets:
        """Pack `rows` into sets of `sizes`. Only flat features are copied, for the kernels."""
        features: Any = (
            self.features.take(rows, axis=0) if self.is_flat else RowView(self.features, rows)
        )
        return PackedDatasets(
            features, self.targets[rows], np.append(0, np.cumsum(sizes)), rows, self.augment
        )

    def fit_scaler(self, request: SampleRequest) -> ScalerStatistics | None:
        """Fit the scaler to each dataset of `request`, or return None if there is no scaler.

        `request` must cover the training sets of all clients.
        """
        if self.scaling is None:
            return None
        rows, sizes = self.choose_rows(request)
        datasets = np.repeat(request.datasets - request.datasets.min(), sizes)
        train_rows = np.split(
            rows[np.argsort(datasets, kind="stable")], np.cumsum(np.bincount(datasets))[:-1]
        )
        return self.scaling.fit_statistics(self.features, self.targets, train_rows)

    def sample_scored_rows(self, member: int, count: int, seed: int) -> Indices:
        """Return `count` sorted row indices of `member`, including all of its test rows.

        The sample depends only on `seed` and `member`, so it is the same in every block.
        """
        member_rows = self.member_rows[member]
        test_rows = self.test_rows[member] if self.test_rows else member_rows[:0]
        if (count := count - len(test_rows)) < len(member_rows):
            generator = np.random.default_rng(
                keys.fold_in(keys.derive_root_key(seed, "scored"), member)
            )
            member_rows = generator.choice(member_rows, count, replace=False)
        return np.sort(np.append(member_rows, test_rows))

    def score_constant_predictor(
        self, rows: Indices, sample_sizes: Sequence[int], class_count: int
    ) -> tuple[Doubles, Mask]:
        """Return [row] the losses and misclassifications, on `rows`, of the best constant predictor.

        The constant is fitted to the expected training set, with `sample_sizes[member]` rows each.
        """
        weights = np.zeros(len(self.targets))
        for member_rows, size in zip(self.member_rows, sample_sizes, strict=True):
            weights[member_rows] = size / len(member_rows)
        if not class_count:
            residuals = self.targets[rows] - np.average(self.targets, 0, weights)
            return (residuals**2).reshape(len(rows), -1).sum(axis=1), np.zeros(len(rows), bool)
        labels = self.targets.astype(np.int64)
        counts = np.bincount(labels, weights, class_count) + 0.5
        return -np.log(counts / counts.sum())[labels[rows]], labels[rows] != counts.argmax()


def choose_member_items(
    member_items: Sequence[Indices], request: SampleRequest, counts: Indices
) -> tuple[Indices, Indices]:
    """Sample `counts[set]` of each set's `member_items`, without replacement.

    Returns:
        The concatenated items, and [set] their counts. A held-out set can be smaller than requested.
    """
    chosen = []
    for key, member, count in zip(request.client_keys, request.members, counts, strict=True):
        items = member_items[member]
        order = np.random.default_rng(key).choice(items, min(2 * count, len(items)), False)
        chosen.append(order[:count] if request.split == "train" else order[count:])
    return np.concatenate(chosen), np.array([*map(len, chosen)])


def build_pool_population(
    config: SourceConfig,
    names: Sequence[str],
    row_counts: Sequence[int],
    has_test_set: bool = False,
) -> Population:
    """Return the population of a pool. By default, a member trains on half of its rows.

    Args:
        config: The study's settings.
        names: [member] Its name.
        row_counts: [member] The number of its rows.
        has_test_set: Whether there are separate test rows, so that all others may be trained on.

    Raises:
        InputError: A member has too few rows for `data.samples`.
    """
    uses_all_rows = config.samples == "all"
    sizes = (
        tuple(row_counts)
        if uses_all_rows
        else config.resolve_sample_sizes([max(row_count // 2, 1) for row_count in row_counts])
    )
    for name, size, row_count in zip(names, sizes, row_counts, strict=True):
        if size > row_count and has_test_set:
            raise InputError(f"data.samples: client {name} has only {row_count} rows, not {size}.")
        if size >= row_count and not has_test_set:
            hint = (
                f"Use at most {row_count - 1}."
                if row_count > 1
                else "Every client needs 2 rows or more."
            )
            raise InputError(
                f"data.samples: client {name} has {row_count} rows, so training on {size} leaves "
                f"nothing to test on. {hint}"
            )
    train_fractions = tuple(
        size / row_count for size, row_count in zip(sizes, row_counts, strict=True)
    )
    return Population(
        names=tuple(names),
        samples=sizes,
        drawn_share=train_fractions,
        rows=tuple(row_counts),
        notes=(TABLE_NOTE,),
    )
