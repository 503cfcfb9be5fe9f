"""An existing cluster of two nodes, which cannot see the study's directory."""

import json
import re

import numpy as np
import psutil
import pytest

import fedgap


def write_client_csv(path, seed):
    path.parent.mkdir(exist_ok=True)
    rows = np.random.default_rng(seed).normal(size=(30, 6))
    np.savetxt(path, rows, delimiter=",", header="a,b,c,d,e,y", comments="")


def test_sweep_matches_local_digests_and_copies_only_its_inputs(
    two_nodes,
    create_instrumented_study,
    shared_directory,
    compute_local_digests,
    read_digests,
    wait_until,
):
    study = create_instrumented_study(two_nodes.hidden)
    out = study.with_name("ray")  # which the nodes cannot see either
    elsewhere = two_nodes.hidden / "elsewhere"
    for seed, path in enumerate(("north.csv", "../elsewhere/south.csv", "../elsewhere/east-1.csv")):
        write_client_csv(study.parent / path, seed)
    for private in (study.with_name("notes.txt"), study.with_name("other.py"), elsewhere / "x.csv"):
        private.write_text("# not for the nodes")
    paths = ["north.csv", "../elsewhere/south.csv", f"{elsewhere}/east-*.csv"]
    lines = [line for line in study.read_text().splitlines() if not line.startswith("data")]
    lines += [f"data = {{source = 'file', target = 'y', path = {paths}}}"]
    study.write_text("\n".join([*lines, "sweep = {'uplink.bits_per_parameter' = [4, 8]}"]))
    (shared_directory / "barrier").touch()
    (shared_directory / "die-once").touch()

    assert read_digests(two_nodes.fedgap(study, out)) == compute_local_digests(study)
    assert "intact" in fedgap.verify(out)
    assert not (shared_directory / "die-once").exists()
    reports = [path.read_text().splitlines() for path in shared_directory.glob("node-*")]
    assert len(reports) == 2
    for _, *file_names in reports:
        assert file_names == [
            "east-1.csv",
            "instrumented.py",
            "north.csv",
            "sibling.py",
            "south.csv",
        ]
    wait_until(lambda: not two_nodes.list_run_directories(), seconds=60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "expected_text"),
    [
        ("input-error", 2, "fedgap: client.lr: rejected by the plug-in.\n"),
        ("missing-module", 2, "absent_from_the_nodes"),
        ("crash", 1, "plug-in bug"),
        ("die", 1, "were lost 6 times"),
    ],
)
def test_node_errors_are_reported(
    two_nodes,
    create_instrumented_study,
    shared_directory,
    wait_until,
    tmp_path,
    fault,
    status,
    expected_text,
):
    (shared_directory / fault).touch()
    # One block, since every lost attempt at a block starts a new worker.
    options = "--workers", 1, "--set", "replicates.datasets=4"
    study = create_instrumented_study(two_nodes.hidden)
    process = two_nodes.fedgap(study, tmp_path / "ray", *options)
    _, errors = process.communicate(timeout=600)
    assert process.returncode == status
    assert expected_text in errors
    assert fault == "crash" or "Traceback" not in errors
    wait_until(lambda: not two_nodes.list_run_directories(), seconds=60)


@pytest.mark.slow
def test_diverged_cell_fails_as_on_local(two_nodes, create_instrumented_study, run_study, tmp_path):
    study = create_instrumented_study(two_nodes.hidden)
    with pytest.raises(fedgap.FedgapError, match="diverged"):
        run_study(study, {"client.lr": 1e6})
    process = two_nodes.fedgap(study, tmp_path / "ray", "--set", "client.lr=1e6")
    assert "lower client.lr" in process.communicate(timeout=600)[1]


@pytest.mark.slow
def test_files_larger_than_a_chunk_are_transferred_intact(
    two_nodes, create_instrumented_study, compute_local_digests, read_digests
):
    study = create_instrumented_study(two_nodes.hidden).with_name("large.toml")
    rows = np.random.default_rng(0).normal(size=(4000, 300))
    header = ",".join(f"x{column}" for column in range(300))
    np.savetxt(study.with_name("large.csv"), rows, delimiter=",", header=header, comments="")
    study.write_text(
        "clients = 10\nreplicates = {datasets = 256, block = 128}\nmodel = {kind = 'mean'}\n"
        "data = {source = 'file', path = 'large.csv', partition = 'iid', samples = 5}"
    )
    assert read_digests(two_nodes.fedgap(study, study.with_name("ray"))) == compute_local_digests(
        study
    )
    files = [study.with_name("large.csv"), *study.parent.glob("ray/**/messages/*")]
    assert min(path.stat().st_size for path in files) > 16 << 20


@pytest.mark.slow
def test_nodes_with_another_fedgap_receive_the_source(
    create_cluster,
    create_instrumented_study,
    shared_directory,
    compute_local_digests,
    read_digests,
    tmp_path,
):
    (tmp_path / "old/fedgap").mkdir(parents=True)
    (tmp_path / "old/fedgap/__init__.py").write_text("__version__ = '0.0.1'")
    cluster = create_cluster({"PYTHONPATH": str(tmp_path / "old")})
    study = create_instrumented_study(cluster.hidden)
    assert read_digests(cluster.fedgap(study, tmp_path / "ray")) == compute_local_digests(study)
    package_paths = {path.read_text().splitlines()[0] for path in shared_directory.glob("node-*")}
    assert package_paths
    assert all(path.startswith(str(cluster.scratch)) for path in package_paths)


@pytest.mark.slow
def test_nodes_with_another_numpy_are_rejected(create_cluster, create_instrumented_study, tmp_path):
    (record := tmp_path / "old/numpy-1.9.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: numpy\nVersion: 1.9.0")
    cluster = create_cluster({"PYTHONPATH": str(record.parent)})
    process = cluster.fedgap(create_instrumented_study(cluster.hidden), tmp_path / "ray")
    assert "has numpy 1.9.0" in process.communicate(timeout=600)[1]
    assert process.returncode == 2


@pytest.mark.parametrize(
    ("address", "expected_text"),
    [("127.0.0.1:6379", "no Ray cluster responds"), ("ray://127.0.0.1:10001", "ray job submit")],
)
def test_address_without_a_cluster_is_rejected(
    namespace, create_instrumented_study, tmp_path, address, expected_text
):
    process = namespace.fedgap(
        "ray", create_instrumented_study(), tmp_path / "ray", environment={"RAY_ADDRESS": address}
    )
    assert expected_text in process.communicate(timeout=60)[1]
    assert process.returncode == 2


GPU_RECORDING_MODULE = """
import os, torch
from sibling import SHARED_DIRECTORY

def network(features):
    (SHARED_DIRECTORY / f"gpu-{os.environ.get('CUDA_VISIBLE_DEVICES')}").touch()
    return torch.nn.Linear(features, 1)
"""


@pytest.mark.slow
def test_cuda_task_is_assigned_a_gpu(
    two_nodes, create_instrumented_study, shared_directory, tmp_path
):
    import torch

    study = create_instrumented_study(two_nodes.hidden)
    study.with_name("recording.py").write_text(GPU_RECORDING_MODULE)
    options = "--device", "cuda", "--set", "model.kind=recording:network"
    errors = two_nodes.fedgap(study, tmp_path / "ray", *options).communicate(timeout=600)[1]
    assert (shared_directory / "gpu-0").exists(), errors
    assert ("cannot use cuda here" in errors) != torch.cuda.is_available()


@pytest.mark.slow
def test_empty_cluster_sees_demand_and_new_nodes_write_to_staging(
    create_cluster,
    create_instrumented_study,
    shared_directory,
    compute_local_digests,
    read_digests,
    wait_until,
    tmp_path,
):
    cluster, out = create_cluster(empty=True), tmp_path / "ray"
    study = create_instrumented_study(cluster.hidden)
    (shared_directory / "hold").touch()
    process = cluster.fedgap(study, out, "--set", "replicates.datasets=400")
    wait_until(lambda: cluster.send_command("demand") == 100, seconds=120)
    for _ in range(3):
        cluster.send_command("add")
    wait_until(lambda: len(list(shared_directory.glob("node-*"))) == 3)
    assert len(list(out.glob(".staging-*/*/messages.draft"))) == 3
    (shared_directory / "hold").unlink()
    assert read_digests(process) == compute_local_digests(study, {"replicates.datasets": 400})


TABLE = """
import numpy as np

def rows():
    return np.random.default_rng(0).normal(size=(90, 5)), np.linspace(0, 1, 90)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "file_name"),
    [
        ("source = 'file', target = 'y', path = 'north.csv', partition = 'iid'", "north.csv"),
        ("source = 'dataset', train = 'table:rows'", "features.npy"),
    ],
)
def test_killed_run_leaves_no_data_on_nodes(
    two_nodes, create_instrumented_study, shared_directory, wait_until, tmp_path, data, file_name
):
    study = create_instrumented_study(two_nodes.hidden)
    write_client_csv(study.with_name("north.csv"), 0)
    study.with_name("table.py").write_text(TABLE)
    study.write_text(re.sub(r"data = .*", f"data = {{{data}}}", study.read_text()))
    (shared_directory / "hold").touch()
    process = two_nodes.fedgap(study, tmp_path / "ray", environment={"TMPDIR": str(tmp_path)})
    wait_until(
        lambda: len(list(shared_directory.glob("node-*"))) == 2 or process.poll() is not None
    )
    assert len(list(two_nodes.scratch.rglob(file_name))) == 2
    descendants = psutil.Process(process.pid).children(recursive=True)
    for victim in (process, *descendants):
        victim.kill()
    process.communicate()
    wait_until(lambda: not two_nodes.list_run_directories(), seconds=60)


@pytest.mark.slow
def test_frozen_worker_is_replaced_and_slow_worker_is_not(
    two_nodes,
    create_instrumented_study,
    shared_directory,
    compute_local_digests,
    wait_until,
    tmp_path,
):
    study = create_instrumented_study(two_nodes.hidden)
    (shared_directory / "hold").touch()
    process = two_nodes.fedgap(study, tmp_path / "ray", "--workers", 1, "--patience", 2)
    (first,) = wait_until(lambda: list(shared_directory.glob("worker-*")))
    frozen = psutil.Process(int(first.name.partition("-")[2]))
    frozen.suspend()
    (shared_directory / "busy").touch()
    (shared_directory / "hold").unlink()
    output, errors = process.communicate(timeout=600)
    assert [cell["digest"] for cell in json.loads(output)["cells"]] == compute_local_digests(study)
    assert re.findall(r"process (\d+)\)[^.]* silent", errors) == [str(frozen.pid)]
    assert not (shared_directory / "busy").exists()
