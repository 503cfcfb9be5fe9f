"""Studies as nested dicts: reading the TOML file, and the overrides of `--set` and sweeps."""

import copy
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedgap.protocol.config.components import get_config_keys
from fedgap.protocol.config.study import TABLE_CLASSES
from fedgap.protocol.errors import InputError

Tables = dict[str, Any]

MAX_NESTING_DEPTH = 32  # of lists and tables inside each other
_MAX_FILE_CHARACTERS = 4_000_000  # of a study file
_MAX_INTEGER_BITS = 1023  # no float is larger
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")  # Python's escapes for non-UTF-8 bytes
_LONG_KEY_PATTERN = re.compile(
    r"""(?m)^[\[ \t]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+') *+\. *+){100}"""
)
# Setting one of these keys replaces the other.
_EXCLUSIVE_KEYS = {
    "bits": "bits_per_parameter",
    "bits_per_parameter": "bits",
    "steps": "epochs",
    "epochs": "steps",
}


def read_tables(path: Path) -> Tables:
    """Read the study file at `path`, and return its tables with normalized keys.

    Raises:
        InputError: The file is unreadable, too large, or not valid TOML.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_CHARACTERS + 1)
        if len(text) > _MAX_FILE_CHARACTERS:
            raise InputError(f"{path}: too long for a study, at over 4 MB. Is it the data?")
        tables = _parse_toml(text, str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path}: not valid TOML: {error}.{_describe_error_line(text, error)}"
        ) from error
    return _normalize_keys(tables, "")


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse KEY=VALUE `assignments`. A value that is not valid TOML is kept as a string.

    Raises:
        InputError: An assignment has no "=", or its value exceeds a size limit.
    """
    settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in client.lr=0.1.")
        try:
            settings[key.strip()] = _parse_toml(f"value = {text}", f"--set {key}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key.strip()] = text
    return settings


def apply_overrides(tables: Tables, settings: Mapping[str, Any]) -> Tables:
    """Return a copy of `tables` with each dotted key of `settings` set to its value.

    Raises:
        InputError: A key's prefix is not a table, or a value exceeds a size limit.
    """
    _check_values(tables, "")
    tables = copy.deepcopy(tables)
    for key, value in settings.items():
        _check_values({key: value}, "", key.count("."))
        *path, leaf_key = key.split(".", 1) if key.startswith("sweep.") else key.split(".")
        table = tables
        for table_name in path:
            table = table.setdefault(table_name, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {table_name} is not a table.")
        if (
            leaf_key in _EXCLUSIVE_KEYS
            and ".".join([*path, _EXCLUSIVE_KEYS[leaf_key]]) not in settings
        ):
            table.pop(_EXCLUSIVE_KEYS[leaf_key], None)
        table[leaf_key] = copy.deepcopy(value)
    return tables


def flatten_tables(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested `tables` by dotted key, with `prefix` before each key."""
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        is_table = isinstance(value, dict)
        flat |= flatten_tables(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
    return flat


def _parse_toml(text: str, source: str) -> Tables:
    """Parse `text`. Long dotted keys are rejected first, because they take quadratic time."""
    if _LONG_KEY_PATTERN.search(text):
        raise _create_depth_error(source)
    try:
        tables = tomllib.loads(text)
    except RecursionError:
        raise _create_depth_error(source) from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:
        raise InputError(f"{source}: a number has thousands of digits.") from None
    _check_values(tables, "")
    return tables


def _describe_error_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Quote the line of `error`, with escapes for invisible characters such as no-break spaces."""
    if not (match := re.search(r"line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(match[1]) - 1]
    return f" That line is {line[:100]!r}."


def _check_values(value: Any, key: str, depth: int = 0) -> None:
    """Reject what cannot be copied or saved: deep nesting, huge integers and surrogates."""
    if depth > MAX_NESTING_DEPTH:
        raise _create_depth_error(".".join(key.split(".")[:2]))
    if isinstance(value, dict):
        for name, item in value.items():
            _check_values(name, key, depth)
            _check_values(item, f"{key}.{name}".lstrip("."), depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            _check_values(item, key, depth + 1)
    elif isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise InputError(f"{key}: this number is too large, at over 300 digits.")
    elif isinstance(value, str) and _SURROGATE_PATTERN.search(value):
        raise InputError(f"{key or 'A key'}: {value[:300]!r} is not UTF-8 text.")


def _create_depth_error(location: str) -> InputError:
    return InputError(f"{location}: lists or tables are nested more than {MAX_NESTING_DEPTH} deep.")


def _normalize_keys(table: Tables, section: str) -> Tables:
    """Normalize letter case, spaces and hyphens in keys, except in a plug-in's options."""
    naming_key = getattr(TABLE_CLASSES.get(section), "naming_key", None)
    is_plug_in = any(key.lower() == naming_key and ":" in str(name) for key, name in table.items())
    normalized: Tables = {}
    for key, value in table.items():
        normalized_key = "_".join(key.lower().replace("-", " ").split())
        if is_plug_in and normalized_key not in get_config_keys(TABLE_CLASSES[section]):
            normalized_key = key
        if normalized_key in normalized:
            raise InputError(f"{section}.{normalized_key}".lstrip(".") + ": given twice.")
        if not section and isinstance(value, dict):
            value = (
                flatten_tables(value)
                if normalized_key == "sweep"
                else _normalize_keys(value, normalized_key)
            )
        normalized[normalized_key] = value
    return normalized
