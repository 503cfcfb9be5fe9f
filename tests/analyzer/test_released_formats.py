"""Run directories written by a released fedgap open completely, and give the same estimates."""

import json
import shutil

import pytest
from llvmlite.binding import get_host_cpu_name
from typer.testing import CliRunner

import fedgap
from fedgap.cli import build_application
from fedgap.protocol.errors import DamageError

# The number of federations with messages, by format version and fixture name.
FEDERATION_COUNTS = {
    1: {"table": 8, "groups": 8, "sweep": 24, "gaussian": 32, "votes": 64},
    2: {"table": 32, "privacy": 8, "low-rank": 4, "sampled": 4, "momentum": 4, "module": 4},
}
WRITER_CPU_NAMES = {1: "znver5", 2: "znver3"}
# Votes, and the mean of two float32 vectors, are the same on every processor.
PORTABLE_FIXTURES = {(1, "gaussian"), (1, "votes")}


@pytest.fixture
def copy_fixture(tmp_path, pytestconfig):
    """copy_fixture(version, name): a copy of that run directory, and its stored results."""

    def copy_fixture(version, name):
        fixtures = pytestconfig.rootpath / f"tests/fixtures/format-{version}"
        stored_results = json.loads((fixtures / f"{name}.json").read_text())
        return shutil.copytree(fixtures / name, tmp_path / name), stored_results

    return copy_fixture


def run_command(*arguments):
    result = CliRunner().invoke(
        build_application(), list(map(str, arguments)), catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def collect_estimates(result, keys, path=""):
    """Return `keys` of every estimate that has a value, by JSON path.

    Triangles "on the sample" are left out, because they estimate nothing about the system.
    """
    if isinstance(result, dict) and result.get("value") is not None:
        return {f"{path}.{key}": result[key] for key in keys}
    if isinstance(result, list):
        result = dict(enumerate(result))
    if not isinstance(result, dict) or result.get("support") == "sample":
        return {}
    return {
        leaf_path: number
        for name, child in result.items()
        for leaf_path, number in collect_estimates(child, keys, f"{path}.{name}").items()
    }


def find_changes(stored_results, results, *keys):
    expected, actual = collect_estimates(stored_results, keys), collect_estimates(results, keys)
    assert len(expected) > 20
    return {
        path: (number, actual.get(path))
        for path, number in expected.items()
        if actual.get(path) != pytest.approx(number, rel=1e-5, abs=1e-7)
    }


def analyze_with_same_values(directory, stored_results):
    """Return the analysis of `directory`, after checking its digests, values and other commands."""
    results = json.loads(run_command("analyze", directory, "--json"))
    digests = [[cell["digest"] for cell in tree["cells"]] for tree in (results, stored_results)]
    assert digests[0] == digests[1]
    assert find_changes(stored_results, results, "value") == {}
    assert "gap" in run_command("analyze", directory).lower()
    assert "in order and within budget" in run_command("verify", directory)
    assert "round" in run_command("show", directory).lower()
    return results


@pytest.mark.parametrize("name", [*FEDERATION_COUNTS[1], "app"])
def test_format_1_opens_with_the_same_estimates(copy_fixture, name):
    directory, stored_results = copy_fixture(1, name)
    results = analyze_with_same_values(directory, stored_results)
    # The correction for skew only widens an interval, but none leaves the range of its quantity.
    for end, direction in (("low", -1), ("high", 1)):
        changes = find_changes(stored_results, results, end).items()
        if name == "groups":  # its clients are drawn, so its curve's intervals are now over clients
            changes = [(path, pair) for path, pair in changes if ".curve." not in path]
        assert {
            path: pair
            for path, pair in changes
            if (pair[1] - pair[0]) * direction < 0 and pair[1] not in (-1, 0, 1)
        } == {}
    if name in ("table", "groups"):
        assert "Log format 1 has no row scores" in str(results["cells"][0]["notes"])


@pytest.mark.parametrize("name", [*FEDERATION_COUNTS[2], "app"])
def test_format_2_opens_with_the_same_estimates_and_intervals(copy_fixture, name):
    directory, stored_results = copy_fixture(2, name)
    results = analyze_with_same_values(directory, stored_results)
    assert find_changes(stored_results, results, "low", "high") == {}


@pytest.mark.parametrize(
    ("version", "name"),
    [(version, name) for version, counts in FEDERATION_COUNTS.items() for name in counts],
)
def test_replay_reproduces_the_downlink(copy_fixture, version, name):
    try:
        verdict = fedgap.verify(copy_fixture(version, name)[0], replay=True)
    except DamageError:
        is_portable = (version, name) in PORTABLE_FIXTURES
        if not is_portable and get_host_cpu_name() != WRITER_CPU_NAMES[version]:
            pytest.skip("this processor rounds differently from the one that wrote the logs")
        raise
    assert f"follow from the uplinks in {FEDERATION_COUNTS[version][name]} federations" in verdict
