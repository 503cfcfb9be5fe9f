"""Small modules and datasets for the tests of custom models."""

import numpy as np
from torch import nn

from fedgap.client.models import build_model
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.protocol.keys import fold_in

CLASSIFICATION_SPEC = DataSpec(16, class_count=3)
SETS, KEYS = np.arange(3), fold_in(0, np.arange(3))


def build_module_model(factory, shape=CLASSIFICATION_SPEC, **options):
    return build_model(f"{factory.__module__}:{factory.__name__}", options, shape, [9] * 3)


def make_data(shape=CLASSIFICATION_SPEC):
    generator = np.random.default_rng(0)
    targets = generator.integers(shape.class_count or 5, size=27)
    return PackedDatasets.from_arrays(
        generator.normal(size=(27, shape.feature_count)), targets, np.full(3, 9)
    )


def build_batch_norm_network(outputs, track=True):
    return nn.Sequential(
        *(nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.BatchNorm1d(8, track_running_stats=track), nn.Linear(8, outputs)),
    )


def build_dropout_network(features, outputs, p=0.5):
    return nn.Sequential(nn.Dropout(p), nn.Linear(features, outputs, bias=False))


def build_linear(features, outputs):
    return nn.Linear(features, outputs)
