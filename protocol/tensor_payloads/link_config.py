"""Validation of a Flower app's uplink and downlink settings."""

from collections.abc import Mapping
from typing import Any

from fedgap.protocol.codecs import CODECS, codec
from fedgap.protocol.config.components import format_suggestion, validate_config
from fedgap.protocol.config.study import LinkTable
from fedgap.protocol.errors import InputError


def validate_link_table(section: str, settings: Mapping[str, Any]) -> LinkTable:
    """Validate the keys of a study's [uplink] or [downlink] table that apply to an app.

    Args:
        section: "uplink" or "downlink".
        settings: The table's keys and values.

    Raises:
        InputError: A key is unknown, has an invalid value, or applies only to studies.
    """
    table = validate_config(LinkTable, settings, section)
    if isinstance(table.bits, list) or isinstance(table.bits_per_parameter, list):
        raise InputError(f"{section}: an app's nodes come in no fixed order, so give one budget.")
    if "error_feedback" in settings:
        raise InputError(f"{section}.error_feedback: in an app, only the downlink has it, always.")
    if table.codec not in CODECS:
        raise InputError(
            f"{section}.codec: there is no {table.codec!r}. {format_suggestion(table.codec, CODECS)}"
        )
    options = {"section": section, "sibling_keys": tuple(LinkTable.model_fields), **table.options}
    codec(table.codec, 1024, 32 * 1024, **options)
    table.require_budget(section)
    return table
