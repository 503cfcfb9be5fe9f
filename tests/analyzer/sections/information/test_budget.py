"""The conditions of the budget bounds, and that no estimate exceeds its bound."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedgap.analyzer.sections.information.budget import compute_budget_bounds
from fedgap.analyzer.sections.traits.claims import TraitClaims


def make_grouped_study(directory, group_sizes, seed=0):
    """Return a two-site study with random labels, whose groups have `group_sizes` rows."""
    generator, person_count = np.random.default_rng(seed), len(group_sizes)
    person = np.repeat(np.arange(person_count), group_sizes)
    x = generator.normal(size=(person_count, 10))[person] + 0.2 * generator.normal(
        size=(len(person), 10)
    )
    y = generator.permutation(person_count)[person] % 2
    np.savez(path := Path(directory, "visits.npz"), site=person % 2, person=person, x=x, y=y)
    data = {"path": str(path), "client_column": "site", "group_column": "person", "target": "y"}
    return {
        "rounds": 2,
        "replicates": {"datasets": 24},
        "data": {"source": "file", "standardize": False, **data},
        "model": {"kind": "logistic"},
        "client": {"lr": 0.5},
        "uplink": {"bits": 22},
        "downlink": {"bits": 22},
    }


def get_budget_bounds(analysis):
    return analysis["cells"][0]["clients"][0]["budget_bounds"]


def test_information_bound_includes_standardization_bits(analyze_study, tmp_path):
    analysis = analyze_study(make_grouped_study(tmp_path, [2] * 40), {"data.standardize": True})
    assert get_budget_bounds(analysis)["own_information"] == pytest.approx(
        (44 + 64 * 10 + 128) * np.log(2)
    )


def test_gap_bound_uses_group_count(analyze_study, tmp_path):
    analysis = analyze_study(make_grouped_study(tmp_path, [400] * 40))
    assert get_budget_bounds(analysis)["error_gap"] == pytest.approx(
        np.sqrt(44 * np.log(2) / 20) / 0.5
    )
    assert "error rate's gap" not in str(analysis)  # it is above 1

    cell = analysis.run.get_cell_log().cell
    format_1_population = cell.population.model_copy(update={"groups": None})
    cell = cell.model_copy(update={"population": format_1_population})
    assert compute_budget_bounds(cell, TraitClaims.from_config(cell), 0).error_gap is None


def test_unequal_groups_have_no_gap_bound(analyze_study, tmp_path):
    assert (
        get_budget_bounds(analyze_study(make_grouped_study(tmp_path, [3, 4, 9] * 10)))["error_gap"]
        is None
    )


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    people=st.sampled_from([16, 60, 400]),
    rows=st.sampled_from([1, 200]),
    bits=st.sampled_from([3, 8, 22]),
    participation=st.sampled_from([0.5, 1]),
    personal_steps=st.sampled_from([0, 0, 20]),
    seed=st.integers(0, 100),
)
def test_no_gap_exceeds_its_bound(
    analyze_study, people, rows, bits, participation, personal_steps, seed
):
    overrides = {
        "uplink.bits": bits,
        "downlink.bits": bits,
        "server.participation": participation,
        "client.personal_steps": personal_steps,
    }
    with tempfile.TemporaryDirectory() as directory:
        study = make_grouped_study(directory, [min(rows, 4000 // people)] * people, seed)
        analysis = analyze_study(study, overrides)
    for client in analysis["cells"][0]["clients"]:
        bound, gap = client["budget_bounds"]["error_gap"], client["error_gap"]
        assert (bound is None) == bool(personal_steps)
        assert bound is None or max(gap["low"], -gap["high"]) <= bound


PLUGINS = '''
import numpy as np
from fedgap import Choice, Speech

class FalseDownlinkOnly:
    """Claims that its model depends on the downlink alone, and keeps its first point."""
    traits = ("downlink-only",)
    def speak(self, turn):
        return Speech(np.ones_like(turn.held))
    def finish(self, turn):
        return Choice(turn.data.features[turn.data.offsets[turn.sets]])

class TwoStageSource:
    """A client's points are i.i.d. only given its state."""
    classes, traits = 2, ("independent-datasets", "iid-points")
    def state(self, generator, client):
        return generator.integers(2)
    def sample(self, generator, label, size):
        return generator.normal(size=(size, 3)), np.full(size, label)
'''


def test_false_plugin_claims_give_no_bound(analyze_study, make_small_study, tmp_path, monkeypatch):
    (tmp_path / "claim_plugins.py").write_text(PLUGINS)
    monkeypatch.chdir(tmp_path)
    mean_settings = {"data": {"source": "gaussian"}, "model.kind": "mean"}
    assert get_budget_bounds(analyze_study(make_small_study(mean_settings)))["own_information"]
    false_claim_analysis = analyze_study(
        make_small_study(
            mean_settings | {"client": {"algorithm": "claim_plugins:FalseDownlinkOnly"}}
        )
    )
    assert get_budget_bounds(false_claim_analysis)["own_information"] is None

    two_stage_bounds = get_budget_bounds(
        analyze_study(
            make_small_study(
                {"data": {"source": "claim_plugins:TwoStageSource"}, "model.kind": "logistic"}
            )
        )
    )
    assert two_stage_bounds["own_information"]
    assert two_stage_bounds["error_gap"] is None
