"""A Ray cluster of two nodes. It prints its address, then executes commands from standard input."""

import sys

from ray._raylet import GcsClient
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import GetClusterResourceStateReply

is_empty = "empty" in sys.argv
cluster = Cluster(True, head_node_args={"include_dashboard": False, "num_cpus": 1 - is_empty})
if not is_empty:
    second = cluster.add_node(num_gpus=1)  # A logical resource: no GPU is needed.
print(cluster.address, flush=True)


def count_pending_requests():
    """Return the pending requests that reserve a block's memory, as the autoscaler counts them."""
    reply = GcsClient(cluster.address).get_cluster_resource_state()
    state = GetClusterResourceStateReply.FromString(reply).cluster_resource_state
    requests = state.pending_resource_requests
    return sum(
        request.count for request in requests if request.request.resources_bundle["memory"] > 400e6
    )


for command in map(str.strip, sys.stdin):
    if command == "replace":
        cluster.remove_node(second, allow_graceful=False)
    if command in ("replace", "add"):
        second = cluster.add_node()
    response = (
        count_pending_requests()
        if command == "demand"
        else second.all_processes["raylet"][0].process.pid
    )
    print(response, flush=True)
cluster.shutdown()
