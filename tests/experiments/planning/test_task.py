"""Integer columns are labels, token IDs or quantities as the study says, never by a guess."""

import numpy as np
import pytest
import torch
from torch import nn

import fedgap

CROSS_ENTROPY, HUBER = "torch.nn.functional:cross_entropy", "torch.nn.functional:huber_loss"


def build_linear(features, outputs):
    return nn.Linear(features, outputs)


def build_fixed_width(features, width):
    return nn.Linear(features, width)


class Tokens(nn.Module):
    def __init__(self, outputs, words=600, read="long"):
        super().__init__()
        self.embed, self.read = nn.Embedding(words, outputs), read

    def forward(self, x):
        if self.read == "mask":
            return (x != 0).sum(1, keepdim=True) * self.embed.weight[0]
        ids = x.long() if self.read == "long" else x.abs().round().to(torch.int32)
        return self.embed(ids).mean(1)


class Dice:
    def sample(self, generator, client, size):
        return generator.normal(size=(size, 2)), generator.integers(6, size=size)


class Counts(Dice):
    classes = 0


def compute_shifted_loss(outputs, targets):
    return (outputs - targets).square() - 10


def compute_centered_loss(outputs, targets):
    return (outputs.square() - 2 * outputs * targets).sum(1)


@pytest.fixture
def make_study(tmp_path):
    generator = np.random.default_rng(0)
    x = generator.integers(500, size=(4000, 3))
    x[-1] = 599
    np.savez(tmp_path / "t.npz", site=np.arange(4000) % 2, x=x, y=x[:, 0] // 200)
    data = {
        "source": "file",
        "path": str(tmp_path / "t.npz"),
        "client_column": "site",
        "target": "y",
    }
    return lambda kind, **model: {
        "rounds": 1,
        "replicates": {"datasets": 16},
        "data": data,
        "model": {"kind": kind if kind == "mlp" else f"{__name__}:{kind}", **model},
    }


def is_classifier(analysis):
    return "test_error" in analysis["cells"][0]["mean"]


@pytest.mark.parametrize(
    ("kind", "model", "classes"),
    [
        ("build_fixed_width", {"width": 3}, True),
        ("build_fixed_width", {"width": 1}, False),
        ("build_linear", {"loss": CROSS_ENTROPY}, True),
        ("mlp", {"loss": CROSS_ENTROPY}, True),
        ("build_linear", {"loss": HUBER}, False),
    ],
)
def test_task_is_inferred_from_outputs_or_loss(analyze_study, make_study, kind, model, classes):
    assert is_classifier(analyze_study(make_study(kind, **model))) == classes


@pytest.mark.parametrize("kind", ["build_linear", "mlp"])
def test_ambiguous_task_requires_data_task(analyze_study, make_study, kind):
    with pytest.raises(fedgap.InputError, match=r'data\.task = "classification" or'):
        analyze_study(make_study(kind))
    assert is_classifier(analyze_study(make_study(kind), {"data.task": "classification"}))
    assert not is_classifier(analyze_study(make_study(kind), {"data.task": "regression"}))


def test_integer_source_must_declare_classes(analyze_study):
    def make_source_study(source, kind):
        data = {"source": f"{__name__}:{source}"}
        return {"rounds": 1, "replicates": {"datasets": 4}, "data": data, "model": {"kind": kind}}

    with pytest.raises(fedgap.InputError, match="attribute `classes`"):
        analyze_study(make_source_study("Dice", "mlp"))
    assert not is_classifier(analyze_study(make_source_study("Counts", "mlp")))
    assert not is_classifier(analyze_study(make_source_study("Dice", "linear")))


@pytest.mark.parametrize("read", ["long", "round", "mask"])
def test_token_ids_are_not_standardized_silently(analyze_study, make_study, read):
    tables, task = make_study("Tokens", read=read), {"data.task": "classification"}
    for settings in task, {}:
        with pytest.raises(fedgap.InputError, match=r"Tokens reads .* data\.standardize = false"):
            analyze_study(tables, settings)
    assert is_classifier(analyze_study(tables, task | {"data.standardize": False}))


def test_module_failure_on_rare_row_gives_one_line_error(analyze_study, make_study):
    settings = {"data.task": "classification", "data.standardize": False}
    with pytest.raises(fedgap.InputError, match=r"^model: \S+Tokens .*IndexError[^\n]*$"):
        analyze_study(make_study("Tokens", words=500), settings)


@pytest.mark.parametrize(
    ("source", "kind", "loss"),
    [("linear", "linear", "compute_shifted_loss"), ("gaussian", "mean", "compute_centered_loss")],
)
def test_negative_loss_is_not_divergence(run_study, analyze_study, source, kind, loss):
    tables = {
        "rounds": 4,
        "replicates": {"datasets": 8},
        "data": {"source": source},
        "model": {"kind": kind, "loss": f"{__name__}:{loss}"},
    }
    assert analyze_study(tables)["cells"][0]["mean"]["train_risk"]["value"] < 0
    with pytest.raises(fedgap.FedgapError, match=r"diverged by round [1-4]"):
        run_study(tables, {"client.lr": 1.3})
