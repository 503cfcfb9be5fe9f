import itertools
import shlex
import tomllib

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedgap
from fedgap import InputError
from fedgap.experiments.init import init
from fedgap.experiments.init.tuning import estimate_max_eigenvalue
from fedgap.protocol.tables.formats import format_toml

QUICK = {"replicates.datasets": 16, "uplink.codec": "fast", "downlink.codec": "fast"}
QUICK |= {"references": []}


@pytest.fixture
def visits():
    """Six hospitals, each with 20 patients of two visits. The third uses another unit of dose."""
    generator = np.random.default_rng(0)
    hospital = np.repeat(range(6), 40)
    dose = generator.normal(size=240) * np.where(hospital == 2, 10, 1)
    outcome = dose / 5 + generator.normal(size=240)
    return {
        "row": np.arange(240),
        "Hospital": hospital,
        "PatientID": np.arange(240) // 2,
        "note": [f"seen by {n}" for n in generator.permutation(240)],
        "admitted": (np.datetime64("2024-01-01") + generator.integers(0, 300, 240)).astype(str),
        "study_day": np.tile(np.sort(generator.uniform(0, 90, 40)), 6),
        "beds": hospital**2,
        "reaction_time": generator.normal(size=240),
        "dose": dose,
        "double": 2 * dose,
        "chol": np.where(generator.random(240) < 0.1, 0, generator.normal(240, 30, 240)),
        "ward": generator.choice(["a", "b", "c"], 240),
        "outcome": outcome,
        "bill": np.exp(outcome),
    }


def read_study(path):
    return tomllib.loads(path.read_text(encoding="utf-8"))


def test_study_and_summary_list_excluded_columns_with_reasons(visits, save_table, capsys):
    path = init(save_table(visits))
    data, printed = read_study(path)["data"], capsys.readouterr().out
    roles = [data[key] for key in ("client_column", "group_column", "target")]
    assert roles == ["Hospital", "PatientID", "outcome"]
    assert data["features"] == [
        "study_day",
        "beds",
        "reaction_time",
        "dose",
        "double",
        "chol",
        "ward",
    ]
    assert data["missing"] == {"chol": [0]}
    for name, reason in {
        "row": "it labels the rows",
        "PatientID": "an identifier",
        "note": "text with few repeats",
        "admitted": "a date",
        "bill": "nearly a copy of the target",
    }.items():
        assert f"Left out: {name} ({reason}" in printed
        assert f'# Left out: "{name}" ({reason}' in path.read_text(encoding="utf-8")


@pytest.mark.slow
def test_learning_rate_is_stable_for_highest_curvature_client(visits, save_table, analyze_study):
    path = init(save_table(visits), model="linear")
    assert analyze_study(path, QUICK)["cells"][0]["mean"]["train_risk"]["high"] < np.var(
        visits["outcome"]
    )
    with pytest.raises(fedgap.FedgapError, match="diverged"):
        analyze_study(path, QUICK | {"client.lr": 0.2, "client.steps": 20}).raise_for_status()


@given(st.integers(0, 10**6), st.integers(1, 7))
def test_eigenvalue_estimate_bounds_every_subset(seed, count):
    features = np.random.default_rng(seed).standard_t(2, (8, 3)).astype(np.float32)
    points = np.column_stack([features, np.ones(8)])
    subsets = itertools.combinations(points, count)
    max_eigenvalue = max(np.linalg.norm(rows, 2) ** 2 / count for rows in subsets)
    # with few rows drawn, it is an estimate
    lower_bound = max_eigenvalue if count >= 4 else max_eigenvalue / 2
    assert (
        lower_bound * (1 - 1e-6) <= estimate_max_eigenvalue(features, count) <= 3 * max_eigenvalue
    )


def test_eigenvalue_estimate_covers_outlier_and_correlated_bulk():
    generator = np.random.default_rng(0)
    features = generator.normal(size=(5000, 50)).astype(np.float32)
    features[0, 0] = 100
    assert 100**2 / 100 <= estimate_max_eigenvalue(features, 100) < 110
    features[:] *= 2  # the longest rows are isotropic, and the others are collinear
    features[500:] = 1
    assert 50 <= estimate_max_eigenvalue(features[1:], 100) < 100


def test_files_that_code_the_target_differently_get_a_threshold(save_table):
    generator = np.random.default_rng(0)
    files = [
        save_table({"x": generator.normal(size=80), "grade": np.arange(80) % levels}, f"{name}.csv")
        for name, levels in (("north", 2), ("south", 4))
    ]
    study = read_study(init(files))
    assert (study["data"]["threshold"], study["model"]["kind"]) == (0, "logistic")


def test_tables_without_clients_or_target_and_with_tiny_clients(save_table, analyze_study):
    x = np.random.default_rng(0).normal(size=100)
    partitioned = read_study(
        init(save_table({"x": x, "label": np.where(np.arange(100) % 3, "well", "ill")}))
    )
    assert (
        partitioned["data"]["partition"],
        partitioned["clients"],
        partitioned["data"]["positive"],
    ) == ("iid", 5, "ill")
    path = init(save_table({"site": ["a"] * 50 + ["b"] * 49 + ["c"], "x": x}))
    assert read_study(path)["model"]["kind"] == "mean"
    assert [client["name"] for client in analyze_study(path, QUICK)["cells"][0]["clients"]] == [
        "a",
        "b",
    ]


def test_no_file_is_overwritten_or_written_on_error(visits, save_table, tmp_path):
    name = save_table(visits)
    (tmp_path / "table.toml").write_text("mine")
    assert init(name).name == "table-2.toml"
    with pytest.raises(InputError, match="exists already"):
        init(name, "table.toml")
    with pytest.raises(InputError, match="has 6 clients, not 7"):
        init(name, clients=7)
    assert (tmp_path / "table.toml").read_text() == "mine"
    assert len(list(tmp_path.glob("*.toml"))) == 2


@given(st.dictionaries(st.text(), st.lists(st.text() | st.integers(-9, 9) | st.booleans())))
def test_toml_formatting_round_trips_any_text(value):
    assert tomllib.loads(f"key = {format_toml(value)}") == {"key": value}


def test_numpy_values_are_written_as_plain_ones():
    value = {"features": np.array(["a", "b"]), "min_rows": np.int64(5)}
    assert tomllib.loads(f"key = {format_toml(value)}")["key"] == {
        "features": ["a", "b"],
        "min_rows": 5,
    }


@pytest.mark.slow
def test_printed_command_runs_with_special_characters(visits, save_table, run_command):
    special_name = 'a"b\\ # ]\x1b[31m'
    visits |= {
        special_name: visits.pop("dose"),
        "Hospital": [f"{special_name}{k}" for k in visits["Hospital"]],
    }
    process = run_command(
        "init",
        "--clients",
        "4",
        "--set",
        "data.text=ward",
        "--",
        save_table(visits, "-it's $x [1].csv"),
    )
    assert process.returncode == 0, process.stderr
    assert "\x1b" not in process.stdout
    next_command = shlex.split(process.stdout.splitlines()[-1])
    assert next_command == ["Next:", "fedgap", "run", "./-it's $x [1].toml"]
    quick = [f"--set={key}={value}" for key, value in QUICK.items()]
    process = run_command(*next_command[2:], "--runtime", "local", *quick)
    assert "For a new client" in process.stdout, process.stderr


def test_a_wide_table_gets_a_short_summary(save_table, capsys):
    pixels = np.random.default_rng(0).integers(0, 256, (120, 300))
    pixels[:, :40] = 0
    path = init(
        save_table({f"pixel{n}": pixels[:, n] for n in range(300)} | {"y": np.arange(120) % 3})
    )
    printed = capsys.readouterr().out
    assert len(read_study(path)["data"]["features"]) == 260
    assert printed.count("pixel") < 25
    assert "and 255 more" in printed


def test_no_usable_feature_error_lists_exclusions(save_table):
    y = np.random.default_rng(0).normal(size=60)
    name = save_table({"site": ["a", "b"] * 30, "id": np.arange(60), "one": np.ones(60), "y": y})
    with pytest.raises(InputError, match=r"one: too few different values\. id: an identifier"):
        init(name, target="y")
    assert read_study(init(name, target="y", features=["id"]))["data"]["features"] == ["id"]


@pytest.mark.slow
def test_data_frame_study_reports_baselines_and_new_clients(save_table, tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 240))
    frame = pa.table({"site": np.arange(240) % 12, "x": x, "y": x + noise}).to_pandas()
    path = init(frame, target="y")
    assert [file.name for file in tmp_path.iterdir()] == ["study.toml"]
    analysis = fedgap.run(path, runtime="local", settings={"replicates.datasets": 32}, quiet=True)
    cell = analysis["cells"][0]
    assert cell["mean"]["versus"].keys() == {"none", "pooled", "float32"}
    assert cell["new_clients"]["count"] == 12
    assert cell["mean"]["test_risk"]["low"] < 1 < cell["mean"]["test_risk"]["high"]
    assert "by joining" in analysis._repr_html_()


def test_rows_without_client_and_duplicate_only_clients_are_excluded(save_table):
    w, x, y = np.random.default_rng(0).normal(size=(3, 81)).repeat([1] * 70 + [3] * 11, axis=1)
    site = ["NA"] * 10 + [*"abc"] * 20 + [f"s{n // 3}" for n in range(33)]
    name = [f"at {site_name}" for site_name in site]
    path = init(save_table({"site": site, "name": name, "w": w, "x": x, "y": y}))
    assert read_study(path)["data"]["features"] == ["w", "x"]
    assert "no client (10)" in path.read_text(encoding="utf-8")
    assert "60 rows and 3 clients" in path.read_text(encoding="utf-8")
