"""Report blocks for a sweep's fitted exponents and those of the theoretical bounds."""

from collections.abc import Iterator, Sequence

from fedgap.analyzer.report.document import (
    COLORS,
    DocumentBlock,
    Explanation,
    Figure,
    Heading,
    OmissionReason,
    Panel,
    PlotSeries,
    ReportTable,
    Summary,
    TableEntry,
)
from fedgap.analyzer.report.formatting import get_endpoints
from fedgap.analyzer.sections.risks import RiskSection
from fedgap.analyzer.sections.rows import get_field_title
from fedgap.analyzer.sweeps.grid import SweepGrid
from fedgap.analyzer.sweeps.rates import FITTED_QUANTITIES, RateFit

_MAX_FACETS = 4
_FIGURE_QUANTITIES = {"excess-risk": FITTED_QUANTITIES[:2], "risk-and-gap": FITTED_QUANTITIES[2:]}
_THEOREM_NUMBERS = dict(zip(FITTED_QUANTITIES[:2], (7, 8), strict=True))
_CAVEAT = (
    "Theorems 7 and 8 of Chakraborty and Bartlett (A Statistical Analysis of Deep Federated Learning "
    "for Intrinsically Low-dimensional Data) are upper bounds, up to constants and logarithms, for "
    "the best fit to the pooled data in a network that grows with the data. Their exponents are no "
    "predictions: over a finite range, a measured rate can be faster or slower."
)


def describe_rates(grid: SweepGrid, rates: Sequence[RateFit]) -> Iterator[DocumentBlock]:
    """Yield figures and a table for each variable, and remarks on the bounds."""
    yield Heading("Rates")
    yield Explanation(
        "An exponent is the slope of the best line on logarithmic axes. Its interval covers the "
        "noise of the replicates; where the last step's slope differs, the curve is no power law."
    )
    for variable in dict.fromkeys(fit.variable for fit in rates):
        fits = [fit for fit in rates if fit.variable == variable]
        if fits[0].theorems:  # a fit in bits has none
            yield from _describe_doubling(grid, fits)
        yield from (_build_figure(grid, fits, *pair) for pair in _FIGURE_QUANTITIES.items())
        yield _build_table(grid, fits)
    yield from dict.fromkeys(remark for fit in rates for remark in _describe_remarks(fit))
    if any(fit.theorems and fit.theorems.excess_risk_participating.is_known for fit in rates):
        yield _CAVEAT


def _describe_doubling(grid: SweepGrid, fits: list[RateFit]) -> Iterator[Summary]:
    """Yield the factor by which doubling the clients or samples changes the risk."""
    has_excess_risk = all("excess_risk_new_clients" in fit.exponents for fit in fits)
    quantity = "excess_risk_new_clients" if has_excess_risk else "test_risk"
    known = [fit for fit in fits if fit.exponents[quantity].is_known]
    known.sort(key=lambda fit: fit.exponents[quantity].value)
    factors = [
        str(fit.exponents[quantity].apply_increasing(lambda exponent: 2**exponent))
        + f" ({grid.format_label(fit.settings)})" * bool(fit.settings)
        for fit in get_endpoints(known)
    ]
    if factors:
        quantity_label = "a new client's excess risk" if has_excess_risk else "the test risk"
        span = f"between {' and '.join(factors)}" if factors[1:] else factors[0]
        yield Summary(
            f"Over the range tried, doubling the {fits[0].variable} multiplies {quantity_label} by {span}."
        )


def _build_figure(
    grid: SweepGrid, fits: list[RateFit], name: str, quantities: Sequence[str]
) -> Figure:
    """Plot `fits`. With several fixed keys, the first selects the facet and the rest the color."""
    variable, others = fits[0].variable, [key for key in grid.columns if key in fits[0].settings]
    facet_keys = others[:1] if len(others) > 1 else []
    facets: dict[str, dict[str, RateFit]] = {}
    for fit in fits:
        row = {key: value for key, value in fit.settings.items() if key in facet_keys}
        rest = {key: value for key, value in fit.settings.items() if key not in facet_keys}
        facets.setdefault(grid.format_label(row), {})[grid.format_label(rest)] = fit
    panels = []
    for row_label, facet in list(facets.items())[:_MAX_FACETS]:
        for key in quantities:
            series = []
            for label, fit in list(facet.items())[: len(COLORS)]:
                values = [
                    getattr(grid.all_cells[k].get_section(RiskSection).mean, key) for k in fit.cells
                ]
                series.append(PlotSeries(label, values, fit.points))
            heading = get_field_title(key).capitalize() + f"\n{row_label}" * bool(row_label)
            panels.append(Panel(heading, series, variable, True, "log"))
    caption = f"Means over clients against the {variable}."
    if (plotted_count := sum(len(panel.series) for panel in panels) // len(quantities)) < len(fits):
        caption += (
            f" These are {plotted_count} of the {len(fits):,} lines of cells; the table has all."
        )
    return Figure(f"{name}-by-{variable.replace(' ', '-')}", caption, panels)


def _build_table(grid: SweepGrid, fits: list[RateFit]) -> ReportTable:
    rows: list[list[TableEntry]] = []
    for fit in fits:
        for index, (key, exponent) in enumerate(fit.exponents.items()):
            cells = "" if index else grid.format_label(fit.settings) or "all"
            rows.append([cells, get_field_title(key), exponent, fit.last_step[key]])
            if (bound := getattr(fit.theorems, key, None)) and bound.is_known:
                rows[-1].append(f"{bound.value:.3f} (Theorem {_THEOREM_NUMBERS[key]})")
    headers = ["cells", "of", "whole range", "last step", "upper bound's"]
    return ReportTable(f"Exponents in {fits[0].variable}", headers, rows, terminal_rows=48)


def _describe_remarks(fit: RateFit) -> Iterator[str]:
    for key, exponent in fit.exponents.items():
        if not exponent.is_known:
            yield OmissionReason(
                f"No exponent of the {get_field_title(key)} in {fit.variable}: {exponent.reason}."
            )
    if not (theorems := fit.theorems):
        return
    if reason := theorems.excess_risk_new_clients.reason:
        yield OmissionReason(
            f"The exponents of Chakraborty and Bartlett's bounds are not all known: {reason}."
        )
    elif reason := theorems.enough_samples.reason:
        yield f"More samples a client never stop helping in Theorem 8: {reason}."
    else:
        yield (
            f"Clients differ by Δ = {theorems.delta:.3g}, on a scale from 0 to 1. So in Theorem 8, "
            "more samples a client stop helping new clients at about "
            f"n = {theorems.enough_samples.value:.3g}: past that, only more clients can halve its "
            "bound."
        )
