"""Polls the Ray head for the cluster's capacity, in a thread because a frozen head blocks calls."""

import os
import sys
import threading
import time
from typing import Any

import ray
from rich.filesize import decimal

from fedgap.protocol.clock import get_active_time
from fedgap.protocol.errors import InputError, StoppedError

_POLL_SECONDS = 1
_NODE_TIMEOUT_SECONDS = 300  # Long enough for an autoscaler to add a node.
_HEAD_TIMEOUT_SECONDS = 60  # Ray allows a restarting head the same time.
_NOTICE_DELAY_SECONDS = 5  # A shorter wait for a node is not printed.


class ClusterMonitor:
    """Tracks the cluster's capacity for tasks that each reserve `resources`.

    Attributes:
        slot_count: How many such tasks the cluster can run concurrently.
        last_saturated_time: The last active time at which no slot was free.
    """

    def __init__(self, resources: dict[str, float], timeout_seconds: float) -> None:
        self._resources, self._timeout_seconds = resources, timeout_seconds
        self._driver_node_id = ray.get_runtime_context().get_node_id()
        self._last_capacity_time = self._last_response_time = get_active_time()
        self._last_running_time = self.last_saturated_time = self._last_response_time
        self._last_notice = ""
        self._poll_head()
        threading.Thread(target=self._poll_forever, daemon=True).start()

    def check_memory(self, memory_bytes: int) -> None:
        """Raise `InputError` if no node has `memory_bytes`. Use only if the cluster cannot grow."""
        if memory_bytes > self._max_node_bytes:
            raise InputError(
                f"A block needs {decimal(memory_bytes)} of memory. {self._describe_limit()}"
            )

    def check_health(self, has_running_tasks: bool, memory_bytes: int) -> None:
        """Check the head and the capacity. While no task runs, print once what the run waits for.

        Args:
            has_running_tasks: Whether any task of this run has started and not yet finished.
            memory_bytes: The smallest memory reservation among the submitted tasks.

        Raises:
            StoppedError: The head has not responded, or no node could fit a task, for too long.
        """
        if memory_bytes:
            self._resources = self._resources | {"memory": memory_bytes}
        now, processor = get_active_time(), "GPU" if "GPU" in self._resources else "CPU"
        requirement = f"{processor} and {decimal(memory_bytes)} of memory"
        head_timeout = max(self._timeout_seconds, _HEAD_TIMEOUT_SECONDS)
        node_timeout = max(self._timeout_seconds, _NODE_TIMEOUT_SECONDS)
        if now - self._last_response_time > head_timeout:
            raise StoppedError(
                f"The head of the Ray cluster has not responded for {head_timeout:g} s."
            )
        if self.slot_count:
            self._last_capacity_time = now
        elif now - self._last_capacity_time > node_timeout:
            raise StoppedError(
                f"The Ray cluster has had no node with a {requirement} for {node_timeout:g} s."
                + (f" {self._describe_limit()}" if 0 < self._max_node_bytes < memory_bytes else "")
                + (f" It lost {', '.join(self._lost_node_names)}." if self._lost_node_names else "")
            )
        saturated_seconds = self.last_saturated_time - self._last_running_time
        if has_running_tasks:
            self._last_running_time, self._last_notice = now, ""
        elif now - self._last_capacity_time > _NOTICE_DELAY_SECONDS:
            self._print_notice(
                f"Waiting up to {node_timeout:g} s for a Ray node with a {requirement}."
            )
        elif self.slot_count and saturated_seconds > self._timeout_seconds:
            self._print_notice(
                f"Waiting for a free {requirement}. `ray status` shows what the cluster is using."
            )

    def _describe_limit(self) -> str:
        return (
            f"The largest Ray node offers {decimal(self._max_node_bytes)}. Use a larger node, or "
            "lower replicates.block in a new run directory."
        )

    def _print_notice(self, notice: str) -> None:
        if notice != self._last_notice:
            print(notice, file=sys.stderr)
        self._last_notice = notice

    def _poll_forever(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                self._poll_head()
            except ray.exceptions.RayError, TimeoutError:
                continue  # `check_health` enforces the head's timeout.

    def _poll_head(self) -> None:
        nodes: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
        if any(node["NodeID"] == self._driver_node_id and not node["Alive"] for node in nodes):
            os._exit(1)  # The driver may be blocked on its dead node. The supervisor replaces it.
        node_resources = [node["Resources"] for node in nodes if node["Alive"]]
        self.slot_count = sum(map(self._count_slots, node_resources))
        cpu_nodes = [resources for resources in node_resources if "CPU" in resources]
        self._max_node_bytes = int(max((node.get("memory", 0) for node in cpu_nodes), default=0))
        self._lost_node_names = sorted({node["NodeName"] for node in nodes if not node["Alive"]})
        if not self._count_slots(ray.available_resources()):
            self.last_saturated_time = get_active_time()
        self._last_response_time = get_active_time()

    def _count_slots(self, available: dict[str, float]) -> int:
        return int(min(available.get(name, 0) / amount for name, amount in self._resources.items()))
