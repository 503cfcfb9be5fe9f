"""SVG rendering with matplotlib. Panels are rendered separately, so a narrow page can stack them.

Sizes are in points. Every run renders figures, so this module uses no layout engine, reuses one
`Axes`, and draws tick labels as plain text. Together that cuts the time to a third.
"""

import io
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from itertools import accumulate, cycle
from typing import Any, NamedTuple, Self

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from rich.cells import cell_len

from fedgap.analyzer.report.document import (
    COLORS,
    GRAY,
    MAX_LABELED_ROWS,
    TEXT_COLOR,
    Figure,
    Panel,
    PlotSeries,
)
from fedgap.analyzer.stats.estimate import Estimate
from fedgap.protocol.arrays import Doubles
from fedgap.protocol.errors import escape_control_characters

_WIDTH, _PLOT_HEIGHT, _ROW_HEIGHT, _LINE_HEIGHT, _CHARACTER_WIDTH = 400, 176, 20, 16, 6.8
_MAX_POINTS = 250  # per series; longer ones are subsampled evenly
_MAX_MARKERS = 24  # per line; above this, intervals are drawn as a band
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.color": TEXT_COLOR,
    "font.size": 11,
    "axes.titley": 1,
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.borderaxespad": 0,
    "legend.labelspacing": 0.35,
}


class RenderedFigure(NamedTuple):
    """A figure as SVG: one string for each panel, and one file with all panels."""

    panels: list[str]
    file: bytes


class _Axis(NamedTuple):
    low: float
    high: float
    is_log: bool

    @classmethod
    def from_values(cls, values: Doubles, is_log: bool, margin: float = 0.06) -> Self:
        """Return an axis that spans `values`, padded by `margin` times their range at each end."""
        is_log = is_log and float(values.min()) > 0
        positions = np.log(values) if is_log else values
        low, high = positions.min(), positions.max()
        padding = margin * (high - low) if high - low > 1e-9 * abs(high) else 0.1 * abs(high) or 1
        limits = np.array([low - padding, high + padding])
        low, high = np.exp(limits) if is_log else limits
        return cls(low, high, bool(is_log))

    @property
    def scale(self) -> str:
        return "log" if self.is_log else "linear"

    def compute_ticks(self, max_count: int, points: Sequence[float] = ()) -> list[float]:
        """Return `points` if their labels fit, and otherwise about `max_count` round numbers."""
        rounded = [float(f"{point:.3g}") for point in points]
        positions = (np.log10 if self.is_log else np.array)([self.low, *rounded, self.high])
        if rounded and (np.diff(positions[1:-1]) > np.ptp(positions) / 9).all():
            return rounded
        is_integer = bool(points) and all(point == int(point) for point in points)
        locator: ticker.Locator = ticker.MaxNLocator(
            max_count, steps=[1, 2, 5, 10], integer=is_integer
        )
        if self.is_log and (decades := np.ptp(positions)) > 0.8:
            digits = (1, 2, 5) if decades < 2 else (1, 3) if decades < 3 else (1,)
            locator = ticker.LogLocator(subs=digits, numticks=max_count + 2)
        return [t for t in locator.tick_values(self.low, self.high) if self.low <= t <= self.high]


def render_figures(figures: Iterable[Figure]) -> dict[str, RenderedFigure]:
    """Render `figures` by name. Panels without finite values are omitted, as are empty figures."""
    drawings = {}
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the viewer's fonts render the text
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)
        axes = matplotlib.figure.Figure(dpi=72, frameon=False).add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        for figure in figures:
            visible_panels = filter(has_finite_values, figure.panels)
            if panels := [
                _render_svg(axes, panel, f"{figure.name}{index}")
                for index, panel in enumerate(visible_panels)
            ]:
                drawings[figure.name] = RenderedFigure(
                    [svg for svg, _ in panels], _combine_panels(panels)
                )
    return drawings


def has_finite_values(panel: Panel) -> bool:
    """Return whether `panel` has any value to draw."""
    return len(_collect_finite_points(panel.series)) > 0


def _combine_panels(panels: Sequence[tuple[str, float]]) -> bytes:
    """Combine (SVG, height) pairs into one SVG file with two columns."""
    heights = (
        max(height for _, height in panels[index : index + 2]) for index in range(0, len(panels), 2)
    )
    tops, width = [0, *accumulate(heights)], _WIDTH * min(len(panels), 2)
    body = "".join(
        svg.replace("<svg", f'<svg x="{index % 2 * _WIDTH}" y="{tops[index // 2]}"', 1)
        for index, (svg, _) in enumerate(panels)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{tops[-1]}" viewBox='
        f'"0 0 {width} {tops[-1]}"><rect width="100%" height="100%" fill="#fff"/>{body}</svg>'
    ).encode()


def _render_svg(axes: Axes, panel: Panel, id_salt: str) -> tuple[str, float]:
    """Return the panel's SVG and its height. `id_salt` makes its IDs unique within the page."""
    height = draw_panel(axes, panel, _WIDTH)
    canvas: Any = axes.figure
    text, matplotlib.rcParams["svg.hashsalt"] = io.StringIO(), id_salt
    canvas.savefig(text, format="svg", metadata={"Date": None})
    # Its style sheet would apply to the entire page, and its numbered IDs are not unique.
    removed_pattern = (
        r'(?s)^.*?(?=<svg)|<(style|metadata).*?</\1>| id="\w+_\d+"|(?<=\d)pt(?=" (height|view))'
    )
    return re.sub(removed_pattern, "", text.getvalue()), height


def draw_panel(axes: Axes, panel: Panel, width: float) -> float:
    """Clear the figure of `axes`, draw `panel` on it, and return the height in points."""
    if len(panel.names) > MAX_LABELED_ROWS:
        ranks = range(1, len(panel.names) + 1)
        panel = panel._replace(
            series=[series._replace(x=ranks) for series in panel.series], names=()
        )
    panel = panel._replace(names=[_truncate_label(name, 22) for name in panel.names])
    canvas: Any = axes.figure
    for artist in (*axes.lines, *axes.collections, *axes.patches, *axes.texts, *canvas.legends):
        artist.remove()
    title = [_truncate_label(line, 42) for line in panel.title.split("\n")]
    title[0] += " (log scale)" * _plot_axes(axes, panel)

    labels = [str(artist.get_label()) for artist in (*axes.lines, *axes.patches)]
    labels = [label for label in labels if label and label[0] != "_"]
    columns = 2 if max(map(cell_len, labels), default=0) < 23 + (width - _WIDTH) / 13 else 1
    legend_height = _LINE_HEIGHT * math.ceil(len(labels) / columns) + 6
    left = 14 + _CHARACTER_WIDTH * max(map(cell_len, panel.names)) if panel.names else 56
    plot_height = _ROW_HEIGHT * max(len(panel.names), 3) if panel.names else _PLOT_HEIGHT
    bottom = legend_height + (8 if panel.scale == "none" else 24 if panel.names else 42)
    height = bottom + plot_height + 12 + _LINE_HEIGHT * len(title)
    canvas.set_size_inches(width / 72, height / 72)
    axes.set_position(
        (left / width, bottom / height, 1 - (left + 22) / width, plot_height / height)
    )
    title_style = {"transform": canvas.transFigure, "va": "top", "weight": "bold"}
    axes.text(0.02, 1 - 4 / height, "\n".join(title), title_style)
    if labels:
        canvas.legend(
            loc="upper left", bbox_to_anchor=(0.02, legend_height / height), ncols=columns
        )
    return height


def _plot_axes(axes: Axes, panel: Panel) -> bool:
    """Draw the series and the axes. Return whether the value axis is logarithmic."""
    (low, high, is_log), rows = _compute_value_axis(panel), range(len(panel.names))
    for index, (series, color) in enumerate(zip(panel.series, cycle(COLORS))):
        values = _collect_finite_points([series])[:, 0]
        if not len(values):
            continue
        if not ((low <= values) & (values <= high)).any():
            series = series._replace(label=f"{series.label}: {values[-1]:.3g}, off the scale")
        if rows:
            shift = 0.28 * (index - (len(panel.series) - 1) / 2)
            series = series._replace(x=[row + shift for row in rows])
        _plot_series(axes, series._replace(color=series.color or color), is_horizontal=bool(rows))
    for label, x in panel.vertical_lines.items():
        axes.axvline(
            x, color=TEXT_COLOR, linewidth=1, linestyle=":", label=_truncate_label(label, 56)
        )

    points = sorted({x for series in panel.series for x in series.x})
    bars = any(series.style == "bars" for series in panel.series)
    x_axis, y_axis = _Axis(low, high, is_log), _Axis(len(rows) - 0.5, -0.5, False)
    if not rows:
        x_axis, y_axis = (
            _Axis.from_values(
                np.array(points or [1.0]), panel.log_x, 0.06 + bars / max(len(points), 2)
            ),
            x_axis,
        )
    axes.set(xscale=x_axis.scale, yscale=y_axis.scale, xlim=x_axis[:2], ylim=y_axis[:2])
    axes.set_aspect("equal" if panel.scale == "none" else "auto")
    if panel.scale == "none":
        return False
    x_ticks = x_axis.compute_ticks(4 if rows else 5, points)
    y_ticks = [] if rows else y_axis.compute_ticks(5)
    lines = [[(x, y) for y in y_axis[:2]] for x in x_ticks] + [
        [(x, y) for x in x_axis[:2]] for y in y_ticks
    ]
    axes.add_collection(LineCollection(lines, color="#e0e4ea", linewidth=0.8, zorder=1), False)
    stripes = [[(x, row) for x in x_axis[:2]] for row in rows[::2]]
    width = _ROW_HEIGHT * max(3 / max(len(rows), 1), 1)
    axes.add_collection(LineCollection(stripes, color="#f3f5f8", linewidth=width, zorder=0), False)
    if 0 in panel.required_values and not is_log:
        (axes.axvline if rows else axes.axhline)(0, color=GRAY, linewidth=0.8, zorder=1)
    label_style = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "center"}
    for y, name in [*enumerate(panel.names), *((y, _format_tick(y)) for y in y_ticks)]:
        axes.text(-0.02, y, name, label_style)
    for x in x_ticks:
        axes.text(
            x, -0.02, _format_tick(x), transform=axes.get_xaxis_transform(), ha="center", va="top"
        )
    if not rows:
        label = panel.x_label + " (log scale)" * x_axis.is_log
        axes.text(0.45, -0.19, label, transform=axes.transAxes, ha="center", color=GRAY)
    return is_log


def _plot_series(axes: Axes, series: PlotSeries, is_horizontal: bool) -> None:
    def plot_line(x: Doubles, y: Doubles, **style: Any) -> None:
        points = (y, x) if is_horizontal else (x, y)
        axes.plot(*points, color=series.color, scalex=False, scaley=False, **style)

    style, label, numbers = series.style, _truncate_label(series.label, 56), _to_array(series)
    label = f" {label}" if label.startswith("_") else label  # or matplotlib would hide it
    if not len(series.x):
        axes.axhline(numbers[0, 0], color=series.color, linestyle="--", label=label)
        return
    order = np.arange(len(numbers)) if style == "outline" else np.argsort(series.x, kind="stable")
    order = order[np.linspace(0, len(order) - 1, min(len(order), _MAX_POINTS)).round().astype(int)]
    x, (y, low, high) = np.array(series.x)[order], numbers[order].T
    has_markers = len(x) <= _MAX_MARKERS or is_horizontal
    if style in ("dots", "bars") or (style == "line" and has_markers):
        limits = np.column_stack([low, high, np.full_like(low, np.nan)])
        plot_line(np.repeat(x, 3), limits.ravel(), alpha=1 if has_markers else 0.3, gid="intervals")
    elif (low < high).any():
        step: Any = "mid" if style == "steps" else None
        axes.fill_between(x, low, high, color=series.color, alpha=0.12, linewidth=0, step=step)
    if style == "bars":
        width = 0.8 * np.diff(x).min(initial=np.ptp(x) or 1)
        bars = axes.barh if is_horizontal else axes.bar
        bars(x, y, width, color=series.color, alpha=0.5)[0].set_label(label)
        return
    plot_line(
        x,
        y,
        label=label,
        gid="values",
        linestyle={"dots": "", "reference": "--"}.get(style, "-"),
        drawstyle="steps-mid" if style == "steps" else "default",
        marker="o" if style == "dots" or (style == "line" and has_markers) else "",
        markersize=4.5 if has_markers else 2.5,
    )


def _to_array(series: PlotSeries) -> Doubles:
    """Return a [point, 3] array of each value and the bounds of its interval."""
    rows = [
        (v.value, v.low, v.high) if isinstance(v, Estimate) else (v,) * 3 for v in series.values
    ]
    return np.array(rows, np.float64).reshape(-1, 3)


def _collect_finite_points(series: Iterable[PlotSeries]) -> Doubles:
    numbers = np.vstack([np.empty((0, 3)), *map(_to_array, series)])
    return numbers.compress(np.isfinite(numbers[:, 0]), axis=0)


def _compute_value_axis(panel: Panel) -> _Axis:
    """Return the value axis. It includes reference series only if they are near the others."""
    points = _collect_finite_points(
        series for series in panel.series if series.style != "reference"
    )
    points = points if len(points) else _collect_finite_points(panel.series)
    upper_limit = panel.max_value or np.inf
    min_value, max_value = float(points[:, 0].min()), float(points[:, 0].max())
    is_log = min_value > 0 and (
        panel.scale == "log" or (panel.scale == "auto" and max_value > 4 * min_value)
    )
    included = (
        points[points > 0]
        if is_log
        else np.minimum(np.append(points, panel.required_values), upper_limit)
    )
    nearby_range = _Axis.from_values(included, is_log, margin=0.25)
    all_values = _collect_finite_points(panel.series)[:, 0]
    return _Axis.from_values(
        np.append(
            included,
            all_values[
                (nearby_range.low <= all_values)
                & (all_values <= min(nearby_range.high, upper_limit))
            ],
        ),
        is_log,
    )


def _format_tick(value: float) -> str:
    """Format a tick label, such as 0.25, 1,500, 20k, 3M or 1e-5."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return f"{value / size:.4g}{suffix}".replace("-", "−")
    return f"{value + 0:,.5g}".replace("e-0", "e-").replace("e+", "e").replace("-", "−")


def _truncate_label(text: str, max_length: int) -> str:
    """Escape control characters, which XML forbids, and elide the middle of a long `text`."""
    text = " ".join(escape_control_characters(text).split())
    return (
        text
        if len(text) <= max_length
        else f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"
    )
