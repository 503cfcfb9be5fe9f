"""`auto` with shapes on real updates: its error beside the peers', and its time beside training's."""

import time
from collections.abc import Callable, Iterable

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks import networks
from benchmarks.jobs import load_fashion_rows
from benchmarks.measure import print_table
from benchmarks.quantizers import Row, measure_error, measure_nanoseconds
from fedgap.protocol.arrays import Floats
from fedgap.protocol.codecs import Codec, codec
from fedgap.protocol.codecs.low_rank.matrices import Shapes
from fedgap.protocol.errors import BudgetError

CLIENTS, SAMPLES, BATCH, ROUNDS = 10, 200, 20, (10, 30)


def build_dense_network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )


class Patches(nn.Module):
    """A transformer of width 64, on an image's 16 patches."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.last = nn.Conv2d(1, 64, 7, 7), nn.Linear(64, 10)
        self.positions = nn.Parameter(torch.randn(16, 64) / 10)
        self.encoder = nn.TransformerEncoderLayer(64, 4, 256, 0, batch_first=True)

    def forward(self, features: Tensor) -> Tensor:
        tokens = self.embedding(features.view(-1, 1, 28, 28)).flatten(2).mT + self.positions
        return self.last(self.encoder(tokens).mean(1))


# The code's constants were tuned on the first two.
NETWORKS = {
    "LeNet": networks.build_lenet,
    "dense": build_dense_network,
    "convnet with BatchNorm": networks.Strided,
    "transformer": Patches,
}


def collect_updates(network: Callable[[], nn.Module]) -> tuple[Shapes, Floats]:
    """Return the tensors' shapes, and every client's update in `ROUNDS` of FedAvg on Fashion-MNIST."""
    torch.manual_seed(0)
    module, updates = network(), []
    features, labels = map(torch.from_numpy, load_fashion_rows(CLIENTS * SAMPLES))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    model = parameters_to_vector(module.parameters()).detach()
    for round_number in range(1, max(ROUNDS) + 1):
        changes = []
        for client in range(CLIENTS):
            vector_to_parameters(model.clone(), module.parameters())
            for rows in (client * SAMPLES + torch.randperm(SAMPLES)).split(BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(module(features[rows]), labels[rows]).backward()
                optimizer.step()
            changes.append(parameters_to_vector(module.parameters()).detach() - model)
        model = model + torch.stack(changes).mean(0)
        updates += changes * (round_number in ROUNDS)
    return [tuple(parameter.shape) for parameter in module.parameters()], torch.stack(
        updates
    ).numpy()


def create_round_trip(link: Codec) -> Callable[..., Floats]:
    return lambda vectors, seeds: link.decode(link.encode(vectors, seeds), seeds)


def measure_errors(updates_by_network: dict[str, tuple[Shapes, Floats]]) -> Iterable[Row]:
    for name, (shapes, vectors) in updates_by_network.items():
        size, seeds = vectors.shape[1], np.arange(len(vectors), dtype=np.uint64)
        for rate in (0.25, 0.5, 1):
            errors = []
            for kind in ("auto", "", "benchmarks.peer_codecs:PowerSgd", "fast", "top-k"):
                codec_shapes = shapes if kind else None
                try:
                    link = codec(kind or "auto", size, int(rate * size), False, shapes=codec_shapes)
                    errors.append(measure_error(create_round_trip(link), vectors, seeds))
                except BudgetError:
                    errors.append("too few bits")
            ratios = [
                errors[0] / value if isinstance(value, float) else "" for value in errors[1:3]
            ]
            yield f"{name}, {size:,}", rate, *errors, *ratios


def measure_times(shapes: Shapes, vectors: Floats) -> Iterable[Row]:
    size, data = vectors.shape[1], (vectors[::5], np.arange(len(vectors[::5]), dtype=np.uint64))
    for rate in (0.1, 0.25, 0.5, 1, 2):
        links = (
            codec("auto", size, int(rate * size), unbiased, shapes=codec_shapes)
            for unbiased in (False, True)
            for codec_shapes in (shapes, None)
        )
        yield (
            rate,
            *(measure_nanoseconds(create_round_trip(link), *data) * size / 1e6 for link in links),
        )


def measure_growth() -> Iterable[Row]:
    """Time square matrices, which cost the most. Their singular values fall as 1/k, like an update's."""
    generator = np.random.default_rng(0)
    for side in (100, 316, 1000, 3162):
        left, right = generator.standard_normal((2, side, side), np.float32)
        vector = (left / np.arange(1, side + 1, dtype=np.float32) @ right).reshape(1, -1)
        row = []
        for rate in (0.5, 1):
            link = codec("auto", side**2, int(rate * side**2), False, shapes=[(side, side)])
            start = time.process_time()
            create_round_trip(link)(vector, [0])
            row.append((time.process_time() - start) / side**2 * 1e9)
        yield f"{side**2:,}", *row


def main() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)
    updates_by_network = {name: collect_updates(network) for name, network in NETWORKS.items()}
    peers = ["`auto`", "flat", "PowerSGD", "EDEN", "`top-k`", "÷ flat", "÷ PowerSGD"]
    print_table(
        "Error on real updates",
        ["network", "bits a parameter", *peers],
        measure_errors(updates_by_network),
    )
    kinds = ["least squares", "flat", "unbiased", "flat, unbiased"]
    print_table(
        "ms a LeNet message",
        ["bits a parameter", *kinds],
        measure_times(*updates_by_network["LeNet"]),
    )
    print_table(
        "ns a parameter, on one matrix", ["parameters", "0.5 bits", "1 bit"], measure_growth()
    )
