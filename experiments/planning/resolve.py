"""Resolves a study without a sweep into one cell: its preamble, sizes and checkpoints."""

import math
from pathlib import Path
from typing import Any

from fedgap.client.runner.client_components import ClientComponents
from fedgap.experiments.planning.links import count_tolerated_outliers, resolve_links
from fedgap.experiments.planning.privacy import resolve_privacy
from fedgap.experiments.planning.sizing import DatasetCost, count_scored_rows
from fedgap.experiments.planning.task import infer_task
from fedgap.protocol import keys
from fedgap.protocol.config.cell import ComponentMetadata, Population, ResolvedConfig
from fedgap.protocol.config.layout import MessageLayout
from fedgap.protocol.config.preamble import Preamble, Sampling
from fedgap.protocol.config.study import Study
from fedgap.protocol.errors import InputError
from fedgap.server.aggregators import (
    REFERENCE_ALGORITHMS,
    Aggregator,
    build_aggregator,
    is_anonymous,
)

_CURVE_FRACTIONS = (1 / 8, 1 / 4, 1 / 2, 3 / 4)  # default checkpoints, as fractions of the rounds
_CURVE_GROUP_SIZE = 2
_MAX_SHUFFLED_CLIENTS = 1000  # above this, shuffling all clients in each round is too slow


def resolve_cell(
    study: Study, study_directory: Path, index: int, settings: dict[str, Any]
) -> ResolvedConfig:
    """Validate the study's tables against each other, without any large allocation.

    Args:
        study: The cell's study, without a sweep.
        study_directory: The base of the study's relative paths.
        index: The cell's index in the run.
        settings: The swept values that identify the cell.

    Raises:
        InputError: The study is invalid.
        BudgetError: A bit budget is too small.
    """
    aggregator = build_aggregator(study.server.algorithm, study.server.options)
    study = infer_task(study, study_directory)
    components = ClientComponents.from_study(study, study_directory)
    model, population = components.model, components.source.population
    preamble = _build_preamble(study, components, aggregator)
    study.analysis.check_clients(preamble.clients)
    scored_rows = _resolve_scored_rows(study, len(preamble.get_scored_clients()), population)
    has_personal_tensors = bool(study.model.private) or preamble.layout.has_role("personal")
    adapts = has_personal_tensors or components.algorithm.adapts  # also true of its references
    is_personalized = adapts and preamble.uplink
    traits = tuple(
        trait
        for trait in components.algorithm.traits
        if not (is_personalized and trait == "downlink-only")
    )
    one_model = _has_one_model(study, preamble, aggregator, traits)
    cost = DatasetCost.from_study(study, preamble, components, aggregator, one_model)
    block_size, group_size = cost.choose_sizes(study)
    if study.replicates.shared_preamble:
        preamble = preamble.model_copy(update={"shared_by": group_size})
    return ResolvedConfig(
        index=index,
        settings=settings,
        study=study,
        preamble=preamble,
        population=population,
        description=ComponentMetadata(
            loss=model.loss,
            metrics=model.metrics,
            model_details=model.details,
            client_traits=traits,
            one_model=one_model,
            adapts=adapts,
            server_traits=aggregator.traits,
            dataset_work=cost.training + group_size * cost.scoring + cost.messaging,
            dataset_bytes=cost.memory,
        ),
        datasets=study.replicates.datasets,
        block=block_size,
        compared=group_size,
        scored_rows=scored_rows,
        checkpoints=_resolve_checkpoints(
            study, group_size, include_round_zero=preamble.layout.has_role("shared")
        ),
    )


def _resolve_scored_rows(
    study: Study, clients: int, population: Population
) -> tuple[int, ...] | None:
    """Return [member] scored row counts: its rows, capped by `log.rows`, plus its test rows."""
    scored = count_scored_rows(study.log.rows, clients, population.rows)
    if scored and population.test_rows:
        return tuple(map(sum, zip(scored, population.test_rows, strict=True)))
    if population.test_rows:
        raise InputError(
            "log.rows: it cannot be 0 with data.test, whose risks come from row scores."
        )
    if not scored and study.replicates.datasets == 1:
        hint = (
            "log.rows above 0" if population.rows else "data.pool, which makes this source a table"
        )
        raise InputError(
            f"replicates.datasets: 1 needs rows to take intervals over. Use more, or set {hint}."
        )
    return scored


def _build_preamble(study: Study, components: ClientComponents, aggregator: Aggregator) -> Preamble:
    samples = components.source.population.samples
    clients = study.clients or len(samples)
    if clients > len(samples):
        raise InputError(f"clients: the data has {len(samples)} clients, not {clients}.")
    layout = MessageLayout(tensors=components.model.tensors)
    _check_voting(study, components, aggregator, layout.has_role("vote"))
    has_links = study.server.algorithm not in REFERENCE_ALGORITHMS
    personal_layout = _mark_personal_tensors(study, components, layout)
    layout = personal_layout if has_links else layout
    layout = layout.add_variates() if components.algorithm.sends_control_variates else layout
    participants = max(round(study.server.participation * clients), 1)
    to_participants = has_links and study.downlink.to == "participants" and participants < clients
    links = resolve_links(study, layout, aggregator, samples, clients, participants)
    population, sampling_rate = components.source.population, participants / clients
    privacy = resolve_privacy(study, layout, population, sampling_rate) if has_links else None
    sampling: Sampling = (
        "distinct" if clients > max(_MAX_SHUFFLED_CLIENTS, 2 * participants) else "shuffle"
    )
    return Preamble(
        sampling="poisson" if privacy and study.privacy.secret_sampling else sampling,
        dropout=study.server.dropout * has_links,
        to_participants=to_participants,
        scored=_sample_scored_clients(study, clients),
        privacy=privacy,
        key=keys.derive_root_key(study.seed, "preamble"),
        rounds=study.rounds,
        clients=clients,
        participants=participants,
        samples=samples,
        layout=layout,
        server=study.server.algorithm,
        server_options=study.server.options,
        uplink=links.uplink if has_links else None,
        downlink=links.downlink if has_links else None,
        noise=links.noise if has_links else None,
        compensation=links.compensation if has_links else None,
        variate_scales=links.variate_scales if has_links else None,
        tolerated_outliers=count_tolerated_outliers(aggregator, links.uplink),
        learning_rates=_collect_learning_rates(client=components.algorithm, server=aggregator),
    )


def _collect_learning_rates(**algorithms: object) -> dict[str, float]:
    """Return the `lr` of each algorithm that has one, by study key. The keywords are table names."""
    rates = {
        f"{table}.lr": getattr(algorithm, "lr", None) for table, algorithm in algorithms.items()
    }
    return {
        key: rate
        for key, rate in rates.items()
        if isinstance(rate, int | float) and math.isfinite(rate)
    }


def _mark_personal_tensors(
    study: Study, components: ClientComponents, layout: MessageLayout
) -> MessageLayout:
    """Return `layout` with the tensors that match `model.private` marked as personal."""
    layout = layout.mark_personal(study.model.private)
    if study.model.private and not layout.has_role("shared"):
        raise InputError(
            'model.private: it leaves nothing to send. To train alone, set server.algorithm = "none".'
        )
    if study.model.private and not layout.has_role("personal"):
        raise InputError("model.private: it matches only frozen tensors, which no client trains.")
    if components.algorithm.needs_private_parameters and not layout.has_role("personal"):
        last_layer = [tensor.name for tensor in layout.tensors if tensor.role == "shared"][
            -1
        ].split(".")[0]
        raise InputError(
            f"client.algorithm: {study.client.algorithm} needs a head that stays with the client. "
            f'Name it, as in model.private = ["{last_layer}.*"].'
        )
    return layout


def _sample_scored_clients(study: Study, clients: int) -> tuple[int, ...] | None:
    """Return a sample of `log.clients` clients to score, or None if all are scored."""
    if clients <= study.log.clients:
        return None
    order = keys.draw_permutation(
        keys.fold_in(keys.derive_root_key(study.seed, "scored clients")), clients
    )[0]
    return tuple(sorted(order[: study.log.clients].tolist()))


def _has_one_model(
    study: Study, preamble: Preamble, aggregator: Aggregator, traits: tuple[str, ...]
) -> bool:
    """Return whether all clients provably end with one model. A plug-in's traits are not trusted."""
    are_identical = (
        "downlink-only" in traits and ":" not in study.client.algorithm and not study.client.noise
    )
    if not (link := preamble.downlink):
        return are_identical and preamble.server == "pooled"
    has_exact_copies = link.is_lossless(preamble.dimension) or not preamble.to_participants
    are_identical = are_identical and has_exact_copies and len(set(link.budgets)) == 1
    return are_identical and is_anonymous(preamble.server, aggregator)


def _check_voting(
    study: Study, components: ClientComponents, aggregator: Aggregator, is_voting: bool
) -> None:
    """Raise `InputError` unless model, client and server agree on whether messages are votes."""
    takes_votes = {"client": components.algorithm.sends_votes, "server": aggregator.votes}
    for side, name in (("client", study.client.algorithm), ("server", study.server.algorithm)):
        if takes_votes[side] != is_voting and name != "none":
            raise InputError(
                f"{side}.algorithm = {name!r} does not go with model.kind = {study.model.kind!r}. "
                "The model 'table', the client 'gibbs' and the servers 'random-vote' and "
                "'plurality' go together."
            )
    if is_voting and study.client.noise:
        raise InputError("client.noise: a table's models are indices, and cannot take noise.")
    for key, is_set in (
        ("server.dropout", study.server.dropout),
        ("downlink.to", study.downlink.to != "all"),
        ("model.private", study.model.private),
    ):
        if is_voting and is_set:
            raise InputError(
                f"{key}: it is for models with parameters, and not for votes. Drop it."
            )


def _resolve_checkpoints(study: Study, group_size: int, include_round_zero: bool) -> dict[int, int]:
    """Return the evaluation group size by round: full if requested or last, else the minimum."""
    last_round = study.rounds
    curve_rounds = {max(int(fraction * last_round), 1) for fraction in _CURVE_FRACTIONS}
    if include_round_zero:
        curve_rounds.add(0)
    requested_rounds = {
        round_number for round_number in study.checkpoints or () if round_number <= last_round
    } | {last_round}
    return {
        round_number: group_size if round_number in requested_rounds else _CURVE_GROUP_SIZE
        for round_number in sorted(curve_rounds | requested_rounds)
    }
