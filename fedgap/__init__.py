"""How well each client of a federation generalizes under a hard bit budget, and why.

Each public name is imported when it is first used, so that importing fedgap costs nothing.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedgap.analyzer import theory as theory
    from fedgap.analyzer.dimension import dimension as dimension
    from fedgap.analyzer.result import Analysis as Analysis
    from fedgap.analyzer.sections.information.meta_algorithm import MetaAlgorithm as MetaAlgorithm
    from fedgap.api import analyze as analyze
    from fedgap.api import open as open
    from fedgap.api import run as run
    from fedgap.api import verify as verify
    from fedgap.client.algorithms.base import Choice as Choice
    from fedgap.client.algorithms.base import Speech as Speech
    from fedgap.experiments.artifacts.export import export as export
    from fedgap.experiments.budget import budget as budget
    from fedgap.experiments.exact import exact as exact
    from fedgap.experiments.init import init as init
    from fedgap.protocol.codecs import codec as codec
    from fedgap.protocol.config.study import Study as Study
    from fedgap.protocol.errors import FedgapError as FedgapError
    from fedgap.protocol.errors import InputError as InputError
    from fedgap.server.aggregators.base import Reply as Reply

_MODULES_BY_NAME = {
    "Analysis": "analyzer.result",
    "Choice": "client.algorithms.base",
    "FedgapError": "protocol.errors",
    "InputError": "protocol.errors",
    "MetaAlgorithm": "analyzer.sections.information.meta_algorithm",
    "Reply": "server.aggregators.base",
    "Speech": "client.algorithms.base",
    "Study": "protocol.config.study",
    "analyze": "api",
    "budget": "experiments.budget",
    "codec": "protocol.codecs",
    "dimension": "analyzer.dimension",
    "exact": "experiments.exact",
    "export": "experiments.artifacts.export",
    "init": "experiments.init",
    "open": "api",
    "run": "api",
    "theory": "analyzer",
    "verify": "api",
}


def _create_lazy_accessors(module_name: str, modules_by_name: dict[str, str]) -> tuple[Any, Any]:
    """Return a module's `__getattr__` and `__dir__`, which import each name on first use."""

    def get_attribute(name: str) -> Any:
        if name not in modules_by_name:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return getattr(__import__(f"fedgap.{modules_by_name[name]}", fromlist=[name]), name)

    return get_attribute, lambda: sorted(modules_by_name)


__getattr__, __dir__ = _create_lazy_accessors(__name__, _MODULES_BY_NAME)
