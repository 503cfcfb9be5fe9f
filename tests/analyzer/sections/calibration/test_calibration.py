"""Calibration, the Brier score and sensitivity, against scikit-learn and known distributions."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, precision_score, roc_curve

import fedgap
from fedgap.analyzer.report.document import OmissionReason
from fedgap.analyzer.sections.calibration import estimators
from fedgap.analyzer.sections.calibration.describe import _format_probability
from fedgap.analyzer.sections.calibration.metrics import CalibrationMetrics
from fedgap.analyzer.sections.calibration.predictions import BinaryPredictions
from fedgap.analyzer.stats.estimate import Estimate

CUSTOM_MODULE = """
import torch

def rows(count, seed):
    x = torch.randn(count, 2, generator=(draws := torch.Generator().manual_seed(seed)))
    return x, (torch.rand(count, generator=draws) < torch.sigmoid(2 * x[:, 0] - 3)).long()

def train():
    return rows(300, 0)

def test():
    return rows(500, 1)

def network():
    return torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
"""


def make_single_model_predictions(logits, positive):
    rows = np.arange(len(logits))
    return BinaryPredictions(logits, positive, np.ones(len(rows)), rows, rows, 0 * rows)


def compute_reference_metrics(y, p, specificity):
    false, true, _ = roc_curve(y, p)
    threshold = np.quantile(p[~y], specificity, method="inverted_cdf")
    fit = LogisticRegression(alpha=0, tol=1e-10).fit(logit(p)[:, None], y)
    return {
        "observed_rate": y.mean(),
        "predicted_rate": p.mean(),
        "calibration_offset": y.mean() - p.mean(),
        "calibration_slope": fit.coef_.item(),
        "brier": brier_score_loss(y, p),
        "brier_skill": 1 - brier_score_loss(y, p) / y.var(),
        "threshold": threshold,
        "sensitivity": np.interp(1 - specificity + 1e-9, false, true),
        "precision": precision_score(y, p > threshold),
    }


def assert_metrics_match(actual, expected):
    for key, value in expected.items():  # precision counts a fraction of the row at the threshold
        assert actual[key]["value"] == pytest.approx(
            value, abs=0.01 if key == "precision" else 1e-4
        )
        assert actual[key]["low"] <= actual[key]["value"] <= actual[key]["high"]


@pytest.fixture
def imbalanced_study(tmp_path):
    """A table in which 6% of the rows are positive, and a study of it."""
    generator = np.random.default_rng(0)
    x, site = generator.normal(size=1500), generator.integers(6, size=1500)
    ill = generator.random(1500) < expit(1.2 * x - 3.4)
    frame = pd.DataFrame({"site": site, "x": x, "y": np.where(ill, "yes", "no")})
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = {"source": "file", "path": str(tmp_path / "t.csv"), "client_column": "site"}
    return frame, {
        "rounds": 8,
        "replicates": {"datasets": 8},
        "data": data | {"target": "y"},
        "model": {"kind": "logistic"},
        "client": {"steps": 10, "lr": 1.0},
    }


@pytest.mark.slow
def test_held_out_metrics_match_scikit_learn(run_study, imbalanced_study):
    frame, study = imbalanced_study
    analysis = run_study(study, {"replicates.datasets": 1})
    rows = pd.read_csv(analysis.run_directory / "rows.csv").query("times_out == 1").row
    held_out = frame.iloc[rows]
    p = fedgap.open(analysis.run_directory).model().predict(held_out)[:, 1].astype(float)
    y = (held_out.y == "yes").to_numpy()
    # A client with an odd number of rows holds out a slightly larger share of them.
    (cell,) = analysis["cells"]
    actual = cell["decisions"]["held_out"]["overall"]
    assert (actual["positives"], actual["negatives"]) == (y.sum(), (~y).sum())
    for key, value in compute_reference_metrics(y, p, 0.9).items():
        assert actual[key]["value"] == pytest.approx(value, rel=0.02, abs=2e-4), key
    client_metrics = cell["decisions"]["held_out"]["clients"][2]
    mask = (held_out.site == 2).to_numpy()
    assert client_metrics["brier"]["value"] == pytest.approx(
        brier_score_loss(y[mask], p[mask]), rel=1e-4
    )
    assert cell["binary"]["held_out"]["mean"]["sensitivity"]["value"] < 0.15  # ½ finds next to none
    assert actual["sensitivity"]["value"] > 0.3

    page = (analysis.run_directory / "report.html").read_text()
    assert all(
        "Brier score" in text and "At 90% specificity" in text for text in (str(analysis), page)
    )
    assert "decisions.held_out.overall.brier" in set(analysis.to_frame().quantity)
    reanalysis = fedgap.analyze(analysis.run_directory, settings={"analysis.specificity": 0.975})
    stricter = reanalysis["cells"][0]["decisions"]["held_out"]["overall"]["threshold"]["value"]
    assert stricter == pytest.approx(compute_reference_metrics(y, p, 0.975)["threshold"], rel=0.02)


@pytest.mark.slow
def test_custom_single_logit_module_is_evaluated_on_test_set(analyze_study, tmp_path):
    (tmp_path / "rare_net.py").write_text(CUSTOM_MODULE)
    (study := tmp_path / "s.toml").write_text(
        "clients = 3\nrounds = 6\nreplicates.datasets = 1\nmodel.kind = 'rare_net:network'\n"
        "client = {steps = 10, lr = 0.5}\n"
        "data = {source = 'dataset', train = 'rare_net:train', test = 'rare_net:test'}"
    )
    analysis, names = analyze_study(study), {}
    exec(CUSTOM_MODULE, names)
    x, y = names["test"]()
    p = fedgap.open(analysis.run_directory, study).model().predict(x)[:, 1].astype(float)
    actual = analysis["cells"][0]["decisions"]["held_out"]["overall"]
    assert_metrics_match(actual, compute_reference_metrics(y.numpy() == 1, p, 0.9))


def test_new_client_intervals_are_over_clients(analyze_study, imbalanced_study, tmp_path):
    """One site has far more positives than its features explain."""
    frame, study = imbalanced_study
    frame.loc[(frame.site == 0) & (frame.index % 2 == 0), "y"] = "yes"
    frame.to_csv(tmp_path / "t.csv", index=False)
    actual = analyze_study(study, {"clients": 4, "replicates.datasets": 32})["cells"][0][
        "decisions"
    ]
    held_out, left_out = (
        actual[kind]["overall"]["observed_rate"] for kind in ("held_out", "left_out")
    )
    assert left_out["value"] == pytest.approx((frame.y == "yes").mean(), abs=0.005)
    assert left_out["high"] - left_out["low"] > 5 * (held_out["high"] - held_out["low"])
    first, *others = (estimate["calibration_offset"] for estimate in actual["left_out"]["clients"])
    assert first["low"] > 0.35
    assert all(estimate["value"] < 0 for estimate in others)
    sampled = analyze_study(study, {"log.clients": 5})["cells"][0]["decisions"]["held_out"]
    assert sampled["clients"][0]["name"] == "0"
    assert len(sampled["clients"]) == 5
    rate = sampled["overall"]["observed_rate"]
    assert rate["high"] - rate["low"] > 5 * (held_out["high"] - held_out["low"])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"log.rows": 0}, "no rows were scored"),
        ({"data.target": "three", "data.features": ["x"]}, "they need two classes"),
    ],
)
def test_unsupported_metrics_have_a_reason(
    analyze_study, imbalanced_study, tmp_path, settings, reason
):
    frame, study = imbalanced_study
    frame.assign(three=["a", "b", "c"] * 500).to_csv(tmp_path / "t.csv", index=False)
    analysis = analyze_study(study, settings)
    assert reason in analysis["cells"][0]["decisions"]["reason"]
    assert any(reason in block for block in analysis.document.get_blocks(OmissionReason))


def test_summary_reports_miscalibration(analyze_study, imbalanced_study):
    """After one small step, all probabilities are still near ½."""
    text = str(
        analyze_study(imbalanced_study[1], {"rounds": 1, "client.steps": 1, "client.lr": 0.1})
    )
    assert "probabilities are too high" in text
    assert "Brier score" in text
    assert "is the common one" in str(analyze_study(imbalanced_study[1], {"data.positive": "no"}))
    assert "probabilities are too" not in str(analyze_study(imbalanced_study[1], {"rounds": 20}))


def test_single_model_rate_has_exact_binomial_interval():
    for positives in (0, 3):
        actual = CalibrationMetrics.from_predictions(
            make_single_model_predictions(np.zeros(4000), np.arange(4000) < positives), 0.9
        )
        exact = binomtest(positives, 4000).proportion_ci()
        assert (actual.observed_rate.low, actual.observed_rate.high) == pytest.approx(
            exact, rel=2e-3
        )
    assert actual.sensitivity.value == pytest.approx(0.1)  # a constant can only call at random


@pytest.mark.parametrize("detected_visits", [20, 12])
def test_grouped_rows_count_as_one_unit(detected_visits):
    """Thirty patients come twenty times each, and one of them is ill."""
    rows = np.arange(600)
    logits = np.where(rows < detected_visits, 9, np.where(rows < 20, -9, np.sin(rows)))
    actual = CalibrationMetrics.from_predictions(
        BinaryPredictions(logits, rows < 20, rows**0.0, rows, rows // 20, 0 * rows), 0.9
    )
    assert actual.sensitivity.value == pytest.approx(detected_visits / 20)
    assert actual.sensitivity.low <= binomtest(1, 1).proportion_ci().low + 1e-9
    assert "10 rows of each class" in actual.brier_skill.reason
    no_positives = CalibrationMetrics.from_predictions(
        BinaryPredictions(logits, rows < 0, rows**0.0, rows, rows // 20, 0 * rows), 0.9
    )
    assert no_positives.observed_rate.high == pytest.approx(binomtest(0, 30).proportion_ci().high)


def test_positives_of_one_client_give_a_wide_interval():
    rows = np.arange(600)
    logits = np.sin(rows) + 9 * (rows < 30)
    predictions = BinaryPredictions(logits, rows < 50, rows**0.0, rows, rows, 0 * rows, rows // 60)
    assert CalibrationMetrics.from_predictions(predictions, 0.9).sensitivity.low < 0.025


def test_threshold_near_one_keeps_significant_digits():
    assert [*map(_format_probability, (0.00041234, 0.7531, 0.99961234))] == [
        "0.000412",
        "0.753",
        "0.999612",
    ]


def test_calibrated_bins_lie_on_the_diagonal():
    generator = np.random.default_rng(0)
    logits = generator.normal(-3, 1, 20_000)
    actual = estimators.compute_calibration_bins(
        make_single_model_predictions(logits, generator.random(20_000) < expit(logits))
    )
    assert len(actual) == 10
    assert (
        sum(
            estimate.observed.low < estimate.predicted < estimate.observed.high
            for estimate in actual
        )
        >= 8
    )


@given(st.integers(1, 150), st.floats(0, 1), st.sampled_from([0, 1, 40]), st.integers(0, 99))
def test_metrics_are_in_range_or_have_a_reason(rows, rate, scale, seed):
    generator = np.random.default_rng(seed)
    positive = generator.random(rows) < rate
    logits = scale * np.round(generator.normal(size=rows) + seed % 7 * positive)
    actual = CalibrationMetrics.from_predictions(
        make_single_model_predictions(logits, positive), 0.9
    )
    for key, estimate in vars(actual).items():
        if isinstance(estimate, Estimate) and not estimate.reason:
            low = {"calibration_offset": -1, "calibration_slope": -np.inf, "brier_skill": -np.inf}
            assert low.get(key, 0) <= estimate.low <= estimate.value <= estimate.high, key
            assert estimate.high <= 1 or key == "calibration_slope"


def simulate_predictions(generator, rows, models, clients=0):
    """Overconfident models, each with an intercept of its own, on rows of which 8% are positive.

    Row i belongs to client i % clients, and clients differ in a way that the models cannot see.
    """
    x, client = generator.normal(size=rows), np.arange(rows) % max(clients, 1)
    shift = generator.normal(0, 0.5, clients)[client] if clients else 0
    positive = generator.random(rows) < expit(x - 2.8 + shift)
    model, row = np.nonzero(generator.random((models, rows)) < 0.5)
    logits = 1.3 * x[row] - 3 + generator.normal(0, 0.2, models)[model]
    weight, unit = 1 / np.bincount(row)[row], client[row] if clients else None
    return BinaryPredictions(logits, positive[row], weight, row, row, model, unit)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "clients"), [(200, 0), (2000, 0), (1000, 10)])
def test_intervals_have_nominal_coverage(rows, clients):
    generator, trials = np.random.default_rng(rows + clients), 300
    x, noise, shift = generator.normal(size=(3, 1_000_000))
    y = generator.random(len(x)) < expit(x - 2.8 + 0.5 * shift * bool(clients))
    expected = compute_reference_metrics(y, expit(1.3 * x - 3 + 0.2 * noise), 0.9)
    tables = [
        CalibrationMetrics.from_predictions(simulate_predictions(generator, rows, 16, clients), 0.9)
        for _ in range(trials)
    ]
    covered = {}
    for key, value in expected.items():
        known = [estimate for table in tables if (estimate := getattr(table, key)).is_known]
        covered[key] = np.mean([estimate.low <= value <= estimate.high for estimate in known])
    print({key: round(float(coverage), 3) for key, coverage in covered.items()})
    assert min(covered.values()) > 0.95 - 3 * (0.95 * 0.05 / trials) ** 0.5
