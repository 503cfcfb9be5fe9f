"""The bit ledger: the budget, usage and distortion of each client's channels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.report.document import (
    GRAY,
    DocumentBlock,
    Explanation,
    Figure,
    Heading,
    KeyMetric,
    Panel,
    PlotSeries,
    ReportTable,
    Summary,
    TableEntry,
)
from fedgap.analyzer.report.formatting import get_endpoints
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.analyzer.stats.estimate import (
    ABSENT,
    Estimate,
    make_exact_estimate,
    make_unknown_estimate,
)
from fedgap.analyzer.stats.statistic import NONNEGATIVE, Statistic
from fedgap.protocol.config.preamble import ChannelConfig, Direction
from fedgap.protocol.log.block_tables import DIRECTIONS
from fedgap.protocol.rounds.schedule import Schedule


class LedgerRow(NamedTuple):
    """A ledger table row for messages of one budget or kind. The field names are its headers."""

    client: TableEntry = None
    kind: TableEntry = None
    messages: TableEntry = None
    bits_a_message: TableEntry = None
    a_parameter: TableEntry = None
    a_federation: TableEntry = None
    bits_beside_the_model: TableEntry = None
    distortion: TableEntry = None
    Gaussian_limit: TableEntry = None


class Traffic(Protocol):
    """The traffic in one direction, of a study or of a Flower app."""

    @property
    def codec(self) -> str: ...

    @property
    def bits(self) -> float:
        """The mean total per federation."""

    def iter_rows(self) -> Iterator[LedgerRow]: ...

    def iter_panels(self, direction: str) -> Iterator[Panel]: ...


class ClientTraffic(NamedTuple):
    """One client's traffic. Bit totals are means over federations."""

    name: str
    budget: int
    message_bits: int
    bits_per_parameter: float
    bits: float
    bits_by_round: list[float]
    distortion: Estimate
    distortion_limit: float | None


class BudgetTraffic(NamedTuple):
    """Means over the clients that have the same budget."""

    budget: int
    mean_bits: float
    distortion: Estimate


@dataclass(frozen=True)
class StudyTraffic:
    """One direction of a study's channel."""

    codec: str
    bits: float
    clients: Sequence[ClientTraffic]
    by_budget: Sequence[BudgetTraffic]

    @classmethod
    def from_log(cls, log: CellLog, direction: Direction, channel: ChannelConfig) -> Self:
        preamble = log.cell.preamble
        # [round, client]
        bits = log.ledger.bits[DIRECTIONS.index(direction)] / log.federation_count
        clients = [
            ClientTraffic(
                name,
                channel.budgets[client],
                channel.lengths[client],
                channel.lengths[client] / preamble.shared_parameter_count,
                float(bits[:, client].sum()),
                bits[:, client].tolist(),
                _estimate_distortion(log, direction, [client]),
                None
                if preamble.layout.choices
                else _compute_gaussian_limit(channel, client, preamble.dimension),
            )
            for client, name in enumerate(log.cell.client_names)
        ]
        by_budget = []
        for budget in dict.fromkeys(channel.budgets):
            client_indices = np.flatnonzero(np.equal(channel.budgets, budget)).tolist()
            mean_bits = float(bits[:, client_indices].sum() / len(client_indices))
            full_preamble = log.full_config.preamble
            if full_preamble.scored and (
                full_channel := full_preamble.get_channel_config(direction)
            ):
                # Scored clients are not representative: under partial participation, only they
                # receive the final model.
                mean_bits = float(
                    bits.sum() * channel.lengths[client_indices[0]] / sum(full_channel.lengths)
                )
            by_budget.append(
                BudgetTraffic(
                    budget, mean_bits, _estimate_distortion(log, direction, client_indices)
                )
            )
        return cls(channel.codec, float(bits.sum()), clients, by_budget)

    def iter_rows(self) -> Iterator[LedgerRow]:
        for means in self.by_budget:
            first, *others = (client for client in self.clients if client.budget == means.budget)
            label = first.name + f" and {len(others):,} alike" * bool(others)
            limit = first.distortion_limit
            yield LedgerRow(
                client=label if len(self.by_budget) > 1 else "each",
                bits_a_message=f"{first.message_bits:,} of {first.budget:,}",
                a_parameter=f"{first.bits_per_parameter:.3g}",
                a_federation=f"{means.mean_bits:,.0f}",
                distortion=means.distortion,
                Gaussian_limit=None if limit is None else f"{round(limit, 15):.3g}",
            )

    def iter_panels(self, direction: str) -> Iterator[Panel]:
        """Yield a panel of each client's distortion, if their budgets differ."""
        if len(self.by_budget) > 1:
            limits = [client.distortion_limit or ABSENT for client in self.clients]
            series = [
                PlotSeries(
                    "distortion", [client.distortion for client in self.clients], style="dots"
                ),
                PlotSeries("Gaussian limit", limits, style="dots", color=GRAY),
            ]
            names = [client.name for client in self.clients]
            yield Panel(
                f"Distortion of the {direction}",
                series,
                "clients",
                required_values=[0],
                names=names,
            )


class DropoutCounts(NamedTuple):
    """Requests (`called`) and responses (`answered`), summed over all logged federations."""

    probability: float
    called: int
    answered: int


@dataclass(frozen=True)
class LedgerSection(Section):
    """Traffic by "uplink" and "downlink". `ledger` is None for a reference without channels."""

    ledger: Mapping[str, Traffic] | None
    _client_count: int
    dropout: DropoutCounts | None = None

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self:
        log, preamble = context.log, context.cell.preamble
        channels = {
            direction: channel
            for direction in DIRECTIONS
            if (channel := preamble.get_channel_config(direction))
        }
        traffic = {
            f"{direction}link": StudyTraffic.from_log(log, direction, channel)
            for direction, channel in channels.items()
        }
        full_preamble, dropout = log.full_config.preamble, None
        if full_preamble.dropout:
            request_count = sum(
                len(schedule.get_sampled_clients(round_index + 1))
                for schedule in (Schedule(full_preamble, block) for block in log.blocks)
                for round_index in range(full_preamble.rounds)
            )
            dropout = DropoutCounts(
                full_preamble.dropout, request_count, int(log.ledger.messages[0].sum())
            )
        return cls(traffic or None, full_preamble.clients, dropout)

    def build_blocks(self) -> Iterator[DocumentBlock]:
        if not self.ledger:
            yield Summary("This is a reference without a federation, so no bits were sent.")
            return
        bits = sum(traffic.bits for traffic in self.ledger.values()) / max(self._client_count, 1)
        yield KeyMetric("Bits a client, both ways", make_exact_estimate(round(bits)))
        up, down = (_format_rate_range(traffic) for traffic in self.ledger.values())
        if up and down:
            yield Summary(f"Messages carried {up} bits a parameter up and {down} down.")
        if dropout := self.dropout:
            yield Summary(
                f"Clients answered {dropout.answered:,} of {dropout.called:,} calls. The others dropped "
                "out, and sent no bits."
            )
        yield Heading("The bit ledger")
        yield Explanation(
            "Each link's budget and usage. Distortion, where measured, is a message's squared error "
            "divided by its squared norm. The Gaussian limit is the minimum distortion of any code "
            "on long Gaussian vectors at that rate."
        )
        yield self.build_table()
        panels = [
            panel
            for direction, traffic in self.ledger.items()
            for panel in traffic.iter_panels(direction)
        ]
        yield Figure("bits", "What the links carried.", panels)

    def build_table(self) -> ReportTable:
        """Return a table with one row for each direction and budget, or message kind."""
        rows = [
            [f"{direction} ({traffic.codec})", *row]
            for direction, traffic in (self.ledger or {}).items()
            for row in traffic.iter_rows()
        ]
        headers = [name.replace("_", " ") for name in LedgerRow._fields]
        return ReportTable("Bits", ["link", *headers], rows)


def _format_rate_range(traffic: Traffic) -> str:
    """Format the range of bits per parameter."""
    rates = sorted(
        {str(row.a_parameter) for row in traffic.iter_rows() if row.a_parameter}, key=float
    )
    return " to ".join(get_endpoints(rates))


def _estimate_distortion(log: CellLog, direction: Direction, clients: list[int]) -> Estimate:
    """Estimate the mean of ‖x - x̂‖² / ‖x‖² over the measured messages of `clients`."""
    if (column := log.reports.get(f"{direction}link_distortion")) is None:
        return make_unknown_estimate("it was not measured")
    values = np.hstack([*column[clients]])
    is_measured = ~np.isnan(values).all(axis=1)
    if is_measured.sum() < 2:
        return make_unknown_estimate("it was measured on fewer than two datasets")
    clusters = None if log.dataset_clusters is None else log.dataset_clusters[is_measured]
    return (
        Statistic.from_mean(np.nanmean(values[is_measured], axis=1), clusters)
        .attach_bounds(NONNEGATIVE)
        .to_estimate()
    )


def _compute_gaussian_limit(channel: ChannelConfig, client: int, dimension: int) -> float:
    """Return the distortion-rate bound at b bits: D = 2^(-2b), or D / (1 - D) if unbiased."""
    distortion: float = 2.0 ** (-2 * channel.lengths[client] / dimension)
    return distortion / (1 - distortion) if channel.unbiased else distortion
