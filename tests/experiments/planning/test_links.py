"""Default links: unbiased where that is stable, and never divergent for lack of bits."""

import numpy as np
import pytest

import fedgap
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.config.preamble import ChannelNoise
from fedgap.protocol.errors import DivergedError
from fedgap.server.transforms.damping import Damping

MEAN = {
    "clients": 4,
    "rounds": 40,
    "replicates": {"datasets": 4},
    "data": {"source": "gaussian", "dimension": 200, "samples": 20, "spread": 1},
    "model": {"kind": "mean"},
    "client": {"lr": 0.5, "steps": 1},
}
LARGE = {"model.hidden": [128, 32], "rounds": 8, "clients": 4, "replicates.datasets": 4}


def make_rate_settings(uplink_rate, downlink_rate=32):
    return {"uplink.bits_per_parameter": uplink_rate, "downlink.bits_per_parameter": downlink_rate}


def resolve_preamble(study, settings):
    return make_plan(study, settings).manifest.cells[0].preamble


def get_test_risk(analysis):
    return analysis["cells"][0]["mean"]["test_risk"]["value"]


@pytest.mark.parametrize(
    ("study", "settings", "kinds", "damped"),
    [
        (MEAN, make_rate_settings(0.5, 0.5), "unbiased feedback", False),
        (MEAN, make_rate_settings(0.2, 0.2), "feedback feedback", False),
        (MEAN, make_rate_settings(0.2, 1) | {"clients": 40}, "unbiased feedback", False),
        (
            MEAN,
            make_rate_settings(0.5, 1) | {"server.participation": 0.25},
            "feedback feedback",
            False,
        ),
        (
            MEAN,
            make_rate_settings(0.5, 1) | {"server.algorithm": "fedavgm"},
            "feedback feedback",
            False,
        ),
        (
            MEAN,
            make_rate_settings(1, 1) | {"client.algorithm": "scaffold"},
            "feedback feedback",
            False,
        ),
        (
            MEAN,
            make_rate_settings(0.2, 1) | {"uplink.error_feedback": False},
            "unbiased feedback",
            False,
        ),
        ("digits", {}, "unbiased feedback", False),
        ("digits", make_rate_settings(0.125, 0.125), "unbiased feedback", False),
        ("digits", make_rate_settings(0.03, 0.03), "unbiased feedback", True),
        ("digits", LARGE | make_rate_settings(0.5, 0.5), "unbiased unbiased", True),
        ("digits", LARGE | make_rate_settings(1, 1), "unbiased feedback", False),
        ("digits", LARGE | make_rate_settings(1, [0.5, 0.5, 0.5, 0.2]), "unbiased feedback", False),
        (
            "digits",
            LARGE | make_rate_settings(1, 0.5) | {"downlink.error_feedback": True},
            "unbiased feedback",
            False,
        ),
    ],
)
def test_default_links_depend_on_model_and_budget(study, settings, kinds, damped):
    preamble = resolve_preamble(study, settings)
    for link, kind in zip((preamble.uplink, preamble.downlink), kinds.split(), strict=True):
        assert (link.unbiased, link.error_feedback) == (kind == "unbiased", kind == "feedback")
    assert bool(preamble.noise) == damped


def test_only_large_networks_are_factored_by_default():
    small, large = [(32, 64), (32,), (10, 32), (10,)], [(128, 64), (128,), (32, 128)]
    assert resolve_preamble("digits", {}).uplink.shapes == ((2410,),)
    assert [*resolve_preamble("digits", {"uplink.shapes": True}).uplink.shapes] == small
    preamble = resolve_preamble("digits", LARGE | {"downlink.shapes": False})
    assert [*preamble.uplink.shapes[:3]] == large
    assert preamble.downlink.shapes == ((preamble.dimension,),)


@pytest.mark.parametrize("codec", ["auto", "fast", "qsgd"])
def test_default_converges_where_unbiased_uplink_diverges(run_study, analyze_study, codec):
    settings = make_rate_settings(0.2) | {"uplink.codec": codec}
    message = r"likely cause is the uplink's budget: raise uplink\.bits \(now 40\).*feedback = true"
    with pytest.raises(DivergedError, match=message):
        run_study(MEAN, settings | {"uplink.error_feedback": False})
    assert get_test_risk(analyze_study(MEAN, settings)) < 1.2 * get_test_risk(analyze_study(MEAN))


def test_unbiased_links_beat_error_feedback_on_large_network_and_replay(analyze_study):
    exact = get_test_risk(analyze_study("digits", LARGE | make_rate_settings(32)))
    default = get_test_risk(
        analysis := analyze_study("digits", LARGE | make_rate_settings(0.25, 0.25))
    )
    assert "follow from the uplinks" in fedgap.verify(analysis.run_directory, replay=True)
    assert "the server took only as much of each step as was safe" in str(analysis)
    feedback = {"uplink.error_feedback": True, "downlink.error_feedback": True}
    biased = get_test_risk(
        analysis := analyze_study("digits", LARGE | make_rate_settings(0.25, 0.25) | feedback)
    )
    assert default - exact < (biased - exact) / 2
    assert "follow from the uplinks" in fedgap.verify(analysis.run_directory, replay=True)


@pytest.mark.parametrize(("stiff_count", "expected_scale"), [(10_000, 1.5 / 6), (100, 1)])
def test_damping_converges_to_stable_step_scale(stiff_count, expected_scale):
    """Clients reach the optimum along `stiff` of 10,000 axes, and the noise is V = 5 on all."""
    generator, damping = (
        np.random.default_rng(0),
        Damping(ChannelNoise(uplink=5, total=5), 10_000, 1),
    )
    model = np.ones((1, 10_000), np.float32)
    for _ in range(30):
        update = -model * (np.arange(10_000) < stiff_count)
        noise_scale = np.sqrt(5 * np.square(update).mean())
        update += noise_scale * generator.standard_normal(update.shape, np.float32)
        model += (move := (last := damping.compute_step_scales(update)) * update)
        damping.record_step(update, move)
    assert last.item() == pytest.approx(expected_scale, rel=0.2)
    assert np.square(model[0, :stiff_count]).mean() < 0.1


def test_krum_uses_error_feedback_without_averaging(make_small_study, analyze_study):
    """At a quarter of a bit a message's noise is larger than it is, and a mean of 20 has little."""
    study = {"clients": 20, "rounds": 30, "replicates": {"datasets": 4}, "downlink": {}}
    study |= {"data.dimension": 127, "data.samples": 200, "client": {"steps": 10, "lr": 0.1}}
    study |= {"uplink.bits_per_parameter": 0.25, "server.algorithm": "krum"}
    for selected in (1, 20):
        (cell,) = make_plan(make_small_study(study | {"server.selected": selected})).manifest.cells
        assert cell.preamble.uplink.error_feedback == (selected == 1)
    mean = analyze_study(make_small_study(study))["cells"][0]["mean"]
    assert mean["excess_risk_participating"]["value"] < 1  # it starts at 4/3
