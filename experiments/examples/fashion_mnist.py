"""The data and the network of the example `fashion-mnist` (Xiao, Rasul and Vollgraf, 2017)."""

import gzip
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from fedgap.protocol.arrays import Array
from fedgap.protocol.errors import InputError


def train(folder: str) -> tuple[Array, Array]:
    """Return 60,000 uint8 images [row, 1, 28, 28] and their labels, from the directory `folder`."""
    return _read_split(folder, "train")


def test(folder: str) -> tuple[Array, Array]:
    """Return the 10,000 test images and their labels, from the directory `folder`."""
    return _read_split(folder, "t10k")


class LeNet(nn.Sequential):
    """LeNet-5, with 61,706 parameters."""

    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
        )

    def forward(self, input: Tensor) -> Tensor:
        logits: Tensor = super().forward(input.float() / 127.5 - 1)  # type: ignore[no-untyped-call]
        return logits


def _read_split(directory: str, name: str) -> tuple[Array, Array]:
    images = _read_idx_file(
        Path(directory, f"{name}-images-idx3-ubyte").expanduser(), header_bytes=16
    )
    labels = _read_idx_file(
        Path(directory, f"{name}-labels-idx1-ubyte").expanduser(), header_bytes=8
    )
    return images.reshape(-1, 1, 28, 28), labels.astype(np.int64)


def _read_idx_file(path: Path, header_bytes: int) -> Array:
    gzip_path = path.with_suffix(".gz")
    if not (path.is_file() or gzip_path.is_file()):
        raise InputError(
            f"there is no {gzip_path}. fedgap downloads nothing: set data.folder to a directory with "
            "Fashion-MNIST's four files, or install Debian's package dataset-fashion-mnist."
        )
    content = path.read_bytes() if path.is_file() else gzip.decompress(gzip_path.read_bytes())
    return np.frombuffer(content, np.uint8, offset=header_bytes)
