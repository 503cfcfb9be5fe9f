"""The differential privacy guarantee, with empirical measures of leakage for comparison."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from fedgap.analyzer.report.document import (
    DocumentBlock,
    Explanation,
    Heading,
    KeyMetric,
    ReportTable,
    Summary,
)
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.analyzer.sections.memorization import MemorizationSection
from fedgap.analyzer.stats.estimate import Estimate, make_exact_estimate, make_unknown_estimate
from fedgap.analyzer.stats.statistic import MEAN_INDEX
from fedgap.protocol.config.cell import ResolvedConfig

_SAMPLING_DESCRIPTIONS = {
    "everyone": "Every client is called in every round.",
    "public": "It takes no credit for sampling, since the preamble says who is called.",
    "secret": "It takes credit for secret sampling.",
}
_SECRET_SAMPLING_WARNING = (
    "ε assumes that the Poisson sample of each round stays secret (privacy.secret_sampling). "
    "The sample follows from the study's seed, so ε covers no release."
)
_FINAL_MODEL_WARNING = (
    "A client's own final model can learn from its data directly, so ε does not cover it."
)


def has_secret_noise(cell: ResolvedConfig) -> bool:
    """Return whether the privacy noise of a stored run's `cell` was drawn from a secret.

    False without noise, with `privacy.noise_seed`, and in log format 2. To decide whether ε covers
    an exported model, call `get_release_warning`, which also checks the client sample.
    """
    return cell.preamble.privacy is not None and cell.study.privacy.needs_secret


def get_release_warning(cell: ResolvedConfig) -> str | None:
    """Return the sentence that says why the ε of `cell` covers no release.

    None if ε covers one federation's shared model, or if the cell has no ε.
    """
    preamble = cell.preamble
    if not preamble.privacy or preamble.privacy.epsilon is None:
        return None
    if not has_secret_noise(cell):
        return (
            "ε covers no release: the noise follows from a seed (privacy.noise_seed, or seed in "
            "log format 2), so it can be recomputed and subtracted."
        )
    if preamble.sampling == "poisson" and preamble.participants < preamble.clients:
        return _SECRET_SAMPLING_WARNING
    return None


def format_epsilon_label(covers_release: bool) -> str:
    """Return the name of ε for a table header or an axis, which may be read without the notes."""
    return "ε" if covers_release else "ε (covers no release)"


class PrivacyGuarantee(NamedTuple):
    """The mechanism's parameters and guarantee. They are computed, so they have no intervals."""

    epsilon: float | None  # None without noise.
    delta: float
    noise_multiplier: float
    clip: float
    sampling: str  # "everyone", "public" or "secret"
    covers_final_model: bool  # False if clients also train locally, outside the mechanism.
    secret_noise: bool
    covers_release: bool  # Whether ε holds for one federation's shared model, once published.


def build_guarantee(cell: ResolvedConfig) -> PrivacyGuarantee | None:
    """Return the guarantee of `cell`, or None if it has no privacy mechanism."""
    if not (privacy := cell.preamble.privacy):
        return None
    sampling = "secret" if cell.preamble.sampling == "poisson" else "public"
    return PrivacyGuarantee(
        privacy.epsilon,
        privacy.delta,
        privacy.noise_multiplier,
        privacy.clip,
        sampling if cell.preamble.participants < cell.preamble.clients else "everyone",
        # A plug-in's claims are not trusted.
        "downlink-only" in cell.description.client_traits
        and ":" not in cell.study.client.algorithm,
        has_secret_noise(cell),
        privacy.epsilon is not None and not get_release_warning(cell),
    )


@dataclass(frozen=True)
class PrivacySection(Section):
    """The guarantee of a cell that has [privacy]."""

    privacy: PrivacyGuarantee
    _empirical_metrics: dict[str, Estimate]

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self | None:
        cell, memorization = context.log.full_config, context.get_section(MemorizationSection)
        if not (guarantee := build_guarantee(cell)):
            return None
        assert memorization
        caveats = {
            _SECRET_SAMPLING_WARNING: guarantee.sampling == "secret",
            _FINAL_MODEL_WARNING: not guarantee.covers_final_model,
        }
        notes = [
            note for note, applies in caveats.items() if applies and guarantee.epsilon is not None
        ]
        if (release_warning := get_release_warning(cell)) and release_warning not in notes:
            notes.insert(0, release_warning)
        metrics = {
            "test risk": context.gaps.test[MEAN_INDEX].to_estimate(),
            "gap": context.gaps.gap[MEAN_INDEX].to_estimate(),
            "membership bits a client": memorization.why.membership_bits,
            "membership test's AUC": memorization.why.attack_auc,
        }
        return cls(
            guarantee,
            {name: estimate for name, estimate in metrics.items() if estimate.is_known},
            notes=notes,
        )

    def get_empirical_metrics(self) -> dict[str, Estimate]:
        """Return the estimates that are shown with ε, by label."""
        return self._empirical_metrics

    def build_blocks(self) -> Iterator[DocumentBlock]:
        guarantee = self.privacy
        epsilon = (
            make_unknown_estimate("there is no noise")
            if guarantee.epsilon is None
            else make_exact_estimate(guarantee.epsilon)
        )
        epsilon = epsilon.apply_increasing(lambda value: float(f"{value:.3g}"))
        label = format_epsilon_label(guarantee.covers_release or not epsilon.is_known)
        yield KeyMetric(f"Privacy {label}", epsilon, show_in_sweep=True)
        if not epsilon.is_known:
            yield Summary(
                "Updates are clipped, but get no noise, so there is no privacy guarantee."
            )
            return
        yield Summary(
            f"The shared model is differentially private for each client, with ε = {epsilon} and "
            f"δ = {guarantee.delta:g}. {_SAMPLING_DESCRIPTIONS[guarantee.sampling]}"
            + ("" if guarantee.covers_release else " This ε covers no release.")
        )
        yield Heading("Privacy")
        yield Explanation(
            "ε bounds what one federation's downlink can show of whether a client took part. The gap "
            "and the membership test show what the final model does reveal. ε covers neither the run "
            "directory nor this report, whose statistics get no noise."
        )
        row = [
            str(epsilon),
            f"{guarantee.delta:g}",
            f"{guarantee.noise_multiplier:.4g}",
            f"{guarantee.clip:g}",
        ]
        headers = [label, "δ", "noise multiplier", "clip", *self._empirical_metrics]
        yield ReportTable(
            "Privacy, beside the gap", headers, [[*row, *self._empirical_metrics.values()]]
        )
