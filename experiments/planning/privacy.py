"""Resolves a study's [privacy] table into the preamble's mechanism and its guarantee.

Two federations are neighbors if one has a client whose updates the other lacks. ε is an upper
bound, from the privacy loss distribution of Google's dp-accounting.
"""

import math
from functools import cache

from fedgap.protocol.config.cell import Population, ResolvedConfig
from fedgap.protocol.config.layout import MessageLayout
from fedgap.protocol.config.preamble import PrivacyConfig
from fedgap.protocol.config.study import PrivacyTable, Study
from fedgap.protocol.errors import InputError

# The aggregators that read only the noisy mean.
_MEAN_AGGREGATORS = ("fedavg", "fedavgm", "fedadam", "fedyogi")
_MIN_NOISE_MULTIPLIER = 0.02  # below it the accountant needs gigabytes, and ε exceeds 1,000


def resolve_privacy(
    study: Study, layout: MessageLayout, population: Population, sampling_rate: float
) -> PrivacyConfig | None:
    """Return the mechanism, or None if `privacy.clip` is unset.

    `sampling_rate` is the fraction of clients sampled in a round. It lowers ε only with
    `privacy.secret_sampling`.

    Raises:
        InputError: The noise is too small to account for, or the guarantee would not hold.
    """
    table = study.privacy
    if table.clip is None:
        return None
    _check_guarantee(study, layout, population)
    accounting_arguments = study.rounds, _get_credited_rate(table, sampling_rate), table.delta
    noise = (
        _find_noise_multiplier(table.epsilon, *accounting_arguments)
        if table.epsilon
        else table.noise_multiplier or 0
    )
    if table.epsilon and noise == _MIN_NOISE_MULTIPLIER:
        raise InputError(
            f"privacy.epsilon: {table.epsilon:g} needs next to no noise. Lower it, or set "
            "privacy.noise_multiplier = 0 in its place to clip without noise."
        )
    if 0 < noise < _MIN_NOISE_MULTIPLIER:
        raise InputError(
            f"privacy.noise_multiplier: give at least {_MIN_NOISE_MULTIPLIER}, or 0 to clip "
            f"without noise, not {noise:g}."
        )
    epsilon = compute_epsilon(noise, *accounting_arguments) if noise else math.inf
    return PrivacyConfig(
        clip=table.clip,
        noise_multiplier=noise,
        epsilon=epsilon if epsilon < math.inf else None,
        delta=table.delta,
    )


def compute_noise_for_rounds(cell: ResolvedConfig, rounds: int) -> float:
    """Return the noise multiplier with which `rounds` rounds have the ε of `cell`, or less."""
    preamble, privacy = cell.preamble, cell.preamble.privacy
    assert privacy and privacy.epsilon is not None
    if rounds == preamble.rounds:
        return privacy.noise_multiplier
    if privacy.epsilon == 0:
        raise InputError(
            f"privacy.noise_multiplier: {privacy.noise_multiplier:g} gives ε = 0, which cannot be "
            "held fixed for another number of rounds. Lower it, or set privacy.epsilon instead."
        )
    rate = _get_credited_rate(cell.study.privacy, preamble.participants / preamble.clients)
    return _find_noise_multiplier(privacy.epsilon, rounds, rate, privacy.delta)


def _get_credited_rate(table: PrivacyTable, sampling_rate: float) -> float:
    """Return the sampling rate for the accountant: 1, unless the sample is secret."""
    return sampling_rate if table.secret_sampling else 1.0


@cache
def compute_epsilon(noise: float, rounds: int, sampling_rate: float, delta: float) -> float:
    """Return ε for `rounds` Gaussian mechanisms, each on a Poisson sample at `sampling_rate`."""
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    if sampling_rate == 1:  # the composition is exactly one mechanism with less noise
        noise, rounds = noise / math.sqrt(rounds), 1
    # The step scales with the spread of one round's privacy loss, so it suits any noise level.
    max_spread = 1 / noise + 1 / noise**2
    spread = min(sampling_rate * math.sqrt(math.expm1(min(noise**-2, 50))), max_spread)
    step = max(
        min(spread / 50, max_spread / 200), max_spread / 20000, spread * math.sqrt(rounds) / 5000
    )
    losses = from_gaussian_mechanism(
        noise,
        value_discretization_interval=step,
        sampling_prob=sampling_rate,
        use_connect_dots=True,
    )
    return float(losses.self_compose(rounds).get_epsilon_for_delta(delta))


@cache
def _find_noise_multiplier(
    target_epsilon: float, rounds: int, sampling_rate: float, delta: float
) -> float:
    """Return the smallest multiplier whose ε is at most `target_epsilon`, to within 0.1%.

    The result is at least `_MIN_NOISE_MULTIPLIER`.
    """
    from scipy.optimize import brentq

    def compute_log_excess(log_noise: float) -> float:
        epsilon = compute_epsilon(math.exp(log_noise), rounds, sampling_rate, delta)
        return math.log(min(max(epsilon, 1e-9), 1e9) / target_epsilon)

    high = math.log(sampling_rate * math.sqrt(rounds) / target_epsilon + 1)
    while compute_log_excess(high) > 0:
        high += 1
    low = high - 0.7
    while compute_log_excess(low) <= 0:
        if low <= math.log(_MIN_NOISE_MULTIPLIER):
            return _MIN_NOISE_MULTIPLIER
        low = max(low - 0.7, math.log(_MIN_NOISE_MULTIPLIER))
    log_multiplier = brentq(compute_log_excess, low, high, xtol=2e-4)
    while compute_log_excess(log_multiplier := log_multiplier + 4e-4) > 0:
        pass
    return math.exp(log_multiplier)


def _check_guarantee(study: Study, layout: MessageLayout, population: Population) -> None:
    """Raise `InputError` if data could reach the model or an observer outside the noisy mean."""
    violations = {
        f"server.algorithm = {study.server.algorithm!r} reads single updates. Use one of "
        f"{', '.join(_MEAN_AGGREGATORS)}": study.server.algorithm not in _MEAN_AGGREGATORS,
        f"client.algorithm = {study.client.algorithm!r} also sends control variates, which "
        "would get no noise. Use one without them, such as 'sgd'": layout.has_role("variate"),
        "the table is standardized, or its missing values are filled, with means of all the "
        "clients' rows, which get no noise. Set data.standardize = false, and scale and fill the "
        "columns beforehand with public numbers": population.constant_bits > 0,
        'downlink.to = "participants" shows who was sampled. Drop it, or privacy.secret_sampling': (
            study.privacy.secret_sampling and study.downlink.to == "participants"
        ),
    }
    for violation in (violation for violation, present in violations.items() if present):
        raise InputError(f"privacy: the guarantee would not hold, since {violation}.")
