import pytest

from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.evaluation_design import ClientSampling, GapMethod

TABLE = {"rows": (16, 24, 40), "drawn_share": (0.5, 0.5, 0.5), "truth": False}


@pytest.fixture
def cell(make_small_study):
    return make_plan(make_small_study({"rounds": 8, "checkpoints": [2]})).manifest.cells[0]


def resolve_design(cell, population_fields, scored_rows=None):
    population = cell.population.model_copy(update=population_fields)
    changes = {"population": population, "scored_rows": scored_rows}
    return cell.model_copy(update=changes).evaluation_design


@pytest.mark.parametrize(
    ("population_fields", "scored_rows", "expected"),
    [
        ({}, None, ("FIXED", "CROSS_EVALUATION", "truth")),
        ({"two_stage": True, "truth": False}, None, ("TWO_STAGE", "CROSS_EVALUATION", "held-out")),
        (TABLE, (16, 24, 40), ("FIXED", "ROW_SCORES", None)),
        (TABLE, (8, 8, 8), ("FIXED", "CROSS_EVALUATION", None)),
        (TABLE | {"held_out": True}, (16, 24, 40), ("FIXED", "HELD_OUT_DIFFERENCE", "held-out")),
        (
            TABLE | {"held_out": True, "test_rows": (2, 2, 2)},
            (9, 9, 9),
            ("FIXED", "ROW_SCORES", None),
        ),
        (
            TABLE | {"names": (*"abcd",)},
            (16, 24, 40),
            ("FROM_TABLE", "CROSS_EVALUATION", "held-out"),
        ),
    ],
)
def test_design_follows_from_the_population(cell, population_fields, scored_rows, expected):
    design = resolve_design(cell, population_fields, scored_rows)
    sampling, gap_method, extra_sample = expected
    assert design.client_sampling is ClientSampling[sampling]
    assert design.gap_method is GapMethod[gap_method]
    assert design.extra_sample == extra_sample


def test_extra_sample_is_evaluated_at_other_rounds_only_if_the_gap_needs_it(cell):
    extra_samples = [cell.evaluation_design.get_extra_sample(number) for number in (2, 4, 8)]
    assert extra_samples == ["truth", None, "truth"]
    assert resolve_design(cell, TABLE | {"held_out": True}).get_extra_sample(4) == "held-out"


def test_cached_design_is_neither_stored_nor_copied(cell):
    assert not cell.evaluation_design.clients_vary
    assert cell.model_dump().keys() == ResolvedConfig.model_fields.keys()
    assert resolve_design(cell, {"two_stage": True}).clients_vary
