"""A cell: one combination of a study's settings, resolved into the configuration of a run."""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, Self

from fedgap.protocol.arrays import Mask
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.evaluation_design import ClientSampling, EvaluationDesign, GapMethod
from fedgap.protocol.config.preamble import Preamble
from fedgap.protocol.config.study import Study
from fedgap.protocol.errors import InputError
from fedgap.protocol.rounds.blocks import Block, compute_chunk_boundaries
from fedgap.protocol.rounds.divergence import describe_causes


class Population(Options):
    """A data source's metadata about its clients. The fields are keys of the manifest.

    A member is a client of the source. A study's clients are all the members, or are drawn from them.
    """

    names: tuple[str, ...]  # [member]
    samples: tuple[int, ...]  # [member] Training set size n_k.
    drawn_share: tuple[float, ...] | None = None  # [member] Training fraction n/N of a table.
    rows: tuple[int, ...] | None = None  # [member] Row count N in that table.
    test_rows: tuple[int, ...] | None = None  # [member] Row count in a separate, fixed test set.
    constant_bits: int = 0  # Size of the training-set statistics that the preamble includes.
    groups: tuple[int, ...] | None = None  # [member] Row groups per training set, if grouped.
    two_stage: bool = False  # Every dataset resamples its clients' latent parameters.
    held_out: bool = False  # No overlap correction is exact, so the gap needs held-out sets.
    truth: bool = False  # The source can generate noise-free points.
    loss_unit: float = 1.0  # Converts a squared loss on standardized targets to the original unit.
    traits: tuple[str, ...] = ()
    inputs: dict[str, str] = {}  # The checksum of each input file or dataset.
    details: dict[str, Any] = {}  # Preamble constants, and other metadata for the report.
    notes: tuple[str, ...] = ()

    @cached_property
    def unit_counts(self) -> tuple[int, ...]:
        """[member] The number of rows, or of row groups, from which its training sets are drawn."""
        pairs = zip(self.groups or self.samples, self.drawn_share or (), strict=False)
        return tuple(round(drawn_count / fraction) for drawn_count, fraction in pairs)

    @property
    def equal_size_traits(self) -> tuple[str, ...]:
        """The trait of identically distributed clients ([B] Definition 1), if all n_k are equal."""
        return ("identical-datasets",) if len(set(self.samples)) == 1 else ()


class ComponentMetadata(Options):
    """Metadata and cost estimates of the model, the client algorithm and the aggregator."""

    loss: str
    metrics: tuple[str, ...]
    model_details: dict[str, Any] = {}
    client_traits: tuple[str, ...] = ()
    server_traits: tuple[str, ...] = ()
    one_model: bool = False  # All clients of a federation are known to end with the same model.
    adapts: bool = False  # Models have personal parameters, which an unseen client must train.
    dataset_work: float = 0  # Estimated multiply-adds of one dataset's federations.
    dataset_bytes: float = 0  # Their estimated memory.


class ResolvedConfig(Options):
    """The configuration of one cell. Its `study` has the cell's settings applied, and no sweep.

    The fields are keys of the manifest.
    """

    index: int
    settings: dict[str, Any]
    study: Study
    preamble: Preamble
    population: Population
    description: ComponentMetadata
    datasets: int  # Number of planned datasets.
    block: int  # Datasets per block.
    compared: int  # Datasets per evaluation group, whose models are evaluated on each other's data.
    checkpoints: dict[int, int]  # Evaluation group size, by each round that is evaluated.
    scored_rows: tuple[int, ...] | None = None  # [member] Scored rows, test rows included.
    references: dict[str, int] = {}  # Cell index of each baseline, by name.
    is_reference: bool = False  # The cell was added as a baseline, and is not part of the sweep.
    numbers: tuple[int, ...] = ()  # [client] Original indices, after restriction to scored clients.
    origin: str = ""  # The result of `compute_config_hash`. Empty in log format 1.

    @cached_property
    def evaluation_design(self) -> EvaluationDesign:
        """What the clients evaluate, and how the analyzer estimates the gap from it."""
        population = self.population
        if len(population.names) > self.preamble.clients:
            sampling = ClientSampling.FROM_TABLE
        else:
            sampling = ClientSampling.TWO_STAGE if population.two_stage else ClientSampling.FIXED

        scores_all_rows = bool(self.scored_rows) and self.scored_rows == population.rows
        if population.test_rows or (
            scores_all_rows
            and sampling is not ClientSampling.FROM_TABLE
            and not population.held_out
        ):
            gap_method = GapMethod.ROW_SCORES
        elif population.held_out and sampling is ClientSampling.FIXED:
            gap_method = GapMethod.HELD_OUT_DIFFERENCE
        else:
            gap_method = GapMethod.CROSS_EVALUATION

        extra_sample: Literal["truth", "held-out"] | None = None
        if population.truth and self.description.loss == "squared":
            extra_sample = "truth"
        elif sampling is not ClientSampling.FIXED or gap_method is GapMethod.HELD_OUT_DIFFERENCE:
            extra_sample = "held-out"

        return EvaluationDesign(
            client_sampling=sampling,
            gap_method=gap_method,
            extra_sample=extra_sample,
            has_row_scores=bool(self.scored_rows),
            has_personal_parameters=self.description.adapts,
            train_fractions=population.drawn_share,
            final_round=self.preamble.rounds,
            requested_rounds=frozenset((self.preamble.rounds, *(self.study.checkpoints or ()))),
        )

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy without the cached `evaluation_design`, which `update` may invalidate."""
        copy = super().model_copy(update=update, deep=deep)
        copy.__dict__.pop("evaluation_design", None)
        return copy

    @property
    def draws_clients(self) -> bool:
        """See `EvaluationDesign.draws_clients`."""
        return self.evaluation_design.draws_clients

    @property
    def clients_vary(self) -> bool:
        """See `EvaluationDesign.clients_vary`."""
        return self.evaluation_design.clients_vary

    @property
    def cross_scored(self) -> bool:
        """See `EvaluationDesign.is_cross_evaluated`."""
        return self.evaluation_design.is_cross_evaluated

    @property
    def extra_sample(self) -> str | None:
        """See `EvaluationDesign.extra_sample`."""
        return self.evaluation_design.extra_sample

    def get_scored_dataset_mask(self, block: Block, round_number: int) -> Mask:
        """See `EvaluationDesign.get_scored_dataset_mask`."""
        return self.evaluation_design.get_scored_dataset_mask(block, round_number)

    @property
    def client_names(self) -> tuple[str, ...]:
        """[client] Display names. Drawn clients differ by dataset, so their slots are named."""
        if not self.draws_clients:
            return self.population.names
        return tuple(f"seat {slot}" for slot in self.numbers or range(self.preamble.clients))

    @property
    def has_row_groups(self) -> bool:
        """Whether rows are drawn in groups. Log format 1 does not record `population.groups`."""
        return bool(self.population.groups or self.study.data.options.get("group_column"))

    def find_client_index(self, client: str | int, members: bool = False) -> int:
        """Return the index of a client among this configuration's clients.

        Args:
            client: A name, or else an index among all clients. "" selects the first client.
            members: Search the population's members instead of the federation's clients.

        Raises:
            InputError: No such client exists, or it was not scored.
        """
        names = self.population.names if members else self.client_names
        if client in names:
            return names.index(client)
        scored_indices = () if members and self.draws_clients else self.numbers
        valid_indices = scored_indices or range(len(names))
        if client == "":
            return 0
        if str(client).isdecimal() and int(client) in valid_indices:
            return valid_indices.index(int(client))
        if scored_indices:
            raise InputError(
                f"Client {client!r} is not among the {len(names):,} that were scored, such as "
                f"{', '.join(names[:3])}. log.clients sets their number."
            )
        raise InputError(f"There is no client {client!r} among the {len(names):,} of this run.")

    def describe_divergence(
        self, member: int, when: str, symptom: str, precedes_messages: bool = False
    ) -> str:
        """Return the error message for a client whose training diverged, with the likely causes.

        Args:
            member: The client's index in the population.
            when: A phrase such as "in round 3".
            symptom: A clause that describes the observed value.
            precedes_messages: Whether it diverged in its first local training.
        """
        causes = describe_causes(self.preamble, precedes_messages)
        return f"client {self.population.names[member]} diverged {when}: {symptom}. {causes}"

    def list_blocks(self) -> list[Block]:
        """Return the planned blocks, in order."""
        boundaries = compute_chunk_boundaries(0, self.datasets, self.block).tolist()
        return [
            Block(start, stop, self.study.replicates.runs) for start, stop in pairwise(boundaries)
        ]


class RefusedCell(Options):
    """A cell of a sweep whose configuration is invalid, with the error message."""

    index: int
    settings: dict[str, Any]
    reason: str
