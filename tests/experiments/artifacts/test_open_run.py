import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import fedgap

CUSTOM_MODULE = """
import torch
from torch import nn

def images():
    pixels = torch.randint(256, (60, 1, 4, 4), dtype=torch.uint8)
    return pixels, (pixels[:, 0, 0, 0] > 127).long()

def saved():
    torch.save(rows := images(), "rows.pt")
    return rows

def network():
    frozen = nn.Linear(16, 6).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), frozen, nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 2))
"""


def read_logged_losses(analysis, dataset, client):
    """The rows that a model was scored on, and its loss on each."""
    (block,) = analysis.run_directory.glob("cells/0000/*")
    rows = pd.read_parquet(block / "rows.parquet").query("member == @client").row
    scores = pd.read_parquet(block / "scores.parquet").query("model == 'final'")
    actual = scores.query("dataset == @dataset and client == @client").sort_values("round")
    return rows.to_numpy(), actual.loss.iloc[-1]


@pytest.fixture
def table(tmp_path):
    generator = np.random.default_rng(0)
    age, dose = generator.normal([[50], [0.01]], [[9], [0.002]], (2, 120))
    ward = generator.choice(["east", "west", "north", None], 120)
    ward[:2] = "rare"
    y = age + 3000 * dose + 10 * (ward == "east") + generator.normal(size=120)
    frame = pd.DataFrame({"age": age, "dose": dose, "ward": ward, "y": y, "z": 2 * age})
    frame["ill"] = np.where(y > 82, "yes", "no")
    frame.loc[::7, "age"] = np.nan
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = {"source": "file", "path": str(tmp_path / "t.csv"), "features": ["age", "dose", "ward"]}
    return frame, {"clients": 2, "rounds": 3, "replicates": {"datasets": 4}, "data": data}


@pytest.mark.parametrize(
    "settings",
    [
        {"model.kind": "linear", "data.target": "y"},
        {"model.kind": "linear", "data.target": "y", "data.standardize": False, "client.lr": 1e-4},
        {"model.kind": "mlp", "data.target": ["y", "z"], "client.personal_steps": 2},
        {"model.kind": "logistic", "data.target": "ill"},
    ],
)
def test_predictions_reproduce_logged_losses(analyze_study, table, settings):
    frame, study = table
    analysis = analyze_study(study, settings)
    rows, losses = read_logged_losses(analysis, dataset=2, client=1)
    model, frame = fedgap.open(analysis.run_directory).model(client=1, dataset=2), frame.iloc[rows]
    predicted, target = model.predict(frame), frame[settings["data.target"]].to_numpy()
    if classes := model.columns.classes:
        actual = -np.log(predicted[np.arange(len(rows)), [*map(classes.index, target)]])
    else:
        actual = ((predicted - target) ** 2).reshape(len(rows), -1).sum(axis=1)
    assert actual == pytest.approx(losses, rel=2e-3, abs=1e-3)
    with pytest.raises(fedgap.InputError, match="has no column 'dose'"):
        model.predict(frame.drop(columns="dose"))


def test_only_the_callers_study_determines_imports(analyze_study, tmp_path):
    (tmp_path / "opened_net.py").write_text(CUSTOM_MODULE)
    (study := tmp_path / "s.toml").write_text(
        "clients = 2\nrounds = 2\nreplicates.datasets = 4\nmodel.kind = 'opened_net:network'\n"
        "data = {source = 'dataset', train = 'opened_net:saved'}"
    )
    analysis = analyze_study(study)
    del sys.modules["opened_net"]
    model = fedgap.open(analysis.run_directory).model(dataset=1)
    names = ["2.weight", "2.bias", "4.weight", "4.bias", "2.running_mean", "2.running_var"]
    assert list(model.state_dict()) == names
    with pytest.raises(fedgap.InputError, match="give the study file too"):
        model.module()
    with pytest.raises(fedgap.InputError, match="does not make the logged model"):
        fedgap.open(analysis.run_directory, "digits").model().module()
    assert "opened_net" not in sys.modules

    module = fedgap.open(analysis.run_directory, study).model(dataset=1).module()
    (rows, losses), (pixels, labels) = (
        read_logged_losses(analysis, 1, 0),
        torch.load(tmp_path / "rows.pt"),
    )
    actual = torch.nn.functional.cross_entropy(module(pixels), labels, reduction="none")
    assert actual.detach().numpy()[rows] == pytest.approx(losses, abs=1e-5)


def test_downlinks_sum_to_final_model(analyze_study, make_small_study):
    """The mean starts at 0."""
    settings = {"data.source": "gaussian", "model.kind": "mean", "replicates.runs": 2}
    logs = fedgap.open(
        analyze_study(make_small_study(settings | {"log.payloads": 12})).run_directory
    )
    messages = logs.transcript(dataset=5, run=1)
    round_messages = [("up", "0"), ("up", "1"), ("up", "2"), ("down", None)]
    assert [m[:3] for m in messages] == [(t, *item) for t in (1, 2, 3) for item in round_messages]
    total = sum(m.vector for m in messages if m.direction == "down")
    assert total == pytest.approx(logs.model(dataset=5, run=1).state_dict()["location"].numpy())
    with pytest.raises(fedgap.InputError, match="not kept"):
        logs.transcript(dataset=6)
    with pytest.raises(fedgap.InputError, match="Dataset 12, run 0 is not in the logs"):
        logs.model(dataset=12)


def test_log_format_1_opens(pytestconfig):
    logs = fedgap.open(pytestconfig.rootpath / "tests/fixtures/format-1/table")
    model = logs.model()
    columns = {
        item["column"]: [item["category"] or 1.0] for item in model.columns.to_json()["inputs"]
    }
    assert np.isfinite(model.predict(columns)).all()
    assert len(logs.transcript()[0].vector) == len(model.vector)


def test_export_writes_tables_figures_and_model(analyze_study, table, run_command, tmp_path):
    frame, study = table
    frame["site"] = np.where(frame.index % 2, r"=A&B_1 \input{x}", "[50%]")
    frame.to_csv(tmp_path / "t.csv", index=False)
    analysis = analyze_study(
        study, {"model.kind": "linear", "data.target": "y", "data.client_column": "site"}
    )
    process = run_command("export", analysis.run_directory, "--width", 3, "--dataset", 1)
    assert process.returncode == 0, process.stderr
    export_directory = analysis.run_directory / "export"

    loss, gap = (
        pd.read_csv(export_directory / "tables/loss.csv"),
        analysis["cells"][0]["mean"]["gap"],
    )
    assert loss.iloc[-1][["gap", "gap, low", "gap, high"]].tolist() == pytest.approx(
        [*gap.values()]
    )
    assert loss.client[0].startswith("'=A")
    latex = (export_directory / "tables/loss.tex").read_text()
    assert latex.isascii()
    assert r"=A\&B\_1 \textbackslash{}input\{x\}" in latex
    assert r"{[}50\%{]}" in latex
    figure = export_directory / "figures/gaps-gap"
    assert int.from_bytes(figure.with_suffix(".png").read_bytes()[16:20]) == 3 * 300
    assert b"/MediaBox [ 0 0 216 " in figure.with_suffix(".pdf").read_bytes()
    assert 'width="216pt"' in figure.with_suffix(".svg").read_text()

    state, metadata = (
        torch.load(export_directory / "model.pt"),
        json.loads((export_directory / "model.json").read_text()),
    )
    row = frame.iloc[3]
    values = [
        row[i["column"]] == i["category"] if i["category"] else row[i["column"]]
        for i in metadata["inputs"]
    ]
    inputs = [
        (v - i["centre"]) * i["factor"] for v, i in zip(values, metadata["inputs"], strict=True)
    ]
    output = state["0.weight"].numpy() @ inputs + state["0.bias"].numpy()
    expected = fedgap.open(analysis.run_directory).model(dataset=1).predict(frame)[3]
    assert isinstance(row.ward, str)
    assert output * metadata["scale"] + metadata["offset"] == pytest.approx(expected, rel=1e-5)


CELLS = [
    {"name": "FedAvg"},
    {"name": "FedProx", "client": {"algorithm": "fedprox", "mu": 5.0}},
    {"name": "Momentum", "server.algorithm": "fedavgm", "server.momentum": 0.5},
]


def test_named_cells_apply_their_overrides(analyze_study, make_small_study):
    analysis = analyze_study(make_small_study({"sweep": {"cells": CELLS, "rounds": [2, 3]}}))
    single_cell = analyze_study(
        make_small_study({"client.algorithm": "fedprox", "client.mu": 5.0})
    )["cells"][0]
    actual = analysis["cells"][3]
    assert (actual["settings"], actual["digest"]) == (
        {"name": "FedProx", "rounds": 3},
        single_cell["digest"],
    )
    assert len({cell["digest"] for cell in analysis["cells"]}) == 6
    assert set(analysis.to_frame().name) == {"FedAvg", "FedProx", "Momentum"}
    assert "FedProx" in str(analysis)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"cells": [{"client.lr": 1}]}, "each cell needs a name"),
        ({"cells": CELLS * 2}, "two cells have the name 'FedAvg'"),
        ({"cells": CELLS, "client.mu": [1]}, "client.mu is swept twice"),
    ],
)
def test_invalid_named_cells_are_rejected(analyze_study, make_small_study, sweep, message):
    with pytest.raises(fedgap.InputError, match=message):
        analyze_study(make_small_study({"sweep": sweep}))
