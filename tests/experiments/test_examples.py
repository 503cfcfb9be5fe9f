"""The bundled examples reproduce the results in their papers and comments."""

import gzip
import struct

import numpy as np
import pytest

import fedgap
from fedgap.experiments import examples

# (function, intrinsic dimension, m = n): the mean and the standard deviation of the excess risk on
# participating and on new clients, and the number of replicates, in an independent implementation.
INDEPENDENT = {
    (1, 10, 20): ((0.609, 0.074), (0.681, 0.048), 20),
    (1, 20, 20): ((1.23, 0.09), (1.45, 0.03), 20),
    (1, 10, 200): ((0.0132, 0.0033), (0.0140, 0.0033), 5),
    (1, 20, 200): ((0.085, 0.009), (0.106, 0.009), 5),
    (2, 10, 200): ((1.8e-4, 0.7e-4), (1.9e-4, 0.7e-4), 5),
    (2, 20, 200): ((3.3e-4, 0.6e-4), (3.5e-4, 0.4e-4), 5),
}
RISKS = ("excess_risk_participating", "excess_risk_new_clients")


@pytest.mark.parametrize("size", [20, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_low_dim_agrees_with_an_independent_implementation(analyze_study, size):
    sweep = {"data.function": [1, 2], "data.intrinsic_dimension": [10, 20]}
    cells = analyze_study("low-dim", {"sweep": sweep, "clients": size, "data.samples": size})[
        "cells"
    ]
    values = np.array([[cell["mean"][key]["value"] for key in RISKS] for cell in cells])
    assert (values[:, 0] < values[:, 1]).all()
    assert (values[::2] < values[1::2]).all()
    for cell in cells:
        *expected, replicate_count = INDEPENDENT.get((*cell["settings"].values(), size), [0])
        for key, (mean, deviation) in zip(RISKS, expected, strict=False):
            actual = cell["mean"][key]
            error = np.hypot(
                (actual["high"] - actual["value"]) / 2, deviation / replicate_count**0.5
            )
            assert abs(actual["value"] - mean) < 4 * error


@pytest.mark.slow
def test_rate_tradeoff_risk_is_between_references(analyze_study):
    analysis = analyze_study("rate-tradeoff", {"replicates.datasets": 8})
    *federated, pooled, local_only = (
        cell["mean"]["test_risk"]["value"] for cell in analysis["cells"]
    )
    assert pooled < min(federated)
    assert max(federated) < local_only
    assert (np.diff(federated[:5]) < 0).all()
    assert analysis["sweep"]["budgets"][0]["smallest"] == 3


def write_idx(path, values):
    """Write `values` in MNIST's format: a type code, the shape, and the bytes."""
    header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
    content = header + values.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


@pytest.mark.slow
def test_fashion_mnist_learns_from_files_in_its_format(analyze_study, tmp_path):
    assert len(examples.get_path("fashion-mnist").read_text().splitlines()) < 30
    generator = np.random.default_rng(0)
    patterns = generator.integers(2, size=(10, 7, 7)).repeat(4, 1).repeat(4, 2)
    for name, rows, suffix in (("train", 2000, ".gz"), ("t10k", 500, "")):
        labels = np.arange(rows) % 10
        images = 200 * patterns[labels] + generator.integers(56, size=(rows, 28, 28))
        write_idx(tmp_path / f"{name}-images-idx3-ubyte{suffix}", images)
        write_idx(tmp_path / f"{name}-labels-idx1-ubyte{suffix}", labels)
    settings = {"rounds": 2, "client.lr": 0.05, "data.concentration": 10}
    settings |= {"clients": 2, "server.participation": 0.5, "data.folder": str(tmp_path)}
    (cell,) = analyze_study("fashion-mnist", settings)["cells"]
    source = cell["system"]["source"]
    assert (sum(source["client_rows"]), source["test_rows"]) == (2000, 500)
    before, after = (checkpoint["mean"]["test_accuracy"] for checkpoint in (cell["curve"][0], cell))
    assert before["high"] < 0.3 < after["low"]


def test_fashion_mnist_missing_files_error_names_the_setting(analyze_study, tmp_path):
    with pytest.raises(fedgap.InputError, match=r"downloads nothing: set data\.folder"):
        analyze_study("fashion-mnist", {"data.folder": str(tmp_path)})


@pytest.mark.slow
def test_lora_sends_only_its_adapters_and_head(analyze_study, tmp_path):
    transformers = pytest.importorskip("transformers")
    import torch

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=32,
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(model_directory := str(tmp_path / "bert"))
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(model_directory)
    generator = np.random.default_rng(0)
    rows = [
        f"{' '.join(generator.choice([*topic], generator.integers(4, 9)))},{topic}"
        for topic in ["ab", "cd", "ef", "gh"] * 80
    ]
    (tmp_path / "text.csv").write_text("\n".join(["text,label", *rows]))
    settings = {"data.pretrained": model_directory, "model.pretrained": model_directory}
    (cell,) = analyze_study("lora", settings | {"data.path": str(tmp_path / "text.csv")})["cells"]
    assert cell["system"]["parameters"] == 2 * 2 * 2 * 4 * 16 + 4 * 17
    assert cell["mean"]["test_accuracy"]["low"] > 0.5


def test_the_gap_grows_with_the_rounds_at_a_fixed_number_of_steps(analyze_study):
    analysis = analyze_study("rounds", {"replicates.datasets": 16})
    gaps = [cell["mean"]["gap"]["value"] for cell in analysis["cells"]]
    assert (np.diff(gaps[:6]) > 0).all()
    assert analysis.difference(5, 0)["gap"]["low"] > 0


@pytest.mark.slow
def test_personal_models_beat_training_alone(analyze_study):
    analysis = analyze_study("personal", {"replicates.datasets": 8})
    assert all(analysis.difference(cell, 4)["test_risk"]["high"] < 0 for cell in (1, 3))
    fedavg, _, fedper = (cell["ledger"]["uplink"]["bits"] for cell in analysis["cells"][:3])
    assert fedper / fedavg == pytest.approx(65 * 32 / (65 * 32 + 33 * 10))


@pytest.mark.slow
def test_privacy_costs_test_risk_at_every_budget(run_study):
    analysis = run_study("privacy", {"replicates.datasets": 8, "privacy.noise_seed": 0})
    risks = np.reshape([cell["mean"]["test_risk"]["value"] for cell in analysis["cells"]], (3, 3))
    assert (np.diff(risks, axis=0) < 0).all()
    assert (analysis.run_directory / "figures/privacy.svg").exists()
