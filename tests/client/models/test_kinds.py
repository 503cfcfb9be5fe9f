"""The built-in kinds: their options, validation, initialization, sizes and closed-form solutions."""

import math
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from fedgap.client.models import build_model
from fedgap.client.models.base import OptimizerConfig
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.protocol.errors import InputError
from fedgap.protocol.keys import fold_in

THEOREM = {"beta": 2, "intrinsic_dimension": 10}
FIRST, KEY = np.array([0]), fold_in(0, 0)


def make_single_dataset(features, targets):
    return PackedDatasets.from_arrays(features, targets, np.array([len(features)]))


@pytest.mark.parametrize(
    ("kind", "options", "shape", "message"),
    [
        ("logistic", {}, DataSpec(3), "is a number. Use 'linear' or 'mlp'"),
        ("linear", {}, DataSpec(3, class_count=2), "is a class. Use 'logistic' or 'mlp'"),
        ("linear", {}, DataSpec(3, has_target=False), "Use 'mean'"),
        ("mlp", {}, DataSpec(3, class_count=1), "one class"),
        ("mlp", {}, DataSpec(0), "needs features"),
        ("mpl", {}, DataSpec(3), "Did you mean 'mlp'"),
        ("mlp", {"hiden": [3]}, DataSpec(3), "model.hiden.*Did you mean 'hidden'"),
        ("mlp", {"hidden": [3, 0]}, DataSpec(3), "model.hidden: should be greater than 0"),
        ("mlp", {"hidden": [3], **THEOREM}, DataSpec(3), "model.beta sizes the network too"),
        ("mlp", {"beta": 2}, DataSpec(3), "model.intrinsic_dimension: missing"),
        ("mlp", {"delta": 1, **THEOREM}, DataSpec(3), "too few"),
        ("linear", {"loss": "huber"}, DataSpec(3), 'model.loss: should be "module:callable"'),
    ],
)
def test_invalid_model_config_error_suggests_a_fix(kind, options, shape, message):
    with pytest.raises(InputError, match=message):
        build_model(kind, options, shape, [10])


def test_describing_a_model_loads_neither_numba_nor_torch():
    program = """
import sys
from fedgap.client.sources.data import DataSpec
from fedgap.client.models import build_model
for kind, classes in ("mean", 0), ("linear", 0), ("logistic", 2), ("mlp", 0):
    model = build_model(kind, {}, DataSpec(30, class_count=classes), [50])
    print(model.parameter_count, end=" ")
    model.details, model.forward_macs
print({"numba", "torch", "scipy"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "30 31 62 1891 set()\n"


def test_initialization_is_uniform_within_pytorch_limits():
    start = build_model("mlp", {"hidden": [9]}, DataSpec(4), [1]).initialize_parameters(
        fold_in(0, np.arange(2000))
    )
    parts = np.split(start, [36, 45, 54], axis=1)
    for part, limit in zip(parts, [1 / 2, 1 / 2, 1 / 3, 1 / 3], strict=True):
        assert stats.kstest(part.ravel(), stats.uniform(-limit, 2 * limit).cdf).pvalue > 1e-3
    bounded = build_model("mlp", {"weight_bound": 0.125}, DataSpec(4), [1])
    assert np.abs(bounded.initialize_parameters(KEY)).max() == 0.125
    assert not build_model("mean", {}, DataSpec(4), [1]).initialize_parameters(KEY).any()


@pytest.mark.parametrize(("delta", "theorem", "effective"), [(0, 7, 40000), (0.5, 8, 40000 / 101)])
def test_sizes_follow_the_theorems(delta, theorem, effective):
    options = {"delta": delta, "depth_constant": 0.5, "weights_constant": 3, **THEOREM}
    model = build_model("mlp", options, DataSpec(30), [100, 300] * 100)
    details, max_weights = model.details, 3 * effective ** (10 / 14) * math.log(effective)
    assert details["sizing"]["theorem"] == theorem
    assert details["depth"] == round(math.log(effective) / 2)
    assert details["weight_bound"] == pytest.approx(effective)
    wider = {"hidden": [width + 1 for width in details["widths"][1:-1]]}
    assert (
        model.parameter_count
        <= max_weights
        < build_model("mlp", wider, DataSpec(30), [1]).parameter_count
    )


def test_weight_count_error_suggests_a_valid_constant():
    options = {"delta": 1, **THEOREM}
    with pytest.raises(InputError, match="smallest valid constant") as error_info:
        build_model("mlp", options, DataSpec(30), [20] * 20)
    min_constant = float(str(error_info.value).split()[-1].rstrip("."))
    model = build_model(
        "mlp", options | {"weights_constant": min_constant}, DataSpec(30), [20] * 20
    )
    assert model.details["widths"] == [30, 1, 1, 1]


@pytest.mark.parametrize("features", [5, 20])
def test_linear_converges_to_least_squares(features):
    generator = np.random.default_rng(0)
    data = make_single_dataset(
        generator.normal(size=(1000, features)), generator.normal(3, size=1000)
    )
    model = build_model("linear", {}, DataSpec(features), [1000])
    trained = model.train(
        model.initialize_parameters(KEY), data, FIRST, KEY, OptimizerConfig(0.3, steps=200)
    )
    solution, residual, *_ = np.linalg.lstsq(np.c_[data.features, np.ones(1000)], data.targets)
    np.testing.assert_allclose(trained[0], solution, atol=1e-5)
    np.testing.assert_allclose(model.risks(trained, data, FIRST, FIRST)[0], residual / 1000, 1e-6)


@pytest.mark.parametrize("kind", ["mean", "linear", "mlp"])
def test_divergence_is_not_masked(kind):
    generator = np.random.default_rng(0)
    data = make_single_dataset(generator.normal(size=(20, 4)), generator.normal(size=20))
    model = build_model(kind, {}, DataSpec(4), [20])
    trained = model.train(
        model.initialize_parameters(KEY), data, FIRST, KEY, OptimizerConfig(50, steps=100)
    )
    assert not model.risks(trained, data, FIRST, FIRST)[0, 0] < 1e10


def test_cross_entropy_is_precise_for_any_margin():
    margins = np.r_[-1e30, -1e4, np.linspace(-100, 100, 2001), 1e4, 1e30].astype(np.float32)
    data = PackedDatasets.from_arrays(
        margins[:, None], np.zeros(len(margins)), np.ones(len(margins))
    )
    model = build_model("logistic", {"bias": False}, DataSpec(1, class_count=2), [1])
    sets = np.arange(len(margins))
    risks = model.risks(np.array([[0, 1]], np.float32), data, 0 * sets, sets)
    np.testing.assert_allclose(risks[:, 0], np.logaddexp(0, margins.astype(float)), 3e-7, 1e-7)
    assert np.array_equal(risks[:, 1], margins > 0)  # a tie goes to the first class
