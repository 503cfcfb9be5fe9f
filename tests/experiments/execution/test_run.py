"""Digests, resuming, extending and faults, on `local` with real processes."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import fedgap
from fedgap.protocol.errors import DivergedError

pytestmark = pytest.mark.usefixtures("skip_report")

LONG_RUN_ARGUMENTS = ["run", "digits", "--runtime", "local", "--out", "out", "--set", "rounds=4"]
LONG_RUN_ARGUMENTS += ["--set", "replicates.datasets=60", "--set", "replicates.block=2"]
LONG_RUN_ARGUMENTS += ["--set", "uplink.codec=fast", "--set", "downlink.codec=fast"]


def get_digest(analysis):
    return analysis["cells"][0]["digest"]


def start_run(directory, *arguments):
    command = [sys.executable, "-P", "-m", "fedgap", *LONG_RUN_ARGUMENTS, *arguments]
    return subprocess.Popen(
        command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def wait_for_blocks(process, directory, count):
    while len(list(directory.glob("out/cells/*/*"))) < count and process.poll() is None:
        time.sleep(0.002)


@pytest.fixture(scope="module")
def expected_digest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("undisturbed")
    start_run(directory).communicate()
    return get_digest(fedgap.analyze(directory / "out"))


def test_digest_depends_on_the_seed_but_not_on_workers_or_blocks(run_study, make_small_study):
    study = make_small_study({"client.batch_size": 4, "client.noise": 0.1, "replicates.runs": 2})
    single_worker = run_study(study)
    assert run_study(study, workers=3) == single_worker
    assert get_digest(run_study(study, {"replicates.block": 5})) == get_digest(single_worker)
    assert get_digest(run_study(study, {"seed": 1})) != get_digest(single_worker)


@pytest.mark.parametrize("first", [4, 5, 6])
def test_extended_run_equals_a_fresh_run(run_study, make_small_study, tmp_path, first):
    run_study(make_small_study({"replicates.datasets": first}), out=tmp_path / "grown")
    assert run_study(make_small_study(), out=tmp_path / "grown") == run_study(make_small_study())
    assert len(list(tmp_path.glob("grown/**/messages/*.parquet"))) == 3


def test_run_directory_rejects_another_study(run_study, make_small_study, tmp_path):
    out = tmp_path / "out"
    before = run_study(make_small_study(), out=out)
    assert out.stat().st_mode & 0o777 == 0o700
    for settings, message in (
        ({"client.lr": 0.04}, "client.lr was 0.05 and is now 0.04"),
        ({"replicates.datasets": 8}, "replicates.datasets was 12"),
    ):
        with pytest.raises(fedgap.InputError, match=message):
            run_study(make_small_study(settings), out=out)
    assert get_digest(run_study(make_small_study({"analysis.lambda": 3}), out=out)) == get_digest(
        before
    )
    with pytest.raises(fedgap.InputError, match="holds other files"):
        run_study(make_small_study(), out=tmp_path)


@pytest.mark.parametrize("kills", [3, pytest.param(12, marks=pytest.mark.exhaustive)])
def test_sigkill_loses_no_block_and_leaves_no_process(tmp_path, expected_digest, kills):
    generator = random.Random(0)
    for kill in range(kills):
        process = start_run(tmp_path, "--workers", str(1 + kill % 2))
        wait_for_blocks(process, tmp_path, 24 * (kill + 1) // kills)
        time.sleep(generator.random() / 20)
        children = (
            psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        )
        process.kill()
        process.communicate()
        psutil.wait_procs(children, timeout=5)
        assert all(not child.is_running() or child.status() == "zombie" for child in children)
        assert "intact" in fedgap.verify(tmp_path / "out")
    start_run(tmp_path).communicate()
    assert get_digest(fedgap.analyze(tmp_path / "out")) == expected_digest
    assert [path.name for path in tmp_path.glob("out/.*")] == [".lock"]


def test_concurrent_run_is_rejected_and_sigint_prints_no_traceback(
    tmp_path, expected_digest, run_command
):
    first = start_run(tmp_path, "--workers", "1")
    wait_for_blocks(first, tmp_path, 1)
    first.send_signal(signal.SIGSTOP)
    second = run_command(*LONG_RUN_ARGUMENTS)
    first.send_signal(signal.SIGINT)
    first.send_signal(signal.SIGCONT)
    assert (second.returncode, second.stderr) == (2, "fedgap: Another fedgap run is using out.\n")
    assert "Traceback" not in first.communicate()[1]
    assert first.returncode == 130
    assert expected_digest in run_command(*LONG_RUN_ARGUMENTS).stdout


def test_a_write_that_fails_stops_the_run_resumably(expected_digest, run_command):
    stopped = run_command(
        *LONG_RUN_ARGUMENTS,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)),
    )
    assert stopped.returncode == 1
    assert stopped.stderr.endswith("the same command resumes the run.\n")
    assert "Traceback" not in stopped.stderr
    assert expected_digest in run_command(*LONG_RUN_ARGUMENTS).stdout


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="mounts a small disk")
def test_a_disk_that_fills_up_stops_the_run_resumably(tmp_path, expected_digest):
    run = " ".join([sys.executable, "-P", "-m", "fedgap", *LONG_RUN_ARGUMENTS])
    script = f"""mkdir disk && mount -t tmpfs -o size=24m none disk && cd disk || exit
        {run} --workers 1 2> ../stopped &
        until [ -d out/cells ] || ! kill -0 $!; do sleep 0.01; done
        cat /dev/zero > filler; wait $!; echo "status $?"; rm filler; {run}"""
    process = subprocess.run(
        ["unshare", "-m", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.stdout.startswith("status 1")
    assert (
        (tmp_path / "stopped")
        .read_text()
        .splitlines()[-1]
        .startswith("fedgap: The disk under out is full.")
    )
    assert expected_digest in process.stdout


def test_disk_estimate_is_accurate_and_an_oversized_run_is_rejected(run_study, make_small_study):
    from fedgap.experiments.planning.sizing import estimate_log_bytes

    (log,) = run_study(
        "digits", {"replicates.datasets": 8, "rounds": 5, "client.noise": 0.1}
    ).run.cells
    used_bytes = sum(
        path.stat().st_size for directory in log.blocks.values() for path in directory.rglob("*.*")
    )
    assert used_bytes <= estimate_log_bytes(log.cell, 0, 8) <= 1.15 * used_bytes
    huge = {"data.dimension": 100_000, "rounds": 100_000, "replicates.datasets": 10_000}
    with pytest.raises(fedgap.InputError, match=r"The logs need about .* log\.payloads"):
        run_study(make_small_study(huge))


def test_study_too_large_to_analyze_is_rejected_before_running(run_study, make_small_study):
    with pytest.raises(fedgap.InputError, match=r"The analysis would need about [\d,]+ GB"):
        run_study(make_small_study({"replicates.datasets": 10_000_000, "replicates.runs": 1000}))


@pytest.mark.parametrize(
    ("lr", "message"),
    [(1e6, "in round 2: its model overflowed"), (0.6, "by round .: its training risk")],
)
def test_divergence_names_the_client_the_round_and_the_setting(
    run_study, make_small_study, lr, message
):
    with pytest.raises(DivergedError, match=rf"client . diverged {message}.*client\.lr \(now {lr}"):
        run_study(make_small_study({"client.lr": lr}))


def test_sweep_continues_after_failed_cells(run_command, tmp_path):
    sweep = '"client.lr, uplink.bits" = [[0.1, 160], [90, 160], [0.1, 159], [0.2, 160]]'
    tables = 'data.source = "gaussian"\nmodel.kind = "mean"\nuplink.codec = "float32"\n'
    tables += "replicates.datasets = 8"
    (tmp_path / "s.toml").write_text(f"{tables}\n[sweep]\n{sweep}")
    process = run_command("run", "s.toml", "--runtime", "local")
    assert process.returncode == 1
    assert "2 of 4 cells have no results" in process.stderr
    cells = fedgap.analyze(tmp_path / "runs/s")["cells"]
    assert [cell["status"] for cell in cells] == ["finished", "failed", "refused", "finished"]
    assert "160 bits" in cells[2]["reason"]
    assert cells[1]["mean"]["gap"]["value"] is None
    assert "intact" in fedgap.verify(tmp_path / "runs/s")


def test_precision_runs_until_every_gap_is_narrow_enough_or_the_cap(
    run_study, make_small_study, tmp_path
):
    study = make_small_study({"replicates": {"datasets": 4000, "precision": 0.1, "block": 16}})
    (cell,) = (analysis := run_study(study))["cells"]
    assert 32 < cell["federations"] < 4000
    assert all(client["gap"]["high"] <= 1.1 * client["gap"]["value"] for client in cell["clients"])
    (capped,) = run_study(study, {"replicates.datasets": 40}, out=tmp_path / "capped")["cells"]
    assert capped["federations"] == 40
    assert any("replicates.precision" in note for note in capped["notes"])
    assert run_study(study, out=tmp_path / "capped") == analysis
