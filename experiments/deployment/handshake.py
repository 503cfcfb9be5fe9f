"""The handshake: the values that must be equal on a node and on the server."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_limits

from fedgap.experiments.planning.plan import Plan, make_plan
from fedgap.protocol.errors import InputError, MissingInputError
from fedgap.protocol.log.block_checksums import get_immutable_settings, get_resolved_settings
from fedgap.protocol.log.manifest import compute_json_checksum

if TYPE_CHECKING:
    from fedgap.client.flower.client_app import StudyNode

_COMPARED_PACKAGES = ("fedgap", "numba", "numpy", "torch")  # Their arithmetic affects the messages.


def make_role_plan(study: str, settings: Mapping[str, Any], device: str = "cpu") -> Plan:
    """Plan `study` for a server or a node, from the files on its own machine.

    Args:
        study: The name of an example, or the path of a study file.
        settings: Overrides, by dotted key.
        device: The PyTorch device to train on.

    Raises:
        InputError: The study is invalid. If a file or a module is missing, the message adds that
            every machine needs it.
    """
    try:
        return make_plan(study, settings, device)
    except InputError as error:
        if not _is_caused_by_missing_input(error):
            raise
        raise InputError(
            f"{error} The server and every node each need the study, its plug-ins and all of its "
            "data: fedgap emulates a federation, and any node may be assigned any client."
        ) from error


def _is_caused_by_missing_input(error: BaseException) -> bool:
    if isinstance(error, MissingInputError | FileNotFoundError | ModuleNotFoundError):
        return True
    return error.__cause__ is not None and _is_caused_by_missing_input(error.__cause__)


def build_handshake(plan: Plan) -> dict[str, Any]:
    """Return the values that each node compares with its own, keyed by their names in messages.

    The most likely mismatch comes first. Settings that may change on resuming are excluded.
    """
    manifest, versions = plan.manifest, plan.manifest.versions
    return (
        {f"the version of {name}": versions[name].partition("+")[0] for name in _COMPARED_PACKAGES}
        | {"the checksum of fedgap's source": versions["source"]}
        | get_immutable_settings(manifest.study)
        | {f"the checksum of {name}": checksum for name, checksum in manifest.inputs.items()}
        | {
            "the checksum of the preamble": compute_json_checksum(
                list(map(get_resolved_settings, manifest.cells))
            )
        }
    )


def create_node(plan: Plan, resident: bool) -> StudyNode:
    """Prepare this process to host any client of `plan`. See `StudyNode` for `resident`."""
    from fedgap.client.flower.client_app import StudyNode

    plan.prepare_process()
    threadpool_limits(1)
    handshake = build_handshake(plan)
    return StudyNode(plan.manifest.cells, plan.study_directory, handshake, resident, plan.device)


def count_used_nodes(plan: Plan, node_count: int) -> int:
    """Return how many of `node_count` nodes are assigned clients."""
    return min(node_count, max(cell.preamble.clients for cell in plan.manifest.cells))
