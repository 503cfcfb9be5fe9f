"""`dimension` on sets of known dimension."""

import json

import numpy as np
import pytest

from fedgap.analyzer.dimension import describe, dimension
from fedgap.protocol.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ESTIMATES = ("entropic", "minkowski", "levina_bickel", "twonn")
SQUARE = np.random.default_rng(0).random((3000, 2))


def make_cube_sampler(size):
    return lambda generator, point_count: generator.random((point_count, size))


def sample_cantor(generator, point_count):
    return 2 * generator.integers(2, size=(point_count, 30)) @ 3.0 ** -np.arange(1, 31)[:, None]


def make_pareto_sampler(shape):
    return lambda generator, point_count: generator.random((point_count, 1)) ** (-1 / shape)


def sample_embedded(draw, point_count, seed, rotated):
    generator = np.random.default_rng(seed)
    points = draw(generator, point_count)
    axes = np.linalg.qr(generator.normal(size=(30, 30)))[0] if rotated else np.eye(30)
    return points @ axes[: points.shape[1]]


def is_in_interval(estimate, expected):
    return estimate["low"] <= expected <= estimate["high"]


@pytest.mark.parametrize(
    ("draw", "point_count", "alpha", "rotated", "expected", "tolerance"),
    [
        (make_cube_sampler(1), 8000, 1, False, 1, 0.1),
        (make_cube_sampler(1), 8000, 2, True, 1, 0.1),
        (make_cube_sampler(2), 8000, 1, True, 2, 0.1),
        (make_cube_sampler(2), 8000, 2, False, 2, 0.1),
        (make_cube_sampler(3), 8000, 1, False, 3, 0.1),
        (make_cube_sampler(3), 8000, 2, True, 3, 0.1),
        (sample_cantor, 8000, 1, False, np.log(2) / np.log(3), 0.15),
        (sample_cantor, 8000, 2, True, np.log(2) / np.log(3), 0.15),
        (make_cube_sampler(10), 100_000, 2, True, 10, 0.15),
        (make_pareto_sampler(1), 20_000, 1, True, 2, 0.15),
        (make_pareto_sampler(1), 20_000, 2, False, 3, 0.15),
        (make_pareto_sampler(3), 20_000, 2, True, 5 / 3, 0.15),
    ],
)
def test_entropic_dimension_of_known_sets(draw, point_count, alpha, rotated, expected, tolerance):
    entropic = dimension(sample_embedded(draw, point_count, alpha, rotated), alpha=alpha)[
        "entropic"
    ]
    assert entropic["value"] == pytest.approx(expected, rel=tolerance)
    assert is_in_interval(entropic, expected)


def test_all_estimators_agree_on_a_sphere():
    points = np.random.default_rng(1).normal(size=(8000, 4))
    result = dimension(points / np.linalg.norm(points, axis=1, keepdims=True))
    for name in ESTIMATES:
        assert result[name]["value"] == pytest.approx(3, rel=0.1)
        assert is_in_interval(result[name], 3)


def test_a_light_tail_is_within_the_interval_and_has_no_minkowski_slope():
    result = dimension(np.random.default_rng(2).normal(size=(8000, 4)))
    assert is_in_interval(result["entropic"], 4)
    assert "unresolved" in result["minkowski"]["reason"]


def test_high_dimension_has_only_neighbor_estimates():
    result = dimension(sample_embedded(make_cube_sampler(20), 5000, 0, True))
    assert "unresolved" in result["entropic"]["reason"]
    assert is_in_interval(result["twonn"], 20)


@pytest.mark.parametrize(
    "points",
    [
        SQUARE * [1e-6, 1e5] + [0, 1e9],
        SQUARE * 1e200,
        np.column_stack([SQUARE, np.full(3000, 7.0), 1e-17 * SQUARE[::-1, 0]]),
        np.vstack([SQUARE, [1e30, 0]]),
        np.repeat(SQUARE[:1000], 8, axis=0),
        np.vstack([SQUARE, [np.nan, 0]]),
    ],
    ids=["units", "huge", "constant columns", "outlier", "duplicates", "missing"],
)
def test_dimension_is_invariant(points):
    result = dimension(points)
    assert is_in_interval(result["entropic"], 2)
    assert is_in_interval(result["levina_bickel"], 2)


@pytest.mark.parametrize(
    "points",
    [
        SQUARE[:1],
        SQUARE[:40],
        SQUARE[:70],
        np.ones((500, 3)),
        SQUARE.round(1),
        np.repeat(SQUARE[:60], 50, axis=0),
        np.repeat(SQUARE[:150], 20, axis=0) + 1e-7 * SQUARE,
        np.array([[np.nan, 1], [2, np.nan]]),
    ],
    ids=["one", "40", "70", "constant", "grid", "copies", "near copies", "no complete row"],
)
def test_insufficient_data_is_unresolved_or_correct(points):
    result = dimension(points)
    json.dumps(result, allow_nan=False)
    assert "unresolved" in result["entropic"]["reason"]
    assert "unresolved" in describe(result)
    for name in ESTIMATES:
        assert "unresolved" in result[name].get("reason", "") or is_in_interval(result[name], 2)


def test_csv_and_array_give_equal_results(tmp_path):
    path = tmp_path / "points.csv"
    rows = [f"{row};{x!r};{y!r};a{row % 2}" for row, (x, y) in enumerate(SQUARE.tolist())]
    path.write_text("\n".join(["id;X;Y;note", *rows]).replace(".", ","))
    result = dimension(path)
    assert result["entropic"] == dimension(SQUARE)["entropic"]
    assert result["left_out"] == {"note": "text", "id": "row numbers"}
    assert is_in_interval(dimension(path, features=["x"])["entropic"], 1)
    with pytest.raises(InputError, match="'a0' in column 'note' is not a number"):
        dimension(path, features=["note"])


def test_standardize_false_preserves_relative_scale():
    thin = SQUARE * [1, 1e-7]
    assert is_in_interval(dimension(thin, standardize=False)["entropic"], 1)


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (SQUARE, {"alpha": 0}, "alpha"),
        (SQUARE, {"alpha": float("nan")}, "alpha"),
        (SQUARE, {"client_column": "site"}, "no column 'site'"),
        (SQUARE, {"features": []}, "at least one"),
        (SQUARE[:0], {}, "no rows"),
        ([[1, 2], [3]], {}, "list cannot be read"),
        ({"name": ["a", "b"]}, {}, "no column of numbers"),
    ],
)
def test_invalid_input_raises_input_error(points, options, message):
    with pytest.raises(InputError, match=message):
        dimension(points, **options)


def test_max_dimension_over_clients():
    points = np.random.default_rng(3).random((3001, 2))
    points[:1500, 1] = 0
    sites = np.repeat(["line", "square\x1b", "dot"], [1500, 1500, 1])
    result = dimension({"x": points[:-1], "site": sites[:-1]}, client_column="site")
    assert is_in_interval(result["clients"][0]["entropic"], 1)
    assert is_in_interval(result["largest_client"]["entropic"], 2)
    assert result["delta"]["value"] == 1
    assert "The clients differ" in describe(result)
    assert "\x1b" not in describe(result)
    result = dimension({"x": points, "site": sites}, client_column="site")
    json.dumps(result, allow_nan=False)
    assert "unresolved for 1 of 3" in result["largest_client"]["entropic"]["reason"]
    assert "unresolved" in result["clients"][0]["chi_squared"]["reason"]


def test_identical_clients_are_indistinguishable():
    result = dimension({"x": SQUARE, "site": np.arange(3000) % 5}, client_column="site")
    assert not result["distinguishable"]
    assert result["delta"]["value"] == result["delta"]["low"] == 0
    assert "not distinguishable from Δ = 0" in describe(result)
