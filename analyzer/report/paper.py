"""Export of a document's tables and figures as CSV, LaTeX, PDF, PNG and SVG files."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import matplotlib.figure

from fedgap.analyzer.report import figures
from fedgap.analyzer.report.document import Document, Figure, Panel, ReportTable, TableEntry
from fedgap.analyzer.report.sheets import format_csv
from fedgap.analyzer.stats.estimate import ABSENT, Estimate
from fedgap.protocol.errors import escape_control_characters

_MIN_PANEL_WIDTH = 360  # points, before scaling to the paper's width
_PAPER_FONT_SIZE = 8  # points, after scaling
_UNDATED_METADATA = {"pdf": {"CreationDate": None}, "png": {}, "svg": {"Date": None}}
_STYLE: Any = {"pdf.fonttype": 42, "svg.fonttype": "path", "svg.hashsalt": "fedgap"}
_MATH_SYMBOLS = (
    r"±\pm ≤\le ≥\ge ×\times −- ·\cdot ≈\approx ∞\infty ‖\| √\surd ²^2 ₀_0 <{<} >{>} |{|} α\alpha β\beta "
    r"δ\delta Δ\Delta ε\varepsilon θ\theta Θ\Theta λ\lambda μ\mu ρ\rho σ\sigma χ\chi"
)
_LATEX_ESCAPES = str.maketrans(
    {symbol[0]: f"${symbol[1:]}$" for symbol in _MATH_SYMBOLS.split()}
    | {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"“": "``", "”": "''", "…": r"\dots{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


def render_files(document: Document, width_inches: float) -> Iterator[tuple[str, bytes]]:
    """Yield each file's relative path and content. Each cell of a sweep gets a subdirectory."""
    parts = [
        ("", document),
        *((f"cells/{_make_slug(cell.title)}/", cell) for cell in document.cells),
    ]
    name_counts = Counter[str]()

    def make_unique(name: str) -> str:
        name_counts[name] += 1
        return name if name_counts[name] == 1 else f"{name}-{name_counts[name]}"

    for prefix, part in parts:
        prefix = prefix and make_unique(prefix[:-1]) + "/"
        for table in part.get_blocks(ReportTable):
            if table.rows:
                name = make_unique(
                    f"{prefix}tables/{_make_slug(table.title.partition(', the highest')[0])}"
                )
                yield f"{name}.csv", format_csv_table(table)
                yield f"{name}.tex", format_latex_table(table).encode()
        for figure in part.get_blocks(Figure):
            for panel in filter(figures.has_finite_values, figure.panels):
                suffix = f"-{_make_slug(panel.title)}" * (len(figure.panels) > 1)
                name = make_unique(f"{prefix}figures/{figure.name}{suffix}")
                yield from (
                    (f"{name}.{extension}", content)
                    for extension, content in _render_panel(panel, width_inches)
                )


def format_csv_table(table: ReportTable) -> bytes:
    """Format `table` as CSV. Each estimate takes three full-precision columns: value, low, high."""
    rows = [
        [*row, *[None] * (len(table.headers) - len(row))]
        for row in (*table.rows, table.total)
        if row
    ]
    columns: list[Sequence[object]] = []
    for header, *entries in zip(table.headers, *rows, strict=True):
        if any(isinstance(entry, Estimate) and entry is not ABSENT for entry in entries):
            names = header, f"{header}, low", f"{header}, high"
            columns += zip(names, *map(_split_estimate, entries), strict=True)
        elif any(isinstance(entry, str) and entry for entry in entries):
            columns.append([header, *map(_parse_entry, entries)])
    headers, *body = zip(*columns, strict=True)
    return format_csv([*map(str, headers)], body)


def format_latex_table(table: ReportTable) -> str:
    """Format `table` as a booktabs tabular, with the report's rounding."""
    headers, rows, total = table.format_rows(len(table.rows))

    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(map(_escape_latex, cells)) + r" \\"

    lines = [
        f"% {_escape_latex(table.title)}",
        rf"\begin{{tabular}}{{l{'r' * (len(headers) - 1)}}}",
        r"\toprule",
        format_row(headers),
        r"\midrule",
        *map(format_row, rows),
        *([r"\midrule", format_row(total)] if total else []),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _escape_latex(text: str) -> str:
    escaped = " ".join(escape_control_characters(text).split()).translate(_LATEX_ESCAPES)
    return re.sub(r"(?<![\w.,-])-(?=\d)", "$-$", escaped)


def _split_estimate(entry: TableEntry) -> tuple[object, object, object]:
    if isinstance(entry, Estimate) and entry.is_known:
        return entry.value, entry.low, entry.high
    return _parse_entry(entry), None, None


def _parse_entry(entry: TableEntry) -> object:
    """Return the entry as text, or as a number if it is a formatted negative or grouped one."""
    text = "" if entry is None or entry is ABSENT else str(entry)
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+|-[1-9]\d*", text):
        return int(text.replace(",", ""))
    return (
        float(text.replace(",", ""))
        if re.fullmatch(r"-\d+\.\d+|-?\d{1,3}(,\d{3})+\.\d+", text)
        else text
    )


def _make_slug(title: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", title.lower().replace("'", "")))[:60] or "untitled"


def _render_panel(panel: Panel, width_inches: float) -> list[tuple[str, bytes]]:
    """Render `panel` as in the report, scaled to `width_inches`. Return (extension, content)."""
    font_size, files = figures.STYLE["font.size"], []
    width = max(72 * width_inches * font_size / _PAPER_FONT_SIZE, _MIN_PANEL_WIDTH)
    scale = 72 * width_inches / width
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(figures.STYLE | _STYLE | {"font.size": font_size * scale})
        canvas: Any = matplotlib.figure.Figure()
        axes = canvas.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        canvas.set_size_inches(width_inches, scale * figures.draw_panel(axes, panel, width) / 72)
        for line in canvas.findobj(matplotlib.lines.Line2D):
            line.set(
                linewidth=scale * line.get_linewidth(), markersize=scale * line.get_markersize()
            )
        for collection in axes.collections:
            collection.set_linewidth(
                [scale * linewidth for linewidth in collection.get_linewidth()]
            )
        for extension, metadata in _UNDATED_METADATA.items():
            canvas.savefig(content := io.BytesIO(), format=extension, dpi=300, metadata=metadata)
            files.append((extension, content.getvalue()))
    return files
