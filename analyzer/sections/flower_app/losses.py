"""The losses that an app's clients report, and the estimates of their means.

One federation is one draw of the data and of training. Its held-out minus training loss is unbiased
for the generalization error ([B] Definition 12), but nothing in it shows how another draw would
differ. The intervals here are therefore for the gap of this model, whose training loss is exact.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from fedgap.analyzer.sections.rows import RiskRow
from fedgap.analyzer.stats.estimate import (
    Estimate,
    compute_t_interval,
    make_exact_estimate,
    make_unknown_estimate,
)
from fedgap.analyzer.stats.statistic import Statistic, get_client_skew
from fedgap.protocol.arrays import Doubles
from fedgap.protocol.config.components import Options
from fedgap.protocol.log.app_log import AppLogEntry

_NUMPY_CLIENT_METRICS = {"held_out_loss": "loss", "held_out_examples": "num_examples"}


class MetricNames(Options):
    """The keys of [analysis] for an app: the names of the metrics in its replies."""

    train_loss: str = "train_loss"
    held_out_loss: str = "eval_loss"
    held_out_examples: str = "num-examples"
    train_replies: bool = False  # whether to read the losses from train replies, and no others

    @property
    def held_out_deviation(self) -> str:
        """The metric with the standard deviation of the held-out examples' losses."""
        return f"{self.held_out_loss}_sd"

    def accepts_reply(self, reply: AppLogEntry) -> bool:
        """Return whether the losses are read from this type of reply."""
        return (reply.action == "train") == self.train_replies

    def resolve_defaults(self, evaluation_keys: Collection[str]) -> Self:
        """Return a copy with NumPyClient's names for unset names not in `evaluation_keys`."""
        unset_keys = (key for key in _NUMPY_CLIENT_METRICS if key not in self.model_fields_set)
        fallbacks = {
            key: _NUMPY_CLIENT_METRICS[key]
            for key in unset_keys
            if getattr(self, key) not in evaluation_keys
        }
        return self.model_copy(
            update={key: name for key, name in fallbacks.items() if name in evaluation_keys}
        )


class ClientLosses(NamedTuple):
    """One model's losses on one client's training and held-out sets."""

    train: float
    held_out: float
    standard_error: float | None  # the held-out loss's standard error, if its inputs were reported
    degrees_of_freedom: float

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, float], names: MetricNames) -> ClientLosses | None:
        """Return None unless one reply has both losses: two replies describe two different models."""
        if names.train_loss not in metrics or names.held_out_loss not in metrics:
            return None
        example_count = metrics.get(names.held_out_examples, 0)
        deviation = metrics.get(names.held_out_deviation, math.nan)
        standard_error = (
            deviation / math.sqrt(example_count) if example_count > 1 and deviation >= 0 else None
        )
        return cls(
            metrics[names.train_loss],
            metrics[names.held_out_loss],
            standard_error,
            example_count - 1,
        )


def estimate_mean(
    clients: Sequence[ClientLosses], names: MetricNames, population_size: int = 0
) -> RiskRow:
    """Estimate the mean over `population_size` clients; `clients` are all or a random sample.

    For all K clients with standard errors s, the mean's is √(Σ s²) / K, with Welch's degrees of
    freedom. Without s, the t interval is over clients, and is wider for including their differences.
    """
    train, held_out = np.array([client[:2] for client in clients]).T
    if not np.isfinite([train, held_out]).all():
        return make_unknown_row("a client reported a loss that is not finite")
    is_sample = len(clients) < population_size
    if is_sample and len(clients) == 1:
        return make_unknown_row(
            f"only 1 of the {population_size:,} clients that trained reported both losses, which "
            "does not show how clients differ. Evaluate at least 2 in the last round"
        )
    has_errors = all(client.standard_error is not None for client in clients)
    variances = np.array([client.standard_error or 0 for client in clients]) ** 2

    def estimate_with_held_out_noise(values: Doubles) -> Estimate:
        if is_sample:
            noise_variance = variances.mean() if has_errors else values.var(ddof=1)
            return _estimate_from_sample(values, noise_variance, population_size)
        if has_errors:
            denominator = (variances**2 / [client.degrees_of_freedom for client in clients]).sum()
            degrees_of_freedom = max(variances.sum() ** 2 / denominator, 1) if denominator else 1
            return compute_t_interval(
                values.mean(), math.sqrt(variances.sum()) / len(values), degrees_of_freedom
            )
        if len(values) > 1:
            return Statistic.from_mean(values).to_estimate()
        required_metrics = f"{names.held_out_deviation} and {names.held_out_examples}"
        return Estimate(
            reason=f"an interval for one client needs {required_metrics}", observed=values.item()
        )

    gap, test_risk = map(estimate_with_held_out_noise, (held_out - train, held_out))
    train_risk = (
        _estimate_from_sample(train, 0, population_size)
        if is_sample
        else make_exact_estimate(train.mean())
    )
    if min(train.min(), held_out.min()) >= 0:  # as far as can be told, the loss is never negative
        train_risk, test_risk = (
            estimate.apply_increasing(lambda risk: max(risk, 0))
            for estimate in (train_risk, test_risk)
        )
    return RiskRow(train_risk=train_risk, test_risk=test_risk, gap=gap)


def _estimate_from_sample(values: Doubles, noise_variance: float, population_size: int) -> Estimate:
    """Estimate the population mean from n `values` that each have `noise_variance` on average.

    With a fraction f of the clients sampled, the variance is 1 - f times that of a mean over clients,
    plus f times that of the noise. The first includes the noise, so it is taken to be no smaller.
    """
    count, spread = len(values), Statistic.from_mean(values).compute_moments()
    fraction, noise = count / population_size, noise_variance / count
    variance = (1 - fraction) * max(spread.variance, noise) + fraction * noise
    skews = spread.skewness, get_client_skew(count)
    return compute_t_interval(
        values.mean(), math.sqrt(variance), min(spread.degrees_of_freedom, count - 1), skews
    )


def make_unknown_row(reason: str) -> RiskRow:
    """Return a row whose risks and gap are unknown for `reason`."""
    return RiskRow().replace_estimates(
        dict.fromkeys(("train_risk", "test_risk", "gap"), make_unknown_estimate(reason))
    )
