"""The networks of the benchmarks, written as a user would write them. Each takes flat rows."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WORDS, LENGTH = 1000, 32


def build_dense_network(activation: str = "ReLU", norm: bool = False) -> nn.Module:
    """The reference network."""
    layers: list[nn.Module] = []
    for _ in range(2):
        layers += [nn.Linear(30, 30), *[nn.LayerNorm(30)] * norm, getattr(nn, activation)()]
    return nn.Sequential(*layers, nn.Linear(30, 1))


class Residual(nn.Module):
    """The reference network, with a connection around its second layer."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.last = nn.Linear(30, 30), nn.Linear(30, 30), nn.Linear(30, 1)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.first(features).relu()
        return self.last(hidden + self.second(hidden).relu())


def build_lenet() -> nn.Module:
    """LeNet-5, with 61,706 parameters."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


class Strided(nn.Module):
    """A second small convnet, with a stride, BatchNorm, mean pooling and dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.norm = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.second = nn.Conv2d(8, 16, 3, stride=2, padding=1)
        self.hidden, self.last = nn.Linear(16 * 7 * 7, 64), nn.Linear(64, 10)

    def forward(self, features: Tensor) -> Tensor:
        values = F.relu(self.norm(self.first(features.view(-1, 1, 28, 28))))
        values = F.avg_pool2d(F.relu(self.second(values)), 2).flatten(1)
        return self.last(F.dropout(F.relu(self.hidden(values)), 0.25, self.training))


def build_dropout_convnet() -> nn.Module:
    """A third small convnet, of 10 and 20 channels."""
    return nn.Sequential(
        *(nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(10, 20, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(320, 50), nn.ReLU(), nn.Dropout(), nn.Linear(50, 10)),
    )


def build_cifar_network() -> nn.Module:
    """Two convolutions of 32 and 64 channels, as in McMahan et al. (2017)."""
    return nn.Sequential(
        nn.Unflatten(1, (3, 32, 32)),
        *(nn.Conv2d(3, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(4096, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def _build_normalized_convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(2, outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = (
            _build_normalized_convolution(inputs, outputs, 3, stride),
            _build_normalized_convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = (
            nn.Identity()
            if stride == 1
            else _build_normalized_convolution(inputs, outputs, 1, stride)
        )

    def forward(self, values: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(values))) + self.shortcut(values))


def build_resnet() -> nn.Module:
    """ResNet-18 with GroupNorm, as in Reddi et al. (2021): 11.2 million parameters."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *(
            nn.Unflatten(1, (3, 32, 32)),
            _build_normalized_convolution(3, 64, 7, 2),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        ),
        *map(_Block, widths[:-1], widths[1:], strict=True),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)),
    )


class Lstm(nn.Module):
    """Two layers of 128 units, on token ids."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.last = nn.Embedding(WORDS, 32), nn.Linear(128, 10)
        self.lstm = nn.LSTM(32, 128, 2, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.last(self.lstm(self.embedding(ids.long()))[0][:, -1])


class Transformer(nn.Module):
    """Two encoder layers of width 128, on token ids."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.last = nn.Embedding(WORDS, 128), nn.Linear(128, 10)
        self.positions = nn.Parameter(torch.zeros(LENGTH, 128))
        layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, ids: Tensor) -> Tensor:
        return self.last(self.encoder(self.embedding(ids.long()) + self.positions).mean(1))
