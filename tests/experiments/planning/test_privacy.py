"""Client-level differential privacy, against closed forms."""

import math

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

import fedgap
from fedgap.analyzer.report.document import Figure, KeyMetric, ReportTable, Summary
from fedgap.experiments.planning.plan import make_plan
from fedgap.experiments.planning.privacy import compute_epsilon
from fedgap.protocol.errors import InputError

MEAN = {
    "clients": 8,
    "rounds": 3,
    "replicates": {"datasets": 1024},
    "data": {"source": "gaussian", "dimension": 4, "samples": 10},
    "model": {"kind": "mean"},
    "client": {"lr": 0.5, "steps": 1},
}


def resolve_guarantee(study, settings=None):
    return make_plan(study, settings).manifest.cells[0].preamble.privacy


def compute_exact_epsilon(mu, delta):
    """Balle and Wang (2018), Theorem 8."""

    def compute_excess_delta(epsilon):
        return (
            norm.cdf(mu / 2 - epsilon / mu)
            - math.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))
            - delta
        )

    return brentq(compute_excess_delta, 0, 1e5)


@pytest.mark.parametrize("samples", [10, [4, 4, 4, 4, 40, 40, 40, 40]])
def test_excess_risk_matches_closed_form(samples, analyze_study, compute_z_score):
    """The model is the plain mean of the clients' means, and the last round's noise."""
    settings = {"data.samples": samples, "privacy": {"clip": 10, "noise_multiplier": 0.1}}
    settings["privacy.noise_seed"] = 0
    (cell,) = analyze_study(MEAN, settings)["cells"]
    expected = 4 * (np.mean(1 / np.array(samples)) / 8 + (0.1 * 10 / 8) ** 2)
    assert compute_z_score(cell["mean"]["excess_risk_participating"], expected) < 4
    assert cell["privacy"]["epsilon"] == pytest.approx(
        compute_exact_epsilon(3**0.5 / 0.1, 1e-5), rel=0.01
    )


def test_clipping_applies_to_decoded_update(analyze_study):
    settings = {"rounds": 1, "replicates.datasets": 2, "data.dimension": 64, "server.dropout": 0.4}
    settings |= {"uplink": {"bits": 40, "error_feedback": False}, "data.spread": 5}
    analysis = analyze_study(MEAN, settings | {"privacy": {"clip": 0.5, "noise_multiplier": 0}})
    *uplinks, downlink = (
        message.vector for message in fedgap.open(analysis.run_directory).transcript()
    )
    assert 0 < len(uplinks) < 8
    expected = sum(0.5 * update / np.linalg.norm(update) for update in uplinks) / 8
    np.testing.assert_allclose(downlink, expected, atol=1e-6)


@pytest.mark.parametrize("noise", [0.05, 0.6, 1.1, 8, 300])
@pytest.mark.parametrize("rounds", [1, 200])
def test_epsilon_matches_exact_gaussian_formula(noise, rounds):
    exact = compute_exact_epsilon(math.sqrt(rounds) / noise, 1e-6)
    assert exact * (1 - 1e-6) <= compute_epsilon(noise, rounds, 1.0, 1e-6) <= exact * 1.01


@pytest.mark.parametrize(
    ("noise", "rounds", "sampling_rate", "expected"),
    [
        (1.1, 200, 0.005, 0.3412),
        (0.9, 100, 0.1, 8.6415),
        (4.0, 2000, 0.05, 2.3209),
        (1.0, 1000, 0.0005, 0.069),
        (20.0, 50, 0.5, 0.6384),
    ],
)
def test_subsampled_epsilon_matches_prv_accountant(noise, rounds, sampling_rate, expected):
    """`expected` is from Microsoft's prv-accountant 0.2.0, the method of pfl's and Opacus's default."""
    assert compute_epsilon(noise, rounds, sampling_rate, 1e-5) == pytest.approx(expected, rel=0.01)


def test_only_secret_sampling_reduces_noise():
    study = MEAN | {"clients": 100, "rounds": 50, "privacy": {"clip": 1, "epsilon": 2}}
    unsampled, public = (
        resolve_guarantee(study),
        resolve_guarantee(study, {"server.participation": 0.1}),
    )
    secret = resolve_guarantee(
        study, {"server.participation": 0.1, "privacy.secret_sampling": True}
    )
    assert public == unsampled
    assert compute_exact_epsilon(50**0.5 / public.noise_multiplier, 1e-5) == pytest.approx(
        2, rel=0.005
    )
    assert 1.99 < secret.epsilon <= 2
    assert secret.noise_multiplier < public.noise_multiplier / 5


def test_membership_attack_respects_privacy_bound(analyze_study):
    """A Gaussian mechanism with μ = √rounds / noise allows an AUC of Φ(μ / √2) at most."""
    study = MEAN | {"clients": 2, "rounds": 1, "replicates": {"datasets": 256}}
    study |= {"data": {"source": "gaussian", "dimension": 50, "samples": 2, "pool": 8}}
    study |= {"privacy": {"clip": 1, "noise_multiplier": 1, "noise_seed": 0}}
    noises = [0.05, 1, 4]
    result = analyze_study(study, {"sweep": {"privacy.noise_multiplier": noises}})
    aucs = [cell["why"]["attack_auc"] for cell in result["cells"]]
    assert aucs[0]["low"] > norm.cdf(1 / 2**0.5)  # so the test has the power to beat it
    for auc, noise in zip(aucs, noises, strict=True):
        assert auc["value"] < norm.cdf(1 / noise / 2**0.5) + 1e-9


def test_sweep_notes_state_assumptions_of_epsilon(analyze_study):
    study = MEAN | {"replicates": {"datasets": 8}, "server": {"participation": 0.5}}
    study |= {"privacy": {"clip": 1, "epsilon": 1, "secret_sampling": True}}
    text = str(analyze_study(study | {"sweep": {"client.personal_steps": [0, 1]}}))
    assert "Every cell: ε assumes that the Poisson sample of each round stays secret" in text
    assert "Cell 1: A client's own final model" in text


@pytest.mark.parametrize(
    ("settings", "secret_noise", "covers_release"),
    [
        ({}, True, True),
        ({"privacy.noise_seed": 0}, False, False),
        ({"privacy.secret_sampling": True}, True, False),
    ],
)
def test_epsilon_labels_state_release_coverage(
    settings, secret_noise, covers_release, analyze_study
):
    study = MEAN | {"replicates": {"datasets": 4}, "server": {"participation": 0.5}}
    study |= {"privacy": {"clip": 1, "epsilon": 1}, "sweep": {"privacy.epsilon": [1, 2]}}
    analysis = analyze_study(study, settings)
    cell, documents = analysis["cells"][0], [analysis.document, *analysis.document.cells]
    assert cell["privacy"]["secret_noise"] == secret_noise
    assert cell["privacy"]["covers_release"] == covers_release
    texts = [*cell["notes"]]
    for document in documents:
        texts += document.get_blocks(Summary)
        texts += [number.name for number in document.get_blocks(KeyMetric)]
        texts += [header for table in document.get_blocks(ReportTable) for header in table.headers]
        texts += [
            panel.x_label for figure in document.get_blocks(Figure) for panel in figure.panels
        ]
    statements = [text for text in texts if "ε" in text]
    assert len(statements) >= 9
    assert {"covers no release" in text for text in statements} == {not covers_release}


def test_epsilon_of_log_format_2_covers_no_release(pytestconfig):
    analysis = fedgap.Analysis.from_directory(
        pytestconfig.rootpath / "tests/fixtures/format-2/privacy"
    )
    privacy = analysis["cells"][0]["privacy"]
    assert not privacy["secret_noise"]
    assert not privacy["covers_release"]
    assert "ε covers no release" in " ".join(str(analysis).split())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"server.algorithm": "median"}, "reads single updates"),
        ({"client.algorithm": "scaffold"}, "control variates"),
        ({"privacy.secret_sampling": True, "downlink.to": "participants"}, "who was sampled"),
        ({"privacy.epsilon": 1}, "not both"),
        ({"privacy": {"noise_seed": 0}}, "set clip"),
        ({"privacy": {"clip": 1, "epsilon": 1e4}}, "next to no noise"),
        ({"privacy": {"clip": 1}}, "either noise_multiplier or epsilon"),
    ],
)
def test_invalid_privacy_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        make_plan(MEAN | {"privacy": {"clip": 1, "noise_multiplier": 1}}, settings)


def test_standardized_table_is_rejected(tmp_path):
    (path := tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{i},{i * i}\n" for i in range(40)))
    data = {"source": "file", "path": str(path), "target": "y", "partition": "iid"}
    study = {"data": data, "model": {"kind": "linear"}, "privacy": {"clip": 1, "epsilon": 1}}
    with pytest.raises(InputError, match=r"data\.standardize = false"):
        make_plan(study)
    assert resolve_guarantee(study, {"data.standardize": False}).epsilon <= 1
