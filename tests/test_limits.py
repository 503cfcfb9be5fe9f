"""Past a limit of fedgap's or of the system's, a command ends in one message."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import fedgap
from fedgap.experiments.planning.plan import make_plan
from fedgap.experiments.planning.sizing import estimate_results_bytes
from fedgap.protocol.errors import InputError, StoppedError, to_user_error
from fedgap.protocol.rounds import wire

QUICK = ["run", "gaussian-mean", "--set", "replicates.datasets=8", "--runtime", "local"]


@contextmanager
def limit_memory(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()


def get_error_message(process, status):
    last = process.stderr.splitlines()[-1]
    assert process.returncode == status and "Traceback" not in process.stderr, process.stderr
    assert last.startswith("fedgap: ")
    return last


@pytest.mark.parametrize("codec", ["auto", "fast", "float32", "qsgd", "sign", "top-k"])
def test_a_generous_budget_costs_only_the_bits_that_are_used(
    analyze_study, make_small_study, codec
):
    def compute_digest(bits):
        link = {"codec": codec, "bits": bits}
        study = make_small_study({"data.dimension": 5, "uplink": link, "downlink": link})
        return analyze_study(study)["cells"][0]["digest"]

    assert compute_digest(10**15) == compute_digest(
        1000
    )  # no machine could hold one message of the first


@pytest.mark.parametrize("dimension", [1, 2, 6, 1000])
def test_qsgd_at_its_longest_is_as_fine_as_float32(dimension):
    code = fedgap.codec("qsgd", dimension, 10**15)
    vectors = np.random.default_rng(0).uniform(0.99, 1, (50, dimension)).astype("f4")
    seeds = np.arange(50)
    decoded = code.decode(code.encode(vectors, seeds, code.length), seeds)
    np.testing.assert_allclose(decoded, vectors, rtol=2**-23)


def test_a_codec_that_spends_a_huge_budget_is_refused(make_small_study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spender.py").write_text(
        "class Codec:\n    def __init__(self, *_): pass\n    encode = decode = print"
    )
    with pytest.raises(InputError, match="past the limit of 6 GB"):
        make_plan(make_small_study({"uplink": {"codec": "spender:Codec", "bits": 10**10}}))


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"clients": 10_000, "sweep": {"seed": [*range(2000)]}}, "20,000,000 clients between"),
        ({"clients": 10_000, "sweep": {"data.sigma": [*range(2000)]}}, "20,000,000 clients"),
        ({"replicates.datasets": 10**7, "sweep": {"seed": [*range(10_000)]}}, "analysis would"),
        ({"replicates": {"datasets": 10**7, "block": 2}}, "5,000,000 blocks|analysis would"),
        ({"replicates": {"datasets": 10**6, "block": 2}, "rounds": 10**5}, "The logs need"),
    ],
)
def test_a_study_past_a_limit_is_refused_before_anything_large(
    run_study, make_small_study, settings, pattern
):
    study = make_small_study({"clients": 1, "data.samples": 8} | settings)
    with pytest.raises(InputError, match=pattern):
        run_study(study)  # the modules load
    with limit_memory(30), pytest.raises(InputError, match=pattern):
        run_study(study)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"data.pool": 40}, {"references": ["none"], "sweep": {"seed": [1, 2]}}]
)
def test_the_disk_estimate_covers_the_results(run_study, make_small_study, settings):
    analysis = run_study(make_small_study({"clients": 300, "data.samples": 8} | settings))
    files = [*analysis.run_directory.glob("*.*"), *analysis.run_directory.glob("figures/*")]
    used = sum(path.stat().st_size for path in files)
    assert used < estimate_results_bytes(analysis.run.manifest.cells) < 3 * used


@pytest.mark.parametrize(
    ("limit", "value", "pattern"),
    [
        (resource.RLIMIT_AS, 200 << 20, "not enough memory"),
        (resource.RLIMIT_NOFILE, 5, "ulimit -n"),
    ],
)
def test_a_system_limit_is_named(run_command, limit, value, pattern):
    process = run_command(
        *QUICK, preexec_fn=lambda: resource.setrlimit(limit, (value, value)), timeout=300
    )
    assert pattern in get_error_message(process, 1)


@pytest.mark.slow
@pytest.mark.parametrize("files", [16, 18, 20, 24])
def test_a_flower_run_with_few_files_ends_at_once(run_command, files):
    def limit_open_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))

    assert "ulimit -n" in get_error_message(
        run_command(*QUICK[:-2], preexec_fn=limit_open_files, timeout=300), 1
    )


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.EMFILE, "Too many open files"),
        RuntimeError("can't start new thread"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
    ],
)
def test_resource_exhaustion_in_another_process_is_named(error):
    wrapped = InputError("model.kind: cannot load it")
    wrapped.__cause__ = error
    received = wire.unpack_error(wire.pack_error(wrapped, "a worker"))
    assert type(received) is StoppedError and "ulimit" in str(received)


def test_a_fault_in_code_keeps_its_traceback():
    for error in (KeyError("x"), RuntimeError("shapes differ"), FileNotFoundError(2, "absent")):
        assert to_user_error(error) is None


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("unshare"), reason="mounts a directory read-only")
def test_a_read_only_directory_is_read_but_not_written(run_command, tmp_path):
    def run_read_only(*arguments):
        mount = 'mount --bind -o ro "$PWD" "$PWD" && cd "$PWD" || exit 77; exec "$@"'
        command = ["unshare", "-rm", "sh", "-c", mount, "-", sys.executable, "-Pm", "fedgap"]
        process = subprocess.run(
            [*command, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        if process.returncode == 77 or process.stderr.startswith("unshare"):
            pytest.skip("needs a mount namespace")
        return process

    first = run_command(*QUICK, "--out", "out")
    for out in ("out", "new"):
        assert "Read-only file system" in get_error_message(run_read_only(*QUICK, "--out", out), 2)
    again = run_read_only("analyze", "out")
    assert (again.returncode, again.stdout) == (0, first.stdout)
    assert "could not be saved" in again.stderr
    assert "intact" in run_read_only("verify", "out").stdout


@pytest.mark.parametrize(
    ("name", "pattern"), [(os.fsdecode(b"caf\xe9"), "not UTF-8"), ("x" * 300, "too long|no such")]
)
def test_a_name_that_cannot_be_used_is_refused(
    run_study, make_small_study, tmp_path, name, pattern
):
    for use in (lambda out: run_study(make_small_study(), out=out), fedgap.analyze, fedgap.verify):
        with pytest.raises(InputError, match=pattern):
            use(tmp_path / name)
    assert not any(tmp_path.iterdir())
    if len(name) < 255:
        (tmp_path / name).mkdir()
        (tmp_path / name / "s.toml").write_text("rounds = 1")
    with pytest.raises(InputError, match=pattern):
        run_study(tmp_path / name / "s.toml")


@pytest.mark.slow
def test_a_cell_may_have_a_long_name(run_study, make_small_study):
    cells = [{"name": letter * 300, "seed": seed} for seed, letter in enumerate("x/")]
    assert "x" * 300 in run_study(make_small_study({"sweep": {"cells": cells}})).report.read_text(
        "utf-8"
    )


@pytest.mark.parametrize("module", ["typer", "pydantic"])
@pytest.mark.parametrize("handling", ["raised", "disguised", "dropped"])
def test_ctrl_c_while_a_library_loads_is_quiet(run_command, tmp_path, module, handling):
    """The library gets the signal as it loads, and passes it on, wraps it, or is in a destructor."""
    raise_interrupt = "signal.raise_signal(signal.SIGINT)"
    code = {
        "raised": raise_interrupt,
        "disguised": f"try: {raise_interrupt}\n"
        "except KeyboardInterrupt: raise ImportError('failed') from None",
        "dropped": f"class A:\n    def __del__(self): {raise_interrupt}\n"
        "A()\nfor _ in range(999): time.sleep(.1)",
    }
    (tmp_path / f"{module}.py").write_text(f"import signal, time\n{code[handling]}")
    process = run_command(
        *QUICK,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (process.returncode, process.stderr.strip()) == (130, "")
