"""The verdict of a sweep over bit budgets, and its table."""

import re

import numpy as np
import pytest

import fedgap

LINKS = "uplink.bits_per_parameter, downlink.bits_per_parameter"
STUDY = {
    "clients": 2,
    "rounds": 2,
    "replicates": {"datasets": 48},
    "data": {"source": "gaussian", "dimension": 64, "samples": 2},
    "model": {"kind": "mean"},
    "client": {"steps": 1, "lr": 0.5},
}


def get_verdict(analysis, tolerance=None):
    if tolerance:
        analysis = fedgap.Analysis.from_directory(
            analysis.run.directory, {"analysis.tolerance": tolerance}
        )
    (verdict,) = analysis["sweep"]["budgets"]
    assert verdict["answer"] in str(analysis)
    return verdict


def test_verdict_depends_on_tolerance(analyze_study):
    analysis = analyze_study(STUDY | {"sweep": {"uplink.bits_per_parameter": [32, 2, 1]}})
    budgets = get_verdict(analysis)["budgets"]
    assert [budget["cell"] for budget in budgets] == [2, 1]
    assert [budget["saving"] for budget in budgets] == pytest.approx([64 / 33, 64 / 34])
    coarse, fine = (budget["relative_risk"] for budget in budgets)
    risks = [cell["mean"]["test_risk"]["value"] for cell in analysis["cells"]]
    assert coarse["value"] == pytest.approx(risks[2] / risks[0] - 1)
    assert 0 < fine["low"] < fine["high"] < coarse["low"]

    expected = {
        2 * coarse["high"]: ("bits-do-not-matter", 2, "Bits do not matter here"),
        coarse["value"]: ("smallest", 1, "cannot rule out 1 uplink bit a parameter"),
        (fine["high"] + coarse["low"]) / 2: ("smallest", 1, "is 2 uplink bits a parameter"),
        fine["value"]: ("cannot-tell", None, "Raise replicates.datasets"),
        fine["low"] / 2: ("none-within", None, "not even 2 uplink bits a parameter"),
    }
    for tolerance, (verdict, smallest, phrase) in expected.items():
        actual = get_verdict(analysis, tolerance)
        assert (actual["verdict"], actual["smallest"]) == (verdict, smallest)
        assert phrase in actual["answer"]


@pytest.mark.parametrize(
    ("settings", "bits"),
    [({"downlink.bits_per_parameter": 4}, 32), ({"client.algorithm": "scaffold"}, 64)],
)
def test_no_verdict_without_float32_on_both_links(analyze_study, settings, bits):
    actual = get_verdict(
        analyze_study(STUDY | {"sweep": {"uplink.bits_per_parameter": [4, 32]}}, settings)
    )
    assert actual["verdict"] == "no-float32"
    assert f"{bits} bits a parameter" in actual["answer"]


def test_references_are_deduplicated_and_compared_with_float32(analyze_study):
    sweep = {"server.algorithm": ["fedavg", "pooled", "none"], LINKS: [2, 32]}
    analysis = analyze_study(STUDY | {"sweep": sweep})
    cells = analysis["cells"]
    assert [cell.get("same_as") for cell in cells] == [None, None, None, 2, None, 4]
    assert (get_verdict(analysis)["float32"], get_verdict(analysis)["references"]) == (1, [2, 4])
    assert str(analysis).count("pooled") == str(analysis).count(" none ") == 1
    # Both end at the mean of all the points, so 32 bits a parameter lose nothing.
    assert cells[2]["difference"]["from"] == 1
    assert cells[2]["difference"]["test_risk"]["value"] == pytest.approx(0, abs=1e-4)


def test_verdict_for_each_fixed_setting(analyze_study):
    analysis = analyze_study(STUDY | {"sweep": {"data.samples": [2, 200], LINKS: [1, 32]}})
    few, many = analysis["sweep"]["budgets"]
    assert (few["float32"], many["float32"]) == (1, 3)
    assert (few["verdict"], many["verdict"]) == ("none-within", "bits-do-not-matter")
    assert re.search("samples = 200 +1 bit a parameter .* bits do not matter", str(analysis))
    assert "is not found in 1; 1 bit a parameter in 1." in str(analysis)


def test_failed_and_refused_cells_are_reported(analyze_study):
    sweep = {"client.lr": [0.5, 1e12], "uplink.bits_per_parameter": [0.001, 16, 32]}
    analysis = analyze_study(STUDY | {"sweep": sweep})
    statuses = [cell["status"] for cell in analysis["cells"]]
    assert statuses == ["refused", "finished", "finished", "refused", "failed", "failed"]
    stable, diverged = analysis["sweep"]["budgets"]
    assert (stable["verdict"], stable["smallest"]) == ("smallest", 1)
    assert "Cell 5, at float32, has no results" in diverged["answer"]
    assert "Cells 0, 3, refused: uplink" in str(analysis)
    assert "failed: client 0 diverged" in str(analysis)


def test_similar_notes_are_merged(analyze_study, make_small_study):
    study = make_small_study(
        {"sweep": {"client.lr": [0.01, 0.02, 0.03]}, "rounds": 4, "data.dimension": 5}
    )
    assert (
        str(analyze_study(study, {"replicates.datasets": 64})).count(
            "Every cell: The model was still improving."
        )
        == 1
    )


@pytest.mark.slow
def test_weak_signal_is_judged_by_gain_over_constant(analyze_study, tmp_path):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(6000, 40))
    y = (generator.random(6000) < 1 / (1 + np.exp(-0.5 * x.sum(1) / 40**0.5))).astype(int)
    np.savez(path := tmp_path / "weak.npz", site=np.arange(6000) % 5, x=x, y=y)
    study = {
        "replicates": {"datasets": 64},
        "data": {"source": "file", "path": str(path), "client_column": "site", "target": "y"},
        "model": {"kind": "logistic"},
        "uplink": {"error_feedback": False},
        "sweep": {LINKS: [0.25, 2, 32]},
    }
    analysis = analyze_study(study)
    actual, (coarse, _, exact) = get_verdict(analysis), (cell["mean"] for cell in analysis["cells"])
    assert (actual["verdict"], actual["smallest"]) == ("smallest", 1)
    assert actual["budgets"][0]["relative_risk"]["value"] < 0.05
    gain = exact["constant_test_risk"]["value"] - exact["test_risk"]["value"]
    lost = coarse["test_risk"]["value"] - exact["test_risk"]["value"]
    assert actual["budgets"][0]["gain_lost"]["value"] == pytest.approx(lost / gain)
    assert actual["highest_risk"] == pytest.approx(exact["test_risk"]["value"] + 0.05 * gain)

    assert get_verdict(analyze_study(study, {"client.lr": 0}))["verdict"] == "no-gain"


def test_fast_codec_at_32_bits_counts_as_float32(analyze_study, make_small_study):
    assert get_verdict(analyze_study(make_small_study({"sweep": {LINKS: [4, 32]}})))["float32"] == 1
