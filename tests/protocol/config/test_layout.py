import pytest
from torch import nn

from fedgap.experiments.planning.plan import make_plan


def build_partly_frozen(features):
    return nn.Sequential(nn.Linear(features, 3, False).requires_grad_(False), nn.Linear(3, 1))


def resolve_preamble(study):
    return make_plan(study).manifest.cells[0].preamble


@pytest.mark.parametrize(
    ("settings", "tensors", "dimension"),
    [
        ({}, [("0.weight", (1, 20), "shared"), ("0.bias", (1,), "shared")], 21),
        (
            {"model.kind": "mean", "client.algorithm": "scaffold"},
            [("location", (20,), "shared"), ("location.variate", (20,), "variate")],
            40,
        ),
        (
            {"model.kind": f"{__name__}:build_partly_frozen"},
            [
                ("1.weight", (1, 3), "shared"),
                ("1.bias", (1,), "shared"),
                ("0.weight", (3, 20), "private"),
            ],
            4,
        ),
    ],
)
def test_the_preamble_names_the_tensors_of_a_message(
    make_small_study, settings, tensors, dimension
):
    preamble = resolve_preamble(make_small_study(settings))
    assert [
        (tensor.name, tensor.shape, tensor.role) for tensor in preamble.layout.tensors
    ] == tensors
    assert preamble.dimension == dimension


def test_a_vote_is_one_index():
    preamble = resolve_preamble("gibbs-vote")
    assert (preamble.layout.choices, preamble.shared_parameter_count, preamble.dimension) == (
        4,
        1,
        1,
    )
