"""The files under deploy/, read as Ray reads them. Only the Slurm script is run."""

import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import yaml

from fedgap.experiments.runtimes.ray import create_private_environment

ROOT = Path(__file__).parents[4]
LAUNCHER_FILE = ROOT / "deploy/ray-cluster.yaml"


def test_launcher_file_matches_ray_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load(LAUNCHER_FILE.read_text()))
    validate_config(config)
    with pytest.raises(jsonschema.ValidationError):
        validate_config(config | {"setup_command": []})


def test_nodes_start_with_token_and_without_usage_stats():
    config = yaml.safe_load(LAUNCHER_FILE.read_text())
    for role in ("head", "worker"):
        start = config[f"{role}_start_ray_commands"][-1]
        assert "RAY_AUTH_MODE=token ray start" in start
        assert "--disable-usage-stats" in start


def test_launcher_provides_ssh_key_and_setup_files():
    config = yaml.safe_load(LAUNCHER_FILE.read_text())
    assert config["auth"]["ssh_private_key"]  # `ray up` copies it only if it is set
    paths = re.findall(r"~/fedgap/(?:dist|\S+\.(?:py|txt))", " ".join(config["setup_commands"]))
    sources = {config["file_mounts"][name] for name in paths} - {"./dist"}
    assert len(sources) == 2
    assert all((ROOT / name).is_file() for name in sources)


def test_kuberay_cluster_scales_from_zero_cpus():
    from ray.autoscaler._private.kuberay import autoscaling_config

    job = yaml.safe_load((ROOT / "deploy/kuberay-job.yaml").read_text())
    spec = job["spec"]["rayClusterSpec"]
    cluster = {"metadata": job["metadata"] | {"namespace": "default"}, "spec": spec}
    config = autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)
    assert [
        (node_type["resources"].get("CPU", 0), node_type["min_workers"], node_type["max_workers"])
        for node_type in config["available_node_types"].values()
    ] == [(0, 0, 0), (8, 0, 16)]
    assert f"ray=={spec['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_kuberay_token_is_not_overridden():
    job = yaml.safe_load((ROOT / "deploy/kuberay-job.yaml").read_text())
    spec = job["spec"]["rayClusterSpec"]
    assert spec["authOptions"] == {"mode": "token"}
    groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
    for pod in [job["spec"]["submitterPodTemplate"], *(group["template"] for group in groups)]:
        (container,) = pod["spec"]["containers"]
        assert not [
            variable for variable in container["env"] if variable["name"].startswith("RAY_AUTH")
        ]


# A stub of Slurm's srun. In loopback-only mode, Ray's command line cannot start a second node, so
# that node's command is only recorded.
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do [[ $1 == --nodelist=* ]] && node=${1#*=}; shift; done
[ "$node" = 127.0.0.1 ] && exec "$@"
echo "$RAY_AUTH_MODE $*" > "$node"
"""


@pytest.mark.slow
def test_slurm_script_runs_a_study_and_stops_its_cluster(
    namespace, create_instrumented_study, compute_local_digests, read_digests, wait_until, tmp_path
):
    for name, text in (("srun", SRUN), ("scontrol", "#!/bin/sh\necho $3 | tr , '\\n'")):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    namespace.environment = create_private_environment(namespace.home) | {
        "SLURM_JOB_ID": "10123",
        "SLURM_JOB_NODELIST": "127.0.0.1,second",
        "SLURM_CPUS_PER_TASK": "1",
        "SLURM_MEM_PER_CPU": "2048",
        "SLURM_TMPDIR": str(namespace.home),
    }
    command = "sh", "-c", 'PATH=$PWD:$PATH exec "$@"', "sh", ROOT / "deploy/slurm.sh"
    study = create_instrumented_study()
    assert read_digests(
        namespace.start(*command, study, "--out", "ray", "--json")
    ) == compute_local_digests(study)
    wait_until(lambda: not namespace.list_processes(), seconds=60)
    mode, *second = shlex.split((tmp_path / "second").read_text())
    assert mode == "token"
    assert "--address=127.0.0.1:20123" in second
    assert f"--memory={2 << 30}" in second
    namespace.run(*second, "--help")  # This fails on an unknown option.
