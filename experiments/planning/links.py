"""Resolves a study's [uplink] and [downlink] tables into the preamble's channel configurations.

In a neural network, bias costs far more test risk than noise does, so links are unbiased if
possible. Noise of relative variance V makes a step of c times the distance to the optimum diverge
once c (1 + V) > 2. Past that point the server damps a network's steps, and other models use error
feedback. A server with momentum also compensates for the delay: see `DelayCompensationConfig`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedgap.protocol.arrays import Doubles
from fedgap.protocol.codecs import codec
from fedgap.protocol.codecs.dense.norm_coding import MIN_ESCAPE_BITS
from fedgap.protocol.codecs.low_rank.matrices import (
    MIN_FACTORED_ENTRIES,
    count_matrix_entries,
    should_pass_shapes,
)
from fedgap.protocol.config.components import MAX_INTEGER
from fedgap.protocol.config.layout import MessageLayout
from fedgap.protocol.config.preamble import (
    ChannelConfig,
    ChannelNoise,
    DelayCompensationConfig,
    VariateScales,
)
from fedgap.protocol.config.study import LinkTable, Study
from fedgap.protocol.errors import BudgetError, InputError
from fedgap.protocol.tensor_payloads.uplink_noise import MAX_STABLE_VARIANCE
from fedgap.server.aggregators import Aggregator

# Of one message, because a client's control variate accumulates its noise without averaging.
MAX_STABLE_VARIATE_VARIANCE = 0.3
MIN_DAMPED_BITS = 16  # per message; with fewer, the noise depends too much on the norm


class ResolvedLinks(NamedTuple):
    """Both directions, and the constants that keep training stable on them."""

    uplink: ChannelConfig
    downlink: ChannelConfig
    noise: ChannelNoise | None = None
    compensation: DelayCompensationConfig | None = None
    variate_scales: VariateScales | None = None


def resolve_links(
    study: Study,
    layout: MessageLayout,
    aggregator: Aggregator,
    samples: Sequence[int],
    client_count: int,
    participants: int,
) -> ResolvedLinks:
    """Resolve both links, choosing defaults for the keys that the study leaves unset.

    Raises:
        InputError: The links' keys are invalid or inconsistent.
        BudgetError: A budget is too small for its codec.
    """
    uplink_table, downlink_table = study.uplink, study.downlink
    if layout.model.stop > MAX_INTEGER:  # the code below computes with floats
        raise InputError(
            f"model: it has over {MAX_INTEGER:,} parameters, far more than fit in memory."
        )
    if layout.has_role("vote"):
        tables = {"uplink": uplink_table, "downlink": downlink_table}
        uplink, downlink = (
            _resolve_vote_link(*item, client_count, layout.choices) for item in tables.items()
        )
        return ResolvedLinks(uplink, downlink)
    matrix_entries = count_matrix_entries(_list_message_shapes(layout))
    has_variates = layout.has_role("variate")
    uplink, variances = _resolve_link(
        "uplink", uplink_table, client_count, layout, True, bool(uplink_table.error_feedback)
    )
    expected_participants = max(participants * (1 - study.server.dropout), 1)
    noise = _compute_aggregate_variance(
        variances, samples, min(expected_participants, aggregator.max_averaged_updates)
    )
    is_unstable = (
        uplink_table.error_feedback is None and noise * aggregator.gain > MAX_STABLE_VARIANCE
    )
    can_damp = matrix_entries and not has_variates and min(uplink.lengths) >= MIN_DAMPED_BITS
    is_unstable |= (
        uplink_table.error_feedback is None
        and has_variates
        and float(variances.max()) > MAX_STABLE_VARIATE_VARIANCE
    )
    if is_unstable and not can_damp:
        uplink = _resolve_link("uplink", uplink_table, client_count, layout, False, True)[0]
        noise, is_unstable = 0, False
    uplink_odds = _estimate_distortion_odds(uplink, variances, layout)

    # Residuals that differ between clients, or that hold variates, need the least-squares scale.
    downlink, variances = _resolve_link(
        "downlink", downlink_table, client_count, layout, True, False
    )
    is_broadcast = (
        len(set(downlink.budgets)) == 1 and "uniform" in aggregator.traits and not has_variates
    )
    if study.downlink.to == "participants" and participants < client_count:
        is_broadcast = False
        if downlink_table.error_feedback is False:
            raise InputError(
                'downlink.error_feedback: to = "participants" sends all that a client lacks, so '
                "it cannot be false."
            )
    is_low_rate = variances.any() and MIN_DAMPED_BITS <= downlink.lengths[0] < layout.shared.stop
    if (
        downlink_table.error_feedback is None
        and matrix_entries >= MIN_FACTORED_ENTRIES
        and is_broadcast
        and is_low_rate
    ):
        total_variance = (1 + noise) * (1 + variances[0]) - 1
        is_damped = True
    else:
        has_feedback = downlink_table.error_feedback is not False
        downlink = _resolve_link(
            "downlink", downlink_table, client_count, layout, False, has_feedback
        )[0]
        total_variance, is_damped = noise, is_unstable
    links = ResolvedLinks(
        uplink, downlink, ChannelNoise(uplink=noise, total=total_variance) if is_damped else None
    )
    if all(link.is_lossless(layout.variates.stop) for link in (uplink, downlink)):
        return links
    if aggregator.has_momentum:
        delay = uplink_odds * uplink.error_feedback + total_variance
        links = links._replace(
            compensation=DelayCompensationConfig(delay=delay, uplink_variance=noise)
        )
    if has_variates:
        # 1 - q is the fraction of a vector that a link delivers. The exponents are empirical.
        delivered = 1 / (1 + _estimate_distortion_odds(downlink, variances, layout))
        scales = VariateScales(unit=min(1 / (1 + uplink_odds), delivered**2), increment=delivered)
        links = links._replace(variate_scales=scales)
    return links


def count_tolerated_outliers(aggregator: Aggregator, uplink: ChannelConfig) -> int:
    """Return how many of all clients' updates `aggregator` can discard.

    It is 0 if a message of `uplink` is too short to carry an arbitrary norm.
    """
    if min(uplink.lengths) < MIN_ESCAPE_BITS:
        return 0
    return max(int(aggregator.count_tolerated(np.array([len(uplink.lengths)]))[0]), 0)


def _estimate_distortion_odds(
    link: ChannelConfig, unbiased_variances: Doubles, layout: MessageLayout
) -> float:
    """Return the clients' mean q / (1 - q), for the distortion q at the least-squares scale.

    That is the mean delay of error feedback in rounds, and also the variance of the unbiased code.
    Where `unbiased_variances` is 0 for unknown, q is the limit 2^(-2b) at b bits a coordinate.
    """
    if link.is_lossless(layout.variates.stop):
        return 0
    distortions = 4.0 ** (-np.array(link.lengths) / layout.variates.stop)
    return float(np.maximum(distortions / (1 - distortions), unbiased_variances).mean())


def _compute_aggregate_variance(
    variances: Doubles, samples: Sequence[int], participants: float
) -> float:
    """Return Σ w_k² q_k, for a typical round's weights w and the messages' relative variances q."""
    sizes = np.array(samples) / np.mean(samples)
    client_variances = variances if len(variances) == len(sizes) else variances.mean()
    return float(min(np.mean(sizes**2 * client_variances) / participants, variances.max()))


def _resolve_link(
    section: str,
    table: LinkTable,
    client_count: int,
    layout: MessageLayout,
    unbiased: bool,
    error_feedback: bool,
) -> tuple[ChannelConfig, Doubles]:
    """Return a link and [client] its variance. Error feedback implies the least-squares scale."""
    dimension, shapes = layout.variates.stop, _list_message_shapes(layout)
    if np.max(table.bits_per_parameter or 0) > MAX_INTEGER / dimension:
        raise InputError(
            f"{section}.bits_per_parameter: a budget has at most {MAX_INTEGER:,} bits."
        )
    name, budgets = table.codec, table.compute_budgets(layout.shared.stop, client_count, section)
    if budgets is None:
        name, budgets = "float32" if name == "auto" else name, [32 * dimension] * client_count
    unbiased = unbiased and not error_feedback
    if not (
        should_pass_shapes(shapes, max(budgets), unbiased) if table.shapes is None else table.shapes
    ):
        shapes = ((dimension,),)
    options = {"section": section, "sibling_keys": tuple(type(table).model_fields), **table.options}
    codecs = {
        bits: codec(name, dimension, bits, unbiased, shapes=shapes, **options)
        for bits in sorted(set(budgets))
    }
    table.require_budget(section, "sign")
    lengths = tuple(codecs[bits].length for bits in budgets)
    link = ChannelConfig(
        codec=name,
        options=table.options,
        budgets=tuple(budgets),
        lengths=lengths,
        unbiased=unbiased,
        error_feedback=error_feedback and min(lengths) < 32 * dimension,
        shapes=shapes,
    )
    return link, np.array([codecs[bits].variance for bits in budgets])


def _resolve_vote_link(
    section: str, table: LinkTable, client_count: int, choice_count: int
) -> ChannelConfig:
    """Return a link that carries an index below `choice_count`."""
    if table.codec != "auto" or table.error_feedback or table.shapes:
        raise InputError(f"{section}: votes are sent exactly, so only a budget can be set.")
    min_bits = max((choice_count - 1).bit_length(), 1)
    budgets = table.compute_budgets(1, client_count, section) or [min_bits] * client_count
    if min(budgets) < min_bits:
        raise BudgetError(
            f"{section}: a vote for one of {choice_count} models needs at least {min_bits} bits, "
            f"not {min(budgets)}."
        )
    codec(
        "index", 1, min_bits, section=section, sibling_keys=LinkTable.model_fields, **table.options
    )
    lengths = (min_bits,) * client_count
    return ChannelConfig(codec="index", budgets=lengths, lengths=lengths, unbiased=True)


def _list_message_shapes(layout: MessageLayout) -> tuple[tuple[int, ...], ...]:
    """Return the shapes of a message's tensors, in order."""
    roles = ("shared", "variate")
    return tuple(tensor.shape for role in roles for tensor in layout.tensors if tensor.role == role)
