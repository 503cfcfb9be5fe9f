"""`fedgap budget` against sweeps of the same study, and against a closed form."""

import json
import shutil
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedgap
from fedgap.experiments.budget.minimum import find_min_level
from fedgap.experiments.budget.split import list_splits
from fedgap.protocol.config.settings import apply_overrides, flatten_tables

# In one step each client reaches its own mean, so a round is distributed mean estimation.
MEAN = {
    "clients": 4,
    "rounds": 1,
    "replicates": {"datasets": 64},
    "data": {"source": "gaussian", "dimension": 400, "samples": 1},
    "model": {"kind": "mean"},
    "client": {"lr": 0.5, "steps": 1},
}
DIGITS = {"clients": 3, "rounds": 2, "replicates.datasets": 16, "client.steps": 4}


def test_min_uplink_budget_matches_shannon_limit(tmp_path):
    """The risk is d (1 + (1 + q) / K), which is within 5% of float32's for q up to 1/4."""
    result = fedgap.budget(MEAN, out=tmp_path, quiet=True)
    error = 1 / (4 ** (result["uplink_alone"] / 400) - 1)  # `auto` has 1.1 to 1.2 times this
    # one level, of 19% in bits, is 1.4 times the error
    assert 0.25 / 1.2 / 1.4 < error < 0.25 / 1.1
    assert result["uplink"] >= result["uplink_alone"]
    assert result["verdict"] == "fewest"


def test_search_resumes_and_recommended_settings_are_within_tolerance(tmp_path, analyze_study):
    study, out = MEAN | {"data": MEAN["data"] | {"spread": 3, "samples": 50}}, tmp_path / "out"
    result = fedgap.budget(study, out=out, quiet=True)
    kept, *deleted = sorted(out.iterdir(), reverse=True)[::3]
    modification_times = {path: path.stat().st_mtime_ns for path in kept.rglob("*.parquet")}
    for directory in deleted:
        shutil.rmtree(directory)
    assert fedgap.budget(study, out=out, quiet=True) == result
    assert modification_times
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}

    lines = flatten_tables(tomllib.loads("\n".join(result["lines"])))
    assert lines == {"uplink.bits": result["uplink"], "downlink.bits": result["downlink"]}
    assert str(result).rstrip().endswith(result["lines"][-1])
    float32_risk, quantized_risk = (
        analyze_study(apply_overrides(study, overrides))["cells"][0]["mean"]["test_risk"]["value"]
        for overrides in ({}, lines)
    )
    assert quantized_risk < 1.05 * float32_risk
    *_, searched = (trial for trial in result["tried"] if not trial["fresh"] and trial["within"])
    confirmed = result["tried"][-1]
    assert confirmed["fresh"]
    assert confirmed["relative_risk"]["high"] <= 0.05
    assert confirmed["relative_risk"] != searched["relative_risk"]


def test_total_is_split_at_fixed_step_count(run_command, analyze_study):
    settings = [f"--set={key}={value}" for key, value in DIGITS.items()]
    process = run_command("budget", "digits", "--total", 4000, "--json", "--workers", 1, *settings)
    result = json.loads(process.stdout)
    searched = [trial for trial in result["tried"] if not trial["fresh"]]
    assert [(trial["rounds"], trial["steps"], trial["bits"]) for trial in searched] == [
        (1, 8, 4000),
        (2, 4, 2000),
        (4, 2, 1000),
        (8, 1, 500),
    ]
    lines = flatten_tables(tomllib.loads("\n".join(result["lines"])))
    assert lines["rounds"] * lines["uplink.bits"] == 4000
    (best,) = (trial for trial in searched if trial["rounds"] == lines["rounds"])
    (cell,) = analyze_study("digits", DIGITS | lines | {"replicates.datasets": 4})["cells"]
    assert best["test_risk"] == pytest.approx(cell["mean"]["test_risk"])
    assert best["gap"] == pytest.approx(cell["mean"]["gap"])
    assert all(trial["membership_bits"]["value"] for trial in result["tried"] if trial["fresh"])


def test_split_with_too_few_bits_has_a_reason_and_a_table_label(tmp_path):
    settings = {"client.steps": 2, "uplink": {"codec": "sign", "bits": 400, "scale": 0.1}}
    result = fedgap.budget(MEAN, 400, tmp_path, workers=1, settings=settings, quiet=True)
    (failed,) = (trial for trial in result["tried"] if trial["reason"])
    assert (failed["rounds"], failed["bits"]) == (2, 200)
    assert failed.keys() == result["tried"][0].keys()
    assert "too few bits" in str(result)


def test_untrained_model_has_no_gain_verdict(tmp_path):
    result = fedgap.budget("digits", out=tmp_path, settings=DIGITS | {"client.lr": 0}, quiet=True)
    assert (result["verdict"], result["lines"], result["tried"]) == ("no-gain", [], [])


@pytest.mark.parametrize(
    ("study", "arguments", "message"),
    [
        ("rate-tradeoff", {}, "sweep: a budget is for one study"),
        ("gibbs-vote", {"settings": {"sweep": {}}}, "send exact votes"),
        (MEAN | {"server": {"algorithm": "none"}}, {}, "send nothing"),
        (MEAN, {"total": 0}, "--total"),
        (MEAN, {"runtime": "locl"}, "Did you mean 'local'"),
    ],
)
def test_invalid_search_raises_input_error(tmp_path, study, arguments, message):
    with pytest.raises(fedgap.InputError, match=message):
        fedgap.budget(study, out=tmp_path, **arguments)


@given(st.integers(-70, 70), st.integers(-60, 0), st.integers(1, 9))
def test_find_min_level_returns_first_sufficient_level(first, min_level, stride):
    queried = []
    result = find_min_level(
        lambda level: queried.append(level) or level >= first, min_level, stride
    )
    assert result == max(first, min_level)
    assert min(queried) >= min_level


@given(st.integers(1, 100_000))
def test_splits_span_all_round_counts_and_preserve_total_steps(total_steps):
    splits = list_splits(total_steps)
    assert splits[0] == (1, total_steps)
    assert splits[-1] == (total_steps, 1)
    assert all(abs(rounds * steps / total_steps - 1) < 0.15 for rounds, steps in splits)
