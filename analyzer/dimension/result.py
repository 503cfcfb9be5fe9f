"""The result classes of `dimension`, and their document blocks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fedgap.analyzer.report.document import DocumentBlock, Heading, ReportTable, TableEntry
from fedgap.analyzer.stats.estimate import ABSENT, Estimate

_TITLES = {
    "entropic": "Entropic dimension",
    "minkowski": "Minkowski slope",
    "levina_bickel": "Levina-Bickel",
    "twonn": "TwoNN",
}
_MAX_NAMES_SHOWN = 30


@dataclass(frozen=True, kw_only=True)
class DimensionEstimates:
    """Four estimates of one intrinsic dimension."""

    entropic: Estimate
    minkowski: Estimate = ABSENT
    levina_bickel: Estimate
    twonn: Estimate

    def build_table(self, title: str) -> ReportTable:
        estimates = {name: getattr(self, key) for key, name in _TITLES.items()}
        rows = [
            [name, _format_estimate(estimate)]
            for name, estimate in estimates.items()
            if estimate is not ABSENT
        ]
        return ReportTable(title, ["", "estimate"], rows)


@dataclass(frozen=True, kw_only=True)
class ClientDimensions(DimensionEstimates):
    """The dimensions of one client's points, and their χ² divergence from the pooled points."""

    name: str
    points: int
    chi_squared: Estimate


@dataclass(frozen=True, kw_only=True)
class DimensionResult(DimensionEstimates):
    """The dimensions of the pooled points, and the rows and columns that were used."""

    alpha: float
    points: int
    incomplete_rows: int
    features: Sequence[str]
    left_out: Mapping[str, str]  # the reason for exclusion, by column

    def build_blocks(self) -> Iterator[DocumentBlock]:
        yield Heading(f"{self.points:,} points, α = {self.alpha:g}")
        yield self.build_table("All points")
        lines = [f"Features ({len(self.features)}): {_format_names(self.features)}"]
        if self.left_out:
            excluded = [f"{column} ({reason})" for column, reason in self.left_out.items()]
            lines.append(f"Left out: {_format_names(excluded)}")
        if self.incomplete_rows:
            lines.append(f"Left out: {self.incomplete_rows:,} rows with a missing value")
        if self.entropic.value and self.levina_bickel.value > 1.5 * self.entropic.high:
            lines.append(
                "Nearest neighbours show more dimensions: there is noise or finer structure."
            )
        yield "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class DimensionResultByClient(DimensionResult):
    """A result for a table with a client column."""

    clients: Sequence[ClientDimensions]
    largest_client: DimensionEstimates
    delta: Estimate
    p_value: float | None
    distinguishable: bool

    def build_blocks(self) -> Iterator[DocumentBlock]:
        yield from super().build_blocks()
        yield self.largest_client.build_table(f"Largest among {len(self.clients):,} clients")
        yield f"Δ: {_format_estimate(self.delta)}"
        if self.p_value is None:
            return
        finding = "differ" if self.distinguishable else "are not distinguishable from Δ = 0"
        yield (
            f"The clients {finding} (permutation test, p = {self.p_value:.2g}). χ² and Δ are lower "
            "bounds, and loose in high dimension."
        )
        clients = sorted(
            self.clients,
            key=lambda client: -client.chi_squared.value if client.chi_squared.is_known else 0,
        )
        rows: list[list[TableEntry]] = [
            [client.name, f"{client.points:,}", client.chi_squared, client.entropic]
            for client in clients
        ]
        headers = ["client", "points", "χ²", "entropic dimension"]
        yield ReportTable(
            "Each client, the highest χ² first", headers, rows, truncation_hint="in --json"
        )


def _format_estimate(estimate: Estimate) -> str:
    return estimate.reason or str(estimate)


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + ", ..." * (len(names) > _MAX_NAMES_SHOWN)
