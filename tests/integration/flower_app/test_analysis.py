"""`analyze`, `verify` and `show` on an app's run directory."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

import fedgap
from fedgap.analyzer.result import Analysis
from fedgap.analyzer.sections.flower_app.losses import ClientLosses, MetricNames, estimate_mean
from fedgap.protocol.errors import DamageError
from fedgap.protocol.log.app_log import AppManifest, extend_digest, get_part_path
from fedgap.protocol.log.block_tables import read_table, write_table
from fedgap.protocol.log.manifest import compute_file_checksum

MODEL = {"w": np.linspace(-1, 1, 400, dtype=np.float32)}
HELD_OUT = [1.5, 1.1, 2.0]


@pytest.fixture
def create_log(create_federation):
    """create_log(metrics(node), trainers): the directory of two rounds among three nodes."""

    def create_log(metrics, trainers=None, **options):
        app = create_federation(
            lambda x, node: (x, metrics(node)), 3, bits_per_parameter=2, **options
        )
        for _ in range(2):
            app.exchange_tensors(MODEL, trainers)
            app.exchange_tensors(MODEL, kind="evaluate")
        return app.output_directory

    return create_log


def get_both_losses(node):
    return {"train_loss": 1.0, "eval_loss": HELD_OUT[node]}


def test_the_mean_gap_has_the_t_interval_over_clients(create_log):
    (cell,) = Analysis.from_directory(create_log(get_both_losses))["cells"]
    low, high = stats.ttest_1samp(np.subtract(HELD_OUT, 1), 0).confidence_interval()
    gap = cell["mean"]["gap"]
    assert (gap["value"], gap["low"]) == pytest.approx((1.6 / 3, low))
    assert stats.skew(HELD_OUT) > 0
    assert gap["high"] > high
    assert [item["gap"]["observed"] for item in cell["clients"]] == pytest.approx([0.5, 0.1, 1])
    assert cell["clients"][0]["gap"]["value"] is cell["mean"]["participation_gap"]["value"] is None
    assert [link["bits"] for link in cell["ledger"].values()] == [6 * 800, 12 * 800]


def test_client_interval_and_custom_metric_names(create_log):
    output_directory = create_log(
        lambda _: {"fit": 1.0, "val": 1.5, "val_sd": 0.8, "num-examples": 16}
    )
    assert (
        "fit, num-examples, val"
        in Analysis.from_directory(output_directory)["cells"][0]["mean"]["gap"]["reason"]
    )
    analysis = Analysis.from_directory(
        output_directory, {"analysis.train_loss": "fit", "analysis.held_out_loss": "val"}
    )
    low, high = stats.t.interval(0.95, 15, 0.5, 0.2)
    gap = analysis["cells"][0]["clients"][0]["gap"]
    assert gap == pytest.approx({"value": 0.5, "low": low, "high": high})
    with pytest.raises(fedgap.InputError, match="Did you mean 'train_loss'"):
        Analysis.from_directory(output_directory, {"analysis.train_los": "fit"})


def test_intervals_from_examples_cover_the_true_mean():
    random, names, trials, covered = np.random.default_rng(0), MetricNames(), 1000, 0
    for _ in range(trials):
        sets = [random.normal(mean, sd, n) for mean, sd, n in ((1, 1, 8), (5, 3, 20), (3, 1, 99))]
        numbers = [
            {
                "train_loss": 1,
                "eval_loss": x.mean(),
                "eval_loss_sd": x.std(ddof=1),
                "num-examples": len(x),
            }
            for x in sets
        ]
        gap = estimate_mean([ClientLosses.from_metrics(item, names) for item in numbers], names).gap
        covered += gap.low < 2 < gap.high
    assert abs(covered / trials - 0.95) < 3 * np.sqrt(0.95 * 0.05 / trials)


def test_losses_of_different_models_or_untrained_clients_give_no_gap(create_log):
    replies = iter([{"train_loss": 1.0}] * 3 + [{"eval_loss": 2.0}] * 9)
    (cell,) = Analysis.from_directory(create_log(lambda _: next(replies)))["cells"]
    assert "different models" in cell["mean"]["gap"]["reason"]
    (cell,) = Analysis.from_directory(create_log(get_both_losses, trainers=[0, 1]))["cells"]
    assert cell["mean"]["gap"]["value"] == pytest.approx(0.3)
    assert "not been trained on" in cell["clients"][2]["gap"]["reason"]


def test_train_replies_give_a_gap_only_on_request(create_federation):
    app = create_federation(lambda x, node: (x, get_both_losses(node)), 3)
    app.exchange_tensors(MODEL)
    (cell,) = Analysis.from_directory(app.output_directory)["cells"]
    for row in (cell["mean"], *cell["clients"]):
        assert row["gap"].keys() == {"value", "reason"}
        assert "running average" in row["gap"]["reason"]
    analysis = Analysis.from_directory(app.output_directory, {"analysis.train_replies": True})
    assert analysis["cells"][0]["mean"]["gap"]["value"] == pytest.approx(1.6 / 3)
    text = str(analysis)
    assert "each client's local model" in text.splitlines()[-1]
    assert "some clients have no interval" in text
    assert "not known" not in text


def test_analyze_verify_and_show_commands(create_log, run_command):
    output_directory = create_log(
        lambda node: get_both_losses(node) | ({"eval_loss": np.nan} if node == 2 else {}),
        payloads=False,
    )
    assert json.loads(
        run_command("analyze", output_directory, "--json").stdout, parse_constant=pytest.fail
    )
    assert "0.5 (no interval)" in str(Analysis.from_directory(output_directory))
    assert (
        "24 messages are in order and within budget"
        in run_command("verify", output_directory).stdout
    )
    output = run_command("show", output_directory, "--client", "1").stdout
    assert output.count("not kept") == 6
    assert "bits beside the model" in output
    with pytest.raises(fedgap.InputError, match="strategy"):
        fedgap.verify(output_directory, replay=True)


def test_report_and_results_table(create_log):
    analysis = fedgap.analyze(create_log(get_both_losses))
    assert "0.5 <small>[-0.6, 5.0]" in analysis.report.read_text().replace("\u00a0", " ")
    frame = analysis.to_frame().query("client.isna()").set_index(["quantity", "round"])["value"]
    assert frame["gap"].to_dict() == pytest.approx({1: 1.6 / 3, 2: 1.6 / 3})
    assert frame["bits_per_client"].to_dict() == {1: 3 * 800, 2: 6 * 800}
    assert "intact" in fedgap.verify(analysis.run_directory)


def test_empty_log_is_analyzed_and_verified(create_federation):
    output_directory = create_federation(None).output_directory
    assert "no reply has both" in fedgap.analyze(output_directory).report.read_text()
    assert "0 messages" in fedgap.verify(output_directory)


def test_analysis_does_not_import_flower(create_log):
    code = "import fedgap, sys; fedgap.analyze(sys.argv[1]); assert 'flwr' not in sys.modules"
    subprocess.run([sys.executable, "-P", "-c", code, create_log(get_both_losses)], check=True)


def test_corrupt_or_missing_part_raises_damage_error(create_log):
    output_directory = create_log(get_both_losses)
    part = sorted(output_directory.glob("messages/*"))[1]
    content = bytearray(part.read_bytes())
    content[200] ^= 1
    part.write_bytes(content)
    with pytest.raises(DamageError, match=part.name):
        Analysis.from_directory(output_directory)
    part.unlink()
    with pytest.raises(DamageError, match=r"00000002.* is missing"):
        fedgap.verify(output_directory)


@pytest.mark.parametrize(
    ("column", "value", "expected_text"),
    [
        ("parameters", 399, "over its budget"),
        ("payload", bytes(100), "fingerprint"),
        ("payload", bytes(101), "other than the bits"),
        ("message", 2, "out of order"),
    ],
)
def test_verify_detects_invalid_message_in_intact_file(
    create_federation, column, value, expected_text
):
    app = create_federation(lambda x, _: (x, {}), 1, bits_per_parameter=2)
    app.exchange_tensors(MODEL)
    (part,) = app.output_directory.glob("messages/*")
    table = read_table(part)
    rows = table.to_pylist()
    rows[0][column] = value
    write_table(part, pa.Table.from_pylist(rows, table.schema))
    part.rename(get_part_path(app.output_directory, 1, checksum := compute_file_checksum(part)))
    with pytest.raises(DamageError, match="other parts"):
        fedgap.verify(app.output_directory)
    AppManifest.read(app.output_directory).model_copy(
        update={"digest": extend_digest("", checksum)}
    ).write(app.output_directory)
    with pytest.raises(
        DamageError, match=f"round 1, downlink: client 0's message .*{expected_text}"
    ):
        fedgap.verify(app.output_directory)
