"""The base class of sections, and their shared input and combined output."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.report.document import Document, DocumentBlock, Note, Summary
from fedgap.analyzer.report.formatting import Settings


@dataclass(frozen=True)
class Section:
    """A typed result. Its fields become keys of the cell's JSON, and its estimates rows of results.csv.

    Fields named `mean` and `clients` are merged into the cell's mean and into each client. A field that
    starts with an underscore, or that has its default value, is omitted from both files.
    """

    notes: Sequence[str] = field(default=(), kw_only=True)

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self | None:
        """Compute the section for one cell of a study. Return None if it does not apply."""
        raise NotImplementedError

    def build_blocks(self) -> Iterable[DocumentBlock]:
        """Return the section's document blocks, computed from its fields only."""
        return ()


class AnalysisContext:
    """One cell's logs, with the estimators and results that its sections share."""

    def __init__(self, log: CellLog, peers: Mapping[int, AnalysisContext] | None = None) -> None:
        self.peers = {} if peers is None else peers  # The run's cells with results, by index.
        self.log, self.cell, self.gaps = log, log.cell, GapEstimator(log)
        self.errors = (
            GapEstimator(log, "error") if "error" in log.cell.description.metrics else None
        )
        self._sections: dict[type[Section], Any] = {}

    @cached_property
    def curve(self) -> dict[int, GapEstimator]:
        """The loss estimators, by checkpoint. The last is `gaps`."""
        curve = {
            round_number: GapEstimator(self.log, "loss", round_number)
            for round_number in self.cell.checkpoints
        }
        return curve | {self.cell.preamble.rounds: self.gaps}

    def get_section[Kind: Section](self, section_type: type[Kind]) -> Kind | None:
        """Return the cached result of `section_type`, or None if it does not apply."""
        if section_type not in self._sections:
            self._sections[section_type] = section_type.from_context(self)
        result: Kind | None = self._sections[section_type]
        return result


@dataclass(frozen=True)
class CellResult:
    """The results of one cell of a study, or of a Flower app."""

    index: int
    settings: Settings
    status: str
    digest: str | None
    federations: int
    sections: list[Section]
    reason: str | None = None  # Why the cell has no results.

    @property
    def notes(self) -> list[str]:
        return [note for section in self.sections for note in section.notes]

    @cached_property
    def blocks(self) -> list[DocumentBlock]:
        if self.reason:
            return [Summary(f"There are no results ({self.status}): {self.reason}")]
        section_blocks = (block for section in self.sections for block in section.build_blocks())
        return [*section_blocks, *map(Note, self.notes)]

    def get_section[Kind: Section](self, section_type: type[Kind]) -> Kind:
        """Return the section of type `section_type`, which must exist."""
        return next(section for section in self.sections if isinstance(section, section_type))

    def build_document(self, title: str) -> Document:
        return Document(title, self.blocks, self.digest)
