"""Padded positions of a target never count in a risk."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fedgap
from fedgap.client.sources.dataset.loading import LoadOptions, load_dataset


def load_rows(kind="labels", max_length=9):
    generator = np.random.default_rng(max_length)
    sequences = [generator.integers(1, 9, generator.integers(2, max_length)) for _ in range(24)]
    targets = {"labels": lambda ids: ids % 3, "values": lambda ids: ids / 2, "zeros": np.log}[kind]
    return [{"ids": ids, "mask": ids * 0 + 1, "labels": targets(ids)} for ids in sequences]


def load_test_rows(kind):
    return load_rows(kind, max_length=12)


def build_tagger(output_count):
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, output_count))


def compute_token_loss(outputs, targets, ignore_index=-100):
    logits = outputs.reshape(len(targets), -1, 3).transpose(1, 2)
    is_real = targets != ignore_index
    return (cross_entropy(logits, targets, reduction="none") * is_real).sum(1) / is_real.sum(1)


def compute_loss_without_zeros(outputs, targets):
    return compute_token_loss(outputs, targets, ignore_index=0)


def create_study(kind, pad, **model):
    data = {"train": f"{__name__}:load_rows", "test": f"{__name__}:load_test_rows", "kind": kind}
    return {
        "clients": 2,
        "rounds": 2,
        "replicates": {"datasets": 1},
        "data": data | {"source": "dataset", "features": "ids", "pad": pad, "samples": "all"},
        "model": {"kind": f"{__name__}:build_tagger"} | model,
        "client": {"lr": 0.01},
    }


@pytest.mark.parametrize(
    ("kind", "pad"),
    [("labels", 0), ("labels", {"ids": 0}), ("values", 0), ("zeros", {"ids": 0, "labels": -1})],
)
def test_risk_excludes_padded_positions(analyze_study, kind, pad):
    options = {"output_count": 3, "loss": f"{__name__}:compute_token_loss"}
    study = create_study(kind, pad, **options if kind == "labels" else {"output_count": 1})
    (cell,) = (analysis := analyze_study(study))["cells"]
    tagger, losses = fedgap.open(analysis.run.directory, study).model().module(), []
    for row in load_test_rows(kind):
        outputs, targets = tagger(torch.tensor(row["ids"])).detach(), torch.tensor(row["labels"])
        is_class = kind == "labels"
        losses.append(
            cross_entropy(outputs, targets)
            if is_class
            else (outputs[:, 0] - targets).square().sum()
        )
    assert cell["mean"]["test_risk"]["value"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_each_field_has_its_own_pad_value(tmp_path):
    pad = {"ids": 8, "mask": 0, "labels": -1}
    options = LoadOptions(train=f"{__name__}:load_rows", features=["ids", "mask"], pad=pad)
    dataset, lengths = load_dataset(options, tmp_path), [len(row["ids"]) for row in load_rows()]
    is_padding = np.arange(max(lengths)) >= np.array(lengths)[:, None]
    assert (dataset.features[is_padding] == [8, 0]).all()
    assert np.array_equal(dataset.targets == -1, is_padding)


@pytest.mark.parametrize(
    ("kind", "pad", "message"),
    [
        ("zeros", 0, r"0 is also a real target"),
        ("values", {"ids": 0}, r"no value for 'labels'"),
        ("labels", {"id": 0}, r"data\.pad\.id: unknown key\. Did you mean 'ids'"),
    ],
)
def test_ambiguous_padding_is_rejected(analyze_study, kind, pad, message):
    with pytest.raises(fedgap.InputError, match=message):
        analyze_study(create_study(kind, pad, output_count=1))


def test_loss_that_masks_the_feature_pad_value_is_rejected(analyze_study):
    study = create_study("labels", 0, output_count=3, loss=f"{__name__}:compute_loss_without_zeros")
    with pytest.raises(fedgap.InputError, match=r"padded targets are -100, but model\.loss masks"):
        analyze_study(study)
