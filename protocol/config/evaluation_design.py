"""The evaluation design: what the clients evaluate, and how the analyzer estimates the gap from it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

import numpy as np

from fedgap.protocol.arrays import Mask
from fedgap.protocol.rounds.blocks import Block


class ClientSampling(Enum):
    """How the clients of a federation vary between datasets."""

    FIXED = auto()  # Every dataset has the same clients.
    TWO_STAGE = auto()  # Every dataset generates new client distributions, and then samples them.
    FROM_TABLE = auto()  # Every dataset draws its clients from a table that has more of them.


class GapMethod(Enum):
    """The measurements from which the generalization gap is estimated."""

    # Per-row losses. They suffice with a fixed test set, and for fixed clients whose rows are all
    # scored and whose row groups, if any, have equal sizes.
    ROW_SCORES = auto()
    # The risk of each model on the training sets of the other datasets in its evaluation group.
    CROSS_EVALUATION = auto()
    # The same, minus the risks on held-out sets, for fixed clients whose training sets have no exact
    # overlap correction.
    HELD_OUT_DIFFERENCE = auto()


@dataclass(frozen=True)
class EvaluationDesign:
    """The evaluation decisions that the client's evaluator and the analyzer must agree on.

    `ResolvedConfig.evaluation_design` derives it from stored fields, so it is never stored itself.

    Attributes:
        client_sampling: How the clients vary between datasets.
        gap_method: The measurements from which the gap is estimated.
        extra_sample: The sample on which models are evaluated in addition to the training sets:
            noise-free points ("truth"), held-out points ("held-out") or None.
        has_row_scores: Whether per-row scores are logged.
        has_personal_parameters: Whether an unseen client must train part of the model itself.
        train_fractions: [member] n/N, if the training sets are drawn from a table.
        final_round: The number of the last round.
        requested_rounds: `final_round` and the study's explicit `checkpoints`. The other
            checkpoints belong to the default learning curve, and get a cheaper evaluation.
    """

    client_sampling: ClientSampling
    gap_method: GapMethod
    extra_sample: Literal["truth", "held-out"] | None
    has_row_scores: bool
    has_personal_parameters: bool
    train_fractions: tuple[float, ...] | None
    final_round: int
    requested_rounds: frozenset[int]

    @property
    def draws_clients(self) -> bool:
        """Whether each dataset draws its clients from a larger table."""
        return self.client_sampling is ClientSampling.FROM_TABLE

    @property
    def clients_vary(self) -> bool:
        """Whether a new dataset has new clients, which gives a participation gap."""
        return self.client_sampling is not ClientSampling.FIXED

    @property
    def is_cross_evaluated(self) -> bool:
        """Whether models are evaluated on each other's datasets at every checkpoint."""
        return self.gap_method is not GapMethod.ROW_SCORES

    @property
    def adapts_to_unseen_clients(self) -> bool:
        """Whether a model is personalized again before it is evaluated on another dataset."""
        return self.has_personal_parameters and self.clients_vary

    @property
    def overlap_fractions(self) -> tuple[float, ...] | None:
        """[client] The expected overlap n/N of two training sets, for fixed clients on a table."""
        return None if self.draws_clients else self.train_fractions

    def has_row_scores_at(self, round_number: int) -> bool:
        """Return whether per-row scores are logged at the checkpoint `round_number`."""
        return self.has_row_scores and (round_number == self.final_round or not self.draws_clients)

    def get_extra_sample(self, round_number: int) -> str | None:
        """Return `extra_sample` if it is evaluated at the checkpoint `round_number`, else None."""
        is_required = self.gap_method is GapMethod.HELD_OUT_DIFFERENCE
        return self.extra_sample if is_required or round_number in self.requested_rounds else None

    def get_scored_dataset_mask(self, block: Block, round_number: int) -> Mask:
        """Return [dataset] which datasets of `block` get row scores at the checkpoint `round_number`.

        A point of the default learning curve scores only the study's first 8 datasets and an eighth
        of each block, at least 2.
        """
        if round_number in self.requested_rounds:
            return np.ones(block.dataset_count, bool)
        return np.arange(block.dataset_count) < max(block.dataset_count // 8, 2, 8 - block.start)
