"""Detection of duplicate rows, which would leak training rows into the test split."""

import numpy as np

from fedgap.protocol import keys
from fedgap.protocol.arrays import Array, Floats, Indices, Keys

_MAX_EXPECTED_DUPLICATES = 0.01  # of a row, if the columns were independent
_MAX_PROJECTED_COLUMNS = 32  # wider rows are projected to this width
_MAX_DUPLICATE_FRACTION = 0.02  # a more frequent row is a common value, such as all zeros


def find_duplicate_rows(features: Floats, targets: Floats) -> Indices | None:
    """Return [row] the index of its first occurrence, or None if chance explains all duplicates.

    Equal rows are attributed to chance if their values are common, or if they are few for the size
    of the table. They also are if another row differs from them in one column only, which is typical
    of low-cardinality columns, even dependent ones. Such rows map to themselves.
    """
    if len(np.unique(features[:, 0])) == len(features):
        return None
    columns = [*features.T, *targets.reshape(len(targets), -1).T]
    hashes = np.zeros(len(targets), np.uint64)
    for column_index, column in enumerate(columns):
        hashes += _hash_column(column, column_index)
    hashes, first_rows, hash_indices, counts = np.unique(hashes, True, True, True)
    repeated = np.flatnonzero(
        (counts > 1) & (counts <= max(_MAX_DUPLICATE_FRACTION * len(targets), 10))
    )
    if not len(repeated):
        return None
    expected = np.full(len(first_rows), float(len(targets)))
    for column in columns:
        _, values, value_counts = np.unique(
            column[first_rows], return_inverse=True, return_counts=True
        )
        expected *= value_counts[values] / len(first_rows)
    is_rare = expected < _MAX_EXPECTED_DUPLICATES
    repeated, chance_count = repeated[is_rare[repeated]], expected[is_rare].sum()
    if len(repeated) <= 5 * (chance_count + chance_count**0.5):
        return None
    for column_index, column in enumerate(features.T):
        partial_hashes = hashes - _hash_column(column[first_rows], column_index)
        sorted_hashes, queries = np.sort(partial_hashes), partial_hashes[repeated]
        repeated = repeated[
            sorted_hashes.searchsorted(queries, "right") - sorted_hashes.searchsorted(queries) < 2
        ]
    if not len(repeated):
        return None
    return np.where(
        np.isin(hash_indices, repeated), first_rows[hash_indices], np.arange(len(targets))
    )


def find_wide_duplicate_rows(features: Array, targets: Array | None) -> Indices | None:
    """Apply `find_duplicate_rows` to rows of any width and dtype, after a random projection."""

    def project_columns(values: Array) -> Floats:
        values = values.reshape(len(values), -1)
        parts = np.array_split(values, min(values.shape[1], _MAX_PROJECTED_COLUMNS), axis=1)
        weights = 1 + keys.uniform(keys.fold_in(0, 0), parts[0].shape[1])[0]
        return np.stack(
            [(part * weights[: part.shape[1]]).sum(axis=1) for part in parts], 1, dtype="f4"
        )

    return find_duplicate_rows(
        project_columns(features),
        project_columns(np.zeros(len(features)) if targets is None else targets),
    )


def format_duplicates_note(original_rows: Indices) -> str:
    """Return the report's note on the duplicates in `original_rows`."""
    duplicate_count = np.count_nonzero(original_rows != np.arange(len(original_rows)))
    return (
        f"{duplicate_count:,} rows are copies of another, which chance cannot explain. A client's "
        "copies of a row stay on one side of the split, as a group. If they are separate "
        "observations, put `group_copies = false` under [data]."
    )


def merge_duplicate_groups(groups: Indices, original_rows: Indices) -> Indices:
    """Return [row] group IDs, after merging the `groups` that contain duplicates of one row."""
    from scipy import sparse

    group_count = int(groups.max()) + 1
    adjacency = sparse.coo_array(
        (np.ones(len(groups)), (groups, groups[original_rows])), (group_count, group_count)
    )
    merged: Indices = sparse.csgraph.connected_components(adjacency, directed=False)[1][groups]
    return merged


def _hash_column(column: Floats, column_index: int) -> Keys:
    return keys.fold_in(keys.fold_in(0, column_index), (column + np.float32(0)).view(np.uint32))
