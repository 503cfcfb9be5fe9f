"""The name of a plug-in object depends only on its content."""

import os
import subprocess
import sys

import pytest
import torch

from fedgap.protocol.config.objects import is_installed, register_object
from fedgap.protocol.errors import InputError

SCRIPT = """
import torch
from torch import nn

import fedgap

MASK, ACTIVATIONS = torch.tensor([1.0, 0, 1]), {"tanh", "relu", "sigmoid"}


class Network(nn.Module):
    def __init__(self, name="tanh"):
        super().__init__()
        assert name in ACTIVATIONS and name not in {"gelu", "silu", "mish"}
        self.head, self.name = nn.Linear(3, 1), name

    def forward(self, features: torch.Tensor):
        return self.head(getattr(torch, self.name)(features * MASK))


features = torch.arange(60.0).sin().view(20, 3)
study = {
    "clients": 2,
    "rounds": 1,
    "replicates": {"datasets": 2},
    "data": {"source": "dataset", "train": (features, features.sum(1))},
    "model": {"kind": Network, "engine": "pytorch"},
}
for _ in range(2):
    analysis = fedgap.run(study, "run", runtime="local", workers=1, quiet=True)
assert isinstance(fedgap.open("run", study).model().module(), Network)
print(analysis["cells"][0]["digest"])
"""
WIDTH = 1


@pytest.mark.slow
def test_a_class_in_main_resumes_and_opens_in_the_same_process_and_in_another(tmp_path):
    digests = []
    for hash_seed in "12":
        (tmp_path / "script.py").write_text("\n" * int(hash_seed) + SCRIPT)
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        process = subprocess.run(
            [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True
        )
        assert process.returncode == 0, process.stderr.decode()
        digests.append(process.stdout)
    assert digests[0] == digests[1]


class Scaled:
    def get_width(self):
        return WIDTH


def test_registered_class_stays_bound_to_its_module_globals(monkeypatch):
    name = register_object("kind", Scaled)
    assert register_object("kind", Scaled) == name
    monkeypatch.setitem(globals(), "WIDTH", 2)
    assert Scaled().get_width() == 2
    assert register_object("kind", Scaled) != name


def create_loss(factor, power=2):
    return lambda outputs, targets: factor * (outputs - targets) ** power


@pytest.mark.parametrize(
    "create_objects",
    [
        lambda: [create_loss(1), create_loss(2), create_loss(1, 4)],
        lambda: [lambda x: x + 1, lambda x: x + 2, lambda x: x - 1, lambda x, y=0: x + 1],
        lambda: [
            (torch.zeros(2),),
            (torch.ones(2),),
            (torch.zeros(1, 2),),
            (torch.zeros(2).int(),),
        ],
        lambda: [(torch.arange(4)[:2], "a"), (torch.arange(4)[2:], "a"), (torch.arange(2), "b")],
    ],
)
def test_equal_objects_share_a_name_and_different_ones_do_not(create_objects):
    names = [register_object("train", value) for value in create_objects()]
    assert len(set(names)) == len(names)
    assert [register_object("train", value) for value in create_objects()] == names


def test_tensor_with_a_hook_is_rejected():
    module = torch.nn.Linear(2, 2)
    module.weight.register_hook(torch.triu)
    with pytest.raises(InputError, match="kind: it holds a tensor with a hook"):
        register_object("kind", module)


def test_a_package_of_another_environment_counts_as_installed():
    """Otherwise planning parses all that it imports as the user's code, which takes minutes."""
    assert is_installed(os.__file__)
    assert is_installed("/home/user/.local/lib/python3.14/site-packages/torch/nn/functional.py")
    assert is_installed("/usr/lib/python3/dist-packages")
    assert not is_installed("/home/user/site-packages-study/mine.py")
