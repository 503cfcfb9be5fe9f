"""Data-quality warnings about a table, for the analysis to print."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedgap.client.sources.file import screening
from fedgap.client.sources.file.codes import detect_date_format, find_codes
from fedgap.client.sources.file.column_profile import ColumnProfile
from fedgap.client.sources.file.columns import TableColumn, sample_row_indices
from fedgap.client.sources.file.features import MAX_CATEGORY_COUNT, MIN_GROUP_ROWS, EncodedFeature
from fedgap.client.sources.file.target import convert_to_classes
from fedgap.protocol.arrays import Indices

_MAX_LISTED_ITEMS = 5
MAX_TARGET_LEVELS = 12  # a target with at most this many integer values may be categorical
_MIN_EXPECTED_ROWS = 3  # expected rows of a client's absent classes, to warn about them
_MIN_Z_SCORE = 4
_MIN_MISSING_FRACTION_RANGE = 0.1  # between two clients' missing fractions, to warn about it
_WARNING_TEMPLATES = {
    "classes": f"{{}} of the target's classes have under {MIN_GROUP_ROWS} rows. Are they misspelt?",
    "leakage": "Nearly the target, so leave it out unless it is known when the model is used: {}.",
    "labels": "Label sets differ by client, so check that all code the target alike: {}.",
    "code": "These stand far from their columns' other values. If they mean missing, list them "
    "under [data], as in `missing = {{COLUMN = [-99]}}`: {}.",
    "categories": "Read as quantities, but they look like codes. List codes of categories under "
    '[data], as in `text = ["COLUMN"]`, and leave identifiers out of `features`: {}.',
    "dates": "Read as quantities, but they look like dates. Replace each with a duration, such as "
    "an age in days, or leave it out of `features`: {}.",
    "imputed": "Missing values were replaced by their column's mean: {}.",
    "uneven": "Missing values differ by client, which can pass for a difference in the data: {}.",
    "rare": f"Categories with under {MIN_GROUP_ROWS} rows, or past the {MAX_CATEGORY_COUNT} "
    "commonest, count as one: {}.",
    "empty": f"Left out, with under {MIN_GROUP_ROWS} values or no two common categories: {{}}.",
}


class DataWarnings:
    """Collects warnings about the target, and about each feature passed to `inspect_feature`."""

    def __init__(
        self, clients: TableColumn | None, target: TableColumn | None, groups: Indices | None
    ) -> None:
        self._clients, self._target, self._groups = clients, target, groups
        self._sampled_columns: list[ColumnProfile] = []
        self._items_by_kind: dict[str, list[str]] = {kind: [] for kind in _WARNING_TEMPLATES}
        if clients and target:
            self._items_by_kind["labels"] += describe_missing_labels(target, clients)
        if (
            target
            and target.is_categorical
            and (rare_count := sum(np.unique_counts(target.values).counts < MIN_GROUP_ROWS))
        ):
            self._items_by_kind["classes"].append(f"{rare_count:,}")

    def inspect_feature(self, column: TableColumn, feature: EncodedFeature) -> None:
        """Record the warnings for `column` and its encoding `feature`."""
        name, items_by_kind = column.name, self._items_by_kind
        if not feature.values.shape[1]:
            items_by_kind["empty"].append(name)
            return
        if rare_count := feature.details.get("rare_categories"):
            items_by_kind["rare"].append(f"{name} ({rare_count:,})")
        if missing_count := feature.details["missing"]:
            items_by_kind["imputed"].append(f"{name} ({missing_count:,})")
        if missing_count and self._clients:
            items_by_kind["uneven"] += _describe_uneven_missingness(column, self._clients)
        if self._target and (evidence := screening.detect_target_leakage(column, self._target)):
            items_by_kind["leakage"].append(f"{name} ({evidence})")
        items_by_kind["code"] += [
            f"{name} = {code}" for code in screening.find_missing_codes(column)
        ]
        self._sampled_columns.append(sampled := _sample_column(column))
        if date_format := detect_date_format(sampled):
            items_by_kind["dates"].append(f"{name} ({date_format})")

    def format_warnings(self) -> list[str]:
        """Return one message for each kind of warning that occurred."""
        self._items_by_kind["categories"] = self._find_codes()
        return [
            _WARNING_TEMPLATES[kind].format(format_list(items, "; "))
            for kind, items in self._items_by_kind.items()
            if items
        ]

    def _find_codes(self) -> list[str]:
        columns, groups = self._sampled_columns, self._groups
        target = _sample_column(self._target) if self._target else None
        owners = np.zeros(len(columns[0].values), int)
        if self._clients:
            owners = np.unique_inverse(_sample_column(self._clients).values).inverse_indices
        groups = None if groups is None else groups[sample_row_indices(len(groups))]
        return find_codes(columns, target, owners, groups)


def _sample_column(column: TableColumn) -> ColumnProfile:
    return ColumnProfile(
        column.name, column.values[sample_row_indices(len(column.values))], column.categories
    )


def format_list(items: Sequence[str], separator: str = ", ") -> str:
    """Join the first `_MAX_LISTED_ITEMS` of `items`, followed by a count of the rest."""
    suffix = (
        f"{separator}and {len(items) - _MAX_LISTED_ITEMS:,} more"
        if len(items) > _MAX_LISTED_ITEMS
        else ""
    )
    return separator.join(items[:_MAX_LISTED_ITEMS]) + suffix


def describe_missing_labels(target: TableColumn, clients: TableColumn) -> Iterator[str]:
    """Yield a description of each client that lacks classes which it is expected to have."""
    if not (labels := convert_to_classes(target, MAX_TARGET_LEVELS)):
        return
    totals, sizes = np.bincount(labels.values), np.bincount(clients.values)
    is_absent = np.tile(totals >= MIN_GROUP_ROWS, (len(sizes), 1))  # [client, class]
    is_absent[clients.values, labels.values] = False
    expected = is_absent @ totals * sizes / sizes.sum()
    for client in np.flatnonzero((sizes >= MIN_GROUP_ROWS) & (expected >= _MIN_EXPECTED_ROWS)):
        names = np.array(labels.categories)[np.flatnonzero(is_absent[client])].tolist()
        yield f"{clients.categories[client]} has no {format_list(names)}"


def _describe_uneven_missingness(column: TableColumn, clients: TableColumn) -> Iterator[str]:
    """Yield the clients with the extreme missing fractions, if they differ significantly."""
    sizes, overall_fraction = np.bincount(clients.values), column.is_missing.mean()
    large_clients = np.flatnonzero(sizes >= MIN_GROUP_ROWS)
    fractions = (np.bincount(clients.values, column.is_missing) / sizes)[large_clients]
    standard_errors = np.sqrt(overall_fraction * (1 - overall_fraction) / sizes[large_clients])
    is_outlier = (
        abs(fractions - overall_fraction) - 1.5 / sizes[large_clients]
        > _MIN_Z_SCORE * standard_errors
    )
    if is_outlier.any() and np.ptp(fractions) >= _MIN_MISSING_FRACTION_RANGE:
        max_client, min_client = (
            clients.categories[large_clients[index]]
            for index in (fractions.argmax(), fractions.argmin())
        )
        yield f"{column.name} ({fractions.max():.0%} in {max_client}, {fractions.min():.0%} in {min_client})"
