"""Several targets. The loss is the sum of their squared errors, in the original units."""

import numpy as np
import pytest

from fedgap.protocol.errors import InputError

NOISE = np.array([3.0, 0.5])
STUDY = {
    "rounds": 30,
    "replicates": {"datasets": 8},
    "model": {"kind": "linear"},
    "client": {"lr": 0.1},
}


def sample_examples(generator, size):
    x = generator.normal(size=(size, 2))
    return x, x @ [[10, 1], [10, -1]] + [5, -2] + NOISE * generator.normal(size=(size, 2))


class PairSampler:
    def sample(self, generator, client, size):
        return sample_examples(generator, size)


@pytest.fixture
def table_options(tmp_path):
    rows = np.hstack(sample_examples(np.random.default_rng(0), 4000))
    np.savetxt(tmp_path / "rows.csv", rows, delimiter=",", header="a,b,y,z", comments="")
    return {"source": "file", "path": str(tmp_path / "rows.csv"), "target": ["y", "z"]}


@pytest.mark.parametrize("source", ["file", "dataset", "custom"])
def test_linear_model_reaches_the_noise_floor(analyze_study, table_options, source):
    data = {
        "file": table_options,
        "dataset": {"source": "dataset", "train": sample_examples(np.random.default_rng(0), 4000)},
        "custom": {"source": PairSampler(), "samples": 1000},
    }[source]
    (cell,) = analyze_study(STUDY | {"clients": 2, "data": data})["cells"]
    standard_error = np.sqrt(2 * (NOISE**4).sum() / 4000)
    assert abs(cell["mean"]["test_risk"]["value"] - (NOISE**2).sum()) < 4 * standard_error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0}, "several targets must be numbers"),
        ({"target": ["y", "y"]}, "different columns"),
        ({"features": ["a", "z"]}, "'z' is the target"),
        ({"partition": "shards"}, "and only one"),
    ],
)
def test_single_target_options_are_rejected(analyze_study, table_options, options, message):
    with pytest.raises(InputError, match=message):
        analyze_study(STUDY | {"clients": 2, "data": table_options | options})
