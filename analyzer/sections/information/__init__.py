"""The section on the information terms of the gap, and on each client's meta-algorithm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from fedgap.analyzer.report.document import DocumentBlock, OmissionReason
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.analyzer.sections.information import description, table_models, vector_models
from fedgap.analyzer.sections.information.budget import BudgetBounds, compute_budget_bounds
from fedgap.analyzer.sections.information.estimates import FamilyEstimates
from fedgap.analyzer.sections.information.meta_algorithm import (
    MetaAlgorithmSummary,
    summarize_meta_algorithms,
)
from fedgap.analyzer.sections.traits import TraitClassification, classify_traits
from fedgap.analyzer.theory.references import GibbsReferences


class EstimationMethod(NamedTuple):
    """How the terms were estimated."""

    method: str  # "table", "gaussian", "mixture", "point" or "none"
    given_preamble: bool
    traits: TraitClassification


class ClientInformation(NamedTuple):
    """One client's information terms, meta-algorithm and budget bounds."""

    name: str
    data_dependent: FamilyEstimates
    model_dependent: FamilyEstimates
    meta_algorithm: MetaAlgorithmSummary
    budget_bounds: BudgetBounds


@dataclass(frozen=True)
class InformationSection(Section):
    """The terms of Bermudez et al., and the bounds that follow from the bit budget."""

    information: EstimationMethod
    clients: Sequence[ClientInformation]
    _defers_to_row_terms: bool = False  # the memorization section reports terms by row instead

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self:
        log, cell, preamble = context.log, context.cell, context.cell.preamble
        (claims, traits), references = classify_traits(log), GibbsReferences.from_config(cell)
        if table_models.has_tables(log):
            method, is_isolated = "table", "non-federated" in claims.client
            families = table_models.estimate_families(log, references, is_isolated)
        else:
            method, measures = vector_models.estimate_information(log, claims)
            is_isolated = preamble.server == "none" or preamble.clients == 1
            families = vector_models.estimate_families(
                context.gaps, references, measures, is_isolated
            )
        clients = [
            ClientInformation(
                cell.client_names[client],
                *families[client],
                summary,
                compute_budget_bounds(cell, claims, client),
            )
            for client, summary in enumerate(summarize_meta_algorithms(log))
        ]
        given_preamble = bool(preamble.shared_by) and method in ("gaussian", "point")
        return cls(
            EstimationMethod(method, given_preamble, traits),
            clients,
            method in ("point", "none") and bool(cell.scored_rows),
        )

    def build_blocks(self) -> Iterator[DocumentBlock]:
        yield from description.describe_meta_summaries(
            {client.name: client.meta_algorithm for client in self.clients}
        )
        families = {
            client.name: (client.data_dependent, client.model_dependent) for client in self.clients
        }
        terms = description.describe_information_terms(families, self.information.given_preamble)
        yield from (
            block
            for block in terms
            if not (self._defers_to_row_terms and isinstance(block, OmissionReason))
        )
        yield from description.describe_budget_bounds(
            [client.budget_bounds for client in self.clients]
        )
        if self.information.traits.refuted:
            yield from self.information.traits.build_blocks()
