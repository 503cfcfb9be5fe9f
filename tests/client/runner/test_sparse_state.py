"""Cross-device federations, in which a small fraction of the clients participates."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from rich.console import Console

import fedgap
from fedgap.analyzer.io.logs import RunLog
from fedgap.analyzer.io.verification import verify_run
from fedgap.commands.show import show
from fedgap.experiments.artifacts.replay import replay_run
from fedgap.experiments.execution.run import run_plan
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.errors import InputError
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.schedule import Schedule

CROSS_DEVICE = {
    "clients": 24,
    "rounds": 6,
    "data.samples": 8,
    "server.participation": 0.25,
    "replicates": {"datasets": 4, "runs": 2},
}
SYSTEMS = {
    "plain": {},
    "feedback": {"uplink.error_feedback": True, "server.dropout": 0.3},
    "scaffold": {"client.algorithm": "scaffold", "model.private": "*.bias"},
    "ditto": {"client.algorithm": "ditto", "server.algorithm": "median"},
    "budgets": {"downlink": {"bits": [80, 90] * 12, "codec": "fast"}},
    "table": {"data.pool": 16, "client.batch_size": 3},
    "private": {
        "privacy": {"clip": 1, "noise_multiplier": 0.3, "secret_sampling": True, "noise_seed": 0}
    },
}


@pytest.fixture
def run_and_verify(tmp_path_factory):
    """run_and_verify(study): the log of its first cell, once `verify --replay` has passed."""

    def run_and_verify(study):
        run_directory = tmp_path_factory.mktemp("run")
        run_plan(make_plan(study), run_directory, "local", 1, Console(quiet=True))
        run = RunLog.open(run_directory)
        verify_run(run)
        assert replay_run(run) == sum(item.federation_count for item in run.cells)
        return run.cells[0]

    return run_and_verify


def read_final_models(log):
    return log.read_models(next(iter(log.blocks)))["model"]


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_sparse_store_matches_the_dense_store(name, make_small_study, run_and_verify):
    """Scoring all clients selects the dense store, and scoring a sample the sparse store."""
    study = CROSS_DEVICE | SYSTEMS[name]
    full, sampled = (
        run_and_verify(make_small_study(study)),
        run_and_verify(make_small_study(study | {"log.clients": 5})),
    )
    scored = [*sampled.full_config.preamble.scored]
    assert sampled.full_config.preamble.uses_sparse_client_state
    assert not full.full_config.preamble.uses_sparse_client_state
    assert np.array_equal(read_final_models(sampled), read_final_models(full)[scored])
    assert np.array_equal(sampled.reports["transcript"], full.reports["transcript"][scored])
    assert np.array_equal(sampled.ledger.bits[..., :-1], full.ledger.bits[..., scored])
    assert sampled.ledger.bits.sum() == full.ledger.bits.sum()
    for risk_key, groups in sampled.risks.items():
        assert np.array_equal(groups[0].risks, full.risks[risk_key][0].risks[scored])
    for risk_key, scores in sampled.row_scores.items():
        for index, client in enumerate(scored):
            assert np.array_equal(scores[index].loss, full.row_scores[risk_key][client].loss)


def test_a_lossless_unicast_matches_a_broadcast_and_charges_only_recipients(
    make_small_study, run_and_verify
):
    study = CROSS_DEVICE | {"uplink": {}, "downlink": {}, "server.dropout": 0.2}
    broadcast, unicast = (
        run_and_verify(make_small_study(study)),
        run_and_verify(make_small_study(study | {"downlink.to": "participants"})),
    )
    np.testing.assert_allclose(read_final_models(unicast), read_final_models(broadcast), atol=1e-5)
    (block,), preamble = unicast.blocks, unicast.full_config.preamble
    for round_number in range(1, 6):
        sampled_clients = (
            Schedule(preamble, block).get_sampled_clients(round_number + 1)
            // block.federation_count
        )
        assert np.array_equal(
            unicast.ledger.messages[1, round_number - 1], np.bincount(sampled_clients, minlength=24)
        )
    assert (unicast.ledger.messages[1, -1] == block.federation_count).all()  # the final model


def test_a_checkpoint_matches_a_shorter_run_and_keeps_the_digest(make_small_study, run_and_verify):
    study = CROSS_DEVICE | {"downlink.to": "participants", "rounds": 7}
    plain, checkpointed = (
        run_and_verify(make_small_study(study)),
        run_and_verify(make_small_study(study | {"checkpoints": [4]})),
    )
    assert plain.digest == checkpointed.digest
    risk_key = (4, "train", "loss")
    shorter = run_and_verify(make_small_study(study | {"rounds": 4}))
    assert np.array_equal(checkpointed.risks[risk_key][0].risks, shorter.risks[risk_key][0].risks)


@pytest.mark.parametrize(("participation", "bits"), [(0.1, 2), (0.25, 0.5), (0.9, 0.25)])
def test_training_converges_with_a_low_rate_unicast(
    participation, bits, make_small_study, analyze_study
):
    study = CROSS_DEVICE | {"clients": 40, "rounds": 60, "data.dimension": 127, "data.samples": 200}
    study |= {
        "server.participation": participation,
        "client": {"steps": 5, "lr": 0.1},
        "uplink": {},
    }
    study |= {"downlink": {"to": "participants", "bits_per_parameter": bits, "codec": "fast"}}
    study |= {"replicates": {"datasets": 2}}
    mean = analyze_study(make_small_study(study))["cells"][0]["mean"]
    assert mean["excess_risk_participating"]["value"] < 0.2  # it starts at 1.3


@pytest.mark.parametrize("server", ["fedavg", "fedavgm"])
def test_an_unsampled_client_has_the_distortion_of_one_message(
    server, make_small_study, analyze_study
):
    """The initial squared distance to the optimum is 4/3. One message leaves a fraction q of it."""
    study = CROSS_DEVICE | {
        "clients": 20000,
        "rounds": 60,
        "data.dimension": 127,
        "data.samples": 100,
    }
    study |= {"server": {"algorithm": server, "participation": 0.001}, "uplink": {}}
    study |= {"client": {"steps": 2, "lr": 0.1}, "replicates": {"datasets": 4}, "log.clients": 20}
    study |= {"downlink": {"to": "participants", "bits_per_parameter": 0.5, "codec": "fast"}}
    (cell,) = analyze_study(make_small_study(study))["cells"]
    link = cell["ledger"]["downlink"]
    (budget,) = link["by_budget"]
    excess = cell["mean"]["excess_risk_participating"]["value"]
    assert excess == pytest.approx(4 / 3 * budget["distortion"]["value"], rel=0.15)
    assert budget["mean_bits"] == pytest.approx(64 * 60 * 20 / 20000, rel=0.02)
    assert any("train in no round: about 94.2%" in note for note in cell["notes"])


def test_dropout_meets_its_closed_form_and_the_ledger_counts_it(analyze_study, compute_z_score):
    """With lr = 0.5 the model is the mean of the participants' means, or 0 if there are none."""
    study = {
        "clients": 2,
        "rounds": 1,
        "replicates": {"datasets": 4096},
        "data": {"source": "gaussian", "dimension": 4, "samples": 2},
        "model": {"kind": "mean"},
        "client": {"lr": 0.5, "steps": 1},
        "server": {"dropout": 0.5},
    }
    (cell,) = analyze_study(study)["cells"]
    assert compute_z_score(cell["mean"]["excess_risk_participating"], 4 / 2 * (1 / 2 + 1 / 8)) < 4
    sampled_count, participant_count = cell["dropout"]["called"], cell["dropout"]["answered"]
    assert sampled_count == 2 * 4096
    assert abs(participant_count - sampled_count / 2) < 4 * np.sqrt(sampled_count / 4)
    assert cell["ledger"]["uplink"]["bits"] == participant_count / 4096 * 4 * 32


@pytest.mark.parametrize("server", ["fedavg", "median", "krum", "trimmed-mean", "fedadam"])
def test_rounds_without_participants_are_verified(server, make_small_study, run_and_verify):
    study = {"server": {"dropout": 0.9, "algorithm": server}, "replicates": {"datasets": 2}}
    sent = run_and_verify(make_small_study(study | {"rounds": 12})).ledger.messages[0].sum(axis=1)
    assert (sent == 0).any()
    assert sent.any()


@pytest.mark.parametrize("secret", [False, True])
def test_clients_are_sampled_uniformly(secret, make_small_study):
    privacy = {"clip": 1, "noise_multiplier": 1, "secret_sampling": secret}
    study = {"clients": 2000, "data.samples": 4, "server.participation": 0.1, "privacy": privacy}
    (cell,) = make_plan(make_small_study(study)).manifest.cells
    schedule = Schedule(cell.preamble, Block(0, 400, 1))
    clients, federations = schedule.get_addresses(replicas := schedule.get_sampled_clients(1))
    assert (np.diff(replicas) > 0).all()
    squares = ((np.bincount(clients, minlength=2000) - 40) ** 2).sum() / (400 * 0.1 * 0.9)
    assert abs(squares - 2000) < 4 * np.sqrt(2 * 2000)
    assert np.bincount(federations).var() == pytest.approx(180 * secret, rel=4 * np.sqrt(2 / 400))


class HeterogeneousSource:
    """Client k's points have the variance k mod 50."""

    def sample(self, generator, client, size):
        return generator.normal(size=(size, 1)) * np.sqrt(client % 50)


@pytest.mark.parametrize("scored", [100, 300])
def test_the_interval_includes_the_sampling_error_of_heterogeneous_clients(
    scored, analyze_study, compute_z_score
):
    study = {"clients": 400, "rounds": 1, "replicates": {"datasets": 8}, "log": {"clients": scored}}
    study |= {"data": {"source": HeterogeneousSource, "samples": 400}, "model": {"kind": "mean"}}
    mean = analyze_study(study)["cells"][0]["mean"]["test_risk"]
    assert compute_z_score(mean, 24.5) < 4
    error = np.std(range(50)) * np.sqrt(1 / scored - 1 / 400)
    assert (mean["high"] - mean["low"]) / 4 == pytest.approx(error, rel=0.2)


def test_the_interval_includes_the_sampling_error_of_a_partitioned_test_set(
    analyze_study, compute_z_score
):
    """Each client has one label, and the rows of a label are all as hard."""
    labels = np.arange(4000) % 4
    noise = np.random.default_rng(0).normal(0, 0.01, (2, 4000, 4))
    train, test = ((np.eye(4)[labels] * labels[:, None] * 2 + item, labels) for item in noise)
    data = {"source": "dataset", "train": train, "test": test, "samples": "all"}
    study = {"clients": 200, "rounds": 1, "replicates": {"datasets": 1}}
    study |= {"data": data | {"partition": "shards", "shards": 1}, "model": {"kind": "logistic"}}
    full, sampled = (analyze_study(study, {"log.clients": item})["cells"][0] for item in (200, 50))
    for key in ("train_risk", "test_risk"):
        mean, risks = sampled["mean"][key], [item[key]["value"] for item in full["clients"]]
        assert compute_z_score(mean, full["mean"][key]["value"]) < 4
        error = np.std(risks) * np.sqrt(1 / 50 - 1 / 200)
        assert (mean["high"] - mean["low"]) / 4 == pytest.approx(error, rel=0.25)
    assert not any("whole test set" in note for note in sampled["notes"])


def test_scored_clients_estimate_the_population_mean_and_keep_their_names(
    analyze_study, tmp_path, compute_z_score
):
    generator, sites = np.random.default_rng(0), np.repeat(np.arange(400), 20)
    x, scales = generator.normal(size=len(sites)), np.linspace(0.2, 3, 400)
    y = x + scales[sites] * generator.normal(size=len(sites))
    np.savetxt(
        path := tmp_path / "t.csv", np.c_[sites, x, y], "%g", ",", header="site,x,y", comments=""
    )
    study = {
        "replicates": {"datasets": 8},
        "data": {"source": "file", "path": str(path), "client_column": "site", "target": "y"},
        "model": {"kind": "linear"},
        "server": {"participation": 0.1},
        "log": {"clients": 60},
    }
    analysis = analyze_study(study)
    (cell,) = analysis["cells"]
    risks = np.array([client["test_risk"]["value"] for client in cell["clients"]])
    expected_risks = [
        np.mean((y - x)[sites == int(client["name"])] ** 2) for client in cell["clients"]
    ]
    assert np.corrcoef(risks, expected_risks)[0, 1] > 0.95
    mean = cell["mean"]["test_risk"]
    assert compute_z_score(mean, np.mean(scales**2)) < 4
    error = risks.std() * np.sqrt(1 / 60 - 1 / 400)
    assert (mean["high"] - mean["low"]) / 4 == pytest.approx(error, rel=0.2)
    spread = cell["over_clients"]["test_risk"]
    assert spread["worst_tenth"]["value"] == pytest.approx(np.sort(risks)[-6:].mean())
    assert (
        spread["percentiles"]["50"]["low"]
        < np.median(scales**2)
        < spread["percentiles"]["50"]["high"]
    )
    assert cell["system"]["clients"] == 400
    reports = pq.read_table(next(analysis.run_directory.rglob("reports.parquet")))
    assert {*map(str, reports["client"].to_pylist())} == {
        client["name"] for client in cell["clients"]
    }
    logs, first = fedgap.open(analysis.run_directory), cell["clients"][0]["name"]
    assert np.array_equal(logs.model().vector, logs.model(first).vector)
    absent = min({*map(str, range(400))} - {client["name"] for client in cell["clients"]})
    with pytest.raises(InputError, match="not among the 60 that were scored"):
        logs.model(absent)


@pytest.mark.parametrize("drawn", [False, True])
def test_show_uses_the_logged_names_of_scored_clients(drawn, analyze_study, tmp_path, capsys):
    np.savez(path := tmp_path / "t.npz", x=np.arange(240) % 7, site=np.arange(240) // 6)
    study = {"seed": 1, "rounds": 1, "replicates": {"datasets": 2}, "log": {"clients": 3}}
    study |= {"data": {"source": "file", "path": str(path), "client_column": "site"}}
    study |= {"model": {"kind": "mean"}} | ({"clients": 30} if drawn else {})
    analysis = analyze_study(study)
    scored = RunLog.open(analysis.run_directory).cells[0].full_config.preamble.scored
    assert scored[0] > 0
    names = [f"{'seat ' * drawn}{entry}" for entry in scored]
    assert [entry["name"] for entry in analysis["cells"][0]["clients"]] == names
    for client, name in ((None, names[0]), (str(scored[1]), names[1])):
        show(analysis.run_directory, client=client)
        assert f"Meta-algorithm of client {name} on" in " ".join(capsys.readouterr().out.split())
    assert fedgap.MetaAlgorithm.open(analysis.run_directory).client == 0
    if drawn:
        members = analysis["cells"][0]["new_clients"]["members"]
        assert sum(entry["datasets"] for entry in members) == 2 * 30
