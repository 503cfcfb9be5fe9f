"""The likely causes of a divergence, with the study keys that control them."""

from collections.abc import Iterator

from fedgap.protocol.config.preamble import Preamble

_LOW_RATE = 2  # bits a coordinate. At higher rates the quantization error is under about 10%


def describe_causes(preamble: Preamble, precedes_messages: bool = False) -> str:
    """Return sentences that name the causes and their remedies, the most likely first.

    `precedes_messages` is true for a divergence in the first local training, which neither the
    server nor a link can have caused.
    """
    rates = {"client.lr": None} | preamble.learning_rates
    remedies = [
        f"lower {key}" + ("" if rate is None else f" (now {rate})")
        for key, rate in rates.items()
        if key == "client.lr" or not precedes_messages
    ]
    causes = [f"the learning rate: {', or '.join(remedies)}"]
    if not precedes_messages:
        for is_unstable, cause in _find_link_causes(preamble):
            causes.insert(0 if is_unstable else len(causes), cause)
        if (privacy := preamble.privacy) and privacy.noise_multiplier:
            epsilon = "" if privacy.epsilon is None else f" (now {privacy.epsilon:.3g})"
            causes.insert(
                0,
                f"the privacy noise: raise privacy.epsilon{epsilon} or lower "
                f"privacy.noise_multiplier (now {privacy.noise_multiplier:.3g}), or lower "
                f"privacy.clip (now {privacy.clip:g})",
            )
    others = "".join(f" It can also be {cause}." for cause in causes[1:])
    return f"The likely cause is {causes[0]}.{others}"


def _find_link_causes(preamble: Preamble) -> Iterator[tuple[bool, str]]:
    """Yield a cause for each link with a low rate, and whether nothing limits that link's noise."""
    links = (("uplink", preamble.uplink, preamble.participants), ("downlink", preamble.downlink, 1))
    for name, config, averaged_count in links:
        if not config or config.is_lossless(preamble.dimension):
            continue
        if (rate := min(config.lengths) / preamble.dimension) >= _LOW_RATE:
            continue
        bits = min(config.budgets)
        cause = (
            f"the {name}'s budget: raise {name}.bits (now {bits}) or {name}.bits_per_parameter "
            f"(now {bits / preamble.shared_parameter_count:.3g})"
        )
        if not config.error_feedback:
            cause += f", or set {name}.error_feedback = true"
        # No unbiased code of Gaussian vectors has a relative variance under 1 / (4^rate - 1).
        is_noisy = config.unbiased and averaged_count * (4**rate - 1) < 2
        yield is_noisy and not preamble.noise, cause
