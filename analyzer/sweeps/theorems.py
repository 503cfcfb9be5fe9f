"""The exponents of the upper bounds in Theorems 7 and 8 of Chakraborty and Bartlett.

For m clients of n points and r = 2β / (s + 2β), up to constants and logarithms, the excess risk is
at most (mn)^-r on participating clients and m^-r (Δ + n^-r) on new ones.
"""

from typing import NamedTuple

import numpy as np

from fedgap.analyzer.stats.estimate import Estimate, make_exact_estimate, make_unknown_estimate
from fedgap.protocol.arrays import Doubles
from fedgap.protocol.config.cell import ResolvedConfig

# From each key of [analysis] to the key of the same constant in a source's details.
_DETAIL_KEYS = {"smoothness": "smoothness", "dimension": "intrinsic_dimension", "delta": "delta"}


class TheoremBounds(NamedTuple):
    """The bounds' constants and exponents, and the n past which more samples stop helping."""

    smoothness: float | None
    dimension: float | None
    delta: float | None
    excess_risk_participating: Estimate
    excess_risk_new_clients: Estimate
    enough_samples: Estimate


def get_sizes(cells: list[ResolvedConfig]) -> tuple[Doubles, Doubles]:
    """Return [cell] the number of clients m, and their mean number of samples n."""
    clients = np.array([cell.preamble.clients for cell in cells], np.float64)
    return clients, np.array([np.mean(cell.preamble.samples) for cell in cells])


def compute_theorem_bounds(cells: list[ResolvedConfig], slope_weights: Doubles) -> TheoremBounds:
    """Compute the bounds' exponents with the same cells and weights as the measured ones."""
    constants = {key: _resolve_constant(cells, key) for key in _DETAIL_KEYS}
    smoothness, dimension, delta = constants.values()
    for reason in filter(None, map(_find_unmet_condition, cells)):
        return TheoremBounds(smoothness, dimension, delta, *[make_unknown_estimate(reason)] * 3)
    if smoothness is None or dimension is None:
        return TheoremBounds(
            smoothness, dimension, delta, *[_report_missing_constants(constants)] * 3
        )

    rate = 2 * smoothness / (dimension + 2 * smoothness)
    clients, samples = get_sizes(cells)
    participating = make_exact_estimate(-rate * float(slope_weights @ np.log(clients * samples)))
    if delta is None:
        new_clients = saturation_size = _report_missing_constants(constants)
    else:
        new_clients = make_exact_estimate(
            float(slope_weights @ np.log(clients**-rate * (delta + samples**-rate)))
        )
        saturation_size = _compute_saturation_size(delta, rate)
    return TheoremBounds(smoothness, dimension, delta, participating, new_clients, saturation_size)


def _find_unmet_condition(cell: ResolvedConfig) -> str | None:
    if cell.description.loss != "squared":
        return "the theorems are about squared loss"
    if cell.has_row_groups:
        return "the theorems are about independent points, and these come in groups"
    if np.ptp(cell.preamble.samples) > 1:
        return "the theorems are about clients of one size"
    return None


def _compute_saturation_size(delta: float, rate: float) -> Estimate:
    """Return n = Δ^(-1/r), past which more samples cannot halve the bound of Theorem 8."""
    if delta == 0:
        return make_unknown_estimate(
            "with Δ = 0 the clients are alike, and more samples always lower the bound"
        )
    with np.errstate(over="ignore"):
        return make_exact_estimate(np.float64(delta) ** (-1 / rate))


def _resolve_constant(cells: list[ResolvedConfig], key: str) -> float | None:
    """Return `analysis.key`, or else the source's value if all `cells` agree on it."""
    configured: float | None = getattr(cells[0].study.analysis, key)
    source_values = {cell.population.details.get(_DETAIL_KEYS[key]) for cell in cells}
    return configured if configured is not None or len(source_values) > 1 else source_values.pop()


def _report_missing_constants(constants: dict[str, float | None]) -> Estimate:
    keys = " and ".join(f"analysis.{key}" for key, value in constants.items() if value is None)
    return make_unknown_estimate(f"set {keys}, for which the source gives no single value")
