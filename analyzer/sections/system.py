"""A description of the configuration: the data, the model, the loss and its unit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Self

from fedgap.analyzer.report.document import DocumentBlock, RunDescription, Subtitle
from fedgap.analyzer.report.formatting import format_count
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.memory_tables import is_memory_table

_SOURCE_DESCRIPTIONS = {
    "digits": "The task is to name handwritten digits, from scikit-learn's 8 × 8 images.",
    "gaussian": "The task is to estimate the mean of generated Gaussian points.",
    "linear": "The task is to predict a noisy linear function of generated Gaussian features.",
    "low-dim": "The task is to predict a noisy smooth function of generated low-dimensional points.",
    "finite": "The task is to choose a model for points drawn from a finite set.",
}
_MODEL_DESCRIPTIONS = {
    "mean": "a single point",
    "linear": "linear",
    "logistic": "a logistic regression",
    "mlp": "a dense network",
    "table": "one of a table of models",
}
_MAX_IDLE_FRACTION = 0.1  # A note is added if more of the clients are expected never to train.
_SIZE_NOUNS = ("client", "round", "parameter")
_REFERENCE_DESCRIPTIONS = {"pooled": "on all clients' data pooled", "none": "by each client alone"}


@dataclass(frozen=True)
class SystemSummary:
    """The `system` key of the JSON. A Flower app has only the first three fields."""

    clients: int
    rounds: int
    parameters: int
    server: str | None = None
    loss: str | None = None
    new_clients: bool | None = None
    model: Mapping[str, object] | None = None
    source: Mapping[str, object] | None = None


@dataclass(frozen=True)
class SystemSection(Section):
    """The configuration's summary. Its notes include those of the source and the model."""

    system: SystemSummary
    _federation_count: int
    _sentences: Sequence[str]

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self:
        cell, preamble = context.log.full_config, context.log.full_config.preamble
        model, source = cell.description.model_details, cell.population.details
        sizes = preamble.clients, preamble.rounds, preamble.model_size
        summary = SystemSummary(
            *sizes, preamble.server, cell.description.loss, cell.clients_vary, model, source
        )
        sentences = [
            _describe_task(cell),
            _describe_sample_sizes(cell),
            *_describe_training(cell),
            _describe_loss(cell),
        ]
        notes = [*cell.population.notes, *model.get("notes", ())]
        notes += [*_describe_client_coverage(cell), *_describe_personalization(cell)]
        if personal_count := preamble.layout.count_elements("personal"):
            sentences.append(
                f"Each client keeps {format_count(personal_count, 'parameter')} to itself."
            )
        if cell.population.loss_unit != 1 and cell.description.loss != "squared":
            notes.append(
                "This loss has no known unit, so the risks are on standardized data. For the "
                "original units, set data.standardize = false."
            )
        return cls(summary, context.log.federation_count, sentences, notes=notes)

    def build_blocks(self) -> Iterator[DocumentBlock]:
        sizes = (format_count(getattr(self.system, f"{noun}s"), noun) for noun in _SIZE_NOUNS)
        yield Subtitle(
            f"{format_count(self._federation_count, 'federation')} of {', '.join(sizes)}"
        )
        yield from map(RunDescription, self._sentences)


def _describe_client_coverage(cell: ResolvedConfig) -> Iterator[str]:
    preamble = cell.preamble
    if preamble.scored:
        test_clause = ", on its partition of the test set" * bool(cell.population.test_rows)
        yield (
            f"A random sample of {len(preamble.scored):,} of the {preamble.clients:,} clients is "
            f"scored{test_clause}, and the intervals of the means allow for that. "
            "log.clients sets its size."
        )
    participation_rate = preamble.participants / preamble.clients * (1 - preamble.dropout)
    idle_fraction = (1 - participation_rate) ** preamble.rounds
    if preamble.uplink and idle_fraction > _MAX_IDLE_FRACTION:
        yield (
            f"Some clients train in no round: about {100 * idle_fraction:.3g}% of them. They count in "
            "every mean as participants, although no round has used their training data."
        )


def _describe_personalization(cell: ResolvedConfig) -> Iterator[str]:
    steps = cell.study.client.options.get("personal_steps", 0)
    if cell.clients_vary and cell.description.adapts:
        yield (
            "A new client starts its personal part afresh, and then takes "
            f"{format_count(steps, 'step')} on its own data. client.personal_steps sets their number."
        )
    elif cell.clients_vary and steps:
        yield (
            "A new client is scored with the model that another client fine-tuned for itself. For "
            "what fine-tuning gains, add the out-of-sample gap to the train risk."
        )


def _describe_task(cell: ResolvedConfig) -> str:
    source, details = cell.study.data.source, cell.population.details
    if source == "dataset":
        test_clause = f", and {details['test_rows']:,} to test on" * bool(details["test_rows"])
        return (
            f"The data comes from {cell.study.data.options['train']}: {details['rows']:,} rows of "
            f"shape {details['shape']}{test_clause}."
        )
    if source != "file":
        return _SOURCE_DESCRIPTIONS.get(source, f"The data comes from {source}.")
    inputs = cell.population.inputs
    names = [
        "a table in memory" if is_memory_table(path) else PurePath(path).name for path in inputs
    ]
    origin = names[0] if len(names) == 1 else format_count(len(names), "file")
    table = f"{origin} ({details['rows']:,} rows)"
    columns = f"{format_count(len(details['features']), 'column')} of {table}"
    if not (target := details.get("target")):
        return f"The data is {columns}."
    classes = f" ({len(target['classes']):,} classes)" if "classes" in target else ""
    return f"The task is to predict “{target['name']}”{classes} from {columns}."


def _describe_sample_sizes(cell: ResolvedConfig) -> str:
    sizes = sorted(cell.preamble.samples)
    range_prefix = f"{sizes[0]:,} to " * (sizes[0] < sizes[-1])
    return f"A client trains on {range_prefix}{format_count(sizes[-1], 'point')}."


def _describe_training(cell: ResolvedConfig) -> tuple[str, str]:
    kind, server = cell.study.model.kind, cell.preamble.server
    widths = cell.description.model_details.get("widths") if kind == "mlp" else None
    layers = f" ({'-'.join(map(str, widths))})" if widths else ""
    server_clause = _REFERENCE_DESCRIPTIONS.get(
        server, f"on the clients and {server} on the server"
    )
    training_sentence = f"It is trained with {cell.study.client.algorithm} {server_clause}."
    return f"The model is {_MODEL_DESCRIPTIONS.get(kind, kind)}{layers}.", training_sentence


def _describe_loss(cell: ResolvedConfig) -> str:
    if cell.description.loss == "cross-entropy":
        return "Risks are mean cross-entropies, in nats."
    if cell.description.loss == "squared":
        target = cell.population.details.get("target")
        unit = f"“{target['name']}”" if target else "the data"
        return f"Risks are mean squared errors, in the squared unit of {unit}."
    loss = cell.study.model.options.get("loss", "given with the model")
    return f"Risks are means of the loss {loss}."
