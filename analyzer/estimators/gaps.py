"""Each client's risks and generalization gap ([B] Definition 12), and the gap's two components."""

import math
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from fedgap.analyzer.estimators.constant_predictor import compute_constant_risks
from fedgap.analyzer.estimators.cross_evaluation import (
    RiskMatrices,
    estimate_cross_gap,
    estimate_in_sample_risk,
)
from fedgap.analyzer.estimators.members import MemberEstimates
from fedgap.analyzer.estimators.row_risks import RowRisks, compute_row_influence, estimate_row_risks
from fedgap.analyzer.estimators.unmatched import (
    UnmatchedMemberRisks,
    estimate_unmatched_risks,
    is_unmatched,
)
from fedgap.analyzer.io.client_sample import add_client_sampling_error
from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.stats.influence import NO_ROW_INFLUENCE, RowInfluence
from fedgap.analyzer.stats.statistic import (
    NONNEGATIVE,
    PROPORTION,
    UNBOUNDED,
    Statistic,
    ValueRange,
)
from fedgap.protocol.arrays import Array, Indices, Mask
from fedgap.protocol.config.evaluation_design import GapMethod
from fedgap.protocol.rounds.messages import RiskKey


class GapEstimator:
    """Estimates the risks and gaps of the models after one round, following the `EvaluationDesign`.

    Each statistic has an entry for every client, followed by their mean at `MEAN_INDEX`. On a table,
    the errors include the sampling of its rows. Where clients are drawn from the table, the entries
    are client slots, and the error of the mean includes the sampling of clients.

    Args:
        log: The cell's logs.
        metric: "loss" or "error".
        round: A checkpoint. The default is the last round.
    """

    def __init__(self, log: CellLog, metric: str = "loss", round: int | None = None) -> None:
        self.log, self.metric = log, metric
        self._design = design = log.cell.evaluation_design
        self._round_number = design.final_round if round is None else round
        if metric == "error":
            self.risk_bounds, self.gap_bounds = PROPORTION, ValueRange(-1, 1)
        else:
            self.risk_bounds = UNBOUNDED if _has_negative_losses(log) else NONNEGATIVE
            self.gap_bounds = UNBOUNDED
        self._is_unmatched = is_unmatched(log)
        self._uses_row_scores = self._is_unmatched or design.gap_method is GapMethod.ROW_SCORES
        # For drawn clients with a test set, or with too few datasets for cross-evaluation.
        self.member_risks = None
        if (
            self._is_unmatched
            and design.draws_clients
            and design.has_row_scores_at(self._round_number)
        ):
            self.member_risks = UnmatchedMemberRisks(log, metric)

    @cached_property
    def train(self) -> Statistic:
        """The risk on the training set."""
        if self.member_risks:
            return self._finalize_risk(self.member_risks.estimate_mean("in"))
        if self.row_risks and self._uses_row_scores:
            return self._add_sampling_error(self.row_risks.train).attach_bounds(self.risk_bounds)
        risk = self._estimate_in_sample_risk(self.get_risk_matrices("train"))
        if self.row_risks:
            risk = replace(risk, row_influence=self.row_risks.train.row_influence)
        return self._finalize_risk(risk)

    @cached_property
    def gap(self) -> Statistic:
        """The risk on an independent dataset minus `train`."""
        if self.member_risks:
            return self._finalize_gap(self.member_risks.estimate_mean("left-out", "in"))
        if self.row_risks and self._uses_row_scores:
            return self._add_sampling_error(self.row_risks.gap).attach_bounds(self.gap_bounds)
        if self._design.gap_method is GapMethod.HELD_OUT_DIFFERENCE:
            gap = self._estimate_cross_gap(self.compute_train_minus_extra(), corrected=False)
        else:
            gap = self._estimate_cross_gap(self.get_risk_matrices("train"))
        if self.row_risks:
            gap = replace(gap, row_influence=self.row_risks.gap.row_influence)
        return self._add_sampling_error(gap)

    @cached_property
    def test(self) -> Statistic:
        """The risk on an independent dataset, which is an unseen client's if clients vary."""
        if self.member_risks:
            return self._finalize_risk(self.member_risks.estimate_mean("left-out"))
        risk = self.train + self.gap
        if self.row_risks:
            risk = replace(risk, row_influence=self.row_risks.test.row_influence)
        return self._finalize_risk(risk)

    @cached_property
    def same_client_test(self) -> Statistic:
        """The risk on new examples of the same client. It requires the last round."""
        assert self.out_of_sample
        return self.train + self.out_of_sample if self._design.clients_vary else self.test

    @cached_property
    def participation(self) -> Statistic | None:
        """An unseen client's risk minus the risk on new examples of the same client.

        It is 0 for fixed clients, and None at a round where no extra sample was evaluated.
        """
        if not self._design.clients_vary:
            return self.gap * 0.0
        if self.member_risks:
            return self._finalize_gap(self.member_risks.estimate_mean("left-out", "out"))
        return self._estimate_cross_gap(self._extra_matrices) if self._extra_matrices else None

    @cached_property
    def out_of_sample(self) -> Statistic | None:
        """The risk on new examples of the same client minus `train`; None as for `participation`."""
        if not self._design.clients_vary:
            return self.gap
        if self.member_risks:
            return self._finalize_gap(self.member_risks.estimate_mean("out", "in"))
        if not self._extra_matrices:
            return None
        return self._estimate_cross_gap(self.compute_train_minus_extra())

    @cached_property
    def excess_participating(self) -> Statistic | None:
        """‖f̂ - f_0‖² on a participating client ([C] equation 5), if the source provides f_0."""
        if self._design.extra_sample != "truth" or not self._extra_matrices:
            return None
        return self._finalize_risk(self._estimate_in_sample_risk(self._extra_matrices))

    @cached_property
    def excess_new(self) -> Statistic | None:
        """‖f̂ - f_0‖² on an unseen client ([C] equation 4)."""
        if self.excess_participating is None or self.participation is None:
            return None
        return self._finalize_risk(self.excess_participating + self.participation)

    @cached_property
    def constant(self) -> tuple[Statistic, Statistic] | None:
        """The train and test risks of the constant predictor fitted to all clients' training sets."""
        log = self.log
        if "targets" not in log.reports:
            return None
        if self.member_risks:
            train = self.member_risks.estimate_mean("constant in")
            test = self.member_risks.estimate_mean("constant")
        elif self.row_risks and self._is_unmatched:
            train, test, _ = estimate_unmatched_risks(
                log, self._round_number, self.metric, constant=True
            )
        else:
            matrices = self.compute_constant_matrices()
            train = self._estimate_in_sample_risk(matrices)
            if self.row_risks:  # A constant's loss on a row does not depend on its membership.
                influence = [
                    compute_row_influence(log, member, metadata.get_constant_scores(self.metric))
                    for member, metadata in log.row_metadata.items()
                ]
                mean_influence = RowInfluence.from_sum(influence).scale_by(1 / len(influence))
                train = replace(train, row_influence=[*influence, mean_influence])
            test = train + self._estimate_cross_gap(matrices)
        return self._finalize_risk(train), self._finalize_risk(test)

    @cached_property
    def row_risks(self) -> RowRisks | None:
        """The estimates from the row scores of fixed clients, if there are any."""
        if not self._design.has_row_scores or self._design.draws_clients:
            return None
        estimate_risks = estimate_unmatched_risks if self._is_unmatched else estimate_row_risks
        return estimate_risks(self.log, self._round_number, self.metric)

    def compute_constant_matrices(self) -> list[RiskMatrices]:
        """Return the constant predictor's risk matrices on the training sets."""
        return [
            part._replace(risks=compute_constant_risks(self.log, part.dataset_indices, self.metric))
            for part in self.get_risk_matrices("train")
        ]

    def get_risk_matrices(self, sample: str) -> list[RiskMatrices]:
        """Return the risk matrices on `sample`, averaged over runs; empty if they were not logged."""
        groups = self.log.risks.get(RiskKey(self._round_number, sample, self.metric), [])
        return [
            RiskMatrices(indices, _average_runs(risks), self._get_nonparticipant_mask(indices))
            for indices, risks in groups
        ]

    @cached_property
    def _extra_matrices(self) -> list[RiskMatrices]:
        return self.get_risk_matrices(self._design.extra_sample or "")

    def compute_train_minus_extra(self) -> list[RiskMatrices]:
        """Return the risk matrices on the training sets minus those on the extra sample.

        Their off-diagonal entries have equal expectations, so only the in-sample effect remains.
        """
        pairs = zip(self.get_risk_matrices("train"), self._extra_matrices, strict=True)
        return [train._replace(risks=train.risks - extra.risks) for train, extra in pairs]

    def _finalize_risk(self, risk: Statistic) -> Statistic:
        """Add the client-sampling error and the bounds of a risk."""
        draws_clients = self._design.draws_clients
        bounds = self.risk_bounds._replace(
            is_over_clients=draws_clients,
            is_proportion=self.risk_bounds.is_proportion and not draws_clients,
        )
        return self._add_sampling_error(risk).attach_bounds(bounds)

    def _finalize_gap(self, gap: Statistic) -> Statistic:
        """Add the client-sampling error and the bounds of a gap."""
        bounds = self.gap_bounds._replace(is_over_clients=self._design.draws_clients)
        return self._add_sampling_error(gap).attach_bounds(bounds)

    def _add_sampling_error(self, statistic: Statistic) -> Statistic:
        """Add the error from scoring only a sample of the clients.

        For identical clients, the variance over datasets already includes it. With a test set,
        `estimate_unmatched_risks` has added it.
        """
        config = self.log.full_config
        population = config.population
        if not self.log.is_client_sample or population.test_rows:
            return statistic
        channels = config.preamble.uplink, config.preamble.downlink
        are_identical = "identical-datasets" in population.traits and not population.drawn_share
        are_identical &= all(len(set(channel.budgets)) == 1 for channel in channels if channel)
        return statistic if are_identical else add_client_sampling_error(statistic, config)

    def _estimate_in_sample_risk(self, matrices: list[RiskMatrices]) -> Statistic:
        risk = estimate_in_sample_risk(matrices, self.log.dataset_clusters)
        if not self._design.draws_clients:
            return risk
        members = MemberEstimates.estimate_in_sample(self.log, matrices)
        return self._add_member_influence(risk, members)

    def _estimate_cross_gap(
        self, matrices: list[RiskMatrices], corrected: bool = True
    ) -> Statistic:
        """Estimate the off-diagonal minus the diagonal risk.

        Sets of n rows from one table of N overlap, which shrinks the estimate by the factor 1 - n/N.
        With `corrected`, that factor is divided out.
        """
        factors = np.ones(self.log.cell.preamble.clients)
        if corrected and self._design.overlap_fractions:
            factors /= 1 - np.array(self._design.overlap_fractions)
        gap = estimate_cross_gap(matrices, factors, self.log.dataset_clusters)
        if self._design.draws_clients:
            members = MemberEstimates.estimate_left_out(self.log, matrices, subtract_in_sample=True)
            gap = self._add_member_influence(gap, members)
        return self._finalize_gap(gap)

    def _add_member_influence(self, statistic: Statistic, members: MemberEstimates) -> Statistic:
        """Add the sampling error of the table's clients to the mean entry of `statistic`."""
        slot_influence = [NO_ROW_INFLUENCE] * self.log.cell.preamble.clients
        return replace(
            statistic, row_influence=[*slot_influence, members.compute_member_influence()]
        )

    def _get_nonparticipant_mask(self, dataset_indices: Indices) -> Mask | None:
        """Return a mask of the pairs whose evaluated member was not in the model's federation.

        It is None unless clients are drawn from a table.
        """
        if not self._design.draws_clients:
            return None
        members = self.log.reports["member"][:, dataset_indices, 0]  # [client, group, dataset]
        group_count, group_size = dataset_indices.shape
        groups, models = np.arange(group_count)[:, None], np.arange(group_size)
        is_absent = np.ones((group_count, group_size, len(self.log.cell.population.names)), bool)
        is_absent[groups, models, self.log.sampled_client_ids[:, dataset_indices]] = False
        return is_absent[groups[..., None], models[..., None], members[:, :, None, :]]


def compute_max_relative_half_width(gaps: GapEstimator) -> float:
    """Return the maximum over clients of the gap's half-width over replicates, divided by |gap|."""
    estimates = [
        gaps.gap[client].drop_row_influence().to_estimate()
        for client in range(gaps.log.cell.preamble.clients)
    ]
    return max(
        (gap.high - gap.low) / 2 / abs(gap.value) if gap.is_known and gap.value else math.inf
        for gap in estimates
    )


def _has_negative_losses(log: CellLog) -> bool:
    """Return whether any logged loss is negative, as a custom loss such as a log-density can be."""
    if log.cell.description.loss != "other":
        return False
    matrices = (part.risks for parts in log.risks.values() for part in parts)
    rows = (scores.loss for by_member in log.row_scores.values() for scores in by_member.values())
    return any((losses < 0).any() for losses in chain(matrices, rows))


def _average_runs(risks: Array) -> Array:
    mean: Array = risks[:, :, :, 0] if risks.shape[3] == 1 else risks.mean(axis=3, dtype=np.float64)
    return mean
