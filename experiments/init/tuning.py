"""Choose a study's numeric settings: a stable learning rate, hyperparameters and replicates."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedgap.client.models import build_model
from fedgap.client.models.base import OptimizerConfig
from fedgap.client.sources.base import SourceConfig
from fedgap.client.sources.file.encoded_table import EncodedTable
from fedgap.client.sources.file.source import load_table, open_table
from fedgap.client.sources.partition import group_rows
from fedgap.experiments.init.roles import ColumnRoles
from fedgap.experiments.init.trials import Hyperparameters, HyperparameterSearch
from fedgap.protocol.arrays import Floats, Indices
from fedgap.protocol.config.components import validate_config
from fedgap.protocol.config.study import Study

_MIN_CLIENTS_TO_SAMPLE = 10  # from this population size, 80% are sampled
_MAX_CLIENTS, _MIN_TRAIN_ROWS = 100, 1500  # more clients are sampled only to reach these rows
_MAX_TRAIN_ROWS = 20_000  # per federation, unless the user sets `samples`
_TRIAL_ROWS, _TRIAL_CLIENTS = 5000, 10  # a trial has fewer clients, down to 10, then fewer rows
_DATASET_COUNTS = (256, 128, 64, 32, 16)
_MAX_STUDY_MACS = 8e10  # of the study without its references, in multiply-adds
_MAX_LOSS_CURVATURE = {"linear": 2.0, "logistic": 0.5}  # with respect to the outputs
_MLP_LEARNING_RATE = 0.1  # with clipped gradients, so that no client can diverge


class TuningResult(NamedTuple):
    """The settings that `tune_study` chose."""

    table: EncodedTable
    population_size: int  # the table's clients, or the number of partitions
    client_count: int  # in one federation
    samples: int | list[int] | None
    dataset_count: int
    parameter_count: int
    selected: Hyperparameters
    candidates: list[Hyperparameters]  # the best of each kind of model


def tune_study(
    roles: ColumnRoles,
    study_directory: Path,
    model: str | None,
    clients: int | None,
    samples: int | list[int] | None,
) -> TuningResult:
    """Choose the settings for the table of `roles`, and `model`, `clients` and `samples` if None."""
    options, kind = roles.options, roles.model_kind if model in (None, "mlp") else str(model)
    tables = {"data": {"source": "file", "samples": samples}, "model": {"kind": kind}}
    validate_config(Study, tables | {"clients": clients}, "")
    request = SourceConfig(clients, samples, 0, study_directory, kind)
    table = load_table(options, request)
    if table.clients and table.groups is not None:  # a small client's rows may all be duplicates
        rows_by_client = group_rows(table.clients.values)
        if single_group_sizes := [
            len(rows) for rows in rows_by_client if not np.ptp(table.groups[rows])
        ]:
            roles.set_inferred(
                "min_rows", max(single_group_sizes) + 1, "leaves out clients too small to test on"
            )
            table = load_table(options := roles.options, request)
    if table.clients is None:
        unit_count = len(table.features) if table.groups is None else len(np.unique(table.groups))
        default_client_count = min(max(min(len(table.features) // 20, unit_count // 4), 2), 10)
        request = replace(request, clients=clients or default_client_count)
    source = open_table(options, request)
    sizes = np.array(source.population.samples)
    samples_clients = table.clients and len(sizes) >= _MIN_CLIENTS_TO_SAMPLE
    max_clients = max(_MAX_CLIENTS, int(_MIN_TRAIN_ROWS / sizes.mean()))
    clients = clients or (min(4 * len(sizes) // 5, max_clients) if samples_clients else len(sizes))
    if samples is None and clients * sizes.mean() > _MAX_TRAIN_ROWS:
        while clients * sizes.mean() > _MAX_TRAIN_ROWS and sizes.max() > 20:
            sizes = np.minimum(sizes, int(float(f"{0.7 * sizes.max():.1g}")))
        samples = int(sizes[0]) if (sizes == sizes[0]).all() else sizes.tolist()

    selected, candidates = (
        Hyperparameters("mean", OptimizerConfig(0.25, steps=5), 20),
        list[Hyperparameters](),
    )
    if kind != "mean":
        build_model(kind, {}, source.spec, sizes.tolist())  # rejects an incompatible kind
        trial_sizes = np.minimum(sizes, _TRIAL_ROWS // min(clients, _TRIAL_CLIENTS))
        trial_client_count = min(clients, len(sizes), math.ceil(_TRIAL_ROWS / trial_sizes.mean()))
        learning_rates = {
            kind: _compute_learning_rate(table, trial_sizes, kind),
            "mlp": _MLP_LEARNING_RATE,
        }
        search = HyperparameterSearch(
            open_table(options, replace(request, samples=trial_sizes.tolist())), trial_client_count
        )
        selected, candidates = search.select_model(
            {model: learning_rates[model]} if model else learning_rates
        )
    parameter_count = build_model(
        selected.kind, selected.model_options, source.spec, sizes.tolist()
    ).parameter_count
    macs_per_row = (3 * (selected.optimizer_config.steps or 1) * selected.rounds + 100) * (
        parameter_count + 10
    )
    macs_per_dataset = clients * (
        sizes.mean() * macs_per_row + selected.rounds * (1500 * parameter_count + 3e4)
    )
    dataset_count = max(
        (count for count in _DATASET_COUNTS if count * macs_per_dataset <= _MAX_STUDY_MACS),
        default=_DATASET_COUNTS[-1],
    )
    return TuningResult(
        table, len(sizes), clients, samples, dataset_count, parameter_count, selected, candidates
    )


def _compute_learning_rate(table: EncodedTable, sizes: Indices, model: str) -> float:
    """Return half the learning rate that diverges on a client's sample of highest curvature."""
    units, eigenvalues = table.row_indices if table.groups is None else table.groups, []
    pooled_rows = [(np.arange(len(units)), sizes.min())]  # the partition depends on the seed
    client_rows = (
        zip(group_rows(table.clients.values), sizes, strict=True) if table.clients else pooled_rows
    )
    for rows, size in client_rows:
        group_sizes = np.sort(np.unique_counts(units[rows]).counts)
        min_row_count = group_sizes[
            : max(int(size / group_sizes.mean()), 1)
        ].sum()  # if the smallest are drawn
        eigenvalues.append(estimate_max_eigenvalue(table.features[rows], int(min_row_count)))
    return float(f"{1 / (_MAX_LOSS_CURVATURE[model] * max(eigenvalues)):.2g}")


def estimate_max_eigenvalue(features: Floats, row_count: int) -> float:
    """Estimate a bound on the eigenvalues of XᵀX / `row_count`, over subsets X with an intercept.

    Using all rows gives a valid bound, which is loose for small subsets. So only the `row_count`
    rows of largest norm, and about as many others, are used.
    """
    longest, others = np.split(np.argsort(-np.linalg.norm(features, axis=1)), [row_count])
    rows = np.append(longest, others[:: max(round(len(others) / row_count), 1)])
    points = np.column_stack([features[rows], np.ones(len(rows))])
    return float(np.linalg.norm(points, 2) ** 2 / row_count)
