"""Every replicate of a module trains as it does in plain PyTorch, for any layers."""

import numpy as np
import pytest
import torch
from gpus import GPUS
from layers import Apply
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedgap.client.models import build_model, move_model
from fedgap.client.models.base import OptimizerConfig
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.protocol.keys import fold_in

MODEL_COUNT, ROW_COUNT, LENGTH = 4, 10, 8


def build_embedding_layers(*layers, **options):
    """On [row, position, 4]."""
    return [Apply(torch.Tensor.long), nn.Embedding(7, 4, **options), *layers]


def build_image_layers(*layers):
    """On [row, 2, 4, 4]."""
    return build_embedding_layers(nn.Flatten(), nn.Unflatten(1, (2, 4, 4)), *layers)


def build_recurrent_layers(kind):
    return build_embedding_layers(Apply(lambda x, layer: layer(x)[0], kind(4, 3, batch_first=True)))


def run_packed_lstm(x, embed, lstm):
    ids = x.long()
    rows = nn.utils.rnn.pack_padded_sequence(embed(ids), (ids != 0).sum(1), True, False)
    return lstm(rows)[1][0][-1]


def run_masked_encoder(x, embed, transformer):
    return transformer(embed(x.long()), src_key_padding_mask=x == 0)[:, 0]


def look_up_embedding(x, embed):
    return nn.functional.embedding(x.long(), embed.weight, padding_idx=0)


def build_encoder_layer():
    return nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)


class WrongInBatches(torch.autograd.Function):
    """Its rule for `vmap` runs, and mixes the models up."""

    forward = staticmethod(lambda values: 2 * values)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: 2 * gradient)
    vmap = staticmethod(lambda _, axes, values: (2 * values.roll(1, axes[0]), axes[0]))


BATCHED = {
    "Embedding": build_embedding_layers,
    "Embedding with padding": lambda: build_embedding_layers(padding_idx=0),
    "Linear, Tanh": lambda: build_embedding_layers(nn.Linear(4, 3), nn.Tanh()),
    "PReLU": lambda: build_embedding_layers(nn.PReLU(LENGTH)),
    "GLU, GELU": lambda: build_embedding_layers(nn.GLU(), nn.GELU()),
    "LayerNorm": lambda: build_embedding_layers(nn.LayerNorm(4)),
    "RMSNorm": lambda: build_embedding_layers(nn.RMSNorm(4)),
    "BatchNorm1d": lambda: build_embedding_layers(nn.BatchNorm1d(LENGTH)),
    "Conv1d": lambda: build_embedding_layers(nn.Conv1d(LENGTH, 3, 2)),
    "Conv2d, MaxPool2d": lambda: build_image_layers(nn.Conv2d(2, 3, 3, padding=1), nn.MaxPool2d(2)),
    "grouped Conv2d, AvgPool2d": lambda: build_image_layers(
        nn.Conv2d(2, 4, 1, groups=2), nn.AvgPool2d(2)
    ),
    "ConvTranspose2d": lambda: build_image_layers(nn.ConvTranspose2d(2, 1, 2)),
    "BatchNorm2d": lambda: build_image_layers(nn.BatchNorm2d(2)),
    "GroupNorm": lambda: build_image_layers(nn.GroupNorm(2, 2)),
    "InstanceNorm2d": lambda: build_image_layers(nn.InstanceNorm2d(2, affine=True)),
    "Upsample": lambda: build_image_layers(nn.Upsample(scale_factor=2, mode="bilinear")),
}
UNBATCHED = {
    "embedding as a function": lambda: [Apply(look_up_embedding, nn.Embedding(7, 4))],
    "Embedding scaled by frequency": lambda: build_embedding_layers(scale_grad_by_freq=True),
    "a wrong rule for vmap": lambda: build_embedding_layers(Apply(WrongInBatches.apply)),
    "packed LSTM": lambda: [
        Apply(run_packed_lstm, nn.Embedding(7, 4, 0), nn.LSTM(4, 4, batch_first=True))
    ],
}
OPTIONALLY_BATCHED = {
    "Embedding with a greatest norm": lambda: build_embedding_layers(max_norm=1.0),
    "sparse Embedding": lambda: build_embedding_layers(sparse=True),
    "EmbeddingBag": lambda: [Apply(torch.Tensor.long), nn.EmbeddingBag(7, 4, padding_idx=0)],
    "Bilinear": lambda: build_embedding_layers(
        Apply(lambda x, layer: layer(x, x), nn.Bilinear(4, 4, 2))
    ),
    "weight norm": lambda: build_embedding_layers(
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
    ),
    "RNN": lambda: build_recurrent_layers(nn.RNN),
    "GRU": lambda: build_recurrent_layers(nn.GRU),
    "LSTM": lambda: build_recurrent_layers(nn.LSTM),
    "attention": lambda: build_embedding_layers(build_encoder_layer()),
    "masked Transformer": lambda: [
        Apply(
            run_masked_encoder, nn.Embedding(7, 4), nn.TransformerEncoder(build_encoder_layer(), 1)
        )
    ],
}
LAYERS = BATCHED | UNBATCHED | OPTIONALLY_BATCHED


def build_network(name):
    return nn.Sequential(*LAYERS[name](), nn.Flatten(), nn.LazyLinear(3))


def make_token_data():
    """Sequences of 1 to 8 ids from 1 to 6, padded with 0."""
    generator, rows = np.random.default_rng(0), MODEL_COUNT * ROW_COUNT
    ids = generator.integers(1, 7, (rows, LENGTH))
    ids[np.arange(LENGTH) >= generator.integers(1, LENGTH + 1, (rows, 1))] = 0
    return PackedDatasets.from_arrays(
        ids, generator.integers(3, size=rows), np.full(MODEL_COUNT, ROW_COUNT)
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("device", ["cpu", "cpu:0", *GPUS])
def test_every_replicate_matches_plain_pytorch(name, device, capfd):
    data, sets, keys = make_token_data(), np.arange(MODEL_COUNT), fold_in(0, np.arange(MODEL_COUNT))
    shape = DataSpec(LENGTH, class_count=3, example_loader=make_token_data)
    model = build_model(f"{__name__}:build_network", {"name": name}, shape, [ROW_COUNT])
    assert not capfd.readouterr().err
    if name not in OPTIONALLY_BATCHED:
        assert ("notes" in model.details) == (name in UNBATCHED), model.details
    move_model(model, device)
    start = model.initialize_parameters(keys)
    trained = model.train(start, data, sets, keys, OptimizerConfig(0.2, steps=3))
    risks = model.risks(trained, data, sets, sets)
    features, targets = torch.tensor(data.features), torch.tensor(data.targets).long()
    for index, x, y in zip(sets, features.split(ROW_COUNT), targets.split(ROW_COUNT), strict=True):
        reference = build_network(name)
        reference.eval()(x)
        vector_to_parameters(torch.tensor(start[index]), reference.train().parameters())
        optimizer = torch.optim.SGD(reference.parameters(), 0.2)
        for _ in range(3):
            optimizer.zero_grad()
            cross_entropy(reference(x), y).backward()
            optimizer.step()
        tensors = [*reference.parameters(), *filter(torch.is_floating_point, reference.buffers())]
        np.testing.assert_allclose(trained[index], parameters_to_vector(tensors).data, 1e-3, 2e-5)
        assert risks[index, 0] == pytest.approx(cross_entropy(reference.eval()(x), y).item(), 1e-3)
