"""Support for cells in which only a sample of the clients is scored."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedgap.analyzer.stats.influence import NO_ROW_INFLUENCE, RowInfluence
from fedgap.analyzer.stats.statistic import MEAN_INDEX, Statistic
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.components import Options

_PER_MEMBER_FIELDS = ("names", "samples", "drawn_share", "rows", "test_rows", "groups")


def restrict_to_scored_clients(cell: ResolvedConfig) -> ResolvedConfig:
    """Return a configuration whose only clients are the scored ones, renumbered from 0.

    Where clients are drawn from a table, the scored slots still draw from all members.
    """
    preamble = cell.preamble
    if not (scored := preamble.scored):
        return cell

    def select_clients(config: Options, *names: str, **changes: Any) -> Any:
        lists = {
            name: items for name in names if isinstance(items := getattr(config, name), Sequence)
        }
        selected = {name: type(items)([items[k] for k in scored]) for name, items in lists.items()}  # type: ignore[call-arg]
        return config.model_copy(update=selected | changes)

    is_fixed = not cell.draws_clients
    channels = {"uplink": preamble.uplink, "downlink": preamble.downlink}
    channels = {
        direction: channel and select_clients(channel, "budgets", "lengths")
        for direction, channel in channels.items()
    }
    population = select_clients(cell.population, *_PER_MEMBER_FIELDS * is_fixed)
    population.__dict__.pop("unit_counts", None)  # Invalidate the cached property.
    restricted: ResolvedConfig = select_clients(
        cell,
        *["scored_rows"] * is_fixed,
        preamble=select_clients(
            preamble, *["samples"] * is_fixed, clients=len(scored), scored=None, **channels
        ),
        population=population,
        numbers=scored,
        study=select_clients(
            cell.study, analysis=select_clients(cell.study.analysis, "lambda_", "alpha")
        ),
    )
    return restricted


def add_client_sampling_error(
    statistic: Statistic, full_config: ResolvedConfig, weights: Sequence[int] | None = None
) -> Statistic:
    """Add the error from scoring a sample of the clients to the mean entry of `statistic`.

    With a fraction f of the clients scored, the variance is that over replicates, plus f times that over
    rows, plus 1 - f times that over the clients' values, which include their rows' error.

    Args:
        statistic: [client + 1], ending with the mean over the scored clients.
        full_config: The configuration with all clients.
        weights: [client] The weights of that mean. The default is uniform.
    """
    known_clients = np.flatnonzero(np.isfinite(statistic.value[:MEAN_INDEX]))
    scored = full_config.preamble.get_scored_clients()
    if not len(known_clients):
        return statistic
    client_influence = statistic.row_influence[:MEAN_INDEX] or [NO_ROW_INFLUENCE] * len(scored)
    scored_fraction = len(scored) / full_config.preamble.clients
    client_weights = np.array(weights or [1] * len(scored), float)[known_clients]
    client_weights /= client_weights.sum()
    weighted_rows = [
        client_influence[client].scale_by(weight * math.sqrt(scored_fraction))
        for client, weight in zip(known_clients.tolist(), client_weights, strict=True)
    ]
    # Split-half values (even and odd datasets) exclude the replicates' noise, which is counted
    # separately.
    dataset_count = statistic.influence_values.shape[-1]
    signs = (
        np.resize([1, -1], dataset_count)
        * math.sqrt(1 - 1 / dataset_count)
        * (statistic.degrees_of_freedom >= 1)
    )
    halves = statistic.value[known_clients] + np.outer(
        [1, -1], statistic.influence_values[known_clients] @ signs
    )
    halves = (halves - (halves @ client_weights)[:, None]) * client_weights * len(known_clients)
    # Negative IDs cannot collide with those of rows.
    sampling_influence = RowInfluence.from_mean(~scored[known_clients], halves)
    total = RowInfluence.from_sum(
        [*weighted_rows, sampling_influence.scale_by(math.sqrt(1 - scored_fraction))]
    )
    return replace(statistic, row_influence=[*client_influence, total])
