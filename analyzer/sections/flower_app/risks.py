"""The section on an app's risks and gaps: which replies count, and from which rounds."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fedgap.analyzer.report.document import DocumentBlock, Figure, ReportTable
from fedgap.analyzer.report.formatting import format_count
from fedgap.analyzer.sections.flower_app.log_reader import AppRun
from fedgap.analyzer.sections.flower_app.losses import (
    ClientLosses,
    MetricNames,
    estimate_mean,
    make_unknown_row,
)
from fedgap.analyzer.sections.risks import CurvePoint, RiskSection
from fedgap.analyzer.sections.rows import ClientRowsView, RiskRow
from fedgap.analyzer.stats.estimate import make_unknown_estimate
from fedgap.protocol.log.app_log import INEXACT_PREFIX, QUANTIZED_COUNT, AppLogEntry

_NEW_CLIENTS = make_unknown_estimate(
    "an app's losses are of its own clients, so they say nothing of new ones"
)

LossesByRound = dict[int, dict[str, ClientLosses]]  # by round and client


@dataclass(frozen=True, kw_only=True)
class AppRow(RiskRow):
    """A client's risks or their mean, from the last `round` in which they were reported."""

    round: int | None


@dataclass(frozen=True, kw_only=True)
class AppCheckpoint(CurvePoint):
    """A round in which `scored` of the `trained` clients reported their losses."""

    scored: int
    trained: int


@dataclass(frozen=True, kw_only=True)
class AppRisks(RiskSection):
    """Risks whose rows can be from different rounds, and whose mean can be from a sample."""

    clients: Sequence[AppRow]
    mean: AppRow
    _qualifications: Sequence[str] = ()  # sentences that follow the gap in the summary

    def _summarize_results(self) -> Iterator[str]:
        yield from super()._summarize_results()
        yield from self._qualifications

    def _describe_clients(self, view: ClientRowsView) -> Iterator[DocumentBlock]:
        """With clients from earlier rounds, the table gains a column and the figure omits them."""
        last_round = self.mean.round
        if all(row.round in (last_round, None) for row in self.clients):
            yield from super()._describe_clients(view)
            return
        current_rows = [row for row in self.clients if row.round == last_round]
        for block in super()._describe_clients(ClientRowsView(current_rows, self.mean, "gap")):
            if isinstance(block, ReportTable):
                title = "Loss at each client's last evaluation"
                yield view.build_table(title, ("round", "train_risk", "test_risk", "gap"))
            elif isinstance(block, Figure):
                yield block._replace(caption=f"{block.caption} Clients of round {last_round} only.")
            else:
                yield block


def estimate_risks(run: AppRun, replies: Sequence[AppLogEntry], names: MetricNames) -> AppRisks:
    """Estimate every client's last reported risks, and their means by round.

    A round's mean is for all the clients that had trained by then, whether or not they reported.
    """
    losses_by_round, first_rounds, untrained = _collect_losses(replies, names)
    missing_reason = "" if losses_by_round or untrained else _explain_missing_gap(replies, names)
    last_rounds = {
        name: round_number
        for round_number in sorted(losses_by_round)
        for name in losses_by_round[round_number]
    }
    clients = []
    for name in run.client_names:
        if round_number := last_rounds.get(name):
            row = estimate_mean([losses_by_round[round_number][name]], names)
        elif name in untrained:
            row = make_unknown_row("this client's data had not been trained on")
        else:
            row = make_unknown_row(missing_reason or "this client never reported both losses")
        clients.append(_build_app_row(row, round_number, name))
    if not losses_by_round:
        mean = make_unknown_row(missing_reason or "no client that reported both losses had trained")
        return AppRisks(clients=clients, mean=_build_app_row(mean, None), curve=[])
    cumulative_bits = run.sum_bits(run.entries, run.client_names)[0].sum(
        axis=(0, 2)
    ).cumsum() / len(run.client_names)
    curve = []
    for round_number, losses in sorted(losses_by_round.items()):
        trained_count = bisect_right(first_rounds, round_number)
        mean, bits = (
            estimate_mean([*losses.values()], names, trained_count),
            float(cumulative_bits[round_number - 1]),
        )
        curve.append(
            AppCheckpoint(round_number, bits, mean, scored=len(losses), trained=trained_count)
        )
    checkpoint = curve[-1]
    has_errors = all(
        client.standard_error is not None for client in losses_by_round[checkpoint.round].values()
    )
    return AppRisks(
        clients=clients,
        mean=_build_app_row(checkpoint.mean, checkpoint.round),
        curve=curve,
        _qualifications=[*_list_gap_caveats(run, checkpoint, names)],
        notes=[_describe_method(checkpoint, has_errors, names)]
        if checkpoint.mean.gap.is_known
        else [],
    )


def _collect_losses(
    replies: Sequence[AppLogEntry], names: MetricNames
) -> tuple[LossesByRound, list[int], set[str]]:
    """Return the losses, the sorted first training rounds, and the clients evaluated untrained."""
    losses_by_round: LossesByRound = {}
    first_rounds, untrained = dict[str, int](), set[str]()
    for entry in replies:
        if entry.action == "train":
            first_rounds.setdefault(entry.name, entry.round)
        if names.accepts_reply(entry) and (
            losses := ClientLosses.from_metrics(entry.numbers, names)
        ):
            if first_rounds.get(entry.name, entry.round + 1) <= entry.round:
                losses_by_round.setdefault(entry.round, {})[entry.name] = losses
            else:
                untrained.add(entry.name)
    return losses_by_round, sorted(first_rounds.values()), untrained


def _list_gap_caveats(run: AppRun, checkpoint: AppCheckpoint, names: MetricNames) -> Iterator[str]:
    if checkpoint.round < run.round_count:
        yield f"That is at round {checkpoint.round} of {run.round_count}, the last with both losses."
    if 1 < checkpoint.scored < checkpoint.trained:
        yield (
            f"The means are estimated from {checkpoint.scored:,} of the {checkpoint.trained:,} clients that "
            "trained, and their intervals include the sampling of clients."
        )
    if untrained_count := len(run.client_names) - checkpoint.trained:
        yield f"The means leave out {format_count(untrained_count, 'client')} that had not trained."
    if names.train_replies:
        yield (
            "The losses come from train replies, so they describe each client's local model and "
            f"not the server's. The gap is invalid if {names.train_loss} is a running average."
        )


def _describe_method(checkpoint: AppCheckpoint, has_errors: bool, names: MetricNames) -> str:
    source = (
        "the noise of the held-out examples"
        if has_errors
        else f"the spread over clients (report {names.held_out_deviation} for each client's own)"
    )
    if checkpoint.scored < checkpoint.trained:
        source += (
            f" and from the sampling of clients. It assumes that the {checkpoint.scored:,} are a random "
            f"sample of the {checkpoint.trained:,} that trained, and can miss a rare outlier among the others"
        )
    return (
        f"The mean is over {format_count(checkpoint.scored, 'client')} at round "
        f"{checkpoint.round}, and its interval comes from {source}. "
        "Intervals are for this one trained model: they leave out how the "
        "gap would change with other training data, which takes the replicates of a study."
    )


def _explain_missing_gap(replies: Sequence[AppLogEntry], names: MetricNames) -> str:
    loss_names = f"{names.train_loss} and {names.held_out_loss}"
    if any(ClientLosses.from_metrics(reply.numbers, names) for reply in replies):
        if names.train_replies:
            return f"analysis.train_replies is true, but no train reply has both {loss_names}"
        return (
            f"{loss_names} come together only in train replies, which describe local models, and where "
            f"{names.train_loss} is usually a running average over the steps. Have evaluate return "
            "both. If train computes both after its last step, --set analysis.train_replies=true "
            "gives the local models' gap"
        )
    reported_keys = {
        key for entry in replies for key in entry.numbers if INEXACT_PREFIX not in key
    } - {QUANTIZED_COUNT}
    if {names.train_loss, names.held_out_loss} <= reported_keys:
        return (
            f"{loss_names} come in different replies, so they are of different models. "
            "Have evaluate return both"
        )
    return (
        f"no reply has both {loss_names}. Have evaluate return them, or name yours with "
        "--set analysis.train_loss=NAME and analysis.held_out_loss=NAME. "
        f"The replies have: {', '.join(sorted(reported_keys)) or 'no metrics'}"
    )


def _build_app_row(row: RiskRow, round_number: int | None, name: str | None = None) -> AppRow:
    row = replace(row, name=name, out_of_sample_gap=row.gap, participation_gap=_NEW_CLIENTS)
    return AppRow(**vars(row), round=round_number)
