"""Infer the role of each column of a table, where the user has not specified it."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np

from fedgap.client.sources.data import MAX_CLASS_COUNT
from fedgap.client.sources.file import column_names
from fedgap.client.sources.file.column_profile import ColumnProfile
from fedgap.client.sources.file.columns import ConcatenatedTable, TableColumn
from fedgap.client.sources.file.data_warnings import (
    MAX_TARGET_LEVELS,
    describe_missing_labels,
    format_list,
)
from fedgap.client.sources.file.features import MIN_GROUP_ROWS
from fedgap.client.sources.file.options import FileOptions
from fedgap.client.sources.file.paths import locate_inputs
from fedgap.client.sources.file.screening import find_missing_codes
from fedgap.client.sources.file.target import convert_to_classes, read_target
from fedgap.experiments.init.features import (
    LEAKAGE_REASON,
    choose_features,
    explain_unusable_column,
)
from fedgap.experiments.init.id_columns import (
    MIN_CLIENT_ROWS,
    find_group_column,
    rank_client_columns,
)
from fedgap.protocol.arrays import Indices
from fedgap.protocol.config.components import validate_config
from fedgap.protocol.errors import InputError
from fedgap.protocol.tables.cells import is_number
from fedgap.protocol.tables.formats import describe_setting

_ROLE_KEYS = ("client_column", "group_column", "target")


class ColumnRoles:
    """The settings of [data], with a comment on each one that was inferred."""

    def __init__(
        self, user_settings: dict[str, Any], study_directory: Path, model: str | None
    ) -> None:
        self.settings, self.comments = dict(user_settings), dict[str, str]()
        self.excluded_columns: dict[str, list[str]] = {}  # column names, by reason
        self._text_only_columns: list[str] = []  # columns that can only be read as text
        self._missing_codes: dict[str, list[int]] = {}  # sentinel values, by column
        if len(self.options.target_names) > 1:
            raise InputError("data.target: init takes one. Add the others to the study afterwards.")
        self._stack = stack = ConcatenatedTable(
            self.options, locate_inputs(self.options.path, study_directory)
        )
        for key in self.settings.keys() & _ROLE_KEYS:
            self.settings[key] = stack.resolve_name(
                self.options.target_names[0] if key == "target" else user_settings[key]
            )
        self._row_indices, self._columns = np.arange(len(stack)), list[ColumnProfile]()
        self._target = None if model == "mean" else self._infer_target(model)
        if self._target:
            self._drop_missing_rows(self._target)
        feature_names = [
            *map(stack.resolve_name, self.options.features or self._list_unassigned_columns())
        ]
        candidate_names = [
            name
            for name in self._list_unassigned_columns()
            if name in feature_names or column_names.is_identifier(name)
        ]
        self._columns = [*map(self._read_column, candidate_names)]
        if clients := self._infer_clients():
            self._drop_missing_rows(clients)
            self._infer_threshold(clients := clients[~clients.is_missing])
        client_indices = clients.values if clients else np.zeros_like(self._row_indices)
        group_indices = self._infer_groups(client_indices)
        if clients:
            self._infer_min_rows(client_indices, group_indices)
        self._infer_features(client_indices, group_indices)
        self.model_kind = (
            "mean" if not self._target else "logistic" if self._target.is_categorical else "linear"
        )
        del self._stack, self._columns

    @property
    def options(self) -> FileOptions:
        """The current settings, validated."""
        return validate_config(FileOptions, self.settings, "data")

    def set_inferred(self, key: str, value: Any, comment: str) -> None:
        """Set `key` to an inferred `value`, with a `comment` that gives the evidence."""
        self.settings[key], self.comments[key] = value, comment

    def _drop_missing_rows(self, column: TableColumn) -> None:
        """Drop the rows that have no value in `column`, as the run will."""
        if not (is_present := ~column.is_missing).any():
            raise InputError(f"data: {column.name!r} is missing in every row.")
        if not is_present.all():
            self._row_indices, self._columns = (
                self._row_indices[is_present],
                [values[is_present] for values in self._columns],
            )
            self._target = self._target and self._target[is_present]

    def _list_unassigned_columns(self) -> list[str]:
        assigned = {*map(self.settings.get, _ROLE_KEYS), *self._stack.index_names}
        return [name for name in self._stack.names if name not in assigned]

    def _read_column(self, name: str) -> ColumnProfile:
        """Read the column `name`.

        A parse error is tolerated in an identifier, in free text, and in levels such as 1, 2, 3a.
        """
        try:
            return self._select_rows(
                self._mask_missing_codes(self._stack.read_column(name), include_zero=True)
            )
        except InputError:
            self._stack.text_names.add(name)
            column = self._select_rows(self._stack.read_column(name))
            is_mostly_numeric = sum(map(is_number, column.categories)) > column.distinct_count / 2
            has_levels = (
                column.distinct_count <= MAX_TARGET_LEVELS
                and np.bincount(column.present_values).min() >= MIN_GROUP_ROWS
            )
            if not column_names.is_identifier(name) and not (
                has_levels if is_mostly_numeric else explain_unusable_column(column)
            ):
                raise
            self._text_only_columns.append(name)
            return column

    def _select_rows(self, column: TableColumn) -> ColumnProfile:
        return ColumnProfile(column.name, column.values[self._row_indices], column.categories)

    def _mask_missing_codes(self, column: TableColumn, include_zero: bool) -> TableColumn:
        codes = [code for code in find_missing_codes(column) if code or include_zero]
        if not codes or "missing" in self.settings or column_names.is_identifier(column.name):
            return column
        self._missing_codes[column.name] = codes
        return TableColumn(
            column.name, np.where(np.isin(column.values, codes), np.nan, column.values)
        )

    def _infer_target(self, model: str | None) -> ColumnProfile | None:
        if "target" not in self.settings:
            if (
                len(
                    candidates := [
                        name
                        for name in self._list_unassigned_columns()
                        if not column_names.is_identifier(name)
                    ]
                )
                < 2
            ):
                return None
            named = [name for name in candidates if column_names.is_name_of_kind(name, "target")]
            reason = "from its name" if named else "as the last column"
            self.set_inferred(
                "target", (named or candidates)[-1], f"guessed {reason}; --target names another"
            )
        target = read_target(self._stack, self.settings["target"], self.options, "number")
        if not target.is_categorical:
            target = self._infer_task(self._mask_missing_codes(target, include_zero=False), model)
        elif len(target.categories) == 2 and not self.settings.keys() & {"positive", "threshold"}:
            negative = [
                column_names.is_name_of_kind(label, "negative") for label in target.categories
            ]
            positive = target.categories[0 if negative == [False, True] else 1]
            self.set_inferred("positive", positive, "guessed: the class that sensitivity is about")
        return self._select_rows(target)

    def _infer_task(self, target: TableColumn, model: str | None) -> TableColumn:
        """Return the numeric `target` unchanged for regression, or converted to classes."""
        task = self.settings.get("task")
        is_classification = model == "logistic" or task == "classification"
        is_classification = is_classification or column_names.is_name_of_kind(target.name, "class")
        classes = convert_to_classes(
            target, MAX_CLASS_COUNT if is_classification else MAX_TARGET_LEVELS
        )
        if not classes or model == "linear" or task == "regression":
            self.settings.setdefault(
                "task", "classification" if model == "logistic" else "regression"
            )
            return target
        if len(classes.categories) > 2 and not is_classification:
            if np.bincount(classes.present_values).min() < min(
                MIN_GROUP_ROWS, len(target.values) / 50
            ):
                self.set_inferred(
                    "task", "regression", "some values are rare; --model logistic differs"
                )
                return target
            self.set_inferred(
                "task", "classification", "few integer values; --model linear takes numbers"
            )
        self.settings.setdefault("task", "classification")
        return classes

    def _infer_clients(self) -> TableColumn | None:
        if not self.settings.keys() & {"client_column", "partition"}:
            if len(self._stack.parts) > 1:
                self.comments["path"] = "one file a client"
                return self._stack.file_column[self._row_indices]
            candidates = rank_client_columns(self._columns, self._target)
            flags = [
                f"--client-column {shlex.quote(candidate.column.name)}"
                for candidate in candidates[:6]
            ]
            if candidates and candidates[0].is_confident:
                alternatives = f". For another, run init with {' or '.join(flags[1:])}" * (
                    len(flags) > 1
                )
                comment = f"guessed: {'; '.join(candidates[0].reasons)}{alternatives}"
                self.set_inferred("client_column", candidates[0].column.name, comment)
                self._columns.remove(candidates[0].column)
                self._stack.identifier_names.append(candidates[0].column.name)
            else:
                comment = "rows are partitioned at random, as no column clearly names the clients. If one "
                comment += f"does, run init with {' or '.join(flags) or '--client-column NAME'}"
                self.set_inferred("partition", "iid", comment)
        name = self.settings.get("client_column")
        return self._stack.read_column(name)[self._row_indices] if name else None

    def _infer_threshold(self, clients: TableColumn) -> None:
        """Binarize the target if some clients record grades and others only 0 or 1."""
        classes = (
            self._target
            and "task" in self.comments
            and convert_to_classes(self._target, MAX_TARGET_LEVELS)
        )
        if not classes or classes.categories[:2] != ("0", "1"):
            return
        negative_counts, positive_counts, graded_counts = (
            np.bincount(clients.values, classes.values.clip(0, 2) == code) for code in range(3)
        )
        missing_labels = [*describe_missing_labels(classes, clients)]
        if (
            missing_labels
            and ((negative_counts >= 10) & (positive_counts >= 10) & (graded_counts == 0)).any()
        ):
            del self.settings["task"], self.comments["task"]
            comment = (
                f"above 0 is positive, since label sets differ: {format_list(missing_labels, '; ')}"
            )
            self.set_inferred("threshold", 0, comment)
            self._target = ColumnProfile(classes.name, classes.values.clip(0, 1), ("0", "1"))

    def _infer_groups(self, client_indices: Indices) -> Indices | None:
        if name := self.settings.get("group_column"):
            return self._select_rows(self._stack.read_column(name)).index_levels_within(
                client_indices
            )
        if not (group := find_group_column(self._columns, self._target, client_indices)):
            return None
        comment = "guessed: it repeats within a client, so its rows train or test together"
        self.set_inferred("group_column", group.name, comment)
        return group.index_levels_within(client_indices)

    def _infer_min_rows(self, client_indices: Indices, group_indices: Indices | None) -> None:
        """Exclude small clients if they hold under 10% of the rows, or else only unsplittable ones."""
        sizes = np.bincount(client_indices)[client_indices]
        units = (
            client_indices
            if group_indices is None
            else client_indices[np.unique(group_indices, return_index=True)[1]]
        )
        has_one_unit = np.bincount(units)[client_indices] < 2
        min_rows = MIN_CLIENT_ROWS if (sizes < MIN_CLIENT_ROWS).mean() < 0.1 else 2
        if (has_one_unit | (sizes < min_rows)).any() and "min_rows" not in self.settings:
            self.set_inferred("min_rows", min_rows, "leaves out clients too small to test on")

    def _infer_features(self, client_indices: Indices, group_indices: Indices | None) -> None:
        excluded, codes = choose_features(
            self._columns, self._target, client_indices, group_indices
        )
        if "features" not in self.settings:
            features = [column.name for column in self._columns if column.name not in excluded]
            self.settings["features"] = features = features or [
                name for name, reason in excluded.items() if reason == LEAKAGE_REASON
            ]
            for name in (name for name in excluded if name not in features):
                self.excluded_columns.setdefault(excluded[name], []).append(name)
            if not features:
                reasons = "".join(
                    f" {format_list(column_names)}: {reason}."
                    for reason, column_names in self.excluded_columns.items()
                )
                raise InputError(
                    f"No column is left to learn from.{reasons} To use one all the same, "
                    f"{describe_setting('features', ['NAME'])}."
                    + "".join(f" {note}" for note in self._stack.reading_notes)
                )
        used = [
            *map(self._stack.resolve_name, self.options.features or ()),
            self.settings.get("target"),
        ]
        if codes := [name for name in [*self._text_only_columns, *codes] if name in used]:
            comment = "guessed: these are categories, not quantities"
            self.set_inferred("text", [*self.options.text, *codes], comment)
        if missing := {
            name: missing_codes
            for name, missing_codes in self._missing_codes.items()
            if name in used
        }:
            comment = "guessed: these stand far from the other values. Delete any that are real"
            self.set_inferred("missing", missing, comment)
