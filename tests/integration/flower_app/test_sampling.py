"""An app's means and client table when only some clients are evaluated in each round."""

import itertools

import numpy as np
import pytest
from scipy import stats

from fedgap.analyzer.report.document import Figure, ReportTable
from fedgap.analyzer.result import Analysis
from fedgap.analyzer.sections.flower_app.losses import ClientLosses, MetricNames, estimate_mean

MODEL = {"w": np.zeros(4, np.float32)}
SEED_COUNT = 200


@pytest.fixture
def analyze_rounds(create_federation):
    """analyze_rounds(samples): 10 clients with a mean gap of 0.45; each round evaluates a sample."""

    def create_reply(tensors, node):
        if node == 7:
            assert "evaluation" not in tensors, "this node's evaluation fails"
        losses = {"train_loss": 1 + node / 5, "eval_loss": 1 + node / 5 + node / 10}
        return tensors, losses | {"eval_loss_sd": 0.1, "num-examples": 1000}

    def analyze_rounds(samples):
        app = create_federation(create_reply, 10)
        for index, sample in enumerate(samples):
            app.exchange_tensors(MODEL, [0] if index else None)
            if sample:
                app.exchange_tensors({"evaluation": MODEL["w"]}, sample, kind="evaluate")
        return Analysis.from_directory(app.output_directory)

    return analyze_rounds


@pytest.mark.parametrize(
    ("distribution", "sample_size", "population_size", "has_errors"),
    [
        ("uniform", 2, 10, True),
        ("uniform", 5, 10, False),
        ("uniform", 9, 10, True),
        ("skewed", 5, 10, True),
        ("skewed", 10, 100, True),
    ],
)
def test_intervals_cover_the_population_mean(
    distribution, sample_size, population_size, has_errors
):
    covered_counts = np.zeros(3)
    for seed in range(SEED_COUNT):
        generator = np.random.default_rng(seed)
        gaps = generator.permutation(population_size) / 10
        if distribution == "skewed":
            gaps = generator.lognormal(-1, 1, population_size)
        train = generator.gamma(4, 0.25, population_size)
        sizes = generator.integers(20, 2000, population_size)
        errors = 0.3 / np.sqrt(sizes)
        held_out = generator.normal(train + gaps, errors)
        sample = [
            ClientLosses(train[k], held_out[k], errors[k] if has_errors else None, sizes[k] - 1)
            for k in range(sample_size)
        ]
        mean = estimate_mean(sample, MetricNames(), population_size)
        pairs = (mean.gap, gaps), (mean.train_risk, train), (mean.test_risk, train + gaps)
        covered_counts += [estimate.low < truth.mean() < estimate.high for estimate, truth in pairs]
    assert covered_counts.min() >= 0.9 * SEED_COUNT


@pytest.mark.slow
def test_the_logged_curve_covers_the_mean_gap_over_all_pairs_of_clients(analyze_rounds):
    pairs = [*itertools.combinations([0, 1, 2, 3, 4, 5, 6, 8, 9], 2)]
    gaps = [point["mean"]["gap"] for point in analyze_rounds(pairs)["cells"][0]["curve"]]
    assert sum(gap["low"] < 0.45 < gap["high"] for gap in gaps) >= 0.9 * len(pairs)


def test_the_interval_has_the_finite_population_variance(analyze_rounds):
    analysis = analyze_rounds([[0, 9], [2, 4, 6, 7]])  # node 7 replies with an error
    (cell,) = analysis["cells"]
    standard_error = np.sqrt(0.7 * 0.2**2 / 3 + 0.3 * 0.1**2 / 1000 / 3)
    expected_low, expected_high = stats.t.interval(0.95, 2, 0.4, standard_error)
    gap = cell["mean"]["gap"]
    assert (gap["value"], gap["low"]) == pytest.approx((0.4, expected_low))
    assert expected_high < gap["high"] < 2  # the allowance for skew widens the upper end
    assert [(point["scored"], point["trained"]) for point in cell["curve"]] == [(2, 10), (3, 10)]
    for mean in (cell["mean"], *(point["mean"] for point in cell["curve"])):
        for key, expected in {"train_risk": 1.9, "test_risk": 2.35, "gap": 0.45}.items():
            assert mean[key]["low"] < expected - 0.1 < expected + 0.1 < mean[key]["high"]
    assert "from 3 of the 10 clients" in str(analysis).splitlines()[-1]


def test_one_sampled_client_gives_no_mean(analyze_rounds):
    (cell,) = analyze_rounds([[3]])["cells"]
    for key in ("train_risk", "test_risk", "gap"):
        assert cell["mean"][key].keys() == {"value", "reason"}
        assert "only 1 of the 10 clients" in cell["mean"][key]["reason"]
    assert cell["clients"][3]["gap"]["value"] == pytest.approx(0.3)


def test_every_output_states_the_round_of_each_row(analyze_rounds):
    analysis = analyze_rounds([[0, 1], [1, 2], []])
    headers, rows, total = analysis.document.get_blocks(ReportTable)[0].format_rows(4)
    assert [row[1] for row in (headers, *rows, total)] == ["round", "1", "2", "2", "", "2"]
    assert analysis.document.get_blocks(Figure)[0].panels[0].names == ["1", "2", "mean"]
    assert "at round 2 of 3" in str(analysis).splitlines()[-1]
    frame = analysis.to_frame().query("client.isna() and quantity == 'gap'")
    assert sorted(frame["round"]) == [1, 2]
