"""The worked example of docs/extending.md, as a user would save and run it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import fedgap


@pytest.fixture
def example_files(tmp_path, read_code_blocks):
    """The study file, with mine.py in its directory, and the script that passes objects."""
    *parts, script = read_code_blocks("docs/extending.md", "python")
    (tmp_path / "mine.py").write_text("\n\n".join(parts))
    (tmp_path / "mine.toml").write_text(*read_code_blocks("docs/extending.md", "toml"))
    return tmp_path / "mine.toml", script


@pytest.mark.slow
def test_documented_example_matches_closed_forms_on_flower_and_as_objects(
    example_files, read_code_blocks, run_command, tmp_path, compute_z_score
):
    for line in read_code_blocks("docs/extending.md", "sh")[0].splitlines():
        process = run_command(*line.split()[1:])
        assert process.returncode == 0, process.stderr
    (cell,) = json.loads(run_command("analyze", "runs/mine", "--json").stdout)["cells"]
    shrinkage, dimension, variance, spread = 0.5, 2, 2, 0.5
    assert (
        compute_z_score(
            cell["mean"]["out_of_sample_gap"], 2 * shrinkage * dimension * variance / 40
        )
        < 4
    )
    assert (
        compute_z_score(
            cell["mean"]["participation_gap"], 2 * shrinkage * dimension * spread**2 / 4
        )
        < 4
    )
    assert cell["clients"][0]["data_dependent"]["mutual_information"]["low"] > 0
    assert "--study" in run_command("verify", "runs/mine", "--replay").stderr

    (tmp_path / "script.py").write_text(example_files[1])
    for _ in range(2):  # the second resumes
        printed = subprocess.run(
            [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
        )
        assert cell["digest"] in printed.stdout, printed.stderr


def test_changed_plug_in_or_helper_prevents_resuming(example_files, run_study, tmp_path):
    study, module, helper = example_files[0], tmp_path / "mine.py", tmp_path / "my_helper.py"
    helper.write_text("SCALE = 1")
    module.write_text(
        "import my_helper\n"
        + module.read_text().replace("size=(size, 2))", "size=(size, 2)) * my_helper.SCALE")
    )
    before = run_study(study, out=tmp_path / "out")
    helper.write_text("SCALE = 10")
    with pytest.raises(fedgap.InputError, match=r"plug-in my_helper\.py has changed"):
        run_study(study, out=tmp_path / "out")
    assert (
        run_study(study)["cells"][0]["mean"]["train_risk"]["low"]
        > 50 * before["cells"][0]["mean"]["train_risk"]["value"]
    )


def test_plug_in_options_are_validated_and_sweepable(example_files, analyze_study):
    with pytest.raises(
        fedgap.InputError, match=r"server\.lenght: unknown key\. Did you mean 'length'"
    ):
        analyze_study(example_files[0], {"server.lenght": 1})
    short, long = analyze_study(
        example_files[0], {"client.blur": 0, "sweep": {"server.length": [1e-3, 100]}}
    )["cells"]
    assert short["mean"]["gap"]["high"] < long["mean"]["gap"]["low"] / 50


@pytest.mark.parametrize("runtime", ["local", "flower"])
def test_module_and_loss_objects_reach_workers(run_study, make_small_study, runtime):
    def build_network(features, outputs):
        return torch.nn.Linear(features, outputs)

    study = make_small_study(
        {
            "model": {
                "kind": build_network,
                "loss": lambda outputs, targets: (outputs.ravel() - targets.ravel()).abs(),
            }
        }
    )
    local_cell = run_study(study)["cells"][0]
    assert (
        run_study(study, runtime=runtime, workers=2)["cells"][0]["digest"] == local_cell["digest"]
    )
    assert (
        local_cell["curve"][-1]["mean"]["train_risk"]["value"]
        < local_cell["curve"][0]["mean"]["train_risk"]["value"]
    )


@pytest.mark.parametrize(
    ("make_points", "message"),
    [
        (lambda size: np.ones((size + 1, 2)), "must return 2 points"),
        (lambda size: np.full((size, 2), np.nan), "NaN or Inf"),
        (lambda size: np.ones((size, size)), "must have 2 features"),
    ],
)
def test_invalid_source_output_is_rejected(analyze_study, make_small_study, make_points, message):
    class Broken:
        def sample(self, generator, client, size):
            return make_points(size)

    with pytest.raises(fedgap.InputError, match=message):
        analyze_study(make_small_study({"data": {"source": Broken}, "model.kind": "mean"}))
