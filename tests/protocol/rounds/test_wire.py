"""Responses and errors survive serialization unchanged."""

import errno
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedgap.protocol.errors import BudgetError
from fedgap.protocol.rounds import wire
from fedgap.protocol.rounds.messages import BlockFailure, ClientReport, RiskKey

ARRAYS = arrays.arrays(st.sampled_from(["f4", "f8", "u1", "u8"]), arrays.array_shapes(min_dims=2))


def build_report(models):
    return ClientReport(np.zeros((1, 1), int), np.zeros((1, 1, 1)), {"model": models}, {})


@given(ARRAYS, ARRAYS)
def test_a_report_round_trips_bitwise(models, risks):
    key, failure = RiskKey(3, "train", "loss"), BlockFailure("diverged")
    report = replace(build_report(models), risks={key: risks})
    actual_failure, actual_report = wire.unpack_responses(wire.pack_responses([failure, report]))
    assert actual_failure == failure
    pairs = (actual_report.models["model"], models), (actual_report.risks[key], risks)
    for actual, expected in pairs:
        assert actual.shape == expected.shape
        assert actual.dtype == expected.dtype
        assert actual.tobytes() == expected.tobytes()


def test_a_shared_model_is_serialized_once():
    model = np.arange(1000, dtype=np.float32)
    content = wire.pack_responses([build_report(np.tile(model, (50, 1))).deduplicate_models()])
    assert len(content) < 4400
    assert wire.unpack_responses(content)[0].shared_model


@pytest.mark.parametrize(
    ("error", "expected_class", "expected_text"),
    [
        (BudgetError("one bit over"), BudgetError, "one bit over"),
        (OSError(errno.ENOSPC, "full"), OSError, f"Errno {errno.ENOSPC}"),
        (KeyError("a plug-in's bug"), wire.RemoteError, "In node 3"),
    ],
)
def test_errors_keep_their_class(error, expected_class, expected_text):
    actual = wire.unpack_error(wire.pack_error(error, "node 3"))
    assert type(actual) is expected_class
    assert expected_text in str(actual)
