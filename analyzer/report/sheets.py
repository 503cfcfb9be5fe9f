"""The CSV files: results.csv, with one row for each estimate, and the sections' own tables."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import repeat

import numpy as np

from fedgap.analyzer.analysis import RunResult
from fedgap.analyzer.report.document import CsvSheet
from fedgap.analyzer.report.formatting import Settings, format_setting_value
from fedgap.analyzer.report.tree import Tree, build_tree
from fedgap.analyzer.sections.base import CellResult
from fedgap.analyzer.sections.risks import RiskSection
from fedgap.analyzer.stats.estimate import Estimate, make_exact_estimate

_COLUMNS = ("round", "client", "quantity", "value", "low", "high", "reason")
# Keys that are omitted from `quantity`, because the `client` and `round` columns imply them.
_UNPREFIXED_KEYS = ("clients", "members", "mean", "curve", "why_by_member", "joining", "influence")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


# (round, client or None for the mean, quantity, estimate)
type _EstimateRecord = tuple[object, object, str, Estimate]


def render_files(result: RunResult) -> Iterator[tuple[str, bytes]]:
    """Yield each CSV file's name and content."""
    yield "results.csv", format_csv(*tabulate_estimates(result))
    by_name: dict[str, list[tuple[int, CsvSheet]]] = {}
    for cell in result.cells:
        for sheet in cell.build_document("").get_blocks(CsvSheet):
            by_name.setdefault(sheet.name, []).append((cell.index, sheet))
    for name, parts in by_name.items():
        columns = list(dict.fromkeys(key for _, sheet in parts for key in sheet.columns))
        rows = (row for index, sheet in parts for row in _iterate_sheet_rows(index, sheet, columns))
        yield f"{name}.csv", format_csv(["cell", *columns], rows)


def tabulate_estimates(result: RunResult) -> tuple[list[str], list[Sequence[object]]]:
    """Return the columns and rows of results.csv. `cell` is None for a fit across cells."""
    keys = list(dict.fromkeys(key for cell in result.cells for key in cell.settings))
    rows: list[Sequence[object]] = []
    for index, settings, records in _iterate_record_groups(result):
        values = [settings.get(key) for key in keys]
        prefix = [
            index,
            *(format_setting_value(v) if isinstance(v, list | dict) else v for v in values),
        ]
        for round_number, client, quantity, estimate in records:
            numbers = (
                (estimate.value, estimate.low, estimate.high)
                if estimate.is_known
                else (None, None, None)
            )
            rows.append(
                (*prefix, round_number, client, quantity, *numbers, estimate.reason or None)
            )
    return ["cell", *(f"[{key}]" if key in _COLUMNS else key for key in keys), *_COLUMNS], rows


def _iterate_record_groups(
    result: RunResult,
) -> Iterator[tuple[int | None, Settings, Iterable[_EstimateRecord]]]:
    verdicts = result.sweep.budgets if result.sweep else ()
    budgets = {budget.cell: budget for verdict in verdicts for budget in verdict.budgets}
    for cell in result.cells:
        yield (
            cell.index,
            cell.settings,
            _iterate_cell_records(cell, build_tree(budgets.get(cell.index))),
        )
    for fit in result.sweep.rates if result.sweep else ():
        name = f"exponent_in_{fit.variable.replace(' ', '_')}"
        yield None, fit.settings, _walk_tree(build_tree({name: fit.exponents}), None, None, "")


def _iterate_cell_records(cell: CellResult, budget: Tree) -> Iterator[_EstimateRecord]:
    tree, curve = build_tree(cell), cell.get_section(RiskSection).curve
    assert isinstance(tree, dict)
    system = tree.pop("system", None)
    last_round = system["rounds"] if isinstance(system, dict) else None
    tree |= {"settings": None, "curve": build_tree(curve[:-1]), "against_float32": budget}
    yield from _walk_tree(tree, last_round, None, "")
    for point in curve:
        yield point.round, None, "bits_per_client", make_exact_estimate(point.bits_per_client)


def _walk_tree(
    node: Tree, round_number: object, client: object, path: str
) -> Iterator[_EstimateRecord]:
    """Yield the estimates under `node`. Its "name" and "round" keys set the client and round."""
    if not isinstance(node, dict):
        return
    round_number, client = node.get("round", round_number), node.get("name", client)
    for key, child in node.items():
        if isinstance(child, Estimate):
            yield round_number, client, path + key, child
        elif isinstance(child, dict):
            yield from _walk_tree(
                child, round_number, client, path if key in _UNPREFIXED_KEYS else f"{path}{key}."
            )
        elif isinstance(child, list) and key in _UNPREFIXED_KEYS:
            for item in child:
                yield from _walk_tree(item, round_number, client, path)
        elif isinstance(child, list) and child and isinstance(child[0], Estimate):
            yield from _walk_tree(
                {f"{key}.{index}": estimate for index, estimate in enumerate(child)},
                round_number,
                client,
                path,
            )


def _iterate_sheet_rows(
    index: int, sheet: CsvSheet, columns: list[str]
) -> Iterable[Sequence[object]]:
    values = (sheet.columns.get(key, repeat(None)) for key in columns)
    lists = (
        np.ma.array(column, mask=column != column).tolist()
        if isinstance(column, np.ndarray)
        else column
        for column in values
    )
    return zip(repeat(index), *lists, strict=False)


def format_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Encode a CSV file as UTF-8 with a byte-order mark, which spreadsheets need for accents."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(v) if isinstance(v, str) else v for v in row] for row in rows)
    return text.getvalue().encode("utf-8-sig")


@lru_cache(1024)
def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to `text` if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_PREFIXES) else text
