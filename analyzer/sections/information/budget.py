"""Bounds that follow from the bit budget alone.

A message of R bits carries at most R ln 2 nats, and mutual information bounds the gap of a bounded
loss (Xu and Raginsky, 2017).
"""

import math
from typing import NamedTuple

from fedgap.analyzer.sections.traits.claims import TraitClaims
from fedgap.protocol.config.cell import ResolvedConfig


class BudgetBounds(NamedTuple):
    """Upper bounds, each None where its conditions fail."""

    others_information: float | None = None  # I(Θ_k; Z_0 | Z_k)
    own_information: float | None = None  # I(Θ_k; Z_k)
    error_gap: float | None = None  # |G_k| of the error rate: √(I(Θ_k; Z_k) / 2n)


def compute_budget_bounds(cell: ResolvedConfig, claims: TraitClaims, client: int) -> BudgetBounds:
    """Return the bounds that hold for the client with index `client`, given `claims`."""
    preamble, population = cell.preamble, cell.population
    if not (preamble.uplink and preamble.downlink) or cell.draws_clients:
        return BudgetBounds()  # with drawn clients, the preamble's n_k depend on the draw
    uplink_nats, downlink_nats = (
        (preamble.rounds * link.lengths[client] + population.constant_bits) * math.log(2)
        for link in (preamble.uplink, preamble.downlink)
    )
    if "downlink-only" not in claims.client:
        return BudgetBounds(downlink_nats)
    own_nats = (
        min(uplink_nats, downlink_nats)
        if "independent-datasets" in claims.source
        else downlink_nats
    )
    if "error" in cell.description.metrics and (
        draw_count := _count_independent_draws(cell, claims, client)
    ):
        overlap = population.drawn_share[client] if population.drawn_share else 0
        if overlap < 1:
            return BudgetBounds(
                downlink_nats, own_nats, math.sqrt(own_nats / (2 * draw_count)) / (1 - overlap)
            )
    return BudgetBounds(downlink_nats, own_nats)


def _count_independent_draws(cell: ResolvedConfig, claims: TraitClaims, client: int) -> int | None:
    """Return how many points or equal-sized groups the training risk averages.

    Return None if it is not such a mean. Hoeffding's lemma also holds for sampling without
    replacement (Hoeffding, 1963, Theorem 4).
    """
    population = cell.population
    if cell.has_row_groups:
        return population.groups[client] if population.groups and not population.held_out else None
    if "iid-points" in claims.source or population.drawn_share:
        return cell.preamble.samples[client]
    return None


def compute_entropy_bounds(cell: ResolvedConfig, claims: TraitClaims) -> list[float]:
    """Return [client] the maximum entropy in nats of a noiseless model, given the preamble."""
    preamble = cell.preamble
    bits = [32 * preamble.model_size] * preamble.clients
    if preamble.downlink and "downlink-only" in claims.client:
        bits = [
            min(preamble.rounds * message_bits + cell.population.constant_bits, bits[0])
            for message_bits in preamble.downlink.lengths
        ]
    return [bit_count * math.log(2) for bit_count in bits]
