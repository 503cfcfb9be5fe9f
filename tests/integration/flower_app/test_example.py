"""The manual's app: an ordinary Flower PyTorch app, with and without its two lines."""

import pyarrow.parquet as pq
import pytest
from flwr.app import Context, RecordDict

import fedgap
from fedgap.analyzer.result import Analysis

KEEP_RESULT = {"    strategy.start(": "    global result\n    result = strategy.start("}

SIMULATE = """
import app
from flwr.simulation import run_simulation
ray = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 200_000_000}
backend = {"init_args": ray, "client_resources": {"num_cpus": 1}}
run_simulation(app.server, app.client, 4, backend_config=backend)
"""

PROJECT = """
project = {name = "digits-app", version = "1.0.0"}
[tool.flwr.app]
publisher = "test"
components = {serverapp = "app:server", clientapp = "app:client"}
"""


@pytest.fixture
def measure_accuracy(load_example, create_grid, tmp_path, monkeypatch):
    """measure_accuracy(edits, budget): at the last round, with all nodes in this process."""
    monkeypatch.chdir(tmp_path)

    def measure_accuracy(edits, budget):
        exec(load_example(KEEP_RESULT | edits, budget), app := {})
        app["server"](create_grid(app["client"], 4), Context(1, 0, {}, RecordDict(), {}))
        return app["result"].evaluate_metrics_clientapp[10]["accuracy"]

    return measure_accuracy


def read_replies(output_directory, kind):
    rows = pq.read_table(
        output_directory / "messages", filters=[("direction", "=", "up"), ("kind", "=", kind)]
    )
    return rows.drop_columns("payload").to_pylist(maps_as_pydicts="strict")


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.slow
def test_two_bits_cost_less_than_a_point_of_accuracy(measure_accuracy, seed):
    edits = {"manual_seed(0)": f"manual_seed({seed})"}
    plain = measure_accuracy(edits, budget=False)
    budgeted = measure_accuracy(edits, budget=True)
    print(f"accuracy: {plain:.2%} plain, {budgeted:.2%} at 2 bits")
    assert plain > 0.9
    assert abs(budgeted - plain) < 0.01


@pytest.mark.slow
def test_example_runs_on_simulation_engine(load_example, measure_accuracy, stock, tmp_path):
    (tmp_path / "app.py").write_text(load_example())
    output = stock.run("python", "-c", SIMULATE)
    (output_directory,) = tmp_path.glob("runs/*")
    assert "160 messages are in order and within budget" in fedgap.verify(output_directory), output
    last = [
        row["numbers"]["accuracy"]
        for row in read_replies(output_directory, "evaluate")
        if row["round"] == 10
    ]
    assert abs(sum(last) / 4 - measure_accuracy({}, budget=False)) < 0.01
    (cell,) = Analysis.from_directory(output_directory)["cells"]
    assert [row["name"] for row in cell["clients"]] == ["0", "1", "2", "3"]
    assert cell["mean"]["gap"]["low"] > 0


@pytest.mark.slow
def test_ten_million_parameters_on_stock_supernodes(load_example, stock, tmp_path):
    edits = {
        "nn.Linear(576, 10)": "nn.Linear(576, 17_100), nn.ReLU(), nn.Linear(17_100, 10)",
        "min_available_nodes=4": "min_available_nodes=2",
        "num_rounds=10": "num_rounds=2",
        "lr=0.1": "lr=0.02",
        '"runs/': f'"{tmp_path}/runs/',
    }
    (tmp_path / "app.py").write_text(load_example(edits))
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    stock.deploy(2)
    output = stock.run("flwr", "run", ".", "here", "--stream")
    runs = list(tmp_path.glob("runs/*"))
    assert runs, output
    # A SuperNode replies before it saves its context. If the next message arrives in between,
    # the node reports lost state, and that message is sent again.
    replies = read_replies(runs[0], "train") + read_replies(runs[0], "evaluate")
    completed = [reply for reply in replies if reply["status"] != "lost state"]
    assert [reply["kind"] for reply in completed] == ["train"] * 4 + ["evaluate"] * 4, output
    assert f"{2 * len(replies)} messages are in order and within budget." in fedgap.verify(runs[0])
    for reply in completed[:4]:
        assert reply["parameters"] > 1e7
        assert reply["bits"] == reply["parameters"] // 4 * 8
    assert min(reply["numbers"]["accuracy"] for reply in completed[6:]) > 0.5
