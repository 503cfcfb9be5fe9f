"""Power-law fits of risks and gaps against clients, samples and bits.

An exponent is the least-squares slope on log-log axes. Cells have equal weights, so that the
estimand is the same whether or not they follow a power law.
"""

from dataclasses import dataclass

import numpy as np

from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.report.formatting import Settings
from fedgap.analyzer.sections.cell_differences import stack_cell_means
from fedgap.analyzer.stats.estimate import Estimate, make_unknown_estimate
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.analyzer.sweeps.grid import SweepGrid, SweepLine, is_budget_key
from fedgap.analyzer.sweeps.theorems import TheoremBounds, compute_theorem_bounds, get_sizes
from fedgap.protocol.arrays import Doubles
from fedgap.protocol.config.cell import ResolvedConfig

FITTED_QUANTITIES = ("excess_risk_participating", "excess_risk_new_clients", "test_risk", "gap")
_SIZE_KEYS = ("clients", "data.samples")


@dataclass(frozen=True)
class RateFit:
    """The exponents along one line of cells, by field of `RiskRow`."""

    variable: str
    keys: list[str]
    settings: Settings
    cells: list[int]
    points: list[float]  # [cell] the variable, in increasing order
    exponents: dict[str, Estimate]
    last_step: dict[str, Estimate]
    theorems: TheoremBounds | None = None


def fit_rates(grid: SweepGrid) -> list[RateFit]:
    """Fit every line of cells along which only the sizes, or only the bit budgets, vary."""
    fits: dict[tuple[int, ...], RateFit | None] = {}
    for key in grid.keys:
        if key in _SIZE_KEYS:
            lines = grid.find_lines([key], grid.measured_cells, _SIZE_KEYS.__contains__)
        elif is_budget_key(key):
            quantized = [
                cell for cell in grid.measured_cells if _is_quantized(grid.configs[cell.index], key)
            ]
            lines = grid.find_lines([key], quantized, is_budget_key)
        else:
            continue
        for line in lines:
            indices = tuple(cell.index for cell in line.cells)
            if indices not in fits:
                fits[indices] = _fit_line(
                    line, [grid.gaps[index] for index in indices], is_budget_key(key)
                )
    return [fit for fit in fits.values() if fit]


def _fit_line(line: SweepLine, cells: list[GapEstimator], in_bits: bool) -> RateFit | None:
    configs = [gaps.log.cell for gaps in cells]
    variable, points = _get_bits_variable(line, configs) if in_bits else _get_size_variable(configs)
    if not np.ptp(points):
        return None
    order = np.argsort(points, kind="stable")
    points, cells = points[order], [cells[position] for position in order]
    configs = [gaps.log.cell for gaps in cells]
    slope_weights = _compute_slope_weights(points)
    last_step_weights = _compute_slope_weights(points, min_point=np.unique(points)[-2])
    indices = [cell.index for cell in configs]
    statistics = {
        key: values for key in FITTED_QUANTITIES if (values := stack_cell_means(cells, key))
    }
    exponents, last_exponents = (
        {key: _estimate_exponent(values, weights, indices) for key, values in statistics.items()}
        for weights in (slope_weights, last_step_weights)
    )
    bounds = None if in_bits else compute_theorem_bounds(configs, slope_weights)
    return RateFit(
        variable,
        line.keys,
        line.settings,
        indices,
        points.tolist(),
        exponents,
        last_exponents,
        bounds,
    )


def _compute_slope_weights(points: Doubles, min_point: float = 0) -> Doubles:
    """Return [cell] weights whose dot product with log values is the slope from `min_point` up."""
    used = points >= min_point
    centered = np.where(used, np.log(points) - np.log(points[used]).mean(), 0)
    weights: Doubles = centered / (centered @ centered)
    return weights


def _estimate_exponent(values: Statistic, weights: Doubles, indices: list[int]) -> Estimate:
    """Estimate the slope. It is unknown if a value may be 0: omitting that cell would bias it."""
    for position in np.flatnonzero(weights):
        if not values[position].to_estimate().low > 0:
            return make_unknown_estimate(f"it is not clearly above 0 in cell {indices[position]}")
    positive = np.where(weights, values.value, 1)
    return values.apply_delta_method(
        float(weights @ np.log(positive)), weights / positive
    ).to_estimate()


def _get_size_variable(cells: list[ResolvedConfig]) -> tuple[str, Doubles]:
    """Return the name of the size that varies among `cells`, and its [cell] values."""
    clients, samples = get_sizes(cells)
    if not np.ptp(clients):
        return "samples a client", samples
    grow_together = np.ptp(samples) and np.corrcoef(clients, samples)[0, 1] > 0
    return ("samples in all", clients * samples) if grow_together else ("clients", clients)


def _get_bits_variable(line: SweepLine, cells: list[ResolvedConfig]) -> tuple[str, Doubles]:
    """Return a label and [cell] bits per parameter, averaged over clients and the swept links."""
    sections = sorted({key.partition(".")[0] for key in line.keys if is_budget_key(key)})
    points = [
        np.mean([getattr(cell.preamble, section).lengths for section in sections])
        / cell.preamble.shared_parameter_count
        for cell in cells
    ]
    prefix = f"{sections[0]} " if len(sections) == 1 else ""
    return f"{prefix}bits a parameter", np.array(points)


def _is_quantized(cell: ResolvedConfig, key: str) -> bool:
    """Return whether the link of `key` is lossy. A lossless one is not on the power law."""
    link = getattr(cell.preamble, key.partition(".")[0])
    return link is not None and not link.is_lossless(cell.preamble.dimension)
