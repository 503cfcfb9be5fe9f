import os
from pathlib import Path

import numpy as np
import pytest

from fedgap.client.runner.client_components import ClientComponents
from fedgap.client.sources import SampleRequest
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.errors import InputError

PLUGIN_SOURCE = """
import os

import numpy as np
import torch
from torch import nn


def load_images(count=120, seed=0):
    "The class says which half is brighter."
    with open("calls", "a") as file:
        print(os.getpid(), file=file)
    generator = np.random.default_rng(seed)
    labels = generator.integers(2, size=count)
    pixels = generator.integers(150, size=(count, 1, 4, 4), dtype=np.uint8)
    pixels[labels == 1, :, :2] += 100
    pixels[labels == 0, :, 2:] += 100
    return pixels, labels

def load_tensor_dataset():
    return torch.utils.data.TensorDataset(*map(torch.from_numpy, load_images()))

def load_dict_rows():
    return [{"image": x, "label": int(y)} for x, y in zip(*load_images())]

def load_float_images():
    pixels, labels = load_images()
    return torch.from_numpy(pixels) / 255, labels

def load_saved_arrays():
    return np.load("x.npy"), np.load("y.npy")

def load_sentences():
    generator = np.random.default_rng(0)
    rows = [generator.integers(1, 10, size=3 + row % 4) + 10 * (row % 2) for row in range(90)]
    return [(tokens, ["no", "yes"][row % 2]) for row, tokens in enumerate(rows)]

def load_tripled_rows():
    generator = np.random.default_rng(0)
    return generator.normal(size=(60, 70)).repeat(3, 0), generator.integers(2, size=60).repeat(3)

def build_convnet():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))

class Raw(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = build_convnet()

    def forward(self, pixels):
        assert pixels.dtype == torch.uint8 and pixels.shape[1:] == (1, 4, 4)
        return self.body(pixels.float() / 255)

class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 2)

    def forward(self, tokens):
        return (self.words(tokens) * (tokens > 0)[..., None]).sum(1)

def flip_horizontally(pixels, generator):
    chosen = torch.rand(len(pixels), generator=generator) < 0.5
    return torch.where(chosen[:, None, None, None], pixels.flip(-1), pixels)

def add_jitter(pixels, generator):
    return pixels + int(np.random.randint(2)) + torch.randint(2, pixels.shape, dtype=torch.uint8)

def flip_vertically(pixels, generator):
    return pixels.flip(-2)

def normalize_pixels(pixels, generator):
    return pixels / 255

def partition_by_site(targets, clients, generator):
    return np.array(["north", "south"])[np.arange(len(targets)) % 3 // 2]
"""
STUDY = """
clients = 3
rounds = 4
replicates = {datasets = 4, block = 2}
data = {source = "dataset", train = "custom:load_images"}
model = {kind = "custom:build_convnet"}
client = {epochs = 3, batch_size = 8, lr = 0.3}
"""


@pytest.fixture
def study_path(tmp_path):
    (tmp_path / "custom.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path / "study.toml"


@pytest.fixture
def run_cell(analyze_study, run_study, study_path):
    """run_cell(settings, **options): the study's only cell. `options` are those of `run_study`."""

    def run_cell(settings=None, **options):
        run = run_study if options else analyze_study
        return run(study_path, settings, **options)["cells"][0]

    return run_cell


def test_dataset_formats_give_equal_results(run_cell):
    first = run_cell()
    assert first["mean"]["test_error"]["value"] < 0.05
    assert any("divided by 255" in note for note in first["notes"])
    for name in ("load_tensor_dataset", "load_dict_rows"):
        assert run_cell({"data.train": f"custom:{name}"})["digest"] == first["digest"]
    for settings in ({"data.train": "custom:load_float_images"}, {"model.kind": "custom:Raw"}):
        other = run_cell(settings)
        assert other["mean"]["test_risk"]["value"] == pytest.approx(
            first["mean"]["test_risk"]["value"], rel=1e-3
        )
        assert not any("255" in note for note in other["notes"])


@pytest.mark.parametrize("settings", [{"model.kind": "logistic"}, {"server.algorithm": "pooled"}])
def test_built_in_models_and_references_accept_images(run_cell, settings):
    assert run_cell(settings)["mean"]["test_error"]["value"] < 0.05


def test_sequences_are_padded_and_text_labels_are_classes(run_cell):
    settings = {"data.train": "custom:load_sentences", "model.kind": "custom:Bag"}
    with pytest.raises(InputError, match=r"different shapes, \[3\] and \[6\]. Set data.pad"):
        run_cell(settings)
    cell = run_cell(settings | {"data.pad": 0, "rounds": 30})
    assert cell["mean"]["test_error"]["value"] < 0.05
    assert cell["system"]["source"]["target"]["classes"] == ["no", "yes"]


def test_workers_share_one_copy_and_augmentation_is_deterministic(run_cell, study_path):
    settings = {"data.augment": "custom:add_jitter"}
    parallel_digest = run_cell(settings, workers=2)["digest"]
    assert (study_path.parent / "calls").read_text().split() == [str(os.getpid())]
    assert (
        parallel_digest
        == run_cell(settings)["digest"]
        != run_cell({"data.augment": "custom:flip_horizontally"})["digest"]
    )


def test_flower_matches_local_with_a_test_set(run_cell, study_path):
    settings = {
        "data.test": "custom:load_dict_rows",
        "data.augment": "custom:flip_horizontally",
        "data.samples": "all",
    }
    flower_cell = run_cell(settings, runtime="flower", workers=2)
    assert set((study_path.parent / "calls").read_text().split()) == {str(os.getpid())}
    assert any("120 test rows have the same features" in note for note in flower_cell["notes"])
    assert flower_cell == run_cell(settings)


def test_features_are_memory_mapped_views(study_path):
    plan = make_plan(study_path)
    (resolved,) = plan.manifest.cells
    source = ClientComponents.from_study(resolved.study, plan.study_directory).source
    data = source.draw(
        SampleRequest.from_block(resolved.preamble, 0, "train", resolved.list_blocks()[0], range(3))
    )
    assert isinstance(data.features.table.base, np.memmap)
    assert data.features.dtype == np.uint8
    assert np.array_equal(data.features[3:9, 0], np.asarray(data.features)[3:9, 0])
    (shared_directory,) = plan.shared_rows.values()
    make_plan("digits")
    assert not Path(shared_directory).exists()


def test_only_training_batches_are_augmented(run_cell):
    """A vertical flip swaps an image's class, so the model learns the opposite."""
    mean = run_cell({"data.augment": "custom:flip_vertically"})["mean"]
    assert min(mean["train_error"]["value"], mean["test_error"]["value"]) > 0.95


def test_changed_rows_prevent_resuming(run_cell, study_path):
    features = np.random.default_rng(0).normal(size=(60, 3))
    np.save(study_path.parent / "x.npy", features)
    np.save(study_path.parent / "y.npy", features.sum(axis=1))
    settings = {"data.train": "custom:load_saved_arrays", "model.kind": "linear", "client.lr": 0.2}
    assert run_cell(settings, out=study_path.parent / "out")["mean"]["test_risk"]["value"] < 0.01
    features[7, 1] += 1
    np.save(study_path.parent / "x.npy", features)
    with pytest.raises(InputError, match="the data of custom:load_saved_arrays has changed"):
        run_cell(settings, out=study_path.parent / "out")


def test_duplicate_rows_stay_in_one_split(run_cell):
    cell = run_cell({"data.train": "custom:load_tripled_rows", "model.kind": "logistic"})
    assert any("120 rows are copies" in note for note in cell["notes"])
    assert cell["mean"]["train_error"]["value"] < 0.1 < 0.35 < cell["mean"]["test_error"]["value"]


def test_custom_partition_names_clients_and_options_reach_the_loader(run_cell):
    cell = run_cell({"data.partition": "custom:partition_by_site", "clients": 2, "data.count": 90})
    assert [client["name"] for client in cell["clients"]] == ["north", "south"]
    assert cell["system"]["source"]["client_rows"] == [60, 30]


FEATURES = np.arange(120.0).reshape(40, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.cont": 3}, "data.cont: unknown key. Did you mean 'count'"),
        (
            {"data.train": "custom:load_saved_arrays"},
            "custom:load_saved_arrays fails: FileNotFoundError",
        ),
        ({"data.augment": "custom:normalize_pixels"}, "must keep both"),
        ({"data.samples": "all"}, "data.test"),
        ({"data.partition": "shard"}, "Did you mean 'shards'"),
        ({"data.concentration": 0.1}, "needs partition"),
        ({"data.train": (FEATURES, np.arange(39) % 2)}, "40 rows of features, and 39 targets"),
        ({"data.train": (FEATURES, np.arange(40) % 2 * 2 - 1)}, "run from -1 to 1"),
        (
            {"data.train": (np.where(FEATURES == 7, np.nan, FEATURES), np.arange(40) % 2)},
            "row 2 has NaN",
        ),
        ({"data.train": (["a"] * 40, np.arange(40) % 2)}, "must be numbers"),
        ({"data.train": lambda: iter(FEATURES)}, "that has a length"),
        ({"data.train": list}, "no rows"),
        ({"data.train": lambda: [{"a": 1, "b": 2}] * 9}, "the fields a, b"),
        ({"data.train": (FEATURES, np.arange(40) % 2)}, r"fails on features of shape \[row, 3\]"),
    ],
)
def test_invalid_dataset_error_names_the_cause(study_path, settings, message):
    with pytest.raises(InputError, match=message):
        make_plan(study_path, settings)
