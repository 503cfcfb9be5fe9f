"""report.html: one self-contained file, with no scripts and no network requests."""

import base64
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import jinja2

from fedgap.analyzer.report import document as blocks
from fedgap.analyzer.report.document import (
    Document,
    DocumentBlock,
    Explanation,
    Figure,
    Heading,
    ReportTable,
)

_MAX_TABLE_ROWS = 2000  # of one table


class ReportPage:
    """A document and its rendered figures."""

    def __init__(self, document: Document) -> None:
        from fedgap.analyzer.report.figures import render_figures  # matplotlib takes long to import

        self.document = document
        self.drawings = render_figures(
            figure
            for subdocument in (document, *document.cells)
            for figure in subdocument.get_blocks(Figure)
        )

    def render_html(self, standalone: bool) -> str:
        """Return a complete page if `standalone`, and otherwise an article for embedding."""
        return (
            _load_template().render(page=self, main=self.document, standalone=standalone).lstrip()
        )

    def find_stale_figures(self, previous_report: Path) -> set[str]:
        """Return the names of the figures that `previous_report` has and this report lacks."""
        text = previous_report.read_text("utf-8", "replace") if previous_report.exists() else ""
        names = re.findall(r'(?:download="|<code>figures/)([\w-]+)\.svg', text)
        return set(names) - self.drawings.keys()

    def split_sections(self, document: Document) -> Iterator[tuple[str, list[DocumentBlock]]]:
        """Yield each heading and its blocks, omitting sections that have only explanations."""
        sections: list[tuple[str, list[DocumentBlock]]] = [("", [])]
        for block in document.blocks:
            if isinstance(block, Heading):
                sections.append((block, []))
            elif type(block) in (str, Explanation, ReportTable) or (
                isinstance(block, Figure) and block.name in self.drawings
            ):
                sections[-1][1].append(block)
        return (
            section
            for section in sections
            if any(type(member) is not Explanation for member in section[1])
        )


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["no_break"] = lambda text: text.replace("± ", "±\u00a0")
    environment.tests["a"] = isinstance
    return environment.get_template(
        "page.html", globals={"block_types": blocks, "max_rows": _MAX_TABLE_ROWS}
    )
