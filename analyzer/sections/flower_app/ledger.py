"""An app's bit ledger: payload bits within the budget, and metadata bits outside it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

from fedgap.analyzer.report.document import Panel, PlotSeries
from fedgap.analyzer.sections.flower_app.log_reader import AppRun, get_natural_sort_key
from fedgap.analyzer.sections.ledger import LedgerRow, LedgerSection
from fedgap.protocol.log.app_log import AppLogEntry
from fedgap.protocol.log.block_tables import DIRECTIONS

_SUMMED_FIELDS = ("parameters", "bits", "beside_bits")


@dataclass(frozen=True)
class MessageTotals:
    """Sums over a link's messages: all of them, or those of one type, client name or round."""

    messages: int
    parameters: int
    bits: int
    beside_bits: int
    kind: str | None = None
    name: str | None = None
    round: int | None = None


@dataclass(frozen=True, kw_only=True)
class AppTraffic(MessageTotals):
    """One direction of an app's channel."""

    codec: str
    bits_per_parameter: object  # this and `budget` are the app's settings
    budget: object
    kinds: Sequence[MessageTotals]
    clients: Sequence[MessageTotals]
    rounds: Sequence[MessageTotals]

    def iter_rows(self) -> Iterator[LedgerRow]:
        for totals in self.kinds:
            yield LedgerRow(
                kind=totals.kind,
                messages=f"{totals.messages:,}",
                a_parameter=f"{totals.bits / totals.parameters:.3g}" if totals.parameters else None,
                a_federation=f"{totals.bits:,}",
                bits_beside_the_model=f"{totals.beside_bits:,}",
            )

    def iter_panels(self, direction: str) -> Iterator[Panel]:
        rounds = [totals.round or 0 for totals in self.rounds]
        payloads = PlotSeries("models", [totals.bits for totals in self.rounds], rounds)
        metadata = PlotSeries(
            "metrics and configs", [totals.beside_bits for totals in self.rounds], rounds
        )
        yield Panel(f"Bits on the {direction}", [payloads, metadata], "round", required_values=[0])


def build_app_ledger(run: AppRun, entries: Sequence[AppLogEntry]) -> LedgerSection:
    """Build the ledger section for `entries`."""
    links = {}
    for direction in DIRECTIONS:
        link, link_entries = (
            run.manifest.get_link(direction),
            [entry for entry in entries if entry.direction == direction],
        )
        links[f"{direction}link"] = AppTraffic(
            **vars(_sum_entries(link_entries)),
            codec=link.codec,
            bits_per_parameter=link.bits_per_parameter,
            budget=link.bits,
            kinds=_sum_by_field(link_entries, "kind"),
            clients=_sum_by_field(link_entries, "name"),
            rounds=_sum_by_field(link_entries, "round"),
        )
    return LedgerSection(links, len(run.client_names))


def _sum_entries(entries: Sequence[AppLogEntry]) -> MessageTotals:
    parameters, bits, metadata_bits = (sum(map(attrgetter(key), entries)) for key in _SUMMED_FIELDS)
    return MessageTotals(len(entries), parameters, bits, metadata_bits)


def _sum_by_field(entries: Sequence[AppLogEntry], field_name: str) -> list[MessageTotals]:
    groups = groupby(
        sorted(entries, key=lambda entry: get_natural_sort_key(getattr(entry, field_name))),
        attrgetter(field_name),
    )
    return [replace(_sum_entries(list(group)), **{field_name: label}) for label, group in groups]
