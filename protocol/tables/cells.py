"""Parsing of cell text as a number, a missing value or a category."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedgap.protocol.arrays import Doubles, Mask

Cells = Any  # a pyarrow.ChunkedArray

MISSING_CODES = frozenset({"", "?", "na", "n/a", "nan", "null", "<na>"})
MISSING_CODES |= {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}  # spreadsheet errors
BOUND_PATTERN = re.compile(r"[<>≤≥]=? ?[-−]?[\d.,]+|[\d.,]+ ?(\+|or more|or less|[-–] ?[\d.,]+)")
_SPACES = " \u00a0\u202f"
_GROUPING = {
    ".": f"[,'’{_SPACES}]",
    ",": f"[.'’{_SPACES}]",
}  # thousands separators, by decimal mark
_CURRENCY = r"(?:US|[ACR])?\$|[€£¥₹₩₽₺]|USD|EUR|GBP|CHF"
_UNIT = re.compile(f"%|{_CURRENCY}")


def _build_number_pattern(mark: str, unit: str = _UNIT.pattern) -> str:
    """Return a regex for numbers such as -1.5e3, 1,200.50, $5, 12%, 90+ and (5), which is -5."""
    digits = rf"(([0-9]+|[1-9][0-9]{{0,2}}({_GROUPING[mark]}[0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
    sign, space = "[-+−]?", f"[{_SPACES}]*"
    if unit == "%":  # required in every cell, since 5 among percentages could be 5% or 500%
        return rf"^({sign}{digits}{space}%|\({digits}%\)|0)$"
    prefix, suffix = f"(({unit}){space})?", f"({space}({unit}))?"
    signed = f"({sign}{prefix}|{prefix}{sign}){digits}{suffix}"
    bracketed = rf"({prefix}\(|\({prefix}){digits}({suffix}\)|\){suffix})"
    return rf"^({signed}|{bracketed}|{sign}{digits}([eE][-+]?[0-9]+|\+))$"


_ANY_NUMBER = re.compile(f"{_build_number_pattern('.')}|{_build_number_pattern(',')}")


def normalize_text(text: str) -> str:
    """Return `text` in Unicode form NFC, with single spaces and no NUL padding."""
    return " ".join(unicodedata.normalize("NFC", text).rstrip("\0").split())


def fold_name(text: str) -> str:
    """Return `text` case-folded and without whitespace, for comparing names."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def strip_zero_decimals(label: str) -> str:
    """Return "1" for "1.0", and any `label` that is not an integer unchanged."""
    return re.sub(r"^(-?\d+)\.0*$", r"\1", label)


@lru_cache(4096)
def is_number(cell: str) -> bool:
    """Return whether `cell` looks numeric, including `<0.1`, which `parse_numbers` rejects."""
    return _ANY_NUMBER.match(cell.strip(" \t\u00a0<>≤≥=-")) is not None


def sample_cells(cells: Cells) -> list[str]:
    """Return about 200 evenly spaced non-null cells, stripped of whitespace."""
    sampled = cells.take(np.arange(0, len(cells), max(1, len(cells) // 200)))
    return [cell.strip() for cell in sampled.drop_null().to_pylist()]


def detect_decimal_marks(cells: Cells) -> list[str]:
    """Return the unambiguous decimal marks in `cells`, most frequent first.

    `1,234` and `1.234` are ambiguous.
    """
    point, comma = (match_cells(cells, _build_number_pattern(mark)) for mark in ".,")
    counts = Counter({".": int((point & ~comma).sum()), ",": int((comma & ~point).sum())})
    return [mark for mark, _ in (+counts).most_common()]


def match_cells(cells: Cells, pattern: str) -> Mask:
    """Return [row] which cells contain a match of the regex `pattern`."""
    return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False), bool)


def mask_missing_codes(cells: Cells, codes: Collection[str]) -> Cells:
    """Return `cells` stripped of whitespace, with null for each of the lowercase `codes`."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(codes, pa.string())), None, cells)


def parse_numbers(cells: Cells, mark: str, codes: Collection[str]) -> Doubles | Mask:
    """Parse `cells` as numbers with the decimal mark `mark`.

    Returns:
        [row] The numbers, with NaN for the missing-value `codes`; or, if any cell is neither, a
        boolean mask of the invalid cells.
    """
    if (numbers := _parse_plain_numbers(cells, mark)) is not None:
        return numbers
    if (
        numbers := _parse_plain_numbers(cells := mask_missing_codes(cells, codes), mark)
    ) is not None:
        return numbers
    units = Counter(_UNIT.findall(" ".join(sample_cells(cells.drop_null()))))
    unit = re.escape(units.most_common()[0][0]) if units else _CURRENCY
    is_number_cell = match_cells(cells, _build_number_pattern(mark, unit))
    if (is_invalid := ~is_number_cell & np.asarray(cells.is_valid(), bool)).any():
        return np.asarray(is_invalid, bool)
    cells = pc.replace_substring_regex(cells, f"{_CURRENCY}|{_GROUPING[mark]}|[+)]", "")
    for old, new in {"−": "-", "(": "-", "%": "e-2", mark: "."}.items():
        cells = pc.replace_substring(cells, old, new)
    return np.asarray(cells.cast(pa.float64()), np.float64)


def _parse_plain_numbers(cells: Cells, mark: str) -> Doubles | None:
    if mark == "," and has_character(cells, "."):
        return None
    try:
        cells = pc.replace_substring(cells, ",", ".") if mark == "," else cells
        return np.asarray(cells.cast(pa.float64()), np.float64)
    except pa.ArrowInvalid:
        return None


def has_character(cells: Cells, character: str) -> bool:
    """Return whether the data buffers contain the ASCII `character`. Faster than a cell search."""
    buffers = (chunk.buffers()[2] for chunk in cells.chunks)
    return any(character.encode() in buffer.to_pybytes() for buffer in buffers if buffer)
