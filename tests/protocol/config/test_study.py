import pytest

from fedgap import InputError, Study
from fedgap.experiments import examples
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.config.settings import parse_settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"roundz": 3}, "roundz: unknown key. Did you mean 'rounds'"),
        ({"replicates.dataset": 3}, "replicates.dataset: unknown key. Did you mean 'datasets'"),
        ({"data.sigmaa": 3}, "data.sigmaa: unknown key. Did you mean 'sigma'"),
        ({"data.sample": 3}, "Did you mean 'samples'"),
        ({"client.stpes": 3}, "client.stpes: unknown key. Did you mean 'steps'"),
        ({"uplink.bits_per_param": 3}, "Did you mean 'bits_per_parameter'"),
        ({"analysis.lamda": 3}, "Did you mean 'lambda'"),
        ({"server.algorithm": "fedavrg"}, "server.algorithm: .* Did you mean 'fedavg'"),
        ({"server.algorithm": "absent:Thing"}, "server.algorithm: cannot load 'absent:Thing'"),
        ({"server.algorithm": "pathlib:Path"}, "has no method step"),
        ({"server.algorithm": "plurality"}, "does not go with model.kind"),
        ({"rounds": 0}, "rounds: should be greater than or equal to 1"),
        ({"client.lr": "fast"}, "client.lr: should be a valid number"),
        ({"client.lr": float("nan")}, "client.lr: should be a finite number"),
        ({"client.steps": 2, "client.epochs": 2}, "steps or epochs, not both"),
        ({"data.samples": [5, 5]}, "data.samples: 2 numbers for 3 clients"),
        ({"data.samples": [5, 0, 5]}, "data.samples: should be greater than or equal to 1"),
        ({"uplink.bits": [90, 90]}, "uplink.bits: 2 numbers for 3 clients"),
        ({"uplink.codec": "float32"}, "uplink: .*least that works is 672 bits"),
        ({"uplink": {"codec": "fast"}}, "fast needs a budget"),
        ({"analysis.alpha": 0}, "analysis.alpha: .*not 0"),
        ({"checkpoints": [4]}, "round 4 comes after the last"),
        ({"data.dimension": 10**8}, "past the limit of 6 GB"),
        ({"sweep": {"client.rl": [1, 2]}}, "client.rl: unknown key"),
        ({"sweep": {"rounds, seed": [[1, 2, 3]]}}, "has 2 keys"),
        ({"sweep": {"rounds": [1, 2]}, "rounds": 5}, "rounds is swept"),
        ({"data": {"source": "digits", "samples": 599}}, "nothing to test on. Use at most 598"),
    ],
)
def test_invalid_study_error_names_the_key(make_small_study, settings, message):
    with pytest.raises(InputError, match=message):
        make_plan(make_small_study(), settings)


def test_command_error_is_one_line_and_creates_no_directory(run_command, tmp_path):
    process = run_command("run", "digits", "--set", "client.learning_rate=1")
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr.startswith("fedgap: client.learning_rate: unknown key.")
    assert process.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "encode_variant",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: (
            text.replace("[model]", "[Model]").replace('kind = "mlp"', 'KIND = " MLP"').encode()
        ),
        lambda text: text.replace("bits_per_parameter", '"Bits per-parameter"').encode(),
    ],
)
def test_encoding_and_key_spelling_variants_give_the_same_study(tmp_path, encode_variant):
    (tmp_path / "digits.toml").write_bytes(encode_variant(examples.get_path("digits").read_text()))
    assert make_plan(tmp_path / "digits.toml").manifest == make_plan("digits").manifest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed = 0".encode("utf-16"), "Save it as UTF-8"),
        (b"\nlr = 0,5", "line 2"),
        ("lr =\xa05".encode(), r"That line is 'lr =\\xa05'"),
    ],
)
def test_an_unreadable_study_file_is_named(tmp_path, content, message):
    (tmp_path / "s.toml").write_bytes(content)
    with pytest.raises(InputError, match=f"s.toml: .*{message}"):
        make_plan(tmp_path / "s.toml")


def test_study_object_equals_its_tables(make_small_study):
    assert make_plan(Study(**make_small_study())).manifest == make_plan(make_small_study()).manifest


def test_settings_parse_as_toml_or_text_and_replace_exclusive_keys(make_small_study):
    settings = parse_settings(
        ["uplink.bits=[90, 91, 92]", "server.algorithm=median", "client.epochs=2"]
    )
    (cell,) = make_plan(make_small_study(), settings).manifest.cells
    assert cell.preamble.uplink.budgets == (90, 91, 92)
    assert (cell.preamble.server, cell.study.client.options) == (
        "median",
        {"lr": 0.05, "epochs": 2},
    )


@pytest.mark.parametrize("name", examples.list_names())
def test_every_example_is_listed_and_resolves(name):
    assert examples.read_summary(name).endswith(".")
    if name not in ("fashion-mnist", "lora"):  # these need files, and have tests of their own
        assert make_plan(name).manifest.cells
