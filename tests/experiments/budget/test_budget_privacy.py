"""Both searches of `fedgap budget` hold ε fixed, and say so."""

import math
import tomllib

import pytest

import fedgap
from fedgap.experiments.planning.plan import make_plan
from fedgap.experiments.planning.privacy import compute_epsilon, compute_noise_for_rounds
from fedgap.protocol.config.settings import flatten_tables
from fedgap.protocol.errors import InputError

STUDY = {
    "clients": 4,
    "rounds": 2,
    "replicates": {"datasets": 4},
    "data": {"source": "linear", "dimension": 3},
    "model": {"kind": "linear"},
    "client": {"steps": 2},
    "privacy": {"clip": 0.1, "noise_multiplier": 1},
}
EPSILON = 6.573  # of two rounds with noise_multiplier = 1, by Balle and Wang (2018), Theorem 8


def resolve_cell(settings):
    return make_plan(STUDY, settings).manifest.cells[0]


@pytest.mark.parametrize("privacy", [{"noise_multiplier": 1}, {"epsilon": EPSILON}])
def test_every_split_and_the_recommended_lines_have_the_epsilon_of_the_study(privacy, tmp_path):
    settings = {"privacy": {"clip": 0.1} | privacy}
    result = fedgap.budget(STUDY, 4000, tmp_path, workers=1, settings=settings, quiet=True)
    assert {split["rounds"] for split in result["tried"]} == {1, 2, 4}
    for split in [result, *result["tried"]]:
        assert split["privacy"]["epsilon"] == pytest.approx(EPSILON, rel=2e-3)
        expected_noise = math.sqrt(split["rounds"] / 2)
        assert split["privacy"]["noise_multiplier"] == pytest.approx(expected_noise, rel=2e-3)
        assert split["privacy"]["covers_release"]
    assert "held fixed at ε = 6.57" in " ".join(str(result).split())
    recommended = resolve_cell(settings | flatten_tables(tomllib.loads("\n".join(result["lines"]))))
    assert recommended.preamble.privacy.epsilon == result["privacy"]["epsilon"]


def test_min_budget_search_reports_epsilon_and_noise_seed_warning(tmp_path):
    settings = {"privacy.noise_seed": 0, "privacy.clip": 10}
    result = fedgap.budget(STUDY, out=tmp_path, workers=1, settings=settings, quiet=True)
    assert result["privacy"]["epsilon"] == pytest.approx(EPSILON, rel=2e-3)
    assert not result["privacy"]["covers_release"]
    assert "ε = 6.57" in result["answer"]
    assert "ε covers no release" in result["answer"]


def test_split_noise_accounts_for_secret_sampling():
    cell = resolve_cell({"server.participation": 0.25, "privacy.secret_sampling": True})
    actual = compute_epsilon(compute_noise_for_rounds(cell, 8), 8, 0.25, 1e-5)
    assert 0.995 * cell.preamble.privacy.epsilon < actual <= cell.preamble.privacy.epsilon


def test_the_noise_of_a_split_stays_within_the_range_of_the_accountant():
    cell = resolve_cell({"rounds": 4, "privacy.noise_multiplier": 0.03})
    assert compute_noise_for_rounds(cell, 1) == 0.02  # not 0.015, so ε is lower than the study's
    with pytest.raises(InputError, match="gives ε = 0"):
        compute_noise_for_rounds(resolve_cell({"privacy.noise_multiplier": 1e6}), 1)


def test_a_uri_is_refused_as_the_output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="is a URI"):
        fedgap.budget(STUDY, out="s3://bucket/search")
    assert not any(tmp_path.iterdir())
