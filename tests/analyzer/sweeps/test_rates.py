"""Rate fits. With one full step to the mean, its excess risk is d σ² / mn and its gap twice that."""

import math

import pytest

import fedgap

STUDY = {
    "clients": 2,
    "rounds": 1,
    "replicates": {"datasets": 128},
    "data": {"source": "gaussian", "dimension": 4, "samples": 8},
    "model": {"kind": "mean"},
    "client": {"steps": 1, "lr": 0.5},
}
PARTICIPATING, NEW = "excess_risk_participating", "excess_risk_new_clients"


def get_fits(analysis):
    return analysis["sweep"]["rates"]


def test_grid_is_fitted_along_every_line(analyze_study, compute_z_score):
    analysis = analyze_study(STUDY | {"sweep": {"clients": [8, 2, 4], "data.samples": [4, 16]}})
    assert [(fit["variable"], fit["settings"]) for fit in get_fits(analysis)] == [
        ("clients", {"data.samples": 4}),
        ("clients", {"data.samples": 16}),
        *(("samples a client", {"clients": clients}) for clients in (8, 2, 4)),
    ]
    assert get_fits(analysis)[0]["points"] == [2, 4, 8]
    assert get_fits(analysis)[0]["cells"] == [2, 4, 0]
    for fit in get_fits(analysis):
        for quantity in (PARTICIPATING, NEW, "gap"):
            assert compute_z_score(fit["exponents"][quantity], -1) < 4
            assert compute_z_score(fit["last_step"][quantity], -1) < 4
            assert fit["exponents"][quantity]["high"] < -0.6


def test_zipped_sizes_are_fitted_in_their_product(analyze_study, compute_z_score):
    analysis = analyze_study(STUDY | {"sweep": {"clients, data.samples": [2, 4, 8]}})
    (fit,) = get_fits(analysis)
    assert (fit["variable"], fit["points"]) == ("samples in all", [4, 16, 64])
    assert compute_z_score(fit["exponents"][PARTICIPATING], -1) < 4
    assert "analysis.smoothness" in fit["theorems"][PARTICIPATING]["reason"]

    def compute_bounds(**settings):
        overrides = {f"analysis.{key}": value for key, value in settings.items()}
        analysis_again = fedgap.Analysis.from_directory(analysis.run.directory, overrides)
        assert "upper bounds" in str(analysis_again)
        assert "no predictions" in str(analysis_again)
        return get_fits(analysis_again)[0]["theorems"]

    homogeneous = compute_bounds(
        smoothness=2
    )  # the source gives dimension 4 and Δ = 0, so r = 4 / 8
    assert [homogeneous[key]["value"] for key in (PARTICIPATING, NEW)] == pytest.approx(
        [-0.5, -0.5]
    )
    assert "always" in homogeneous["enough_samples"]["reason"]

    heterogeneous = compute_bounds(smoothness=1, dimension=6, delta=0.5)  # r = 1 / 4
    first, last = (size**-0.25 * (0.5 + size**-0.25) for size in (2, 8))
    assert heterogeneous[PARTICIPATING]["value"] == pytest.approx(-0.25)
    assert heterogeneous[NEW]["value"] == pytest.approx(math.log(last / first) / math.log(16))
    assert heterogeneous["enough_samples"]["value"] == pytest.approx(16)


def test_more_samples_do_not_help_heterogeneous_new_clients(analyze_study):
    analysis = analyze_study(
        STUDY | {"sweep": {"data.samples": [16, 64, 256]}}, {"data.spread": 1.0}
    )
    exponent = get_fits(analysis)[0]["exponents"][NEW]
    # The excess risk is d τ² (1 + 1/m) + d σ² / mn.
    expected = math.log((6 + 2 / 256) / (6 + 2 / 16)) / math.log(16)
    assert abs(exponent["value"] - expected) < exponent["high"] - exponent["low"] < 0.05


def test_nonpositive_gap_has_a_reason(analyze_study):
    analysis = analyze_study(STUDY | {"sweep": {"clients": [2, 4]}}, {"client.lr": 0})
    assert "not clearly above 0 in cell 0" in get_fits(analysis)[0]["exponents"]["gap"]["reason"]
    assert "No exponent of the gap in clients" in str(analysis)


def test_fixed_total_is_fitted_in_clients(analyze_study, compute_z_score):
    (fit,) = get_fits(
        analyze_study(STUDY | {"sweep": {"clients, data.samples": [[2, 16], [4, 8], [8, 4]]}})
    )
    assert fit["variable"] == "clients"
    assert compute_z_score(fit["exponents"]["gap"], 0) < 4


def test_fit_in_bits_excludes_float32(analyze_study):
    sweep = {"uplink.bits_per_parameter": [1, 2, 4, 32]}
    (fit,) = get_fits(analyze_study(STUDY | {"sweep": sweep}, {"data.dimension": 64}))
    assert (fit["variable"], fit["points"]) == ("uplink bits a parameter", [1, 2, 4])
    assert fit["exponents"][NEW]["high"] < 0
    assert "theorems" not in fit
    assert fit["exponents"]["gap"]["low"] < 0.02
    assert fit["exponents"]["gap"]["high"] > -0.02


@pytest.mark.parametrize(
    "sweep",
    [
        {"rounds, uplink.bits_per_parameter": [[1, 8], [2, 4], [4, 2]]},
        {"uplink.codec, uplink.bits_per_parameter": [["auto", 4], ["fast", 8]]},
        {"clients, client.lr": [[2, 0.5], [4, 0.1]]},
    ],
)
def test_no_fit_when_other_keys_vary(analyze_study, sweep):
    assert get_fits(analyze_study(STUDY | {"sweep": sweep}, {"data.dimension": 16})) == []


def test_theorems_require_equal_client_sizes(analyze_study):
    sweep = {"data.samples": [[4, 40], [8, 80]]}
    (fit,) = get_fits(analyze_study(STUDY | {"sweep": sweep}, {"analysis.smoothness": 2}))
    assert "one size" in fit["theorems"][PARTICIPATING]["reason"]
