"""The written study reaches the risks that the table's generating model implies."""

import numpy as np
import pytest

import fedgap


@pytest.fixture
def compute_risk(save_table, analyze_study):
    def compute_risk(columns):
        path = fedgap.init(save_table(columns), target="y")
        cell = analyze_study(path, {"replicates.datasets": 32, "references": []})["cells"][0]
        return cell["mean"]["test_risk"]["value"]

    return compute_risk


def test_site_level_and_stepped_features_reach_noise_variance(compute_risk):
    site, dose = np.divmod(np.arange(300), 15)
    noise = np.random.default_rng(0).normal(size=300)
    columns = {"site": site, "arm": site % 2, "dose": dose, "y": 3 * (site % 2) + dose + noise}
    # without the arm it triples
    assert compute_risk(columns) == pytest.approx(noise.var(), rel=0.1)


def test_local_steps_do_not_drift_from_the_pooled_fit(compute_risk):
    site = np.repeat(range(4), [60, 60, 60, 20])
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    x *= np.where(site == 3, 6, 1)
    y = np.where(site == 3, 2, 1) * x + noise
    squared_errors = (np.polyval(np.polyfit(x, y, 1), x) - y) ** 2
    pooled = np.mean([squared_errors[site == index].mean() for index in range(4)])
    assert compute_risk({"site": site, "x": x, "y": y}) < 1.25 * pooled


def test_mlp_is_selected_only_if_it_lowers_risk(init_study):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 600))
    columns = {"site": np.arange(600) % 3, "a": a, "b": b}
    assert init_study(columns | {"y": a * b + noise / 2})["model"]["kind"] == "mlp"
    assert init_study(columns | {"y": a + b + noise / 2})["model"]["kind"] == "linear"


def test_many_weak_features_are_regularized(compute_risk):
    generator = np.random.default_rng(0)
    x, noise = generator.normal(size=(120, 50)), generator.normal(size=120)
    columns = {f"x{n}": x[:, n] for n in range(50)} | {"site": np.arange(120) % 3}
    y = x.sum(axis=1) / 7 + noise
    assert compute_risk(columns | {"y": y}) < y.var()  # least squares on 60 rows would have about 6
