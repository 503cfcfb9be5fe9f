"""Expands a study's [sweep] table into cells."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from fedgap.protocol.config.settings import flatten_tables
from fedgap.protocol.config.study import NAMED_CELLS
from fedgap.protocol.errors import InputError

MAX_CELL_COUNT = 10_000
MAX_TOTAL_CLIENTS = 1_000_000  # summed over cells, since each client has its own results
_UNSWEPT_TABLES = ("analysis", "sweep", "references")


class SweepPoint(NamedTuple):
    """One value of a sweep entry, or one cell."""

    settings: dict[str, Any]  # the values that identify it in the results
    changes: dict[str, Any]  # overrides of the study; equal to `settings` except in a named cell


class ClientCounter:
    """Enforces `MAX_TOTAL_CLIENTS`, as soon as the cells resolved so far imply a violation."""

    def __init__(self, points: list[SweepPoint], clients: int | None) -> None:
        """`clients` is the study's key of that name, or None if it is unset."""
        self._clients, self._total = clients, 0
        self._uncounted = Counter(self._get_client_count_key(point.changes) for point in points)

    def add_cell(self, changes: dict[str, Any], clients: int) -> None:
        """Count a cell, and all other cells that must have the same number of `clients`."""
        self._total += clients * self._uncounted.pop(self._get_client_count_key(changes), 0)
        if self._total > MAX_TOTAL_CLIENTS:
            raise InputError(
                f"sweep: its cells have at least {self._total:,} clients between them, past the limit "
                f"of {MAX_TOTAL_CLIENTS:,}. Use fewer clients, or split the sweep into several studies."
            )

    def _get_client_count_key(self, changes: dict[str, Any]) -> str:
        data = {key: value for key, value in changes.items() if key.split(".")[0] == "data"}
        return repr(changes.get("clients", self._clients) or data)


def expand_sweep(sweep: Mapping[str, list[Any]]) -> list[SweepPoint]:
    """Return the Cartesian product of the entries. The keys of one entry, "a, b", vary together.

    Raises:
        InputError: An entry is invalid, or there are more than `MAX_CELL_COUNT` cells.
    """
    axes = [_expand_entry(entry, values) for entry, values in sweep.items()]
    keys = [key for axis in axes for key in {key: 0 for point in axis for key in point.changes}]
    for key in keys:
        if keys.count(key) > 1:
            raise InputError(f"sweep: {key} is swept twice.")
        if key.split(".")[0] in _UNSWEPT_TABLES:
            raise InputError(
                f"sweep: {key} cannot be swept. [analysis] changes with analyze --set."
            )
    if (count := math.prod(map(len, axes))) > MAX_CELL_COUNT:
        raise InputError(f"sweep: {count:,} cells is past the limit of {MAX_CELL_COUNT:,}.")
    return [
        SweepPoint(
            {key: value for point in points for key, value in point.settings.items()},
            {key: value for point in points for key, value in point.changes.items()},
        )
        for points in itertools.product(*axes)
    ]


def _expand_entry(entry: str, values: list[Any]) -> list[SweepPoint]:
    """Expand one entry. With several keys, a value is a list with one item each, or is shared."""
    keys = [key.strip() for key in entry.split(",")]
    if not values:
        raise InputError(f"sweep: {entry!r} has no values.")
    if entry == NAMED_CELLS:
        return _expand_named_cells(values)
    if len(set(keys)) < len(keys):
        raise InputError(f"sweep: a key of {entry!r} is swept twice.")
    points = []
    for value in values:
        row = value if len(keys) > 1 and isinstance(value, list) else [value] * len(keys)
        if len(row) != len(keys):
            raise InputError(f"sweep: {entry!r} has {len(keys)} keys, but {value} has {len(row)}.")
        settings = dict(zip(keys, row, strict=True))
        points.append(SweepPoint(settings, settings))
    return points


def _expand_named_cells(cells: list[Any]) -> list[SweepPoint]:
    """Expand [[sweep.cells]], whose tables each have a name and any overrides of the study."""
    points: dict[str, SweepPoint] = {}
    for cell in cells:
        changes = flatten_tables(cell) if isinstance(cell, dict) else {}
        if not isinstance(name := changes.pop("name", None), str) or not name.strip():
            raise InputError(f'sweep.{NAMED_CELLS}: each cell needs a name, as in name = "FedAvg".')
        if name in points:
            raise InputError(f"sweep.{NAMED_CELLS}: two cells have the name {name!r}.")
        points[name] = SweepPoint({"name": name}, changes)
    return [*points.values()]
