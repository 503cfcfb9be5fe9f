"""Enumeration, against an independent one and against brute force."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedgap
from fedgap.experiments.exact import system

FAMILIES = ("data_dependent", "model_dependent")


def test_command_matches_independent_enumeration(solved_study, run_command):
    study, clients = solved_study
    actual_clients = json.loads(run_command("exact", study, "--json").stdout)["clients"]
    for actual, expected in zip(actual_clients, clients, strict=True):
        for key, value in expected.items():
            actual_value = (
                {name: actual[key][name] for name in value} if key in FAMILIES else actual[key]
            )
            assert actual_value == pytest.approx(value, abs=1e-10, rel=0)
    assert f"{clients[0]['gap']:.6g}" in run_command("exact", study).stdout


@st.composite
def draw_study(draw):
    """Draw a small system with some zero probabilities, and settings that differ by client."""
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    clients, points, models = (
        draw(st.integers(1, 2)),
        draw(st.integers(2, 3)),
        draw(st.integers(2, 3)),
    )

    def draw_distributions(size):
        weights = generator.random((clients, size)) * (generator.random((clients, size)) > 0.2)
        weights[:, 0] += ~weights.any(axis=1)
        return (weights / weights.sum(axis=1, keepdims=True)).tolist()

    def draw_signed_values():
        return (generator.uniform(0.3, 2, clients) * generator.choice([-1, 1], clients)).tolist()

    return {
        "rounds": draw(st.integers(1, 2)),
        "data": {
            "source": "finite",
            "samples": generator.integers(1, 3, clients).tolist(),
            "regimes": [
                {"weight": weight, "probabilities": draw_distributions(points)}
                for weight in (0.4, 0.6)
            ],
        },
        "model": {"kind": "table", "losses": generator.random((clients, points, models)).tolist()},
        "client": {
            "algorithm": "gibbs",
            "temperature": draw_signed_values(),
            "trust": draw_signed_values(),
            "prior": draw_distributions(models),
        },
        "server": {"algorithm": draw(st.sampled_from(["random-vote", "plurality"]))},
        "analysis": {"lambda": draw_signed_values(), "alpha": draw_signed_values()},
    }


def compute_brute_force_gaps(study):
    """Return Definition 12 as a sum over every ordered dataset and every transcript."""
    data, client, losses = study["data"], study["client"], np.array(study["model"]["losses"])
    clients, points, models = losses.shape

    def compute_vote_distribution(client_index, local_points, last_vote):
        logits = (
            -losses[client_index, list(local_points)].mean(axis=0)
            / client["temperature"][client_index]
        )
        weights = client["prior"][client_index] * np.exp(
            logits + client["trust"][client_index] * (np.arange(models) == last_vote)
        )
        return weights / weights.sum()

    def compute_final_distributions(dataset, last_vote, rounds):
        distributions = np.array(
            [
                compute_vote_distribution(client_index, local_points, last_vote)
                for client_index, local_points in enumerate(dataset)
            ]
        )
        if not rounds:
            return distributions
        total = 0
        for votes in itertools.product(range(models), repeat=clients):
            plurality = study["server"]["algorithm"] == "plurality"
            replies = [np.bincount(votes).argmax()] if plurality else votes
            continuation = np.mean(
                [compute_final_distributions(dataset, reply, rounds - 1) for reply in replies],
                axis=0,
            )
            total = total + distributions[range(clients), votes].prod() * continuation
        return total

    train, mean_distribution, mean_risks = 0, 0, 0
    sets = (itertools.product(range(points), repeat=size) for size in data["samples"])
    for dataset in itertools.product(*sets):
        probability = sum(
            regime["weight"]
            * np.prod(
                [
                    regime["probabilities"][client_index][z]
                    for client_index, local_points in enumerate(dataset)
                    for z in local_points
                ]
            )
            for regime in data["regimes"]
        )
        distributions = compute_final_distributions(dataset, None, study["rounds"])
        risks = np.array(
            [
                losses[client_index, list(local_points)].mean(axis=0)
                for client_index, local_points in enumerate(dataset)
            ]
        )
        train += probability * (distributions * risks).sum(axis=1)
        mean_distribution, mean_risks = (
            mean_distribution + probability * distributions,
            mean_risks + probability * risks,
        )
    return (mean_distribution * mean_risks).sum(axis=1) - train


@settings(max_examples=25)
@given(draw_study())
def test_random_systems_match_brute_force_in_every_form(study):
    for client, gap in zip(
        fedgap.exact(study)["clients"], compute_brute_force_gaps(study), strict=True
    ):
        assert client["gap"] == pytest.approx(gap, abs=1e-10)
        for family in FAMILIES:
            forms = client[family]["first_form"], client[family]["second_form"]
            assert forms == pytest.approx((gap, gap), abs=1e-9)


def test_meta_algorithm_is_weighted_mixture_of_transcripts():
    solution = system("gibbs-vote", {"rounds": 2, "model.losses": [[0, 1], [1, 0], [0.5, 0.2]]})
    points, mixed = [[0, 1], [1, 2, 2], [0, 2, 2]], np.zeros(2)
    for votes, replies, weight in solution.enumerate_transcripts(points):
        joint = [
            solution.probability(points, votes, replies, models) for models in np.ndindex(2, 2, 2)
        ]
        assert sum(joint) == pytest.approx(weight)
        mixed += np.reshape(joint, (2, 4)).sum(axis=1)
    assert mixed.sum() == pytest.approx(1)
    assert solution.meta_algorithm(0, points).mean() == pytest.approx(mixed)


def test_gibbs_client_with_zero_trust_has_zero_j():
    for client in fedgap.exact("gibbs-vote", {"client.trust": 0})["clients"]:
        terms = client["data_dependent"]
        assert terms["j"] == pytest.approx(0, abs=1e-12)
        assert client["gap"] == pytest.approx(
            0.25 * (terms["mutual_information"] + terms["lautum_information"])
        )
        assert "non-federated" in client["traits"]


def test_matrix_squaring_matches_iterated_rounds():
    gaps = [
        fedgap.exact("gibbs-vote", {"rounds": rounds})["clients"][0]["gap"]
        for rounds in (17, 18, 10_001)
    ]
    assert gaps == pytest.approx([gaps[0]] * 3, abs=1e-9)  # the chain has converged


def test_traits_are_derived_from_distributions(solved_study):
    traits, dependent = fedgap.exact(solved_study[0])["traits"], solved_study[0].stem == "dependent"
    assert traits["source"] == ([] if dependent else ["independent-datasets", "iid-points"])
    assert ("deterministic" in traits["server"]) == dependent


def test_large_system_is_enumerated_up_to_size_limit():
    four_clients = {"data.probabilities": [[0.5, 0.3, 0.2]] * 4, "data.samples": 6, "rounds": 10}
    result = fedgap.exact("gibbs-vote", four_clients)
    assert result["types"] == 28**4
    gaps = [client["gap"] for client in result["clients"]]
    assert gaps == pytest.approx([result["clients"][0]["data_dependent"]["first_form"]] * 4)
    with pytest.raises(fedgap.InputError, match=r"1\.3e13 types of dataset"):
        fedgap.exact("gibbs-vote", four_clients | {"data.samples": 60})
    with pytest.raises(fedgap.InputError, match="'finite'"):
        fedgap.exact("gaussian-mean")
