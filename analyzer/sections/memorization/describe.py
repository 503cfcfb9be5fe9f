"""Report blocks (text, tables and figures) for the memorization metrics."""

from collections.abc import Iterator, Sequence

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
)
from fedgap.analyzer.sections.memorization.listing import MemorizedRow
from fedgap.analyzer.sections.memorization.metrics import MemorizationMetrics
from fedgap.analyzer.sections.rows import ClientRowsView, get_field_title
from fedgap.analyzer.stats.estimate import ABSENT, Estimate

_MAIN_KEYS = ("membership_bits", "effective_parameters", "top_tenth_share", "attack_auc")
_BOUND_KEYS = ("gap", "gap_bound", "gap_bound_floor", "error_gap_bound", "error_gap_bound_floor")


def describe_findings(
    metrics: MemorizationMetrics, bits_sent: float, parameter_count: int, uplink_excess: Estimate
) -> Iterator[DocumentBlock]:
    """Yield the key metrics, and each finding that its confidence interval supports."""
    bits, effective_parameters, top_share, auc = (getattr(metrics, key) for key in _MAIN_KEYS)
    for key in _MAIN_KEYS:
        yield KeyMetric(
            get_field_title(key)[0].upper() + get_field_title(key)[1:],
            getattr(metrics, key),
            show_in_sweep=key != "attack_auc",
        )
    if bits.low > 0:
        prefix = (
            f"Of the {bits_sent:,.0f} bits that a client sends, about" if bits_sent else "About"
        )
        yield Summary(
            f"{prefix} {_format_rounded(bits.value)} {'' if bits_sent else 'bits a client '}show in the "
            f"predictions, as knowledge of which rows it trained on ({_format_interval(bits)})."
        )
    else:
        yield Summary(
            "The predictions show no clear trace of which rows a client trained on: at most "
            f"{_format_rounded(bits.high)} bits a client."
        )
    if effective_parameters.low > 0:
        yield Summary(
            f"The model has {parameter_count:,} parameters, and acts like one with about "
            f"{_format_rounded(effective_parameters.value)} ({_format_interval(effective_parameters)})."
        )
    if top_share.low > 0.1:
        yield Summary(
            f"A tenth of the rows make {top_share.value:.0%} of the gap "
            f"({top_share.low:.0%} to {top_share.high:.0%})."
        )
    if auc.low > 0.5:
        yield Summary(f"A membership test tells training rows from others with an AUC of {auc}.")
    if metrics.uplink and uplink_excess.low > 0:
        leaked = metrics.uplink.membership_bits
        yield Summary(
            f"A client's last uplink gives the server more away: "
            f"{_format_rounded(leaked.value)} bits ({_format_interval(leaked)})."
        )


def describe_details(
    metrics: MemorizationMetrics,
    clients: Sequence[MemorizationMetrics],
    rows: Sequence[MemorizedRow],
) -> Iterator[DocumentBlock]:
    """Yield the metrics by client and by model, the ROC curve, and gaps by class and by row."""
    yield Heading("Why: the gap, row by row")
    yield Explanation(
        "Each row is in some datasets' training sets and out of the others'. Its gap is its mean loss "
        "when out, minus that when in. Membership bits add up, over a client's rows, what the output "
        "on a row tells about which of the two it was. Effective parameters are the number that least "
        "squares would need to depend as much on its training rows; the federation's are the sum of "
        "its clients'. The membership test guesses in or out, and an AUC of 0.5 is chance."
    )
    models = {"final model": metrics} | ({"last uplink": metrics.uplink} if metrics.uplink else {})
    curves = [
        PlotSeries(
            name,
            [0, *(point.true_positive_rate for point in model.roc), 1],
            [0, *(point.false_positive_rate for point in model.roc), 1],
        )
        for name, model in models.items()
        if model.roc
    ]
    chance = PlotSeries("chance", [0, 1], [0, 1], "reference", GRAY)
    panels = [
        Panel(
            "Membership test: training rows found", [*curves, chance], "other rows taken for them"
        )
    ]
    if metrics.gap_by_class:
        gaps = [PlotSeries("", [*metrics.gap_by_class.values()], style="dots")]
        panels.append(
            Panel(
                "Gap by class", gaps, "classes", required_values=[0], names=[*metrics.gap_by_class]
            )
        )
    caption = "The last uplink stands for the model that the server can rebuild from it." * bool(
        metrics.uplink
    )
    yield Figure(
        "why", f"The membership test's ROC curve, averaged over clients. {caption}", panels
    )
    keys = [key for key in (*_MAIN_KEYS, *_BOUND_KEYS) if getattr(metrics, key) is not ABSENT]
    table_rows = [
        (get_field_title(key), *(getattr(model, key) for model in models.values())) for key in keys
    ]
    yield ReportTable("What the rows show", ["", *models], table_rows)
    yield Explanation(
        "A bound is the largest gap that the rows' information allows. It comes from the same samples "
        "as the gap, so it explains and does not certify. "
        "Its floor is what it reads when membership is shuffled."
    )
    yield (
        ClientRowsView(clients, None, "membership_bits")
        .build_table("By client", _MAIN_KEYS)
        ._replace(terminal_rows=0)
    )
    if metrics.gap_by_class:
        yield ReportTable(
            "Gap by class", ["class", "gap"], [*metrics.gap_by_class.items()], terminal_rows=0
        )
    if rows:
        listed = [(row.client, str(row.row), row.gap) for row in rows]
        heading = "The most memorised rows, by their number in the file from 0; rows.csv lists all"
        yield ReportTable(heading, ["client", "row", "gap"], listed, terminal_rows=0)


def _format_rounded(number: float) -> str:
    return f"{float(f'{number:.2g}'):,.10g}"


def _format_interval(estimate: Estimate) -> str:
    return f"{_format_rounded(estimate.low)} to {_format_rounded(estimate.high)}"
