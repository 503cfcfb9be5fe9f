import json

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score


@pytest.fixture
def hospitals(tmp_path):
    """One feature, which points the same way everywhere. The last hospital has only the ill."""
    generator = np.random.default_rng(0)
    site, ill = np.repeat(range(4), 200), np.append(generator.random(600) < 0.5, [True] * 200)
    x = generator.normal((ill - 0.5) * (1 + site))
    np.savez(tmp_path / "t.npz", site=site, x=x, y=np.where(ill, "ill", "well"))
    data = {"source": "file", "path": str(tmp_path / "t.npz"), "client_column": "site"}
    study = {
        "rounds": 5,
        "data": data | {"target": "y", "positive": "ill", "standardize": False},
        "model": {"kind": "logistic", "bias": False},
        "client": {"lr": 0.5},
    }
    return study, [(x[site == k], ill[site == k]) for k in range(4)]


@pytest.mark.parametrize(("clients", "runs"), [(4, 1), (2, 2)])
def test_binary_metrics_match_sign_classifier(
    hospitals, analyze_study, compute_z_score, clients, runs
):
    study, tables = hospitals
    analysis = analyze_study(study, {"clients": clients, "replicates.runs": runs})
    binary = dict(analysis["cells"][0]["binary"])
    assert binary.pop("positive") == "ill"
    assert list(binary) == ["held_out", "left_out"][: 1 + (clients < 4)]
    for section in binary.values():
        *mixed, only_ill = section["clients"]
        for client, (x, ill) in zip(mixed, tables, strict=False):
            assert compute_z_score(client["auc"], roc_auc_score(ill, x)) < 3.5
            assert compute_z_score(client["sensitivity"], (x[ill] > 0).mean()) < 3.5
            assert compute_z_score(client["specificity"], (x[~ill] <= 0).mean()) < 3.5
        assert only_ill["auc"]["reason"] == "no scored set has both classes"
        assert (only_ill["positives"], only_ill["specificity"]["value"]) == (100, None)
        mean = np.mean([client["auc"]["value"] for client in mixed])
        assert section["mean"]["auc"]["value"] == pytest.approx(mean)
    assert "AUC" in str(analysis)


@pytest.mark.parametrize("shared", [False, True])
def test_few_clients_give_wide_interval_and_warning(hospitals, analyze_study, shared):
    analysis = analyze_study(hospitals[0], {"clients": 3, "replicates.shared_preamble": shared})
    cell = analysis["cells"][0]
    section = cell["new_clients"]
    wide, narrow = section["test_risk"], section["over_replicates"]["test_risk"]
    assert (section["unit"], section["count"], wide["value"]) == ("table", 4, narrow["value"])
    assert wide["high"] - wide["low"] > 5 * (narrow["high"] - narrow["low"])
    assert sum(member["datasets"] for member in section["members"]) == 3 * 256
    assert "rests on only 4 clients" in str(analysis)


def test_undrawn_client_has_a_reason(hospitals, analyze_study):
    analysis = analyze_study(hospitals[0], {"clients": 1, "replicates.datasets": 2})
    members = analysis["cells"][0]["new_clients"]["members"]
    unseen = [member["gap"] for member in members if not member["datasets"]]
    assert len(unseen) >= 2
    assert all("raise replicates.datasets" in estimate["reason"] for estimate in unseen)
    assert "n/a" in str(analysis)
    json.dumps(analysis, allow_nan=False)


def test_two_stage_source_reports_fresh_clients(analyze_study):
    study = {"clients": 3, "rounds": 1, "data": {"source": "gaussian", "spread": 1}}
    cell = analyze_study(study, {"model.kind": "mean", "replicates.datasets": 16})["cells"][0]
    section = cell["new_clients"]
    assert (section["unit"], section["count"], section["members"]) == ("fresh", 48, [])
    assert section["participation_gap"] == cell["mean"]["participation_gap"]


def test_single_positive_row_gives_wide_auc_interval(analyze_study):
    """Each of six sites has one ill patient, who ranks above all the others."""
    ill = np.arange(360) % 60 == 0
    table = {"site": np.arange(360) // 60, "x": np.sin(np.arange(360)) + 3 * ill, "y": ill * 1}
    data = {"source": "file", "path": table, "client_column": "site", "target": "y"}
    study = {"clients": 4, "rounds": 9, "replicates": {"datasets": 64}, "data": data}
    analysis = analyze_study(study | {"model": {"kind": "logistic"}, "client": {"lr": 1.0}})
    (cell,) = analysis["cells"]
    left_out, wilson = cell["binary"]["left_out"], binomtest(3, 3).proportion_ci(method="wilson")
    for client in left_out["clients"]:
        assert client["auc"]["low"] < wilson.low + 1e-3
    assert left_out["mean"]["specificity"]["low"] < 1 - 1 / 360
    assert all(member["train_error"]["value"] < 0.05 for member in cell["new_clients"]["members"])
    assert "At a new client, expect a test risk of" in " ".join(str(analysis).split())
