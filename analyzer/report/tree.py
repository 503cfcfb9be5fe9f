"""Serialization of results to JSON. Dataclasses and named tuples become objects, by field name."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from fedgap.analyzer.sections.base import CellResult
from fedgap.analyzer.stats.estimate import Estimate

type Tree = dict[str, Tree] | list[Tree] | Estimate | str | float | None


def to_json(result: object) -> Any:
    """Convert `result` to dicts, lists, strings and numbers."""
    return build_tree(result, _serialize_estimate)


def build_tree(
    result: Any, convert_estimate: Callable[[Estimate], Tree] = lambda estimate: estimate
) -> Tree:
    """Convert `result` to the JSON's structure, applying `convert_estimate` to each estimate."""
    if isinstance(result, Estimate):
        return convert_estimate(result)
    if isinstance(result, float):
        return result if math.isfinite(result) else None  # strict JSON has no infinity
    if result is None or isinstance(result, (str, int)):
        return result
    if isinstance(result, CellResult):
        cell = {
            key: build_tree(value, convert_estimate)
            for key, value in _list_items(result)
            if key != "sections"
        }
        for section in result.sections:
            _merge_section(cell, build_tree(section, convert_estimate))
        return cell | {"notes": [*result.notes]}
    if isinstance(result, (list, tuple)) and not hasattr(result, "_fields"):
        return [
            item if type(item) is float else build_tree(item, convert_estimate) for item in result
        ]
    return {key: build_tree(value, convert_estimate) for key, value in _list_items(result)}


def _list_items(result: Any) -> Iterable[tuple[str, object]]:
    """Return (key, value) pairs, without a dataclass's private fields or those at their default."""
    if not is_dataclass(result):
        return (
            result.items()
            if isinstance(result, Mapping)
            else zip(result._fields, result, strict=True)
        )
    return [
        (field.name.removesuffix("_"), value)
        for field in fields(result)
        if field.name[0] != "_" and (value := getattr(result, field.name)) is not field.default
    ]


def _merge_section(cell: Any, section: Any) -> None:
    for key, value in section.items():
        if key == "mean" and key in cell:
            cell[key] |= value
        elif key == "clients" and key in cell:
            for client, extra_fields in zip(cell[key], value, strict=True):
                client |= extra_fields
        else:
            cell[key] = value


def _serialize_estimate(estimate: Estimate) -> Tree:
    if estimate.is_known:
        return {"value": estimate.value, "low": estimate.low, "high": estimate.high}
    serialized: dict[str, Tree] = {"value": None, "reason": estimate.reason}
    for key in ("at_least", "at_most", "observed"):
        if (value := getattr(estimate, key)) is not None and math.isfinite(value):
            serialized[key] = value
    return serialized
