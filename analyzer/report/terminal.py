"""Terminal rendering of report blocks. User text is never interpreted as markup."""

import io
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from rich import box, table
from rich.console import Console
from rich.text import Text

from fedgap.analyzer.report.document import (
    Document,
    DocumentBlock,
    Heading,
    Note,
    OmissionReason,
    ReportTable,
    RunDescription,
    Subtitle,
    Summary,
)
from fedgap.analyzer.report.tree import to_json
from fedgap.protocol.errors import escape_control_characters

_WIDTH = 200  # columns, if the output is not a terminal
_MAX_NOTES = 16


class PrintableResult(dict[str, Any]):
    """A result's JSON as a dict, whose `str` is the terminal rendering of `blocks`."""

    def __init__(self, result: object, blocks: Iterable[DocumentBlock]) -> None:
        super().__init__(to_json(result))
        self.blocks = list(blocks)

    def __str__(self) -> str:
        text = io.StringIO()
        print_blocks(self.blocks, Console(file=text, force_jupyter=False))
        return text.getvalue()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def select_terminal_blocks(document: Document) -> Iterator[DocumentBlock]:
    """Yield the blocks that a terminal shows. The summary is last, so that it stays visible."""
    subtitles = [f": {subtitle}. Intervals are 95%." for subtitle in document.get_blocks(Subtitle)]
    yield Heading(document.title + "".join(subtitles))
    yield " ".join(document.get_blocks(RunDescription))
    for block in document.blocks:
        if isinstance(block, ReportTable):
            yield block._replace(truncation_hint="in the report")
        elif type(block) in (str, OmissionReason):
            yield block
    notes = [f"Note: {note}" for note in document.get_blocks(Note)]
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"{len(notes) - _MAX_NOTES:,} more notes are in the report."]
    yield "\n".join(notes + [f"Digest: {document.digest}"] * bool(document.digest))
    yield Summary(" ".join(document.get_blocks(Summary)))


def print_blocks(blocks: Iterable[DocumentBlock], console: Console | None = None) -> None:
    """Print the tables and text among `blocks` to `console` (default: stdout), spaced by a line."""
    console = console or Console()
    if not console.is_terminal:
        console.width = _WIDTH
    parts = [
        _render_table(block, console.is_terminal)
        if isinstance(block, ReportTable)
        else _to_text(str(block), "bold" * isinstance(block, Heading | Summary))
        for block in blocks
        if (
            block.terminal_rows
            if isinstance(block, ReportTable)
            else isinstance(block, str) and block
        )
    ]
    for index, part in enumerate(parts):
        if index:
            console.print()
        soft_wrap = isinstance(part, Text) and not console.is_terminal
        console.print(part, highlight=False, soft_wrap=soft_wrap)


def _to_text(text: str, style: str = "") -> Text:
    return Text(escape_control_characters(text), style)


def _render_table(block: ReportTable, narrow: bool) -> table.Table:
    is_long = len(block.rows) > 4 * block.terminal_rows  # a few rows then suffice as a preview
    shown_count = min(block.terminal_rows, 6) if is_long else block.terminal_rows
    headers, rows, total = block.format_rows(shown_count + 1)
    if (hidden_count := len(block.rows) - shown_count) > 1:
        rows[-1] = [f"and {hidden_count:,} more {block.truncation_hint}".rstrip()]
    result = table.Table(
        title=_to_text(block.title, "bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=narrow,
    )
    for index, header in enumerate(headers):
        header = textwrap.fill(header, 14, break_long_words=False) if narrow else header
        result.add_column(_to_text(header), justify="right" if index else "left", overflow="fold")
    for row in filter(None, [*rows, total]):
        result.add_row(*map(_to_text, row))
    return result
