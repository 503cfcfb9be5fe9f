"""Custom losses, and the default loss on a module's outputs."""

import numpy as np
import pytest
import torch
from custom_modules import KEYS, SETS, build_linear, build_module_model, make_data
from torch import nn
from torch.nn import functional as F

import fedgap
from fedgap.client.models import build_model
from fedgap.client.models.base import OptimizerConfig
from fedgap.client.sources.data import DataSpec
from fedgap.protocol.errors import InputError


def compute_absolute_loss(outputs, targets):
    return (outputs - targets).abs()


def compute_logit_loss(outputs, targets):
    return F.binary_cross_entropy_with_logits(outputs, targets.float(), reduction="none")


def test_absolute_loss_finds_the_median():
    shape = DataSpec(1, has_target=False)
    model = build_model("mean", {"loss": f"{__name__}:compute_absolute_loss"}, shape, [9])
    data = make_data(shape)
    trained = model.train(
        model.initialize_parameters(KEYS), data, SETS, KEYS, OptimizerConfig(0.05, steps=200)
    )
    assert model.loss == "other"
    np.testing.assert_allclose(trained[:, 0], np.median(data.features.reshape(3, 9), 1), atol=0.01)


def test_one_logit_serves_two_classes():
    shape = DataSpec(4, class_count=2)
    default_model, data = build_module_model(build_linear, shape, outputs=1), make_data(shape)
    pairs = default_model.initialize_parameters(KEYS), data, SETS, SETS
    custom_model = build_module_model(
        build_linear, shape, outputs=1, loss=f"{__name__}:compute_logit_loss"
    )
    np.testing.assert_allclose(custom_model.risks(*pairs), default_model.risks(*pairs), 1e-6)
    is_misclassified = custom_model.predict(*pairs).argmax(1) != data.targets
    np.testing.assert_allclose(
        custom_model.risks(*pairs)[:, 1], is_misclassified.reshape(3, 9).mean(1)
    )


def test_without_a_target_the_module_reconstructs_the_features():
    shape = DataSpec(4, has_target=False)
    model, data = build_module_model(build_linear, shape), make_data(shape)
    risks = model.risks(np.zeros((1, 20), np.float32), data, SETS[:1], SETS[:1])
    assert risks[0, 0] == pytest.approx(np.square(data.features[:9]).sum(1).mean())


def compute_cox_loss(outputs, targets):
    is_at_risk = targets[None] >= targets[:, None]
    return torch.where(is_at_risk, outputs[None], -torch.inf).logsumexp(1) - outputs


def compute_centered_loss(outputs, targets):
    return (outputs - outputs.mean() - targets).square()


def compute_scaled_loss(outputs, targets):
    return (outputs - targets).square() / len(outputs)


@pytest.mark.parametrize("loss", [compute_cox_loss, compute_centered_loss, compute_scaled_loss])
def test_loss_that_couples_rows_is_rejected(loss):
    with pytest.raises(InputError, match=r"model\.loss: one row's loss depends on the other rows"):
        build_module_model(build_linear, DataSpec(4), loss=f"{__name__}:{loss.__name__}")


ROW_COUNTS = []


def count_rows(outputs, targets):
    ROW_COUNTS.append(len(outputs))
    return (outputs - targets).abs()


def count_rows_and_branch(outputs, targets):
    return count_rows(outputs, targets) if targets.max() < 99 else outputs


def build_mish(features):
    return nn.Sequential(nn.Linear(features, 1), nn.Mish())


@pytest.mark.parametrize("factory", [build_linear, build_mish])
@pytest.mark.parametrize("loss", [count_rows, count_rows_and_branch])
def test_a_loss_sees_one_federations_rows_in_a_call(factory, loss):
    shape, options = DataSpec(4), {"loss": f"{__name__}:{loss.__name__}"}
    model = build_module_model(factory, shape, **options)
    reference = build_module_model(factory, shape, engine="pytorch", **options)
    assert model.details["engine"].startswith(("compiled", "PyTorch under vmap"))
    arguments = (
        model.initialize_parameters(KEYS),
        make_data(shape),
        SETS,
        KEYS,
        OptimizerConfig(0.1, steps=3),
    )
    ROW_COUNTS.clear()
    pairs = model.train(*arguments), make_data(shape), SETS.repeat(3), np.tile(SETS, 3)
    risks, scores = model.risks(*pairs), model.scores(*pairs)
    assert set(ROW_COUNTS) == {9}
    np.testing.assert_allclose(pairs[0], reference.train(*arguments), atol=1e-6)
    np.testing.assert_allclose(risks, reference.risks(*pairs), atol=1e-6)
    np.testing.assert_allclose(scores.loss, reference.scores(*pairs).loss, atol=1e-6)


def compute_noisy_loss(outputs, targets):
    return (outputs - targets + torch.randn_like(outputs)).square()


def test_random_loss_is_seeded_by_each_models_key():
    model = build_module_model(build_linear, DataSpec(4), loss=f"{__name__}:compute_noisy_loss")
    data = make_data(DataSpec(4))
    start, config = model.initialize_parameters(KEYS), OptimizerConfig(0.1, steps=3)
    batched = model.train(start, data, SETS, KEYS, config)
    assert np.array_equal(batched[2:], model.train(start[2:], data, SETS[2:], KEYS[2:], config))


def build_classifier(features, output_count, activation):
    return nn.Sequential(
        nn.Linear(features, output_count), getattr(nn, activation)(*[1] * (output_count > 1))
    )


def compute_binary_loss(outputs, targets):
    return F.binary_cross_entropy(outputs, targets.float(), reduction="none")


def compute_log_loss(outputs, targets):
    return F.nll_loss(outputs.log(), targets, reduction="none")


def compute_brier_loss(outputs, targets):
    return (outputs - targets).square()


@pytest.mark.parametrize(
    ("output_count", "activation", "loss"),
    [
        (1, "Sigmoid", compute_binary_loss),
        (2, "Softmax", compute_log_loss),
        (1, "Identity", compute_brier_loss),
    ],
)
def test_probabilities_give_the_right_accuracy_and_predictions(
    analyze_study, tmp_path, output_count, activation, loss
):
    features = torch.randn(80, 3, generator=torch.Generator().manual_seed(0))
    labels = (features[:, 0] > 0.5).long()
    model_table = {"kind": build_classifier, "output_count": output_count, "activation": activation}
    study = {
        "clients": 2,
        "rounds": 3,
        "replicates": {"datasets": 1},
        "data": {
            "source": "dataset",
            "train": (features[:40], labels[:40]),
            "test": (features[40:], labels[40:]),
            "samples": "all",
        },
        "model": model_table | {"loss": loss},
        "client": {"lr": 0.3, "steps": 20},
    }
    (cell,) = analyze_study(study)["cells"]
    model = fedgap.open(tmp_path / "analyzed", study).model()
    probabilities = model.module()(features[40:])[:, -1].detach().clamp(0, 1)
    accuracy = ((probabilities > 0.5) == labels[40:]).float().mean().item()
    assert accuracy > 0.85
    assert cell["mean"]["test_accuracy"]["value"] == pytest.approx(accuracy)
    np.testing.assert_allclose(model.predict(features[40:])[:, 1], probabilities, atol=1e-6)
