"""Merging reports gives the same models for every way of sharding the clients."""

import numpy as np
import pytest

from fedgap.protocol.rounds.messages import ClientReport


def build_report(values):
    models = np.float32(values).reshape(-1, 1, 1)
    report = ClientReport(np.zeros((len(values), 1), int), models, {"model": models}, {})
    return report.deduplicate_models()


@pytest.mark.parametrize("split_index", [1, 2, 3])
@pytest.mark.parametrize("values", [[7, 7, 7, 7], [7, 7, 8, 8], [7, 8, 8, 8], [1, 2, 3, 4]])
def test_models_are_shared_only_if_all_clients_have_the_same(values, split_index):
    parts = [build_report(values[:split_index]), build_report(values[split_index:])]
    report, is_shared = ClientReport.concatenate(parts), len(set(values)) == 1
    assert report.shared_model == is_shared
    assert report.models["model"].ravel().tolist() == (values[:1] if is_shared else values)
    assert report.progress.ravel().tolist() == values
