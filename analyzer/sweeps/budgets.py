"""The smallest two-way bit budget that matches float32 within a tolerance.

Its test risk must be within the tolerance of float32's, and it must lose at most that fraction of
float32's gain over a constant predictor. The first test alone is uninformative for a weak signal,
and the second for a strong one.
"""

from typing import NamedTuple

from fedgap.analyzer.report.formatting import Settings, format_percent_change
from fedgap.analyzer.sections.base import CellResult
from fedgap.analyzer.stats.estimate import Estimate
from fedgap.analyzer.stats.statistic import MEAN_INDEX
from fedgap.analyzer.sweeps.grid import SweepGrid, SweepLine, is_link_key
from fedgap.analyzer.sweeps.paired import estimate_gain_lost, estimate_relative_risk, get_naive_risk
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.preamble import Preamble

_MORE_DATA_HINT = "Raise replicates.datasets, or on a table add rows, to tell."


class BudgetComparison(NamedTuple):
    """One cell compared with the float32 cell."""

    cell: int
    label: str
    saving: float  # float32's bits divided by this cell's
    relative_risk: Estimate
    gain_lost: Estimate | None
    within: bool | None  # None if the intervals are inconclusive


class BudgetVerdict(NamedTuple):
    """The verdict on cells that differ only in their links. Cells are given by index."""

    settings: Settings
    tolerance: float
    cells: list[int]
    references: list[int]
    float32: int | None
    verdict: str = ""
    answer: str = ""
    budgets: tuple[BudgetComparison, ...] = ()  # in increasing order of bits
    smallest: int | None = None
    highest_risk: float | None = None  # the largest test risk within the tolerance

    @property
    def smallest_sufficient(self) -> BudgetComparison | None:
        """The smallest budget within the tolerance, if any."""
        return next((budget for budget in self.budgets if budget.within), None)


def evaluate_budgets(grid: SweepGrid) -> list[BudgetVerdict]:
    """Return a verdict for each group of cells that differ only in their links."""
    federated = [cell for cell in grid.cells if cell.index not in grid.ignored_keys]
    verdicts = []
    for line in grid.find_lines(
        [key for key in grid.keys if is_link_key(key)], federated, is_link_key, bool
    ):
        configs = [grid.configs[cell.index] for cell in line.cells if cell.index in grid.configs]
        if configs and all(
            cell.preamble.uplink and not cell.preamble.layout.choices for cell in configs
        ):
            verdicts.append(_evaluate_line(grid, line, configs))
    return verdicts


def _evaluate_line(
    grid: SweepGrid, line: SweepLine, configs: list[ResolvedConfig]
) -> BudgetVerdict:
    tolerance, gaps = configs[0].study.analysis.tolerance, grid.gaps
    float32_configs = [cell for cell in configs if _is_float32(cell.preamble)]
    baseline = next((cell for cell in float32_configs if cell.index in gaps), None)
    references = [
        cell.index
        for cell in grid.measured_cells
        if cell.index in grid.ignored_keys and _is_reference_for(cell, line)
    ]
    indices = [cell.index for cell in line.cells]
    result = BudgetVerdict(
        line.settings, tolerance, indices, references, baseline.index if baseline else None
    )
    if baseline is None:
        return result._replace(
            verdict="no-float32", answer=_explain_missing_float32(configs[0], float32_configs)
        )
    baseline_gaps = gaps[baseline.index]
    naive_label, naive = get_naive_risk(baseline_gaps)
    risk, tolerance_label = (
        float(baseline_gaps.test.value[MEAN_INDEX]),
        f"{100 * tolerance:g}% of float32's",
    )
    scale = abs(risk)
    if naive is not None:
        gain = (naive - baseline_gaps.test)[MEAN_INDEX].to_estimate()
        if not gain.low > 0:
            text = (
                f"Even at float32 the model is not clearly better than {naive_label} (test risk "
                f"{risk:.3g} against {naive.value[MEAN_INDEX]:.3g}), so the sweep cannot say how "
                "many bits it needs."
            )
            return result._replace(verdict="no-gain", answer=text)
        scale = min(scale, gain.value)
        tolerance_label += f" (keeping {100 * (1 - tolerance):g}% of its gain over {naive_label})"

    lossy_configs, budgets = (
        [cell for cell in configs if cell not in float32_configs and cell.index in gaps],
        [],
    )
    for cell in sorted(lossy_configs, key=lambda cell: _count_two_way_bits(cell.preamble)):
        change = estimate_relative_risk(gaps[cell.index], baseline_gaps)
        loss = None if naive is None else estimate_gain_lost(gaps[cell.index], baseline_gaps, naive)
        label = grid.format_label({key: cell.settings[key] for key in line.keys})
        saving = _count_two_way_bits(baseline.preamble) / _count_two_way_bits(cell.preamble)
        is_within = is_within_tolerance([change, loss or change], tolerance)
        budgets.append(BudgetComparison(cell.index, label, saving, change, loss, is_within))
    verdict, text = _choose_verdict(
        budgets, tolerance_label, any(cell.reason for cell in line.cells)
    )
    return result._replace(
        verdict=verdict,
        answer=text,
        budgets=tuple(budgets),
        smallest=next((budget.cell for budget in budgets if budget.within), None),
        highest_risk=risk + tolerance * scale,
    )


def is_within_tolerance(changes: list[Estimate], tolerance: float) -> bool | None:
    """Return whether all `changes` are at most `tolerance`, or None if that is inconclusive."""
    if any(change.low > tolerance for change in changes):
        return False
    return all(change.high <= tolerance for change in changes) or None


def _choose_verdict(
    budgets: list[BudgetComparison], tolerance_label: str, has_failed_cells: bool
) -> tuple[str, str]:
    """Return the verdict's key and sentence. `budgets` are the lossy ones, in increasing order."""
    within = [budget for budget in budgets if budget.within]
    unclear = [budget for budget in budgets if budget.within is None]
    if not budgets:
        return "none-within", "No budget below float32 has results to compare with it."
    if len(within) == len(budgets) and not has_failed_cells:
        return "bits-do-not-matter", (
            f"Bits do not matter here: the test risk is within {tolerance_label} at every budget tried, "
            f"even at {_format_budget(within[0])}."
        )
    if within:
        index = budgets.index(within[0])
        text = (
            f"The smallest budget whose test risk is within {tolerance_label} is "
            f"{_format_budget(within[0])}."
        )
        if smaller := [budget for budget in budgets[:index] if budget in unclear]:
            text += (
                f" The intervals cannot rule out {_format_budget(smaller[0])}. {_MORE_DATA_HINT}"
            )
        if larger := [budget for budget in budgets[index:] if budget.within is False]:
            text += f" Yet a larger one is not: {_format_budget(larger[-1])}."
        return "smallest", text
    if unclear:
        return "cannot-tell", (
            f"The intervals cannot tell whether any budget keeps the test risk within {tolerance_label}. "
            f"The smallest that might is {_format_budget(unclear[0])}. {_MORE_DATA_HINT}"
        )
    return "none-within", (
        f"No budget tried keeps the test risk within {tolerance_label}, not even "
        f"{_format_budget(budgets[-1])}."
    )


def _format_budget(budget: BudgetComparison) -> str:
    saving, loss = budget.saving, budget.gain_lost
    gain_suffix = f", gain lost {format_percent_change(loss).lstrip('+')}" if loss else ""
    return (
        f"{budget.label} ({saving:,.{1 if saving < 10 else 0}f} times fewer bits both ways, "
        f"test risk {format_percent_change(budget.relative_risk)}{gain_suffix})"
    )


def _explain_missing_float32(cell: ResolvedConfig, float32_configs: list[ResolvedConfig]) -> str:
    if float32_configs:
        return f"Cell {float32_configs[0].index}, at float32, has no results to compare the budgets with."
    bits = 32 * cell.preamble.dimension // cell.preamble.shared_parameter_count
    return (
        "The sweep has no float32 cell to compare the budgets with. Add one in which both links "
        f"have {bits} bits a parameter and the codec auto, which is lossless."
    )


def _is_reference_for(cell: CellResult, line: SweepLine) -> bool:
    """Return whether `cell` has the fixed settings of `line`, ignoring those of [server]."""
    return all(
        cell.settings[key] == value
        for key, value in line.settings.items()
        if not key.startswith("server.")
    )


def _is_float32(preamble: Preamble) -> bool:
    links = preamble.uplink, preamble.downlink
    return all(link and link.is_lossless(preamble.dimension) for link in links)


def _count_two_way_bits(preamble: Preamble) -> float:
    """Return the total uplink and downlink bits of one federation."""
    return preamble.compute_expected_traffic()[1]
