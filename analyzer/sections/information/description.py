"""Document blocks for the information section, and for one client's meta-algorithm."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.report.document import (
    DocumentBlock,
    Explanation,
    Figure,
    Heading,
    OmissionReason,
    Panel,
    PlotSeries,
    ReportTable,
)
from fedgap.analyzer.report.formatting import format_client_name
from fedgap.analyzer.sections.information.budget import BudgetBounds
from fedgap.analyzer.sections.information.estimates import FamilyEstimates
from fedgap.analyzer.sections.information.meta_algorithm import MetaAlgorithm, MetaAlgorithmSummary
from fedgap.analyzer.sections.information.table_models import has_tables
from fedgap.analyzer.sections.information.triangles import build_triangle_panel
from fedgap.analyzer.stats.estimate import Estimate
from fedgap.analyzer.theory import NotApplicable
from fedgap.analyzer.theory.labels import FAMILY_LABELS, TERM_LABELS, format_vector

_BOUND_TEMPLATES = (  # in the order of `BudgetBounds`, each with the value at which it is vacuous
    ("I(model; the others' data | own data) ≤ {:.3g} nats", 100),
    ("I(model; own data) ≤ {:.3g} nats", 100),
    ("|the error rate's gap| ≤ {:.3g}", 1),
)
_COMPONENT_HEADERS = {"table": "distribution of models", "gaussian": "center", "point": "model"}
_TRIANGLE_LABELS = (
    ("Theorem 21", "λ", "model given data", "model alone"),
    ("Theorem 25", "α", "data given model", "data alone"),
)
_EXPLANATION = (
    "Bermudez, Perlaza, Esnaola and Poor (Statistical Federated Learning and Generalization, 2025) "
    "write a client's gap as λ (I + L + J). I is the mutual information between its model and the "
    "data: the relative entropy D from their joint distribution to the product of its marginals. L, the "
    "lautum information, is the same D the other way round. J measures how far the client is from a "
    "Gibbs learner, which draws a model with probability proportional to exp(-train risk / λ). The "
    "temperature λ is yours to choose (analysis.lambda). The table also has D from the client's distribution "
    "to the Gibbs measure of its own dataset, and to that of another. With model and data exchanged, "
    "the same holds for a temperature α. A nat is 1.44 bits."
)


def describe_meta_summaries(clients: Mapping[str, MetaAlgorithmSummary]) -> Iterator[DocumentBlock]:
    """Yield the mean component count and, for table models, each client's marginal."""
    component_count = sum(summary.components for summary in clients.values()) / len(clients)
    marginals = {name: summary.marginal for name, summary in clients.items() if summary.marginal}
    if component_count == 1 and not marginals:
        return
    yield Heading("The meta-algorithm")
    yield Explanation(
        "Seen from outside, a client runs one algorithm from everybody's data to its own model, its "
        "meta-algorithm. That is a mixture, with one component for each transcript, the messages "
        "that the client sends and receives."
    )
    if component_count > 1:
        yield f"On one dataset, the logs show {component_count:.3g} transcripts of a client on average."
    if marginals:
        models = [f"model {index}" for index in range(len(next(iter(marginals.values()))))]
        series = [
            PlotSeries(format_client_name(name), marginals[name], style="dots")
            for name in list(marginals)[:3]
        ]
        caption = "How often each model is a client's final one, over all datasets"
        caption += f", for the first {len(series)} clients" * (len(series) < len(marginals))
        panel = Panel("Probability", series, "models", required_values=[0], names=models)
        yield Figure("meta-algorithm", f"{caption}.", [panel])


def describe_information_terms(
    clients: Mapping[str, tuple[FamilyEstimates, FamilyEstimates]], given_preamble: bool
) -> Iterator[DocumentBlock]:
    """Yield a table for each family with results, the triangles, and each distinct omission."""
    data_dependent = [families[0] for families in clients.values()]
    if not _select_columns(data_dependent):
        reasons = dict.fromkeys(family.mutual_information.reason for family in data_dependent)
        yield from (OmissionReason(f"Information terms left out: {reason}.") for reason in reasons)
        return
    yield Heading("The gap as information")
    preamble_text = (
        " The preamble is what all agree on beforehand: the starting model and the random keys."
    )
    yield Explanation(_EXPLANATION + preamble_text * given_preamble)
    omissions: dict[str, None] = {}
    for family_index, (symbol, title) in enumerate(FAMILY_LABELS.values()):
        terms = {name: families[family_index] for name, families in clients.items()}
        estimates = [getattr(family, key) for family in terms.values() for key in TERM_LABELS]
        has_table = family_index == 0 or any(family.is_known for family in estimates)
        prefix = "Information terms left out" if has_table else "Model-dependent terms"
        omissions |= dict.fromkeys(
            f"{prefix}: {estimate.reason}." for estimate in estimates if estimate.reason
        )
        if has_table:
            condition = ", given the preamble" * given_preamble
            yield _build_terms_table(
                title.replace(", in nats", f"{condition}, in nats"), symbol, terms
            )
    yield _build_triangle_figure(clients)
    yield from map(OmissionReason, omissions)


def _select_columns(clients: Collection[FamilyEstimates]) -> list[str]:
    """Return the keys of the terms that have a value or a bound for some client."""
    return [
        key
        for key in TERM_LABELS
        if any(_has_value_or_bound(getattr(family, key)) for family in clients)
    ]


def _has_value_or_bound(estimate: Estimate) -> bool:
    return estimate.is_known or estimate.at_least is not None or estimate.at_most is not None


def _build_terms_table(
    title: str, symbol: str, clients: Mapping[str, FamilyEstimates]
) -> ReportTable:
    keys = _select_columns(clients.values())
    rows = [
        [name, f"{family.parameter:g}", *(getattr(family, key) for key in keys)]
        for name, family in clients.items()
    ]
    return ReportTable(title, ["client", symbol, *(TERM_LABELS[key] for key in keys)], rows)


def _build_triangle_figure(
    clients: Mapping[str, tuple[FamilyEstimates, FamilyEstimates]],
) -> Figure:
    names = [
        name
        for name, families in clients.items()
        if any(family.triangle.is_known for family in families)
    ]
    if is_truncated := len(names) > 2:
        names = [max(names, key=lambda name: abs(clients[name][0].triangle.scaled_gap.value))]
    panels = [
        build_triangle_panel(
            f"{theorem}, {labels[0]} = {family.parameter:g}\n{format_client_name(name)}",
            family.triangle,
            *labels,
        )
        for name in names
        for family, (theorem, *labels) in zip(clients[name], _TRIANGLE_LABELS, strict=True)
        if family.triangle.is_known
    ]
    caption = (
        f"The paper's Pythagorean identities{', for the client with the widest gap' * is_truncated}. The "
        "square of each side is the number beside its color: a mean relative entropy (→), or the "
        "scaled gap. Where that is negative, its side turns outward."
    )
    return Figure("triangles", caption, panels)


def describe_budget_bounds(clients: Sequence[BudgetBounds]) -> Iterator[DocumentBlock]:
    """Yield the weakest of the clients' bounds, which therefore hold for all clients."""
    statements = [
        template.format(max(bounds))
        for (template, max_informative), bounds in zip(
            _BOUND_TEMPLATES, zip(*clients, strict=True), strict=True
        )
        if None not in bounds and max(bounds) < max_informative
    ]
    if statements:
        yield Heading("What the budget guarantees")
        yield Explanation(
            "I(a; b) is the mutual information: how much a reveals about b. A message of R bits "
            "carries at most 0.69 R nats of it, whatever the algorithm (Xu and Raginsky, 2017)."
        )
        yield f"The budget alone guarantees, for every client: {'; '.join(statements)}."


def describe_meta_algorithm(log: CellLog, dataset: int, client: int) -> Iterator[DocumentBlock]:
    """Yield the components of P(θ_k | z_0) for the client index `client` on `dataset`.

    Raises:
        InputError: If `dataset` is not in `log`.
    """
    meta = MetaAlgorithm(log, log.cell.client_names[client])
    mixture, format_spec = meta.given(dataset), ".4f" if meta.kind == "table" else ".3g"
    rows = [
        [f"{label:016x}", f"{weight:.4f}", format_vector(component, format_spec)]
        for label, weight, component in zip(
            mixture.labels, mixture.weights, mixture.laws, strict=True
        )
    ]
    title = f"Meta-algorithm of client {log.cell.client_names[client]} on dataset {dataset}"
    headers = ["transcript seen", "weight", _COMPONENT_HEADERS[meta.kind]]
    mean = ["mean", "1.0000", format_vector(mixture.mean(), format_spec)]
    yield ReportTable(title, headers, rows, mean, truncation_hint="in fedgap.MetaAlgorithm")
    if has_tables(log):
        points = "; ".join(
            ",".join(map(str, client_points)) for client_points in meta.get_points(dataset)
        )
        yield f"It pools the runs of all datasets with the points {points}."
        with suppress(NotApplicable):
            weights = format_vector(meta.transcript_weights(dataset), ".3g")
            yield f"The weights (51) of this dataset's full transcripts, by run: {weights}"
    elif meta.kind == "gaussian":
        yield f"Each component is a Gaussian with standard deviation {mixture.deviation:g}."
