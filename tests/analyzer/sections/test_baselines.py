"""Paired comparisons with the references, and per-client verdicts."""

import numpy as np
import pytest

import fedgap

MEAN_STUDY = {
    "clients": 4,
    "rounds": 1,
    "references": ["none", "pooled", "float32"],
    "replicates": {"datasets": 1024},
    "data": {"source": "gaussian", "dimension": 40, "samples": 10},
    "model": {"kind": "mean"},
    "client": {"steps": 1, "lr": 0.5},
    "uplink": {"bits_per_parameter": 2},
}


def make_table_study(directory, x, y, site, **overrides):
    np.savez(directory / "t.npz", x=x, y=y, site=site)
    data = {
        "source": "file",
        "path": str(directory / "t.npz"),
        "client_column": "site",
        "target": "y",
    }
    return {"replicates": {"datasets": 128}, "data": data, "client": {"lr": 0.2}} | overrides


def test_risk_decomposition_matches_closed_form(analyze_study, compute_z_score):
    analysis = analyze_study(MEAN_STUDY)
    study, *references = analysis["cells"]
    assert [cell["settings"]["reference"] for cell in references] == MEAN_STUDY["references"]
    assert "sweep" not in analysis
    assert study["settings"] == {}
    decomposition = study["risk_split"]
    assert compute_z_score(decomposition["data_allow"], 40 * (1 + 1 / 40)) < 3.5
    assert (
        abs(decomposition["federating_costs"]["value"])
        < 1e-4
        < decomposition["budget_costs"]["low"]
    )
    total = sum(part["value"] for part in decomposition.values())
    assert total == pytest.approx(study["mean"]["test_risk"]["value"])
    cost = decomposition["budget_costs"]["value"]
    for client, joining in zip(study["clients"], study["joining"], strict=True):
        versus = client["versus"]["none"]
        assert compute_z_score(versus["test_risk"], 40 / 40 - 40 / 10 + cost) < 3.5
        assert compute_z_score(versus["gap"], 2 * 40 / 40 - 2 * 40 / 10) < 3.5
        assert joining["gain"]["value"] == -versus["test_risk"]["value"]
    assert compute_z_score(study["mean_gain"], 40 / 10 - 40 / 40 - cost) < 3.5
    assert "Every client gains by joining" in str(analysis)
    assert "joining lowers a client's test risk by 2." in " ".join(str(analysis).split())
    assert "Federating makes no difference." in " ".join(str(analysis).split())
    assert "in 2,048 federations" in fedgap.verify(analysis.run_directory, replay=True)
    sampled = analyze_study(MEAN_STUDY, {"log.clients": 2, "references": ["none"]})
    assert "Every scored client gains" in str(sampled)


def test_caveat_appears_only_if_pooling_is_worse(analyze_study):
    """With server.lr = 2 the federation nearly reaches the optimum, and the pooled model gets halfway."""
    study = MEAN_STUDY | {"references": ["pooled"], "replicates": {"datasets": 16}, "uplink": {}}
    assert "no best case" not in str(
        analyze_study(study, {"client.lr": 0.4, "server.dropout": 0.5})
    )
    study |= {"data": {"source": "linear"}, "model": {"kind": "linear"}}
    study |= {"client": {"steps": 1, "lr": 0.25}, "server": {"algorithm": "fedavgm", "lr": 2}}
    assert "pooling is no best case" in str(analyze_study(study))


def test_federation_cost_names_privacy(analyze_study, compute_z_score):
    study = MEAN_STUDY | {"replicates.datasets": 64}
    study |= {"privacy": {"clip": 10, "noise_multiplier": 0.2, "noise_seed": 0}}
    analysis = analyze_study(MEAN_STUDY, study)
    cost = analysis["cells"][0]["risk_split"]["federating_costs"]
    assert compute_z_score(cost, 40 * (0.2 * 10 / 4) ** 2) < 4
    assert "Federating, with privacy, adds" in str(analysis)


def test_a_sweep_shares_its_references_and_pairs_its_clients(analyze_study):
    sweep = {"uplink.bits_per_parameter": [1, 4]}
    analysis = analyze_study(MEAN_STUDY | {"sweep": sweep}, {"replicates.datasets": 64})
    coarse, fine, *references = analysis["cells"]
    assert len(references) == 3
    assert "2 cells" in str(analysis)
    for fine_client, coarse_client in zip(fine["clients"], coarse["clients"], strict=True):
        change = fine_client["difference"]["test_risk"]
        assert change["value"] == pytest.approx(
            fine_client["test_risk"]["value"] - coarse_client["test_risk"]["value"]
        )
        assert change["high"] < 0 < coarse_client["versus"]["float32"]["test_risk"]["low"]


def test_unsupported_reference_is_named_in_the_error(analyze_study):
    with pytest.raises(fedgap.InputError, match="references: pooled cannot be run"):
        analyze_study("gibbs-vote", {"references": ["pooled"]})


@pytest.mark.parametrize("clients", [8, 5])
def test_outlier_site_gets_a_negative_verdict(analyze_study, tmp_path, clients):
    generator, site = np.random.default_rng(0), np.repeat(np.arange(8), 60)
    x = generator.normal(size=(480, 10))
    y = x.sum(axis=1) * np.where(site == 3, -1, 1) + generator.normal(size=480)
    overrides = {"model": {"kind": "linear"}, "references": ["none"], "clients": clients}
    cell = analyze_study(make_table_study(tmp_path, x, y, site, **overrides), {"client.lr": 0.05})[
        "cells"
    ][0]
    assert cell["joining"][3]["verdict"] == "loses"
    assert "The model loses to a constant predictor on client 3." in cell["notes"]
    gains, mean = [client["gain"]["value"] for client in cell["joining"]], cell["mean_gain"]
    assert mean["value"] == pytest.approx(np.mean(gains))
    if clients < 8:  # The interval includes the sampling error in the number of outlier sites.
        assert mean["high"] - mean["low"] > 2 * 2.36 * np.std(gains, ddof=1) / np.sqrt(8)
        harmful = [client["name"] for client in cell["influence"] if client["verdict"] == "harms"]
        assert harmful == ["3"]
        assert len(cell["why_by_member"]) == 8


def test_site_with_higher_error_than_constant_gets_a_note(analyze_study, tmp_path):
    """The positive class is rare at site 2, but the model predicts it as at the other sites."""
    generator, site = np.random.default_rng(0), np.repeat(np.arange(6), 400)
    x = generator.normal(size=2400)
    y = generator.random(2400) < np.where(site == 2, 0.06, 1 / (1 + np.exp(2 - 3 * x)))
    cell = analyze_study(make_table_study(tmp_path, x, y * 1, site, model={"kind": "logistic"}))[
        "cells"
    ][0]
    errors = [cell["clients"][2][key]["value"] for key in ("test_error", "constant_test_error")]
    assert errors[0] > 2.5 * errors[1]
    assert "The model loses to a constant predictor in error rate on client 2." in cell["notes"]
