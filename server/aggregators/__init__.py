"""The registry of aggregation rules."""

from collections.abc import Mapping
from typing import Any

from fedgap.protocol.config import components
from fedgap.protocol.config.study import ServerTable
from fedgap.server.aggregators.base import Aggregator, Reply, RoundUpdates

__all__ = [
    "AGGREGATORS",
    "REFERENCE_ALGORITHMS",
    "Aggregator",
    "Reply",
    "RoundUpdates",
    "build_aggregator",
    "is_anonymous",
]

REFERENCE_ALGORITHMS = ("none", "pooled")
AGGREGATORS = {
    "fedavg": "fedgap.server.aggregators.fedavg:FedAvg",
    "fedavgm": "fedgap.server.aggregators.fedavgm:FedAvgM",
    "fedadam": "fedgap.server.aggregators.adaptive:FedAdam",
    "fedyogi": "fedgap.server.aggregators.adaptive:FedYogi",
    "median": "fedgap.server.aggregators.median:Median",
    "trimmed-mean": "fedgap.server.aggregators.trimmed_mean:TrimmedMean",
    "krum": "fedgap.server.aggregators.krum:Krum",
    "random-vote": "fedgap.server.aggregators.random_vote:RandomVote",
    "plurality": "fedgap.server.aggregators.plurality:Plurality",
    # The references aggregate nothing, and take no options.
    **dict.fromkeys(REFERENCE_ALGORITHMS, "fedgap.protocol.config.components:Options"),
}


def build_aggregator(name: str, options: Mapping[str, Any]) -> Aggregator:
    """Instantiate the aggregator `name` with the `options` of the study's [server] table.

    Raises:
        InputError: `name` is unknown, `options` are invalid, or a plug-in has no `step` method.
    """
    factory = components.resolve_factory(name, AGGREGATORS, "server.algorithm")
    aggregator = components.instantiate_component(
        factory, options, "server", sibling_keys=ServerTable.model_fields
    )
    required_methods = () if name in REFERENCE_ALGORITHMS else ("step",)
    return components.add_default_methods(
        aggregator, Aggregator, "server.algorithm", required_methods
    )


def is_anonymous(name: str, aggregator: Aggregator) -> bool:
    """Return whether the aggregator ignores client identity, so only participants need rows."""
    return name in AGGREGATORS or aggregator.anonymous
