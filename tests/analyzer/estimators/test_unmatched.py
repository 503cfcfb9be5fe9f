"""A fixed test set, and studies of one to three datasets."""

import warnings

import numpy as np
import pandas as pd
import pytest

import fedgap


def make_blobs(count, seed, class_count=3):
    generator = np.random.default_rng(seed)
    labels = generator.integers(class_count, size=count)
    return (generator.normal(size=(count, 8)) + 1.5 * np.eye(8)[labels]).astype("f4"), labels


def make_study(class_count=3, test_row_count=400):
    data = {
        "source": "dataset",
        "train": make_blobs(600, 0, class_count),
        "test": make_blobs(test_row_count, 1, class_count),
    }
    return {
        "clients": 6,
        "rounds": 8,
        "replicates": {"datasets": 1},
        "data": data | {"partition": "dirichlet", "samples": "all"},
        "model": {"kind": "logistic"},
        "client": {"lr": 0.3},
    }


@pytest.fixture(autouse=True)
def raise_runtime_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


@pytest.mark.parametrize(("class_count", "datasets"), [(3, 1), (2, 2), (3, 5)])
def test_means_cover_all_training_rows_and_the_full_test_set(
    analyze_study, compute_z_score, class_count, datasets
):
    study = make_study(class_count)
    analysis = analyze_study(
        study, {"replicates.datasets": datasets, "uplink.bits_per_parameter": 8}
    )
    (cell,), logs = analysis["cells"], fedgap.open(analysis.run_directory)
    for split in ("train", "test"):
        features, labels = study["data"][split]
        probabilities = np.array([logs.model(dataset=d).predict(features) for d in range(datasets)])
        is_correct, losses = (
            probabilities.argmax(2) == labels,
            -np.log(probabilities[:, range(len(labels)), labels]),
        )
        assert cell["mean"][f"{split}_accuracy"]["value"] == pytest.approx(is_correct.mean())
        assert cell["mean"][f"{split}_risk"]["value"] == pytest.approx(losses.mean(), rel=1e-5)
    estimate = cell["mean"]["test_accuracy"]
    assert estimate["high"] - estimate["low"] == pytest.approx(
        2 * 1.96 * is_correct.mean(0).std() / 20, rel=0.1
    )
    assert any("intervals are over rows" in note for note in cell["notes"]) == (datasets < 4)
    assert 'Set data.samples = "half"' in cell["why"]["membership_bits"]["reason"]
    assert cell["mean"]["constant_test_error"]["value"] > 0.4
    if class_count == 2:  # The class means are 1.5 √2 apart, so the optimal AUC is Φ(1.5).
        assert compute_z_score(cell["binary"]["held_out"]["mean"]["auc"], 0.933) < 4


def test_checkpoint_metrics_equal_those_of_a_shorter_run(run_study, analyze_study):
    analysis = run_study(make_study(), {"checkpoints": [3]})
    short = analyze_study(make_study(), {"rounds": 3})
    curve = {point["round"]: point["mean"] for point in analysis["cells"][0]["curve"]}
    for key in ("train_risk", "test_risk", "train_accuracy", "test_accuracy"):
        assert curve[3][key] == short["cells"][0]["mean"][key]
    rows = pd.read_csv(analysis.run_directory / "results.csv").query("quantity == 'test_accuracy'")
    means = rows[rows.client.isna()].set_index("round").value
    assert dict(means) == pytest.approx(
        {t: mean["test_accuracy"]["value"] for t, mean in curve.items()}
    )
    assert "test accuracy" in (analysis.run_directory / "figures/learning-curves.svg").read_text()


def test_row_limit_does_not_truncate_the_test_set(analyze_study):
    settings = {"data.samples": 3, "replicates.datasets": 4}
    uncapped, capped = (
        analyze_study(make_study(), settings | {"log.rows": n})["cells"][0] for n in (600, 1)
    )
    assert capped["digest"] == uncapped["digest"]
    assert capped["mean"]["test_risk"] == uncapped["mean"]["test_risk"]


def test_memorization_is_estimated_with_a_test_set(run_study):
    analysis = run_study(
        make_study(test_row_count=4),
        {"data.samples": "half", "replicates.datasets": 32, "references": ["none", "pooled"]},
    )
    cell = analysis["cells"][0]
    assert cell["why"]["gap"]["low"] > 0
    assert cell["why"]["membership_bits"]["value"] > 0
    assert "Between held-out and trained rows" in " ".join(str(analysis).split())
    assert sorted(pd.read_csv(analysis.run_directory / "rows.csv").query("cell == 0").row) == [
        *range(600)
    ]
    assert any(
        "no row of the test set" in client["gap"].get("reason", "") for client in cell["clients"]
    )


@pytest.mark.parametrize("datasets", [1, 3])
@pytest.mark.parametrize(
    "settings", [{}, {"log.rows": 400}, {"data.group_column": "group"}, {"clients": 5}]
)
def test_few_datasets_agree_with_many(analyze_study, tmp_path, compute_z_score, settings, datasets):
    generator = np.random.default_rng(0)
    x, sites = generator.normal(size=(1200, 6)), np.arange(1200) % 10
    frame = pd.DataFrame(x, columns=[*"abcdef"]).assign(
        site=sites, group=10 * generator.integers(40, size=1200) + sites
    )
    frame.assign(y=x.sum(1) + generator.normal(size=1200)).to_csv(tmp_path / "t.csv", index=False)
    data = {"source": "file", "path": str(tmp_path / "t.csv"), "features": [*"abcdef"]}
    study = {"data": data | {"target": "y", "client_column": "site"}, "model": {"kind": "linear"}}
    (cell,) = analyze_study(study, settings | {"replicates.datasets": datasets})["cells"]
    assert any("intervals are over rows" in note for note in cell["notes"])
    for key, truth in (("train_risk", 1), ("test_risk", 1), ("gap", 0), ("constant_test_risk", 7)):
        estimate = cell["mean"][key]
        assert compute_z_score(estimate, truth) < 4
        assert estimate["high"] - estimate["low"] < 2 * max(truth, 1)
    clients = cell["new_clients"].get("members") or cell["clients"]
    assert sum(client["test_risk"]["value"] is not None for client in clients) >= 5


def test_run_extended_from_one_dataset_equals_a_new_run(run_study, analyze_study, tmp_path):
    run_study(make_study(), out=tmp_path / "out")
    settings = {"replicates.datasets": 4}
    extended = run_study(make_study(), settings, tmp_path / "out")
    assert extended["cells"] == analyze_study(make_study(), settings)["cells"]


def test_settings_that_need_row_scores_are_rejected_without_them(analyze_study, make_small_study):
    with pytest.raises(fedgap.InputError, match=r"data\.pool"):
        analyze_study(make_small_study({"replicates.datasets": 1}))
    with pytest.raises(fedgap.InputError, match=r"log\.rows"):
        analyze_study(make_study(), {"log.rows": 0})
    with pytest.raises(fedgap.InputError, match="needs a table"):
        analyze_study(make_small_study({"data.samples": "half"}))


def test_intervals_over_rows_cover(analyze_study):
    """An untrained mean has the risk E‖z‖² = 2 on a standard Gaussian in the plane, and no gap."""
    data = {"source": "gaussian", "dimension": 2, "pool": 60}
    study = {"clients": 300, "rounds": 1, "replicates": {"datasets": 1}, "data": data}
    clients = analyze_study(study | {"model": {"kind": "mean"}, "client": {"lr": 0}})["cells"][0][
        "clients"
    ]
    for key, truth in (("test_risk", 2), ("gap", 0)):
        coverage = np.mean(
            [client[key]["low"] <= truth <= client[key]["high"] for client in clients]
        )
        assert abs(coverage - 0.95) < 3.5 * np.sqrt(0.95 * 0.05 / 300)
