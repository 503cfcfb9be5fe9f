import copy
import itertools
import os
import re
from types import SimpleNamespace

import numpy as np
import pytest

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from fedgap.flower import BudgetGrid, budget_mod


class InProcessGrid(Grid):
    """Flower's Grid for nodes in this process. `traffic` has all messages."""

    run, set_run, create_message = SimpleNamespace(run_id=1), None, None

    def __init__(self, app, node_count):
        self.app, self.traffic, self.unresponsive_nodes = app, [], set()
        self.contexts = {
            100 + node: Context(1, 100 + node, {"partition-id": node}, RecordDict(), {})
            for node in range(node_count)
        }
        self._replies, self._ids = {}, itertools.count()

    def get_node_ids(self):
        return list(self.contexts)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            ids.append(f"message {next(self._ids)}")
            vars(message.metadata)["_message_id"] = ids[-1]
            try:
                reply = self.app(
                    copy.deepcopy(message), self.contexts[message.metadata.dst_node_id]
                )
            except Exception as error:
                reply = Message(Error(2, str(error)), reply_to=message)
            self.traffic += [message, reply]
            if message.metadata.dst_node_id not in self.unresponsive_nodes:
                self._replies[ids[-1]] = copy.deepcopy(reply)
        return ids

    def pull_messages(self, message_ids):
        return [self._replies.pop(item) for item in message_ids if item in self._replies]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))


@pytest.fixture(autouse=True)
def _set_task_identity(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


@pytest.fixture
def create_grid():
    """create_grid(client_app, node_count): a Grid of in-process nodes."""
    return InProcessGrid


class Federation:
    """Nodes whose `create_reply(tensors, partition)` gives the tensors and metrics of their reply."""

    def __init__(self, output_directory, create_reply, count=2, mods=(budget_mod,), **budget):
        def handle_message(message, context):
            tensors = {key: array.numpy() for key, array in message.content["arrays"].items()}
            self.received_tensors[context.node_config["partition-id"]] = dict(tensors)
            tensors, metrics = create_reply(tensors, context.node_config["partition-id"])
            content = {"metrics": MetricRecord(metrics)}
            if message.metadata.message_type == "train":
                content["arrays"] = self.build_record(tensors)
            return Message(RecordDict(content), reply_to=message)

        app = ClientApp(mods=list(mods))
        app.train()(handle_message), app.evaluate()(handle_message)
        self.output_directory, self.received_tensors, self.inner_grid = (
            output_directory,
            {},
            InProcessGrid(app, count),
        )
        self.grid = BudgetGrid(self.inner_grid, output_directory, **budget)

    @staticmethod
    def build_record(tensors):
        return ArrayRecord({key: Array(np.asarray(item)) for key, item in tensors.items()})

    def build_messages(self, tensors, node_indices=None, kind="train"):
        content = RecordDict({"arrays": self.build_record(tensors)})
        return [
            Message(content, 100 + n, kind)
            for n in node_indices or range(len(self.inner_grid.contexts))
        ]

    def exchange_tensors(self, tensors, node_indices=None, kind="train", timeout=None):
        """Return every reply's tensors, or its error's reason."""
        replies = self.grid.send_and_receive(
            self.build_messages(tensors, node_indices, kind), timeout=timeout
        )
        return [
            item.error.reason
            if item.has_error()
            else {key: array.numpy() for key, array in item.content.get("arrays", {}).items()}
            for item in replies
        ]


@pytest.fixture
def create_federation(tmp_path):
    """create_federation(create_reply, count, **budget): logs to a new directory."""
    numbers = itertools.count()
    return lambda *arguments, **options: Federation(
        tmp_path / f"app-{next(numbers)}", *arguments, **options
    )


@pytest.fixture
def load_example(read_code_blocks):
    """load_example({old: new}, budget): the manual's app, edited; or without its two lines."""

    def load_example(edits=None, budget=True):
        source = read_code_blocks("docs/flower-apps.md", "python")[0]
        if not budget:
            source = re.sub(r".*# the server's line\n", "", source).replace("mods=[budget_mod]", "")
        for old, new in (edits or {}).items():
            assert old in source
            source = source.replace(old, new)
        return source

    return load_example
