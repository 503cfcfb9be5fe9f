"""The Pythagorean identities of Bermudez et al., Figures 3 and 4, drawn to scale.

Two right triangles share a side. Where G/λ (or G/α) is positive, it is the hypotenuse of both.
Where it is negative, -G/λ and the shared side are the legs of the upper one. Points are complex.
"""

import math
from collections.abc import Iterable

from fedgap.analyzer.report.document import (
    BLUE,
    GRAY,
    GREEN,
    ORANGE,
    PINK,
    TEXT_COLOR,
    Panel,
    PlotSeries,
)
from fedgap.analyzer.sections.information.estimates import TriangleEstimates


def build_triangle_panel(
    title: str, squares: TriangleEstimates, symbol: str, conditional_name: str, marginal_name: str
) -> Panel:
    """Draw both triangles from their squared sides. `symbol` is λ or α."""
    end = math.sqrt(squares.hypotenuse.value)

    def locate_apex(left_square: float, right_square: float) -> complex:
        x = (left_square - right_square + end**2) / (2 * end) if end else 0
        return complex(x, math.sqrt(max(left_square - x**2, 0)))

    upper = locate_apex(squares.own.value, abs(squares.scaled_gap.value))
    lower = locate_apex(squares.to_marginal.value, squares.marginal_to_gibbs.value).conjugate()
    right: tuple[complex, complex, complex] = (
        (upper, 0, end) if squares.scaled_gap.value >= 0 else (end, 0, upper)
    )
    size = max(abs(upper), end) / 30
    sides = [
        _build_outline(f"gap / {symbol}: {squares.scaled_gap}", (upper, end), GREEN),
        _build_outline(f"{conditional_name} → own Gibbs: {squares.own}", (0, upper), ORANGE),
        _build_outline(
            f"{conditional_name} → {marginal_name}: {squares.to_marginal}", (0, lower), BLUE
        ),
        _build_outline(
            f"{marginal_name} → Gibbs measures: {squares.marginal_to_gibbs}", (lower, end), PINK
        ),
        _build_outline(f"the sum of either pair: {squares.hypotenuse}", (0, end), TEXT_COLOR),
    ]
    angles = (
        _build_right_angle_marker(*right, size),
        _build_right_angle_marker(lower, 0, end, size),
    )
    return Panel(
        title,
        sides + [_build_outline("", marker, GRAY) for marker in angles if marker],
        scale="none",
    )


def _build_outline(label: str, points: Iterable[complex], color: str) -> PlotSeries:
    x, y = zip(*((point.real, point.imag) for point in points), strict=True)
    return PlotSeries(label, y, x, "outline", color)


def _build_right_angle_marker(
    corner: complex, first_vertex: complex, second_vertex: complex, size: float
) -> list[complex]:
    """Return the outline of a square of side `size` in `corner`, or [] if a leg is too short."""
    legs = first_vertex - corner, second_vertex - corner
    if min(map(abs, legs)) <= 1.5 * size:
        return []
    first, second = (size * leg / abs(leg) for leg in legs)
    return [corner + first, corner + first + second, corner + second]
