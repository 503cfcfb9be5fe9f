"""Report blocks for risk and gap against bits and rounds, with `pooled` and `none` as references."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from fedgap.analyzer.report.document import (
    COLORS,
    GRAY,
    GREEN,
    TEXT_COLOR,
    DocumentBlock,
    Explanation,
    Figure,
    Heading,
    Panel,
    PlotSeries,
    ReportTable,
    Summary,
)
from fedgap.analyzer.report.formatting import format_percent_change
from fedgap.analyzer.sections.base import CellResult
from fedgap.analyzer.sections.risks import CUMULATIVE_BITS_LABEL, RiskSection
from fedgap.analyzer.sweeps.budgets import BudgetVerdict
from fedgap.analyzer.sweeps.grid import SweepGrid, is_budget_key, is_link_key

_MAX_PLOTTED_SWEEPS = 2  # budget sweeps that get figures
_REFERENCE_STYLES = {"pooled": ("all data pooled", TEXT_COLOR), "none": ("each client alone", GRAY)}
_WITHIN_LABELS = {True: "yes", False: "no", None: "cannot tell"}
_VERDICT_LABELS = {
    "smallest": "",
    "bits-do-not-matter": "bits do not matter",
    "cannot-tell": "the intervals cannot tell",
    "none-within": "no budget tried suffices",
    "no-gain": "float32 gains nothing either",
    "no-float32": "no float32 results",
}


def describe_budgets(grid: SweepGrid, verdicts: Sequence[BudgetVerdict]) -> Iterator[DocumentBlock]:
    """Yield the summary, a table for each budget sweep, and figures for the first few."""
    if len({verdict.answer for verdict in verdicts}) == 1:
        yield from map(Summary, re.split(r"(?<=\)\.) ", verdicts[0].answer, maxsplit=1))
    elif verdicts:
        counts = Counter(
            verdict.smallest_sufficient.label if verdict.smallest_sufficient else "not found"
            for verdict in verdicts
        )
        yield Summary(
            f"Over {len(verdicts):,} choices of the other settings, the smallest budget that does as "
            f"well as float32, within {100 * verdicts[0].tolerance:g}%, is "
            f"{'; '.join(f'{label} in {count:,}' for label, count in counts.most_common())}."
        )
    yield Heading("Risk and gap against bits")
    yield Explanation(
        "float32 sends every number exactly, in 32 bits. A budget suffices if its test risk is within "
        "the tolerance of float32's, and it loses no more than that fraction of what float32 gains "
        "over a constant predictor."
    )
    if len(verdicts) > 1:
        yield _tabulate_verdicts(grid, verdicts)
    plotted = [verdict for verdict in verdicts if len(grid.gaps.keys() & verdict.cells) > 1]
    for index, verdict in enumerate(verdicts, 1):
        suffix = f"-{index}" * (len(verdicts) > 1)
        settings_suffix = f", with {grid.format_label(verdict.settings)}" * (len(verdicts) > 1)
        cells = [grid.all_cells[index] for index in verdict.cells if index in grid.gaps]
        if verdict in plotted[:_MAX_PLOTTED_SWEEPS]:
            caption = f"Means over clients after the last round{settings_suffix}."
            yield Figure(f"tradeoff{suffix}", caption, _build_budget_panels(grid, verdict, cells))
            caption = (
                f"The same on the way, against rounds and the bits spent so far{settings_suffix}."
            )
            yield Figure(
                f"tradeoff-by-round{suffix}", caption, _build_round_panels(grid, verdict, cells)
            )
        if verdict.budgets:
            yield _tabulate_budgets(verdict, settings_suffix)


def _build_budget_panels(
    grid: SweepGrid, verdict: BudgetVerdict, cells: list[CellResult]
) -> list[Panel]:
    """Plot against the first swept budget, with one curve for each setting of other link keys."""

    def compute_bit_rate(index: int) -> float:
        preamble = grid.configs[index].preamble
        last = grid.all_cells[index].get_section(RiskSection).curve[-1]
        return last.bits_per_client / (2 * preamble.rounds * preamble.shared_parameter_count)

    x_keys = sorted(filter(is_link_key, grid.keys), key=lambda key: not is_budget_key(key))[:1]
    curves = {}
    for line in grid.find_lines(x_keys, cells, is_link_key, bool)[: len(COLORS)]:
        line_settings = {
            key: value for key, value in line.settings.items() if key not in verdict.settings
        }
        covarying = [
            grid.columns[key] for key in grid.find_varying_keys(line.cells) if not is_link_key(key)
        ]
        label = f"with {', '.join(covarying)} in step" if covarying else "federated"
        curves[grid.format_label(line_settings) or label] = line.cells
    vertical_lines = {
        f"enough: {budget.label}": compute_bit_rate(budget.cell)
        for budget in [verdict.smallest_sufficient]
        if budget
    }
    template = Panel(
        "", [], "bits a parameter, mean of both links", True, "auto", vertical_lines=vertical_lines
    )

    panels = []
    for name in grid.collect_key_numbers(cells):
        series = [
            PlotSeries(
                label,
                grid.collect_key_numbers(line).get(name, []),
                [compute_bit_rate(cell.index) for cell in line],
            )
            for label, line in curves.items()
        ]
        for index in verdict.references:
            if level := grid.collect_key_numbers([grid.all_cells[index]]).get(name):
                series.append(_apply_reference_style(grid, index, PlotSeries("", level)))
        panels.append(template._replace(title=name, series=series))
    float32_risk = (
        0
        if verdict.float32 is None
        else grid.all_cells[verdict.float32].get_section(RiskSection).mean.test_risk.value
    )
    if verdict.budgets and verdict.highest_risk is not None and float32_risk:
        limit = 100 * (verdict.highest_risk - float32_risk) / abs(float32_risk)
        changes = [
            budget.relative_risk.apply_increasing(lambda fraction: 100 * fraction)
            for budget in verdict.budgets
        ]
        x = [compute_bit_rate(budget.cell) for budget in verdict.budgets]
        series = [
            PlotSeries("budgets", changes, x, "line" if len(curves) == 1 else "dots"),
            PlotSeries("the tolerance", [limit], (), "reference", GREEN),
        ]
        title = "Test risk above float32's, in %"
        zoomed = template._replace(scale="linear", required_values=[0, limit], max_value=5 * limit)
        panels.insert(1, zoomed._replace(title=title, series=series))
    return panels


def _build_round_panels(
    grid: SweepGrid, verdict: BudgetVerdict, cells: list[CellResult]
) -> list[Panel]:
    def build_curve(cell: CellResult, key: str, axis: str) -> PlotSeries:
        points = [point for point in cell.get_section(RiskSection).curve if point.round]
        label = grid.format_label(
            {k: v for k, v in cell.settings.items() if k not in verdict.settings}
        )
        values = [getattr(point.mean, key) for point in points]
        return PlotSeries(label, values, [getattr(point, axis) for point in points])

    indices = np.linspace(0, len(cells) - 1, min(len(cells), len(COLORS))).astype(int)
    panels = []
    for axis, label in (("round", "round"), ("bits_per_client", CUMULATIVE_BITS_LABEL)):
        for key, title in (("test_risk", "Test risk"), ("gap", "Gap")):
            series = [build_curve(cells[position], key, axis) for position in indices]
            for index in verdict.references if axis == "round" else ():
                series.append(
                    _apply_reference_style(
                        grid, index, build_curve(grid.all_cells[index], key, axis)
                    )
                )
            panels.append(Panel(title, series, label, True, "auto"))
    return panels


def _apply_reference_style(grid: SweepGrid, index: int, series: PlotSeries) -> PlotSeries:
    label, color = _REFERENCE_STYLES[grid.configs[index].preamble.server]
    return series._replace(label=label, style="reference", color=color)


def _tabulate_verdicts(grid: SweepGrid, verdicts: Sequence[BudgetVerdict]) -> ReportTable:
    rows = []
    for verdict in verdicts:
        smallest = verdict.smallest_sufficient
        unclear = any(budget.within is None for budget in verdict.budgets)
        remark = "others are unclear" if smallest and unclear else _VERDICT_LABELS[verdict.verdict]
        numbers = (
            (smallest.label, format_percent_change(smallest.relative_risk))
            if smallest
            else ("", "")
        )
        rows.append([grid.format_label(verdict.settings), *numbers, remark])
    headers = ["with", "smallest budget", "test risk against float32's", ""]
    return ReportTable("The budget that suffices", headers, rows, terminal_rows=200)


def _tabulate_budgets(verdict: BudgetVerdict, settings_suffix: str) -> ReportTable:
    rows = [
        [
            budget.label,
            f"{budget.saving:,.3g}",
            format_percent_change(budget.relative_risk),
            budget.gain_lost and format_percent_change(budget.gain_lost).lstrip("+"),
            _WITHIN_LABELS[budget.within],
        ]
        for budget in verdict.budgets
    ]
    headers = ["budget", "times fewer bits", "test risk against float32's", "gain lost"]
    headers.append(f"within {100 * verdict.tolerance:g}%")
    return ReportTable(
        f"Each budget against float32{settings_suffix}", headers, rows, terminal_rows=0
    )
