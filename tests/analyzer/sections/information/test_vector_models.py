"""Information terms for parameter vectors: closed forms, and terms that must be unavailable."""

import numpy as np
import pytest

import fedgap

TERMS = ("mutual_information", "lautum_information", "mutual_plus_lautum")
NETWORK = {
    "clients": 2,
    "rounds": 2,
    "replicates": {"datasets": 256},
    "data": {"source": "linear", "dimension": 4, "samples": 10},
    "model": {"kind": "mlp", "hidden": [6]},
    "client": {"lr": 0.05, "batch_size": 5},
    "uplink": {"bits_per_parameter": 4},
    "downlink": {"bits_per_parameter": 4},
}


def compute_closed_forms(noise, spread=0.0):
    """Return I, L and their sum for the example `gaussian-mean`."""
    ratio = (1 - 0.5**6) ** 2 * (spread**2 + 1 / 10) / (4 * noise**2)
    mutual = 1.5 * np.log1p(ratio)
    return dict(zip(TERMS, (mutual, 3 * ratio - mutual, 3 * ratio), strict=True))


@pytest.mark.parametrize(("noise", "spread"), [(0.2, 0), (1.0, 0), (0.3, 0.4)])
def test_noisy_gaussian_mean_matches_closed_forms(analyze_study, compute_z_score, noise, spread):
    (cell,) = analyze_study("gaussian-mean", {"client.noise": noise, "data.spread": spread})[
        "cells"
    ]
    terms = cell["clients"][0]["data_dependent"]
    for term, expected in compute_closed_forms(noise, spread).items():
        assert compute_z_score(terms[term], expected) < 4
        assert terms[term]["high"] - terms[term]["low"] < 0.5 * expected
    assert "P(θ | z_k)" in cell["clients"][0]["model_dependent"]["mutual_information"]["reason"]


@pytest.mark.parametrize("noise", [0.05, 0.01, 1e-3, 1e-5, 1e-9, 0])
def test_estimates_and_bounds_hold_as_noise_vanishes(analyze_study, compute_z_score, noise):
    (cell,) = analyze_study("gaussian-mean", {"client.noise": noise, "replicates.datasets": 1024})[
        "cells"
    ]
    expected_terms = compute_closed_forms(noise) if noise else dict.fromkeys(TERMS, np.inf)
    for term, expected in expected_terms.items():
        estimate = cell["clients"][0]["data_dependent"][term]
        if estimate["value"] is None:
            assert estimate["reason"]
            assert estimate.get("at_least", 0) <= expected
            assert not noise or expected <= estimate.get("at_most", np.inf) * 1.05
        else:
            assert compute_z_score(estimate, expected) < 4
    assert noise > 0.01 or cell["clients"][0]["data_dependent"][TERMS[0]]["value"] is None


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("runs", [1, 16])
@pytest.mark.parametrize("noise", [0, 0.01, 3.0])
def test_untrained_network_has_no_positive_information(analyze_study, shared, runs, noise):
    overrides = {
        "client.lr": 0,
        "client.noise": noise,
        "replicates.runs": runs,
        "replicates.shared_preamble": shared,
    }
    for client in analyze_study(NETWORK, overrides)["cells"][0]["clients"]:
        for family in ("data_dependent", "model_dependent"):
            for term in TERMS:
                estimate = client[family][term]
                assert estimate.get("low", 0) <= 1e-9
                assert estimate.get("at_least", 0) <= 1e-9
        assert not shared or client["data_dependent"][TERMS[0]]["value"] == pytest.approx(
            0, abs=1e-6
        )


def test_quantized_network_has_terms_given_preamble(analyze_study):
    (unshared,) = analyze_study(NETWORK, {"client.noise": 0.3})["cells"]
    assert "shared_preamble" in unshared["clients"][0]["data_dependent"][TERMS[0]]["reason"]
    analysis = analyze_study(NETWORK, {"client.noise": 0.3, "replicates.shared_preamble": True})
    (cell,) = analysis["cells"]
    assert cell["information"]["given_preamble"]
    assert cell["clients"][0]["data_dependent"]["mutual_plus_lautum"]["low"] > 0
    meta = fedgap.MetaAlgorithm.open(analysis.run_directory)
    samples = meta.given(5).sample(4000)
    assert samples.mean(axis=0) == pytest.approx(meta.given(5).mean(), abs=5 * 0.3 / np.sqrt(4000))
    assert meta.posterior(meta.given(5).mean()).argmax() == 5


@pytest.mark.parametrize("overrides", [{}, {"client.noise": 1e-4}])
@pytest.mark.parametrize("shared", [False, True])
def test_network_report_has_no_triangle_or_noise_advice(run_study, overrides, shared):
    analysis = run_study(NETWORK, overrides | {"replicates.shared_preamble": shared})
    for family in ("data_dependent", "model_dependent"):
        triangle = dict(analysis["cells"][0]["clients"][0][family]["triangle"])
        assert triangle.pop("support") is None
        assert [side["value"] for side in triangle.values()] == [None] * 5
    assert not list(analysis.run_directory.glob("figures/triangles*"))
    assert "client.noise" not in str(analysis) + analysis.report.read_text()


def test_error_gap_bound_requires_no_personal_steps(analyze_study):
    study = {
        "clients": 2,
        "rounds": 2,
        "replicates.datasets": 8,
        "uplink": {"bits": 3},
        "downlink": {"bits": 5},
    }
    client = analyze_study("digits", study | {"data.samples": 400})["cells"][0]["clients"][0]
    information = 2 * 3 * np.log(2)
    assert client["budget_bounds"]["own_information"] == pytest.approx(information)
    assert client["budget_bounds"]["error_gap"] == pytest.approx(
        np.sqrt(information / 800) / (1 - 400 / 898.5), rel=0.01
    )
    personal = analyze_study("digits", study | {"client.personal_steps": 1})["cells"][0]["clients"][
        0
    ]
    assert personal["budget_bounds"]["error_gap"] is None
