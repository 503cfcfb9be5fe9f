from pathlib import Path

import numpy as np
import pytest

from fedgap.client.sources import SampleRequest, open_source
from fedgap.client.sources.synthetic.low_dim import LowDimSource
from fedgap.protocol.config.study import Study

BUILT_IN = [
    {"source": "gaussian", "spread": 1},
    {"source": "linear"},
    {"source": "low-dim"},
    {"source": "digits"},
]


def open_test_source(data):
    return open_source(Study(clients=3, data=data, model={"kind": "mean"}), Path())


def draw_datasets(source, datasets, clients, sizes, split="train"):
    return source.draw(SampleRequest(0, split, *map(np.array, (datasets, clients, clients, sizes))))


@pytest.mark.parametrize("data", BUILT_IN)
def test_sample_depends_only_on_its_dataset_and_client(data):
    source = open_test_source(data)
    batch, single = (
        draw_datasets(source, [4, 5, 5], [0, 1, 2], [6, 7, 8]),
        draw_datasets(source, [5], [1], [7]),
    )
    assert batch.features.shape == (21, source.spec.feature_count)
    assert np.array_equal(batch.features[6:13], single.features)
    assert np.array_equal(batch.targets[6:13], single.targets)
    others = np.vstack([batch.features, draw_datasets(source, [5], [1], [7], "held-out").features])
    assert len(np.unique(others, axis=0)) == 28


@pytest.mark.parametrize(
    ("function", "values"), [(1, [2.0625, 0.25, 2.301290]), (2, [0.0625, 0.25, -0.25])]
)
def test_low_dim_targets_match_the_paper(function, values):
    points = np.repeat([[0.25], [0.5], [1.0]], 30, axis=1)
    assert LowDimSource(function=function).compute_noiseless_targets(points) == pytest.approx(
        values, abs=1e-6
    )


def test_low_dim_support_and_noise():
    source = open_test_source({"source": "low-dim", "intrinsic_dimension": 4})
    train, truth = (draw_datasets(source, [0], [0], [4000], split) for split in ("train", "truth"))
    features = np.vstack([train.features, truth.features])
    assert np.ptp(features, axis=0) == pytest.approx([1] * 4 + [0] * 26, abs=0.005)
    assert truth.targets == pytest.approx(
        LowDimSource().compute_noiseless_targets(truth.features), abs=1e-5
    )
    noise = train.targets - LowDimSource().compute_noiseless_targets(train.features)
    assert noise.std() == pytest.approx(0.1, rel=4 / np.sqrt(8000))
    assert abs(np.corrcoef(noise, train.features[:, 0])[0, 1]) < 4 / np.sqrt(4000)


def test_sources_report_chi_square_and_delta():
    def get_details(**data):
        return open_test_source(data).population.details

    assert get_details(source="low-dim", intrinsic_dimension=1, shift=0.2)[
        "delta"
    ] == pytest.approx(0.2 * 1.8988676)
    assert [get_details(source="low-dim", shift=shift)["delta"] for shift in (0, 0.01)] == [0, 1]
    assert get_details(source="gaussian", dimension=2, sigma=2, spread=1)[
        "mean_chi_square"
    ] == pytest.approx(0.5625)
    states = 0.4 * np.random.default_rng(0).random((100_000, 3))
    chi_squares = LowDimSource(intrinsic_dimension=3, shift=0.4).compute_chi_square(states)
    mean = get_details(source="low-dim", intrinsic_dimension=3, shift=0.4)["mean_chi_square"]
    assert abs(chi_squares.mean() - mean) < 4 * chi_squares.std() / np.sqrt(len(chi_squares))
