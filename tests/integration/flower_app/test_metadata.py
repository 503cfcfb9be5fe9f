"""Metric and config records outside the budget, and Flower's transport of the payload."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects

import fedgap
from fedgap.analyzer.result import Analysis
from fedgap.flower import BudgetGrid, budget_mod, with_budget
from fedgap.protocol.errors import BudgetError
from fedgap.protocol.tensor_payloads import envelopes

START = np.random.default_rng(0).normal(size=5000).astype(np.float32)


def build_legacy_client(fit, *mods, first=None):
    methods = {"fit": lambda _, x, config: fit(x), "get_parameters": lambda _, config: first}
    client = type("Client", (NumPyClient,), methods)
    return ClientApp(lambda context: client().to_client(), mods=[budget_mod, *mods])


def build_legacy_strategy(start, **options):
    first = start and ndarrays_to_parameters(start)
    return FedAvg(fraction_evaluate=0, min_available_clients=4, initial_parameters=first, **options)


def run_legacy_app(grid, directory, start, **options):
    parts = ServerAppComponents(
        strategy=build_legacy_strategy(start, **options), config=ServerConfig(2)
    )
    server = with_budget(ServerApp(server_fn=lambda context: parts), directory, 2)
    server(grid, Context(1, 0, {}, RecordDict(), {}))


def test_secure_aggregation_is_rejected_with_budget_and_counted_without(create_grid, tmp_path):
    def run_app(directory, **budget):
        grid = create_grid(
            build_legacy_client(lambda x: ([x[0] + 0.1], 500, {}), secaggplus_mod), 4
        )
        context = Context(1, 0, {}, RecordDict(), {})
        context = LegacyContext(context, ServerConfig(2), build_legacy_strategy([START]))
        workflow = DefaultWorkflow(SecAggPlusWorkflow(3, 2))
        workflow(BudgetGrid(grid, tmp_path / directory, **budget), context)
        return context.state.array_records["parameters"].to_numpy_ndarrays()[0]

    with pytest.raises(BudgetError, match=r"SecAgg\+"):
        run_app("held", downlink={"bits_per_parameter": 2})
    assert run_app("counted") == pytest.approx(START + 0.2, abs=1e-4)
    assert Analysis.from_directory(tmp_path / "counted")["cells"][0]["system"]["rounds"] == 2


@pytest.mark.parametrize(
    ("size", "record", "with_arrays"),
    [
        (5000, MetricRecord({"update": START.tolist()}), True),
        (5000, MetricRecord({f"w{n}": float(x) for n, x in enumerate(START)}), True),
        (5000, ConfigRecord({"update": START.astype(np.int8).tobytes()}), True),
        (5000, ConfigRecord({"update": [START.tobytes().hex()]}), True),
        (5000, MetricRecord({"update": START[:1200].tolist()}), False),
        (15, MetricRecord({"update": START[:15].tolist()}), False),
    ],
)
def test_update_in_metadata_is_rejected(
    create_grid, create_federation, tmp_path, size, record, with_arrays
):
    def handle_train(message, _):
        arrays = {"arrays": message.content["arrays"]} if with_arrays else {}
        return Message(RecordDict(arrays | {"extra": record}), reply_to=message)

    client = ClientApp(mods=[budget_mod])
    client.train()(handle_train)
    grid = BudgetGrid(create_grid(client, 1), tmp_path / "hidden", 4)
    with pytest.raises(BudgetError, match=r"uplink: .* in the record 'extra'"):
        grid.send_and_receive(create_federation(None, 1).build_messages({"w": START[:size]}))


def test_model_in_server_config_is_rejected(create_federation):
    content = RecordDict({"config": ConfigRecord({"model": START.tobytes()})})
    with pytest.raises(BudgetError, match=r"downlink: .* under 'model'"):
        create_federation(None, bits_per_parameter=2).grid.push_messages(
            [Message(content, 100, "train")]
        )


def test_large_evaluation_results_are_allowed_and_reported(create_federation):
    app = create_federation(lambda x, _: (x, {"losses": START.tolist()}), bits_per_parameter=2)
    with pytest.warns(UserWarning, match="counted, but not capped"):
        app.exchange_tensors({"w": START}, kind="evaluate")
    assert "within budget" not in (verdict := fedgap.verify(app.output_directory))
    assert "beside" in verdict
    assert "beside the model than its whole budget: 2," in str(
        Analysis.from_directory(app.output_directory)["cells"]
    )


def test_budget_error_stops_legacy_app(create_grid, tmp_path):
    client = build_legacy_client(lambda x: (x, 1, {"update": START.tobytes()}))
    with pytest.raises(BudgetError, match="under 'update'"):
        run_legacy_app(create_grid(client, 4), tmp_path / "app", [START])


def test_insufficient_uplink_budget_stops_app(create_federation):
    app = create_federation(lambda x, _: ({"w": x["w"] * 2}, {}), uplink={"bits": 16})
    with pytest.raises(BudgetError, match=r"uplink: .* need at least 24\."):
        app.exchange_tensors({"w": START})


def test_legacy_app_result_is_independent_of_thread_order(create_grid, tmp_path):
    def run_app(name):
        seen, client = [], build_legacy_client(lambda x: ([np.sin(x[0]), x[1]], 1, {}))
        start = [START, np.tri(20, dtype=np.float32)]
        run_legacy_app(
            create_grid(client, 4), tmp_path / name, start, evaluate_fn=lambda *x: seen.append(x[1])
        )
        return seen[-1][0]

    assert run_app("first") == pytest.approx(run_app("second"), abs=1e-5)


def test_quantized_constant_in_client_initial_model_is_reported(create_grid, tmp_path):
    client = build_legacy_client(lambda x: ([x[0] / 2, x[1]], 1, {}), first=[START, np.sin(START)])
    with pytest.warns(UserWarning, match="'1'.*initial_parameters"):
        run_legacy_app(create_grid(client, 4), tmp_path / "app", None)


def test_nodes_share_one_chunked_payload(create_federation):
    app = create_federation(lambda x, _: (x, {}), 5)
    app.exchange_tensors(
        {"w": np.resize(START, 3_000_000) + np.arange(3_000_000, dtype=np.float32)},
        None,
        "evaluate",
    )
    objects = {}
    for message in app.inner_grid.traffic[::2]:
        objects |= get_all_nested_objects(message.content)
    sizes = [len(item.deflate()) for item in objects.values()]
    assert 12e6 < sum(sizes) < 12.01e6
    assert max(sizes) < 6e6


def test_software_version_mismatch_is_rejected(create_federation, monkeypatch):
    app, versions = (
        create_federation(lambda x, _: (x, {}), 1),
        iter(["fedgap A", "fedgap B", "fedgap B"]),
    )
    monkeypatch.setattr(envelopes, "get_software_version", lambda: next(versions))
    assert (
        "The server has fedgap A, and this node fedgap B." in app.exchange_tensors({"w": START})[0]
    )
