"""The traits of [B] Definitions 1-10 that a system claims, as observed at the channel.

Components declare their own traits, but the paper's server includes the codecs as well as the
aggregator, and its client includes the uplink. Every trait is conditional on the preamble.
"""

from typing import NamedTuple, Self

from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.preamble import Preamble

KEYLESS_CODECS = ("float32", "index", "sign", "top-k")  # codecs that ignore their keys


def uses_codec_keys(preamble: Preamble) -> bool:
    """Return whether decoding can depend on the RNG keys of the federation and round."""
    links = filter(None, (preamble.uplink, preamble.downlink))
    return any(
        not (link.codec in KEYLESS_CODECS or link.is_lossless(preamble.dimension)) for link in links
    )


class TraitClaims(NamedTuple):
    """The names of the traits claimed for each component."""

    source: list[str]
    client: list[str]
    server: list[str]

    @classmethod
    def from_config(cls, cell: ResolvedConfig) -> Self:
        """Derive the claims from the declared traits and the channel configuration of `cell`."""
        return cls(
            _derive_source_traits(cell), _derive_client_traits(cell), _derive_server_traits(cell)
        )


def _derive_source_traits(cell: ResolvedConfig) -> list[str]:
    """Return the source's traits.

    Fixed clients sample disjoint rows of a table, so their datasets are independent. Clients
    sampled from a population without replacement are only identically distributed.
    """
    traits = set(cell.population.traits)
    if cell.population.two_stage:  # a client's points share its hidden state
        traits.discard("iid-points")
    if cell.draws_clients:
        traits = {"identical-datasets"}
    elif cell.population.drawn_share:
        traits.add("independent-datasets")
    return sorted(traits)


def _derive_client_traits(cell: ResolvedConfig) -> list[str]:
    preamble, traits = cell.preamble, set(cell.description.client_traits)
    if "myopic" in traits:
        traits.add("conforming")
    if (
        preamble.shared_by
        and not preamble.layout.choices
        and ":" not in cell.study.client.algorithm
    ):
        traits.add("deterministic")  # the minibatches are then part of the preamble
    if preamble.uplink is None:
        traits -= {"downlink-only"}
    elif preamble.uplink.error_feedback:  # the residual depends on what was sent
        traits -= {"conforming", "myopic"}
    if preamble.server == "none":
        traits.add("non-federated")
    return sorted(traits)


def _derive_server_traits(cell: ResolvedConfig) -> list[str]:
    preamble, traits = cell.preamble, set(cell.description.server_traits)
    if (downlink := preamble.downlink) is None or preamble.to_participants:
        return []
    if preamble.privacy and preamble.privacy.noise_multiplier:
        traits.discard("deterministic")
    if "time-invariant" in traits:
        traits.add("memoryless")
    if len(set(downlink.budgets)) > 1:
        traits.discard("uniform")
    # Without error feedback, a residual remains only with unequal copies or control variates.
    has_residual = "uniform" not in traits or preamble.layout.has_role("variate")
    has_residual = downlink.error_feedback or (
        has_residual and not downlink.is_lossless(preamble.dimension)
    )
    if has_residual or preamble.noise:  # damping keeps its step scale as state
        traits -= {"memoryless", "time-invariant"}
    if uses_codec_keys(preamble):
        traits.discard("time-invariant")
    return sorted(traits)
