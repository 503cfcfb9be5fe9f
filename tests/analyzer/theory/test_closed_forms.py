"""Every closed form on random joint distributions, against Definition 12 as explicit sums."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedgap import theory

PARAMETERS = st.floats(0.05, 20) | st.floats(-20, -0.05)


def draw_distributions(generator, shape, zero_fraction):
    weights = generator.random(shape) * (generator.random(shape) >= zero_fraction)
    weights[..., 0] += ~weights.any(axis=-1)
    return weights / weights.sum(axis=-1, keepdims=True)


@st.composite
def draw_system(draw):
    """Draw a joint distribution, its gap, and a family with its conditionals and references."""
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    local_count, other_count, model_count = (draw(st.integers(1, 4)) for _ in range(3))
    zero_fraction = draw(st.sampled_from([0, 0.1, 0.5]))
    datasets = draw_distributions(generator, local_count * other_count, zero_fraction)
    meta = draw_distributions(generator, (local_count * other_count, model_count), zero_fraction)
    risks, local = (
        generator.random((local_count, model_count)),
        np.repeat(np.arange(local_count), other_count),
    )
    local_joint = (
        (datasets[:, None] * meta).reshape(local_count, other_count, model_count).sum(axis=1)
    )
    gap = ((np.outer(local_joint.sum(axis=1), local_joint.sum(axis=0)) - local_joint) * risks).sum()
    joint = theory.Joint.from_tables(datasets, meta, risks, local)
    if draw(st.booleans()):
        reference = draw_distributions(generator, model_count, zero_fraction)
        family = joint.data_dependent(draw(PARAMETERS), reference)
        return joint, gap, family, meta[datasets > 0], local_joint.sum(axis=0), reference
    reference = draw_distributions(generator, local_count, zero_fraction)
    family = joint.model_dependent(draw(PARAMETERS), reference)
    return (
        joint,
        gap,
        family,
        local_joint.T[local_joint.any(axis=0)],
        local_joint.sum(axis=1),
        reference,
    )


@settings(max_examples=400)
@given(draw_system())
def test_closed_form_equals_gap_or_is_not_applicable(system):
    joint, gap, family, conditionals, marginal, reference = system
    assert (joint.gap, family.gap) == pytest.approx((gap, gap), abs=1e-10)
    dominated = (reference[marginal > 0] > 0).all()
    equivalent = ((conditionals > 0) == (reference > 0)).all()
    for form, applies in (
        (family.gap_in_divergences, dominated),
        (family.second_form, dominated),
        (family.first_form, equivalent),
    ):
        if applies:
            assert form() == pytest.approx(gap, abs=1e-9)
        else:
            with pytest.raises(theory.NotApplicable, match="not absolutely continuous"):
                form()


@settings(max_examples=200)
@given(draw_system())
def test_triangles_have_equal_hypotenuses(system):
    *_, family, _, marginal, reference = system
    if not (reference[marginal > 0] > 0).all():
        with pytest.raises(theory.NotApplicable):
            family.triangle()
        return
    sides = family.triangle()
    assert sides.scaled_gap + sides.own == pytest.approx(sides.hypotenuse, abs=1e-9)
    assert sides.to_marginal + sides.marginal_to_gibbs == pytest.approx(sides.hypotenuse, abs=1e-9)


@settings(max_examples=200)
@given(draw_system())
def test_j_bounds_hold_and_default_threshold_is_tightest(system):
    *_, family, conditionals, marginal, reference = system
    if not ((conditionals > 0) & (reference > 0))[:, marginal > 0].all():
        with pytest.raises(theory.NotApplicable):
            family.j_bounds()
        return
    best = family.j_bounds()
    assert best.lower - 1e-9 <= family.j <= best.upper + 1e-9
    assert family.j_bounds(best.upper_threshold).upper == pytest.approx(best.upper)
    assert family.j_bounds(best.lower_threshold).lower == pytest.approx(best.lower)
    for threshold in np.geomspace(1e-3, 30, 25):
        other = family.j_bounds(threshold)
        assert other.lower - 1e-9 <= best.lower
        assert best.upper <= other.upper + 1e-9
