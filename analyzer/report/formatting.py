"""Formats counts, client names and settings as text."""

import json
from collections.abc import Mapping, Sequence

from fedgap.analyzer.stats.estimate import Estimate

Settings = Mapping[str, object]  # A cell's values of the swept keys.


def format_count(number: int, noun: str) -> str:
    """Return text such as "1 round" or "2,410 parameters"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_client_name(name: str) -> str:
    """Return text such as "client 3" or "client “Bern”"."""
    return f"client {name}" if name.isdecimal() else f"client “{name}”"


def format_client_names(names: Sequence[str], max_names: int = 5) -> str:
    """Return text such as "client 3" or "clients 3, 7 and 2 more, listed in the report"."""
    listed = ", ".join(
        format_client_name(name).removeprefix("client ") for name in names[:max_names]
    )
    suffix = f" and {len(names) - max_names:,} more, listed in the report" * (
        len(names) > max_names
    )
    return f"client{'s' * (len(names) > 1)} {listed}{suffix}"


def get_endpoints[Item](items: list[Item]) -> list[Item]:
    """Return the first and the last of `items`. A single item is returned once."""
    return [items[0], items[-1]] if len(items) > 2 else items


def format_percent_change(change: Estimate) -> str:
    """Format a relative change, such as "+1.2% ± 0.4%"."""
    digits = str(change.apply_increasing(lambda fraction: 100 * fraction)).replace(" ±", "% ±")
    return "+" * (change.value > 0) + digits + "%" * change.is_known


def format_setting_value(value: object) -> str:
    """Format a setting's value: a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_settings(settings: Settings) -> str:
    """Format a cell's settings on one line."""
    return ", ".join(
        f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()
    )
