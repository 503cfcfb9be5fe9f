"""A linear model's coefficients in the units of the table's columns, and their variability."""

import math
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fedgap.analyzer.stats.estimate import compute_t_interval
from fedgap.experiments.artifacts.columns import ColumnTransform
from fedgap.protocol.arrays import Doubles, Floats
from fedgap.protocol.config.cell import ResolvedConfig

INTERCEPT, OTHER_CATEGORIES = "(intercept)", "(any other)"


class LinearTerm(NamedTuple):
    """One term of a linear model. A prediction is the sum of term values times coefficients."""

    output: str  # the target, or the class whose log-odds against the first class is predicted
    column: str
    category: str | None  # if set, the term is this category's indicator
    against: str | None  # the reference category, which has no term


class Coefficient(NamedTuple):
    """A term's coefficient in one model, and its statistics over that model's replicates.

    A classifier's coefficients are log-odds. With one replicate, the fields after `mean` are NaN.
    With an ε, all fields after `coefficient` are NaN.
    """

    output: str
    column: str
    category: str | None
    against: str | None
    coefficient: float
    if_missing: float  # the term's value in a row that lacks the column
    mean: float
    mean_low: float  # the 95% interval of the mean over replicates, for this table
    mean_high: float
    deviation: float
    low: float  # the 2.5% and 97.5% quantiles over replicates
    high: float


class ReplicateModel(NamedTuple):
    """A client's final model in one federation."""

    unit: int  # its dataset, or its cluster of dependent datasets
    vector: Floats
    scaling: Floats | None


def compute_coefficients(
    cell: ResolvedConfig,
    vector: Floats,
    columns: ColumnTransform,
    replicates: Iterable[ReplicateModel],
) -> list[Coefficient]:
    """Return the coefficients of `vector`, with statistics over `replicates` unless there is an ε.

    ε covers one federation, and a mean over replicates would average out their noise.
    """
    terms, model_values, fill_values = _convert_to_column_units(cell, vector, columns)
    if columns.is_private:
        pairs = zip(terms, model_values.tolist(), strict=True)
        return [Coefficient(*term, value, *[math.nan] * 7) for term, value in pairs]
    units, values = [], []
    for unit, replicate_vector, scaling in replicates:
        units.append(unit)
        values.append(
            _convert_to_column_units(cell, replicate_vector, ColumnTransform(cell, scaling))[1]
        )
    replicate_values, unit_indices = np.array(values), np.unique(units, return_inverse=True)[1]
    mean, unit_count = replicate_values.mean(axis=0), int(unit_indices.max()) + 1
    spread = np.full((5, len(terms)), math.nan)
    if unit_count > 1:
        totals = np.zeros((unit_count, len(terms)))
        np.add.at(totals, unit_indices, (replicate_values - mean) / len(replicate_values))
        half_width = compute_t_interval(0, 1, unit_count - 1).high * np.sqrt(
            unit_count / (unit_count - 1) * (totals**2).sum(0)
        )
        quantiles = np.quantile(replicate_values, [0.025, 0.975], axis=0)
        spread = np.array(
            [mean - half_width, mean + half_width, replicate_values.std(axis=0, ddof=1), *quantiles]
        )
    numbers = np.vstack([model_values, fill_values, mean, spread]).T.tolist()
    return [Coefficient(*term, *row) for term, row in zip(terms, numbers, strict=True)]


def _convert_to_column_units(
    cell: ResolvedConfig, vector: Floats, columns: ColumnTransform
) -> tuple[list[LinearTerm], Doubles, Doubles]:
    """Return the terms, their [term] coefficients, and their [term] values if a column is missing.

    The model computes W · ((x - center) · factor) + b, so x's coefficient is W · factor. Adding a
    constant to all of a column's categories, or to all classes, changes no prediction. So the
    reference category is the most frequent one, and the reference class is the first. With an ε,
    the reference category is the first too, because frequencies are computed without noise.
    """
    input_count, output_count = cell.description.model_details["widths"]
    weights = vector[: input_count * output_count].reshape(
        output_count, input_count
    ) * columns.factor.astype(float)
    intercepts = -weights @ columns.center
    if len(vector) > weights.size:
        intercepts += vector[weights.size :]
    if columns.classes:
        weights, intercepts = weights[1:] - weights[0], intercepts[1:] - intercepts[0]
    else:
        weights, intercepts = weights * columns.scale[:, None], columns.rescale_outputs(intercepts)
    names: list[tuple[str, str | None, str | None]] = []
    parts, fill_values = [], []
    for name, group in groupby(range(input_count), lambda index: columns.terms[index].column):
        indices = list(group)
        reference_weights, against = np.zeros(len(weights)), None
        if len(indices) > 1:
            reference = max(indices, key=lambda index: columns.terms[index].mean)
            reference = indices[0] if columns.is_private else reference
            reference_weights, against = weights[:, reference], columns.terms[reference].category
            intercepts = intercepts + reference_weights
        for index in indices:
            if against is None or index != reference:
                category = columns.terms[index].category
                baseline = columns.baseline_categories.get(name, OTHER_CATEGORIES)
                names.append((name, category, against or (category and baseline)))
                parts.append(weights[:, index] - reference_weights)
                fill_values.append(columns.fill[index])
        if against is not None and name in columns.rare_category_columns:
            names.append((name, OTHER_CATEGORIES, against))
            parts.append(-reference_weights)
            fill_values.append(1 - columns.fill[indices].sum())
    predicted = columns.classes[1:] if columns.classes else columns.targets
    terms = [
        LinearTerm(output, *name)
        for output in predicted
        for name in [(INTERCEPT, None, None), *names]
    ]
    return (
        terms,
        np.stack([intercepts, *parts], axis=1).ravel(),
        np.tile([1, *fill_values], len(weights)),
    )
