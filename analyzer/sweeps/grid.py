"""The grid of a sweep: its cells, labels for their settings, and one-dimensional slices."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from fedgap.analyzer.io.logs import RunLog
from fedgap.analyzer.report.document import KeyMetric
from fedgap.analyzer.report.formatting import Settings, format_setting_value
from fedgap.analyzer.sections.base import AnalysisContext, CellResult
from fedgap.analyzer.stats.estimate import ABSENT, Estimate
from fedgap.protocol.config.study import NAMED_CELLS

_NAMING_KEYS = ("algorithm", "kind", "source")
_BUDGET_UNITS = {"bits": "bits a message", "bits_per_parameter": "bits a parameter"}


def is_link_key(key: str) -> bool:
    """Return whether the dotted `key` belongs to [uplink] or [downlink]."""
    return key.partition(".")[0] in ("uplink", "downlink")


def is_budget_key(key: str) -> bool:
    """Return whether the dotted `key` sets a link's bit budget."""
    return is_link_key(key) and key.endswith((".bits", ".bits_per_parameter"))


class SweepLine(NamedTuple):
    """Cells that differ only in `keys`."""

    keys: list[str]
    settings: Settings  # the swept keys that stay fixed
    cells: list[CellResult]


class SweepGrid:
    """The cells of a sweep, indexed by their settings.

    `pooled` and `none` send no messages, so their cells that differ only in link keys are
    duplicates. `cells` omits duplicates, and `measured_cells` also omits cells without results.
    """

    def __init__(self, run: RunLog, cells: list[CellResult], contexts: dict[int, AnalysisContext]):
        self.entries = [
            ["name"] if entry == NAMED_CELLS else [key.strip() for key in entry.split(",")]
            for entry in run.manifest.study.sweep
        ]
        self.keys = [key for entry in self.entries for key in entry]
        self.configs = {log.cell.index: log.full_config for log in run.cells}  # no refused cells
        self.gaps = {index: context.gaps for index, context in contexts.items()}
        self.ignored_keys: dict[int, list[str]] = {}  # swept link keys of cells without links
        self.duplicates: dict[int, int] = {}  # from a duplicate's index to the original's
        first_indices: dict[str, int] = {}
        for index in (index for index in contexts if self.configs[index].preamble.uplink is None):
            self.ignored_keys[index] = [key for key in cells[index].settings if is_link_key(key)]
            first = first_indices.setdefault(repr(self.get_effective_settings(cells[index])), index)
            if first != index:
                self.duplicates[index] = first
        self.all_cells = cells
        self.cells = [cell for cell in cells if cell.index not in self.duplicates]
        self.measured_cells = [cell for cell in self.cells if not cell.reason]
        column_keys: dict[tuple[int, str], list[str]] = {}
        for position, entry in enumerate(self.entries):
            for key in entry:
                values = repr([cell.settings[key] for cell in self.cells])
                column_keys.setdefault((position, values), []).append(key)
        # Column headers by key. Keys of one entry that always have equal values share a column.
        self.columns = {keys[0]: self._format_header(keys) for keys in column_keys.values()}

    def get_effective_settings(self, cell: CellResult) -> Settings:
        """Return the settings of `cell` without those that it ignores."""
        ignored = self.ignored_keys.get(cell.index, ())
        return {key: value for key, value in cell.settings.items() if key not in ignored}

    def collect_key_numbers(self, cells: Sequence[CellResult]) -> dict[str, list[Estimate]]:
        """Return [cell] estimates of each `KeyMetric` with `show_in_sweep`, by name."""
        columns: dict[str, list[Estimate]] = {}
        for position, cell in enumerate(cells):
            for name, estimate, show_in_sweep in cell.build_document("").get_blocks(KeyMetric):
                if show_in_sweep:
                    columns.setdefault(name, [ABSENT] * len(cells))[position] = estimate
        return columns

    def find_varying_keys(self, cells: Sequence[CellResult]) -> list[str]:
        """Return the keys of `columns` whose values differ among `cells`."""
        return [
            key for key in self.columns if len({repr(cell.settings[key]) for cell in cells}) > 1
        ]

    def format_label(self, settings: Settings) -> str:
        """Format `settings` as a one-line label."""
        return ", ".join(
            _format_setting(header, settings[key])
            for key, header in self.columns.items()
            if key in settings
        )

    def format_values(self, settings: Settings) -> str:
        """Format `settings` as a label, omitting the keys if there are several columns."""
        if len(self.columns) == 1:
            return self.format_label(settings)
        return ", ".join(
            format_setting_value(settings[key]) for key in self.columns if key in settings
        )

    def group_into_lines(self, keys: Sequence[str], cells: Iterable[CellResult]) -> list[SweepLine]:
        """Group `cells` by their settings other than `keys`."""
        groups: dict[str, SweepLine] = {}
        for cell in cells:
            fixed = {key: value for key, value in cell.settings.items() if key not in keys}
            groups.setdefault(repr(fixed), SweepLine(list(keys), fixed, [])).cells.append(cell)
        return list(groups.values())

    def find_lines(
        self,
        keys: Sequence[str],
        cells: Collection[CellResult],
        *fallback_filters: Callable[[str], bool],
    ) -> list[SweepLine]:
        """Return the lines of two or more cells along which `keys` vary.

        If `keys` never vary alone, the other keys of their sweep entries may vary too: those that
        pass the first of `fallback_filters` that yields a line.
        """
        zipped_keys = [key for entry in self.entries if set(entry) & set(keys) for key in entry]
        for varying_keys in (
            keys,
            *([key for key in zipped_keys if accepts(key)] for accepts in fallback_filters),
        ):
            if lines := [
                line
                for line in self.group_into_lines(varying_keys, cells)
                if len({repr([cell.settings[key] for key in keys]) for cell in line.cells}) > 1
            ]:
                return lines
        return []

    def _format_header(self, keys: list[str]) -> str:
        others = {_get_short_key(key) for key in self.keys if key not in keys}
        names = (
            key
            if _get_short_key(key) in others or (is_link_key(key) and len(keys) == 1)
            else _get_short_key(key)
            for key in keys
        )
        header = " = ".join(dict.fromkeys(names))
        if is_budget_key(keys[0]) and " = " not in header:
            link, _, last = header.rpartition(".")
            return f"{link} {_BUDGET_UNITS[last]}".lstrip()
        return header


def _format_setting(header: str, value: object) -> str:
    text = format_setting_value(value)
    if header.endswith(tuple(_BUDGET_UNITS.values())):
        return f"{text} {header.replace('bits', 'bit') if value == 1 else header}"
    return text if header == "name" else f"{header} = {text}"


def _get_short_key(key: str) -> str:
    table, _, last = key.rpartition(".")
    return table if last in _NAMING_KEYS else last
