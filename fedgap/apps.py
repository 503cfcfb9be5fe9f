"""The ServerApp and ClientApp that run a study, as `flwr run` loads them."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import Context
from threadpoolctl import threadpool_limits

from fedgap import api
from fedgap.client.flower import client_app as clients
from fedgap.experiments.deployment.handshake import (
    build_handshake,
    count_used_nodes,
    create_node,
    make_role_plan,
)
from fedgap.experiments.planning.plan import Plan
from fedgap.protocol.config.settings import parse_settings
from fedgap.server.flower import server_app as server
from fedgap.server.flower.node_pool import NodePool

if TYPE_CHECKING:
    from fedgap.analyzer.result import Analysis


def run_on_nodes(
    node_pool: NodePool,
    study: str,
    output_directory: Path | None,
    node_count: int,
    settings: Mapping[str, Any],
) -> Analysis:
    """Run `study` as `fedgap.run` does, with the server in this process, and return its analysis."""

    def open_runtime(plan: Plan, staging_directory: Path, _: int | None) -> nullcontext[Any]:
        return nullcontext(
            partial(
                server.execute_jobs,
                node_pool,
                build_handshake(plan),
                count_used_nodes(plan, node_count),
                staging_directory,
            )
        )

    with threadpool_limits(1):
        return api.run(study, output_directory, open_runtime, node_count, settings)


def _run_server(node_pool: NodePool, context: Context) -> None:
    config = context.run_config
    output_directory = Path(str(config["out"])) if config["out"] else None
    settings = _parse_assignments(str(config["set"]))
    make_role_plan(str(config["study"]), settings)  # so that missing data is explained
    analysis = run_on_nodes(
        node_pool, str(config["study"]), output_directory, int(config["nodes"]), settings
    )
    print(analysis)
    analysis.raise_for_status()


def _get_node(context: Context) -> clients.StudyNode:
    study = context.node_config.get("study", context.run_config["study"])
    return _load_node(context.run_id, str(study), str(context.run_config["set"]))


@lru_cache(1)
def _load_node(run_id: int, study: str, assignments: str) -> clients.StudyNode:
    """Build the node once per process and run: a simulation process handles many messages."""
    return create_node(make_role_plan(study, _parse_assignments(assignments)), resident=False)


def _parse_assignments(assignments: str) -> dict[str, Any]:
    return parse_settings(filter(str.strip, assignments.split(";")))


server_app = server.create_server_app(_run_server)
client_app = clients.create_client_app(_get_node)
