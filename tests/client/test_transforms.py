"""A new client transform needs one class and one registry entry, and composes with the others."""

import numpy as np
import pytest

from fedgap.client import transforms

STUDY = {
    "clients": 1,
    "replicates": {"datasets": 2},
    "data": {"source": "gaussian", "dimension": 40, "samples": 1},
    "model": {"kind": "mean"},
    "client": {"lr": 0.5, "steps": 1},  # which reaches the client's one point
}


class HalvingTransform(transforms.ClientTransform):
    def transform_update(self, update, state):
        return update / 2, state


def read_final_models(analysis):
    (log,) = analysis.run.cells
    return log.read_models(*log.blocks)["model"]


def test_a_new_transform_changes_every_update(analyze_study, monkeypatch):
    point = read_final_models(analyze_study(STUDY, {"rounds": 1}))
    monkeypatch.setattr(transforms, "TRANSFORMS", [*transforms.TRANSFORMS, HalvingTransform])
    np.testing.assert_allclose(
        read_final_models(analyze_study(STUDY, {"rounds": 3})), 7 / 8 * point, 1e-5
    )


@pytest.mark.parametrize(("index", "expected_fraction"), [(0, 1 / 4 + 3 / 16), (1, 1 / 4 + 1 / 4)])
def test_error_feedback_compensates_only_for_later_transforms(
    analyze_study, monkeypatch, index, expected_fraction
):
    """With lr = 1/4, a round halves the distance from its starting point."""
    point = read_final_models(analyze_study(STUDY, {"rounds": 1}))
    chain = list(transforms.TRANSFORMS)
    chain.insert(index, HalvingTransform)
    monkeypatch.setattr(transforms, "TRANSFORMS", chain)
    link = {"bits_per_parameter": 16, "error_feedback": True}
    final_model = read_final_models(
        analyze_study(STUDY, {"rounds": 2, "client.lr": 0.25, "uplink": link})
    )
    np.testing.assert_allclose(final_model, expected_fraction * point, atol=2e-3)
