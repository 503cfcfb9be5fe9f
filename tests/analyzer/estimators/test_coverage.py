"""Over independent tables, intervals cover the population values and no site gets a false warning."""

import numpy as np
import pytest

from fedgap.analyzer.stats.statistic import Statistic

SITES, UNITS, FEATURES = 8, 40, 3
NOISES = {
    "normal": lambda generator, size: generator.normal(size=size),
    "t5": lambda generator, size: generator.standard_t(5, size),
    "groups": lambda generator, size: generator.normal(size=size),
}


def sample_population(generator, kind, shape):
    """Return features and targets [..., unit, row]. Rows of a group have a correlation of 1/2."""
    rows = 3 if kind == "groups" else 1
    x, noise = (
        generator.normal(size=(*shape, rows, FEATURES)),
        NOISES[kind](generator, (*shape, rows)),
    )
    if kind == "groups":
        x = (x + generator.normal(size=(*shape, 1, FEATURES))) / 2**0.5
        noise = (noise + generator.normal(size=(*shape, 1))) / 2**0.5
    return x, x.sum(axis=-1) + noise


def simulate_true_values(kind):
    """Return the test risk and the gap of pooled least squares, by simulation."""
    x, y = sample_population(np.random.default_rng(10**6), kind, (20_000, SITES * UNITS // 2))
    x, y = x.reshape(len(x), -1, FEATURES), y.reshape(len(y), -1)
    x = np.concatenate([x, np.ones((*y.shape, 1))], axis=-1)
    gram, truth = np.einsum("tri,trj->tij", x, x), np.append(np.ones(FEATURES), 0)
    errors = np.linalg.solve(gram, np.einsum("tri,tr->ti", x, y)[..., None])[..., 0] - truth
    excess, fitted = (
        (errors**2).sum(1).mean(),
        np.einsum("ti,tij,tj", errors, gram, errors) / y.size,
    )
    return {"test_risk": (5 / 3 if kind == "t5" else 1) + excess, "gap": excess + fitted}


def measure_coverage(analyze_study, directory, kind, table_count):
    """Return the coverage of the client and mean intervals, and the fraction of tables with a warning."""
    true_values, hits, has_warning = simulate_true_values(kind), [], []
    for seed in range(table_count):
        x, y = sample_population(np.random.default_rng(seed), kind, (SITES * UNITS,))
        unit = np.repeat(np.arange(len(y)), y.shape[1])
        np.savez(
            directory / "t.npz",
            site=unit // UNITS,
            x=x.reshape(-1, FEATURES),
            y=y.ravel(),
            unit=unit,
        )
        data = {
            "source": "file",
            "path": str(directory / "t.npz"),
            "client_column": "site",
            "target": "y",
        }
        study = {
            "seed": seed,
            "rounds": 1,
            "replicates": {"datasets": 64},
            "data": data
            | (
                {"group_column": "unit"}
                if kind == "groups"
                else {"features": [f"x[{i}]" for i in range(FEATURES)]}
            ),
            "model": {"kind": "linear"},
            "client": {"steps": 40, "lr": 0.3},
            "server": {"algorithm": "pooled"},
        }
        analysis = analyze_study(study)
        (cell,) = analysis["cells"]
        hits.append(
            [
                np.mean([row[key]["low"] < truth < row[key]["high"] for row in rows])
                for rows in (cell["clients"], [cell["mean"]])
                for key, truth in true_values.items()
            ]
        )
        has_warning.append(" on client" in str(analysis))
    print(kind, np.mean(hits, axis=0), np.mean(has_warning))
    return np.mean(hits, axis=0), np.mean(has_warning)


def test_interval_coverage_over_few_tables(analyze_study, tmp_path):
    coverage_rates, warning_rate = measure_coverage(analyze_study, tmp_path, "normal", 16)
    assert (coverage_rates[:2] > 0.95 - 3 * (0.05 * 0.95 / 16 / SITES) ** 0.5).all()
    assert warning_rate <= 3 / 16


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", NOISES)
def test_intervals_hold_the_population_values(analyze_study, tmp_path, kind):
    coverage_rates, warning_rate = measure_coverage(analyze_study, tmp_path, kind, 200)
    assert (coverage_rates >= 0.9).all()
    assert (coverage_rates <= 0.98).all()
    assert warning_rate <= 0.08


@pytest.mark.parametrize(
    ("sigma", "datasets"), [(0.1, 16), (1, 16), (1.5, 16), (1.5, 32), (1.5, 128)]
)
def test_the_mean_of_lognormal_losses_is_covered(sigma, datasets):
    means = Statistic.from_mean(np.random.default_rng(0).lognormal(0, sigma, (4000, datasets)))
    estimates = [means[trial].to_estimate() for trial in range(4000)]
    coverage_rate = np.mean(
        [estimate.low < np.exp(sigma**2 / 2) < estimate.high for estimate in estimates]
    )
    print(sigma, datasets, coverage_rate)
    assert 0.9 <= coverage_rate <= 0.98


class Lognormal:
    """A source whose squared distances from a small mean are about lognormal, with σ = 2."""

    def sample(self, generator, client, size):
        return generator.lognormal(0, 1, size) * generator.choice([-1, 1], size)


@pytest.mark.slow
@pytest.mark.parametrize("datasets", [16, 32])
def test_a_study_with_lognormal_losses_is_covered(analyze_study, datasets):
    study = {
        "clients": 2,
        "rounds": 1,
        "replicates": {"datasets": datasets},
        "data": {"source": Lognormal, "samples": 5},
        "model": {"kind": "mean"},
        "client": {"steps": 1, "lr": 0.5},
    }
    true_values = {"train_risk": 0.9 * np.e**2, "test_risk": 1.1 * np.e**2, "gap": 0.2 * np.e**2}
    means = [analyze_study(study, {"seed": seed})["cells"][0]["mean"] for seed in range(300)]
    coverage_rates = [
        np.mean([mean[key]["low"] < truth < mean[key]["high"] for mean in means])
        for key, truth in true_values.items()
    ]
    print(datasets, coverage_rates)
    assert min(coverage_rates) >= 0.9
    assert max(coverage_rates) <= 0.98
