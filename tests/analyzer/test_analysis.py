import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fedgap

DIGITS = {"replicates.datasets": 8, "uplink": {}, "downlink": {}, "clients": 3, "rounds": 4}


def join_notes(analysis):
    return " ".join(analysis["cells"][0]["notes"])


def test_classifier_reports_error_rates_and_constant_baseline(analyze_study):
    analysis = analyze_study("digits", DIGITS)
    mean = analysis["cells"][0]["mean"]
    assert mean["test_error"]["high"] < 0.3 < 0.85 < mean["constant_test_error"]["low"]
    assert mean["constant_test_risk"]["value"] == pytest.approx(np.log(10), abs=0.1)
    assert mean["test_error"]["value"] == pytest.approx(
        mean["train_error"]["value"] + mean["error_gap"]["value"]
    )
    assert "still improving" in join_notes(analysis)
    assert "constant predictor" not in join_notes(analysis)
    assert "Error rate" in str(analysis)


def test_only_untrained_model_gets_a_warning(analyze_study, make_small_study):
    untrained = make_small_study({"client.lr": 0, "replicates.datasets": 64})
    converged = make_small_study({"rounds": 40, "data.samples": 100, "replicates.datasets": 32})
    assert "loses to a constant" in join_notes(analyze_study(untrained))
    assert join_notes(analyze_study(converged)) == ""


def test_ledger_counts_bits_by_client_round_and_direction(analyze_study, make_small_study):
    settings = {"uplink.bits": [60, 90, 5000], "downlink": {"bits": 1000, "codec": "float32"}}
    up, down = analyze_study(make_small_study(settings))["cells"][0]["ledger"].values()
    assert [client["bits_by_round"] for client in up["clients"][:2]] == [[60] * 3, [90] * 3]
    assert [(client["budget"], client["bits"]) for client in down["clients"]] == [
        (1000, 3 * 21 * 32)
    ] * 3
    assert down["clients"][0]["distortion"]["high"] == 0


def test_ledger_reports_distortion_and_gaussian_limit(analyze_study, make_small_study):
    settings = {"data.dimension": 999, "client.lr": 0.001, "replicates.datasets": 32}
    settings |= {"uplink.bits_per_parameter": 2, "downlink.bits_per_parameter": 2}
    up, down = (
        traffic["clients"][0]
        for traffic in analyze_study(make_small_study(settings))["cells"][0]["ledger"].values()
    )
    assert (up["distortion_limit"], down["distortion_limit"]) == pytest.approx((1 / 15, 1 / 16))
    lloyd_max = 0.1175
    assert down["distortion"]["value"] == pytest.approx(lloyd_max, rel=0.05)
    assert up["distortion"]["value"] == pytest.approx(lloyd_max / (1 - lloyd_max), rel=0.05)


def test_moved_directory_gives_same_result_without_torch_flwr_or_ray(
    analyze_study, make_small_study, tmp_path
):
    analysis = analyze_study(make_small_study())
    shutil.move(analysis.run_directory, tmp_path / "there")
    script = (
        "import sys, runpy\n"
        "sys.modules.update(dict.fromkeys(['torch', 'flwr', 'ray', 'fedgap.client', 'fedgap.server']))\n"
        "runpy.run_module('fedgap', run_name='__main__')"
    )
    command = [sys.executable, "-P", "-c", script, "analyze", tmp_path / "there", "--json"]
    assert json.loads(
        subprocess.run(command, capture_output=True, check=True).stdout
    ) == json.loads(json.dumps(analysis))


def test_only_analysis_keys_can_be_overridden(analyze_study, make_small_study):
    run_directory = analyze_study(make_small_study()).run.directory
    assert (
        fedgap.analyze(run_directory, {"analysis.lambda": 2})
        .run.cells[0]
        .cell.study.analysis.lambda_
        == 2
    )
    with pytest.raises(fedgap.InputError, match=r"client\.lr: only analysis"):
        fedgap.analyze(run_directory, {"client.lr": 2})


def test_show_prints_the_logged_payloads(analyze_study, make_small_study, run_command):
    import pyarrow.parquet as pq

    run_directory = analyze_study(make_small_study()).run.directory
    rows = pq.read_table(sorted(run_directory.glob("**/messages/*.parquet"))[1]).to_pylist()
    output = run_command("show", run_directory, "--dataset", 5, "--client", 1).stdout
    for row in rows:
        assert (row["payload"].hex() in output) == (
            row["dataset"] == 5 and row["client"] in (1, None)
        )
    assert "Bits by round" in output


def test_ledger_row_averages_clients_under_partial_participation(analyze_study):
    study = {"clients": 20, "rounds": 5, "data": {"source": "gaussian"}, "model": {"kind": "mean"}}
    analysis = analyze_study(study, {"replicates.datasets": 4, "server.participation": 0.1})
    (row,) = analysis["cells"][0]["ledger"]["uplink"]["by_budget"]
    assert row["mean_bits"] == 0.1 * 5 * 160
    assert re.search(r"uplink \(float32\) +each +160 of 160 +32 +80 ", str(analysis))
