"""The terms of an enumerated system, in the format of `fedgap exact --json`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fedgap.analyzer.theory import Family, Joint, NotApplicable
from fedgap.analyzer.theory.measures import compute_expectation
from fedgap.analyzer.theory.references import GibbsReferences
from fedgap.experiments.exact.enumeration import Points, System

Json = dict[str, Any]


def compute_results(system: System, points: Points | None) -> Json:
    """Return one cell's JSON, with the meta-algorithms on `points` or the most probable dataset."""
    cell, datasets = system.cell, system.datasets
    preamble = cell.preamble
    points = datasets.get_points(int(datasets.log_weights.argmax())) if points is None else points
    mixtures = [system.meta_algorithm(client, points) for client in range(preamble.clients)]
    references = GibbsReferences.from_config(cell)
    clients = []
    for client, mixture in enumerate(mixtures):
        joint = system.build_joint(client)
        participating_risk = _compute_participating_risk(system, joint, client)
        components = [
            {
                "heard": None if vote < 0 else int(vote),
                "weight": float(weight),
                "law": distribution.tolist(),
            }
            for vote, weight, distribution in zip(
                mixture.labels, mixture.weights, mixture.laws, strict=True
            )
        ]
        clients.append(
            {
                "name": cell.client_names[client],
                "train_risk": joint.train_risk,
                "test_risk": joint.test_risk,
                "gap": joint.gap,
                "out_of_sample_gap": participating_risk - joint.train_risk,
                "participation_gap": joint.test_risk - participating_risk,
                "model_marginal": np.exp(joint.log_marginal).tolist(),
                "data_dependent": _compute_terms(references.build_data_dependent(joint, client)),
                "model_dependent": _compute_terms(references.build_model_dependent(joint, client)),
                "traits": _derive_client_traits(system, client),
                "meta_algorithm": {"law": mixture.mean().tolist(), "components": components},
            }
        )
    return {
        "settings": cell.settings,
        "rounds": preamble.rounds,
        "types": len(datasets.log_weights),
        "dataset": [list(client_points) for client_points in points],
        "traits": {"source": datasets.derive_traits(), "server": _derive_server_traits(system)},
        "clients": clients,
    }


def _compute_terms(family: Family) -> Json:
    """Return the terms of `family`. An infinite or inapplicable one is None, with a reason."""
    terms: dict[str, Callable[[], Any]] = {
        "mutual_information": lambda: family.mutual_information,
        "lautum_information": lambda: family.lautum_information,
        "j": lambda: family.j,
        "divergence_to_own_gibbs": lambda: family.divergence_to_own_gibbs,
        "divergence_to_other_gibbs": lambda: family.divergence_to_other_gibbs,
        "first_form": family.first_form,
        "second_form": family.second_form,
        "triangle": lambda: family.triangle()._asdict(),
        "j_bounds": lambda: family.j_bounds()._asdict(),
    }
    values, reasons = dict.fromkeys(terms), {}
    for name, compute_term in terms.items():
        try:
            value = compute_term()
        except NotApplicable as error:
            reasons[name] = str(error)
            continue
        if value == math.inf:
            reasons[name] = "It is infinite."
        else:
            values[name] = value
    return {"parameter": family.parameter} | values | {"reasons": reasons}


def _compute_participating_risk(system: System, joint: Joint, client: int) -> float:
    """Return the risk on new points from the regime that generated the training sets."""
    if not system.cell.population.two_stage:
        return joint.test_risk
    datasets, conditionals, total = system.datasets, np.exp(joint.log_conditionals).T, 0.0
    for regime, distribution in enumerate(datasets.source.probabilities[:, client]):
        model_weights = compute_expectation(
            datasets.compute_regime_log_weights(regime)[datasets.is_possible], conditionals
        )
        total += distribution @ system.losses[client] @ model_weights
    return float(total)


def _derive_server_traits(system: System) -> list[str]:
    """Return the traits of Definitions 3 to 6.

    A reply distribution that depends only on the vote counts satisfies Definitions 4 to 6.
    """
    if system.cell.preamble.uplink is None:
        return []
    is_deterministic = np.isclose(
        system.server_distribution.max(axis=-1), 1, rtol=0, atol=1e-12
    ).all()
    return [
        *(["deterministic"] if is_deterministic else []),
        "memoryless",
        "time-invariant",
        "uniform",
    ]


def _derive_client_traits(system: System, client: int) -> list[str]:
    """Return the traits of Definitions 7 to 10.

    A client that depends only on the last downlink vote is myopic, and therefore conforming.
    """
    log_distributions = system.client_log_distributions[client]
    is_deterministic = (np.isfinite(log_distributions).sum(axis=-1) == 1).all()
    ignores_server = np.allclose(
        log_distributions[system.state_votes],
        log_distributions[system.state_votes[0]],
        rtol=0,
        atol=1e-12,
    )
    holds = {
        "deterministic": is_deterministic,
        "conforming": True,
        "myopic": True,
        "non-federated": ignores_server,
    }
    return [trait for trait, is_satisfied in holds.items() if is_satisfied]
