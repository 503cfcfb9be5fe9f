"""The registry of client algorithms."""

from fedgap.client.algorithms.base import Algorithm, Choice, ClientContext, Speech
from fedgap.protocol.config import components
from fedgap.protocol.config.study import ClientTable

__all__ = ["ALGORITHMS", "Algorithm", "Choice", "ClientContext", "Speech", "build_algorithm"]

ALGORITHMS = {
    "sgd": "fedgap.client.algorithms.sgd:Sgd",
    "adam": "fedgap.client.algorithms.adam:Adam",
    "fedprox": "fedgap.client.algorithms.fedprox:FedProx",
    "scaffold": "fedgap.client.algorithms.scaffold:Scaffold",
    "ditto": "fedgap.client.algorithms.ditto:Ditto",
    "fedrep": "fedgap.client.algorithms.fedrep:FedRep",
    "gibbs": "fedgap.client.algorithms.gibbs:Gibbs",
}


def build_algorithm(table: ClientTable) -> Algorithm:
    """Instantiate the algorithm that a study's [client] `table` names.

    Raises:
        InputError: The algorithm is unknown, has invalid options, or lacks `speak` or `finish`.
    """
    factory = components.resolve_factory(table.algorithm, ALGORITHMS, "client.algorithm")
    algorithm = components.instantiate_component(
        factory, table.options, "client", sibling_keys=ClientTable.model_fields
    )
    return components.add_default_methods(
        algorithm, Algorithm, "client.algorithm", ("speak", "finish")
    )
