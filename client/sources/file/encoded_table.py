"""Reading and encoding the input files into arrays, once per process."""

from collections import Counter
from functools import lru_cache
from typing import Any

import numpy as np

from fedgap.client.sources.data import DataSpec, count_possible_classes
from fedgap.client.sources.file.columns import ConcatenatedTable, TableColumn
from fedgap.client.sources.file.data_warnings import DataWarnings
from fedgap.client.sources.file.duplicates import (
    find_duplicate_rows,
    format_duplicates_note,
    merge_duplicate_groups,
)
from fedgap.client.sources.file.features import check_inputs, encode_feature
from fedgap.client.sources.file.options import FileOptions
from fedgap.client.sources.file.paths import InputFile
from fedgap.client.sources.file.target import TargetKind, encode_targets, read_target
from fedgap.client.sources.scaling import TableScaler
from fedgap.protocol.arrays import Indices, Mask
from fedgap.protocol.errors import InputError
from fedgap.protocol.tables.formats import describe_setting


class EncodedTable:
    """The usable rows of the input files, encoded.

    Attributes:
        features: [row, input]
        target: The encoded target.
        warnings: Data-quality warnings for the report.
        row_indices: [row] Its index among the rows of all files.
        file_row_indices: [row] Its index in its own file.
    """

    clients: TableColumn | None  # None if the rows must still be partitioned
    groups: Indices | None

    def __init__(
        self,
        options: FileOptions,
        inputs: tuple[InputFile, ...],
        target_kind: TargetKind,
        is_partitioned: bool,
    ):
        table = ConcatenatedTable(options, inputs)
        names = _resolve_feature_names(table, options)
        target_names = [] if target_kind == "none" else options.target_names
        targets = [
            read_target(table, table.resolve_name(name), options, target_kind)
            for name in target_names
        ]
        columns = [*map(table.read_column, names)]
        self.row_indices, dropped_counts = self._choose_rows(
            table, options, targets, columns, is_partitioned
        )
        file_row_indices = np.concatenate([np.arange(len(part)) for part in table.parts])
        self.file_row_indices = file_row_indices[self.row_indices]
        reading_notes = table.reading_notes
        del table
        targets = [column[self.row_indices] for column in targets]
        self.target = encode_targets(targets, len(self.row_indices), options.standardize)
        self.details: dict[str, Any] = {
            "rows": len(self.row_indices),
            "dropped_rows": dropped_counts,
        }
        self.details |= {"target": self.target.details} if targets else {}
        self.warnings = self._encode_features(
            columns, options.standardize, targets[0] if targets else None
        )
        if dropped_counts:
            reasons = "; ".join(f"{reason} ({count:,})" for reason, count in dropped_counts.items())
            self.warnings.append(f"Rows that are not used: {reasons}.")
        self.warnings += reading_notes
        original_rows = (
            find_duplicate_rows(self.features, self.target.values) if options.group_copies else None
        )
        if original_rows is not None:
            self.groups = (
                original_rows
                if self.groups is None
                else merge_duplicate_groups(self.groups, original_rows)
            )
            self.warnings.append(format_duplicates_note(original_rows))
        is_ambiguous = (
            target_kind == "either" and len(targets) == 1 and not targets[0].is_categorical
        )
        possible_class_count = count_possible_classes(targets[0].values) if is_ambiguous else 0
        spec_fields = (
            self.features.shape[1],
            bool(targets),
            self.target.class_count,
            possible_class_count,
        )
        self.spec = DataSpec(*spec_fields, target_count=max(len(targets), 1))
        self.checksums = {file.configured_path: file.compute_checksum() for file in inputs}

    def _choose_rows(
        self,
        table: ConcatenatedTable,
        options: FileOptions,
        targets: list[TableColumn],
        columns: list[TableColumn],
        is_partitioned: bool,
    ) -> tuple[Indices, dict[str, int]]:
        """Set `clients` and `groups`, and return the usable rows and the dropped counts by reason.

        A client is dropped only if `min_rows` is set.
        """
        clients = table.file_column if len(table.parts) > 1 and not is_partitioned else None
        clients = table.read_column(options.client_column) if options.client_column else clients
        groups = table.read_column(options.group_column) if options.group_column else None
        is_used, dropped_counts = np.ones(len(table), bool), Counter[str]()

        def drop_rows(rows: Mask, reason: str) -> None:
            dropped_counts[reason] += int((is_used & rows).sum())
            is_used[rows] = False

        for target in targets:
            drop_rows(target.is_missing, "no target")
        for role, labels in (("client", clients), ("group", groups)):
            if labels:
                drop_rows(labels.is_missing, f"no {role}")
        for column in () if options.impute else columns:
            drop_rows(column.is_missing, "a missing feature")
        if clients and is_used.any():
            codes = clients.values
            sizes = np.bincount(codes[is_used], minlength=len(clients.categories))
            if min_rows := options.min_rows:
                drop_rows(sizes[codes] < min_rows, f"a client with under {min_rows} rows")
            if min_rows and groups:
                owners = np.unique(np.stack([codes, groups.values])[:, is_used], axis=1)[0]
                drop_rows(
                    np.bincount(owners, minlength=len(sizes))[codes] < 2, "a client with one group"
                )
            for client in np.flatnonzero((sizes < 2) & (not min_rows))[:1]:
                raise InputError(
                    f"Client {clients.categories[client]} has {sizes[client]} usable rows of "
                    f"{(codes == client).sum():,}, and needs 2 to train and to test. To "
                    f"leave out small clients, {describe_setting('min_rows', 2)}."
                    + f" To fill in missing values, {describe_setting('impute', True)}."
                    * (not options.impute)
                )
        if not is_used.any():
            raise InputError(f"data: every row has {' or '.join(+dropped_counts)}.")
        if clients:
            present, codes = np.unique(clients.values[is_used], return_inverse=True)
            clients = TableColumn(
                clients.name, codes, tuple(clients.categories[code] for code in present)
            )
        self.clients, self.groups = clients, groups.values[is_used] if groups else None
        return np.flatnonzero(is_used), dict(+dropped_counts)

    def _encode_features(
        self, columns: list[TableColumn], standardize: bool, target: TableColumn | None
    ) -> list[str]:
        """Set `features` and `scaling`, emptying `columns` to free memory. Return the warnings."""
        check_inputs(columns, self.row_indices)
        parts, missing_masks, warnings = [], [], DataWarnings(self.clients, target, self.groups)
        self.has_codes = False  # whether any feature is categorical or integer-valued
        while columns:
            column = columns.pop(0)[self.row_indices]
            parts.append(encode_feature(column, standardize, standardize and target is not None))
            warnings.inspect_feature(column, parts[-1])
            missing_masks.append(column.is_missing)
            self.has_codes |= not (column.values[:1000] % 1 > 0).any()
        widths, details = [part.values.shape[1] for part in parts], [part.details for part in parts]
        if not sum(widths):
            raise InputError("data.features: no column is left to learn from.")
        self.features = np.hstack([part.values for part in parts])
        self.details |= {"standardized": standardize, "features": details}
        if standardize and target is None:
            # The loss is then on the features, and only a common scale preserves its unit.
            sum_of_squares = np.einsum("ij,ij", self.features, self.features, dtype=float)
            scale = float(f"{np.sqrt(sum_of_squares / self.features.size):.3g}") or 1.0
            self.features /= scale
            self.details["features"] = [feature | {"scale": scale} for feature in details]
            self.target = self.target._replace(loss_unit=scale**2)
        imputes = any(feature["missing"] for feature in details)
        is_missing = np.stack(missing_masks, 1).repeat(widths, 1) if imputes else None
        is_numeric = np.repeat(["categories" not in feature for feature in details], widths)
        target_kind = "class" if self.target.class_count else "none" if target is None else "number"
        scaling = TableScaler(standardize, is_numeric, target_kind, is_missing)
        self.scaling = scaling if standardize or imputes else None
        return warnings.format_warnings()


def load_encoded_table(
    options: FileOptions, inputs: list[InputFile], target_kind: TargetKind
) -> EncodedTable:
    """Return the encoded table. It is cached until the parsing options or the files change."""
    options_json = options.model_dump_json(exclude=options.PARTITION_KEYS)
    change_tokens = tuple(map(InputFile.get_change_token, inputs))
    return _load_cached_table(
        options_json, tuple(inputs), change_tokens, target_kind, options.partition is not None
    )


@lru_cache(4)
def _load_cached_table(
    options_json: str,
    inputs: tuple[InputFile, ...],
    _: object,
    target_kind: TargetKind,
    is_partitioned: bool,
) -> EncodedTable:
    return EncodedTable(
        FileOptions.model_validate_json(options_json), inputs, target_kind, is_partitioned
    )


def _resolve_feature_names(table: ConcatenatedTable, options: FileOptions) -> list[str]:
    targets = [*map(table.resolve_name, options.target_names)]
    if len(set(reserved_names := targets + table.identifier_names)) < len(reserved_names):
        raise InputError("data: target, client_column and group_column must be different columns.")
    if options.features is None:
        return [
            name
            for name in table.names
            if name not in reserved_names and name not in table.index_names
        ]
    names = [*map(table.resolve_name, options.features)]
    for name, count in Counter(names).items():
        if name in targets:
            raise InputError(f"data.features: {name!r} is the target. Take it off the list.")
        if count > 1:
            raise InputError(f"data.features: {name!r} is listed {count} times.")
    return names
