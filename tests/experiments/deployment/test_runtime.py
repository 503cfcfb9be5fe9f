"""The `flower` runtime, which starts and stops its own processes."""

import random
import signal
import time

import numpy as np
import pytest
from rich.console import Console

import fedgap
from fedgap.experiments.execution.run import run_plan
from fedgap.experiments.planning.plan import make_plan


@pytest.mark.parametrize("workers", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3))])
def test_digest_is_independent_of_worker_count(tmp_path, study, compute_local_digests, workers):
    expected = compute_local_digests(study)
    for runtime in ("flower", "local"):
        run_plan(make_plan(study), tmp_path / runtime, runtime, workers, Console(quiet=True))
        (cell,) = fedgap.Analysis.from_directory(tmp_path / runtime)["cells"]
        assert [cell["digest"]] == expected


@pytest.mark.slow
@pytest.mark.parametrize("clients", [5, 3])
def test_row_scores_match_local(run_study, tmp_path, clients):
    x = np.random.default_rng(0).normal(size=(100, 4))
    np.savez(tmp_path / "t.npz", site=np.arange(100) % 5, x=x, y=(x[:, 0] > x[:, 1]) * 1)
    data = {
        "source": "file",
        "path": str(tmp_path / "t.npz"),
        "client_column": "site",
        "target": "y",
    }
    study = {"clients": clients, "rounds": 2, "data": data, "model": {"kind": "logistic"}}
    settings = {"replicates": {"datasets": 32, "block": 16}, "server.participation": 0.7}
    local_analysis, flower_analysis = (
        run_study(study, settings, runtime=name, workers=n)
        for name, n in (("local", 1), ("flower", 2))
    )
    assert local_analysis["cells"] == flower_analysis["cells"]
    assert local_analysis["cells"][0]["why"]["attack_auc"]["value"]
    assert (local_analysis.run_directory / "rows.csv").read_bytes() == (
        flower_analysis.run_directory / "rows.csv"
    ).read_bytes()


@pytest.mark.slow
def test_extended_sweep_matches_fresh_run(run_study, study, compute_local_digests, tmp_path):
    sweep = {"sweep": {"server.algorithm": ["fedavg", "none", "pooled"], "clients": [1, 3]}}
    run_study(study, sweep | {"replicates.datasets": 6}, tmp_path / "out", "flower", 2)
    cells = run_study(study, sweep, tmp_path / "out", "flower", 3)["cells"]
    assert [cell["digest"] for cell in cells] == compute_local_digests(study, sweep)


@pytest.mark.slow
def test_divergence_on_a_node_names_the_setting(run_study, study):
    with pytest.raises(fedgap.FedgapError, match=r"lower client\.lr"):
        run_study(study, {"client.lr": 1e6}, runtime="flower", workers=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "expected_addresses"), [("flower", {"127.0.0.1"}), ("local", set())]
)
def test_only_loopback_is_contacted(
    namespace, study, read_digests, compute_local_digests, runtime, expected_addresses
):
    proxies = dict.fromkeys(("ALL_PROXY", "HTTPS_PROXY"), "socks5://127.0.0.1:9")
    process = namespace.fedgap(
        runtime,
        study,
        "out",
        "--workers",
        2,
        prefix=namespace.get_strace_prefix(),
        environment=proxies,
    )
    assert read_digests(process) == compute_local_digests(study)
    assert namespace.read_traced_addresses() == expected_addresses


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_children_exit_with_the_main_process(namespace, long_study, wait_until, signal_number):
    process = namespace.fedgap("flower", long_study, "runs/study", "--workers", 2)
    wait_until(lambda: len(namespace.list_processes()) == 4)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode != 0
    wait_until(lambda: not namespace.list_processes(), seconds=10)


@pytest.mark.slow
def test_run_resumes_after_kills_at_random_times(
    namespace, long_study, count_blocks, wait_until, read_digests, compute_local_digests
):
    """The main process is killed, and the same command resumes the run."""
    kill_count = 3
    rng, settings = random.Random(kill_count), {"replicates.datasets": 500 * kill_count}
    options = ["--workers", 2, "--set", f"replicates.datasets={500 * kill_count}"]
    for kill_index in range(kill_count):
        process, finished_count = (
            namespace.fedgap("flower", long_study, "runs/study", *options),
            count_blocks(),
        )
        wait_until(
            lambda: (
                len(namespace.list_processes()) == 4
                and (kill_index % 2 or count_blocks() > finished_count)  # noqa: B023
            )
        )
        time.sleep(rng.uniform(0, 0.2))
        process.kill()
        process.communicate(timeout=20)
        wait_until(lambda: not namespace.list_processes(), seconds=10)
    process = namespace.fedgap("flower", long_study, "runs/study", *options)
    assert read_digests(process) == compute_local_digests(long_study, settings)
    assert not namespace.list_processes()
