"""Checks that metric and config records, which are outside the budget, do not carry a model."""

from collections.abc import Mapping
from typing import Any

from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS

from fedgap.protocol.errors import BudgetError
from fedgap.protocol.log.app_log import AppLogEntry, AppManifest

_MAX_METADATA_ITEMS = 1024  # numbers and characters; enough for any app's metrics and configs

MetadataRecords = Mapping[str, Mapping[str, Any]]


def extract_scalars(records: MetadataRecords) -> dict[str, float]:
    """Return the scalar values in `records`, by key."""
    values = ((key, value) for record in records.values() for key, value in record.items())
    return {key: float(value) for key, value in values if isinstance(value, int | float)}


def reject_model_in_metadata(
    manifest: AppManifest, entry: AppLogEntry, records: MetadataRecords, parameter_count: int
) -> None:
    """Raise BudgetError if `records` exceed the budget and could hold `parameter_count` values.

    They could if they contain that many numbers or bytes, or if they are large and replace a
    training message's arrays. An evaluation reply may list results for any number of examples.
    """
    links = (manifest.uplink, manifest.downlink)
    if RECORD_KEY_CONFIGS in records and any(
        link.compute_uniform_budget(1) is not None for link in links
    ):
        raise BudgetError(
            "Secure aggregation (SecAgg+) cannot be held to a budget: it sends masked updates in a "
            "ConfigRecord, and quantizing them would stop the masks from cancelling. Remove it, "
            "or give BudgetGrid no budget, so that its bits are only counted."
        )
    budget = manifest.get_link(entry.direction).compute_uniform_budget(parameter_count)
    is_evaluation_reply = entry.direction == "up" and entry.action == "evaluate"
    if budget is None or entry.beside_bits <= budget or is_evaluation_reply:
        return
    values = {(name, key): item for name, record in records.items() for key, item in record.items()}
    counts = {location: _count_items(value) for location, value in values.items()}
    total = sum(counts.values())
    if entry.action == "train" and not entry.parameters:
        sequence_total = sum(
            counts[location] for location, item in values.items() if isinstance(item, list | bytes)
        )
        may_hold_model = total >= _MAX_METADATA_ITEMS or (
            entry.direction == "up" and 0 < parameter_count <= sequence_total
        )
    else:
        may_hold_model = total >= max(parameter_count, _MAX_METADATA_ITEMS)
    if may_hold_model:
        name, key = max(counts, key=counts.__getitem__)
        raise BudgetError(
            f"{entry.direction}link: a message has {total:,} numbers or bytes in its metrics and "
            f"configs, the most under {key!r} in the record {name!r}. That could be a model, and "
            f"its {entry.beside_bits:,} bits cannot be held to the budget of {budget:,}. Send models "
            "and updates in an ArrayRecord, or give this link no budget."
        )


def _count_items(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_count_items, value))
    return len(value) if isinstance(value, bytes | str) else 1
