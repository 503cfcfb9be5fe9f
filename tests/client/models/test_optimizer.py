"""The minibatch schedule, and Adam's moments."""

from collections import Counter

import numpy as np
from scipy import stats

from fedgap.client.models import build_model, optimizer_kernels
from fedgap.client.models.base import OptimizerConfig
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.protocol.keys import fold_in


def list_batches(config, row_count, key):
    kernel_config = optimizer_kernels.create_kernel_config(config, None, None)
    order = np.empty(row_count, np.int64)
    return [
        order[
            slice(
                *optimizer_kernels.select_minibatch(kernel_config, 0, step, key, order, row_count)
            )
        ].tolist()
        for step in range(optimizer_kernels.count_steps(kernel_config, row_count))
    ]


def test_an_epoch_visits_every_point_once():
    batches = list_batches(OptimizerConfig(0.1, epochs=2, batch_size=4), 9, np.uint64(1))
    assert [len(batch) for batch in batches] == [4, 4, 1] * 2
    for epoch in batches[:3], batches[3:]:
        assert sorted(np.concatenate(epoch)) == list(range(9))
    assert list_batches(OptimizerConfig(0.1, steps=4, batch_size=4), 9, np.uint64(1)) == batches[:4]
    assert (
        list_batches(OptimizerConfig(0.1, epochs=2, batch_size=9), 3, np.uint64(1))
        == [[0, 1, 2]] * 2
    )


def test_epochs_are_uniform_and_independent():
    config = OptimizerConfig(0.1, epochs=2, batch_size=2)
    counts = Counter(str(list_batches(config, 3, key)) for key in fold_in(0, np.arange(3600)))
    assert len(counts) == 6 * 6
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


def test_moments_decay_to_zero_and_not_to_denormals():
    model, first = build_model("linear", {"bias": False}, DataSpec(1), [1]), np.array([0])
    zero_data = PackedDatasets.from_arrays(np.zeros((1, 1)), None, np.array([1]))
    moments = np.array([[1, 1, 1]], np.float32)
    config, key = OptimizerConfig(0.1, adam=True, steps=120_000), fold_in(0, 0)
    model.train(model.initialize_parameters(key), zero_data, first, key, config, None, moments)
    assert moments.tolist() == [[0, 0, 120_001]]
