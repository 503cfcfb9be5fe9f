"""Jobs on a user's own module, for fedgap and pfl alike. All are FedAvg with SGD."""

import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from benchmarks import networks
from fedgap.protocol.arrays import Array

# Debian's package dataset-fashion-mnist puts the files here.
FASHION_DIRECTORY = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load_fashion_rows(rows: int) -> tuple[Array, Array]:
    """The first images of Fashion-MNIST, flat and from 0 to 1, and their labels."""
    with gzip.open(FASHION_DIRECTORY / "train-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(16 + 784 * rows), np.uint8, offset=16)
    with gzip.open(FASHION_DIRECTORY / "train-labels-idx1-ubyte.gz") as file:
        labels = np.frombuffer(file.read(8 + rows), np.uint8, offset=8)
    return images.reshape(rows, 784) / np.float32(255), labels.astype(np.int64)


def generate_image_rows(rows: int) -> tuple[Array, Array]:
    """Noise in the shape of CIFAR's images, since time does not depend on what they show."""
    return np.random.default_rng(0).random((rows, 3 * 32 * 32), np.float32), np.arange(rows) % 10


def generate_token_rows(rows: int) -> tuple[Array, Array]:
    """Random token ids."""
    ids = np.random.default_rng(0).integers(networks.WORDS, size=(rows, networks.LENGTH))
    return ids, np.arange(rows) % 10


@dataclass(frozen=True)
class Job:
    """Each client trains on `samples` of twice as many rows, for one epoch a round."""

    network: Callable[..., nn.Module]
    rows: Callable[[int], tuple[Array, Array]]
    clients: int = 10
    samples: int = 200
    rounds: int = 10
    client: dict[str, Any] = field(
        default_factory=lambda: {"lr": 0.05, "epochs": 1, "batch_size": 20}
    )

    def build_study(self) -> dict[str, Any]:
        return {
            "clients": self.clients,
            "rounds": self.rounds,
            "data": {
                "source": "dataset",
                "train": f"{__name__}:{self.rows.__name__}",
                "rows": 2 * self.clients * self.samples,
                "samples": self.samples,
            },
            "model": {"kind": f"{networks.__name__}:{self.network.__name__}"},
            "client": self.client,
        }


IMAGE_JOB = Job(networks.build_lenet, load_fashion_rows)
SECOND_IMAGE_JOB = Job(networks.Strided, load_fashion_rows)
THIRD_IMAGE_JOB = Job(networks.build_dropout_convnet, load_fashion_rows)
# By the number of replicates: the clients and rounds that take pfl about ten seconds.
LARGER = {
    name: {
        count: Job(network, rows, clients, rounds=rounds)
        for count, (clients, rounds) in sizes.items()
    }
    for name, network, rows, sizes in [
        (
            "CIFAR network",
            networks.build_cifar_network,
            generate_image_rows,
            {1: (3, 8), 8: (2, 1)},
        ),
        ("ResNet-18", networks.build_resnet, generate_image_rows, {1: (2, 4), 8: (1, 1)}),
        ("LSTM", networks.Lstm, generate_token_rows, {1: (6, 16), 8: (3, 3)}),
        ("Transformer", networks.Transformer, generate_token_rows, {1: (3, 8), 8: (2, 1)}),
    ]
}
