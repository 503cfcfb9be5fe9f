"""No scaler statistic is computed from fewer than 5 rows."""

import numpy as np
import pytest

from fedgap.client.sources.scaling import TableScaler

TRAINING_ROWS = np.arange(20, 60)
TARGETS = np.linspace(-1, 1, 80, dtype=np.float32)


def fit_column(values, rows=TRAINING_ROWS, is_numeric=True):
    """Return the mean and the factor of one input, whose missing values are NaN."""
    features = np.array(values, np.float32)[:, None]
    is_missing = np.isnan(features) if np.isnan(features).any() else None
    scaler = TableScaler(True, np.array([is_numeric]), "number", is_missing)
    statistics = scaler.fit_statistics(np.nan_to_num(features), TARGETS, [rows])
    return statistics.means.item(), statistics.factors.item()


@pytest.mark.parametrize("value_count", range(7))
def test_a_sparse_column_needs_five_training_values(value_count):
    values = np.full(80, np.nan)
    values[:5], values[50 : 50 + value_count] = range(5), np.arange(value_count) ** 2 + 3
    present = values[50 : 50 + value_count]
    expected = (present.mean(), 1 / present.std()) if value_count >= 5 else (0, 0)
    assert fit_column(values) == pytest.approx(expected)


@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("outliers", [[7], [-7, 9], [-4, -3, -2, -1], [4, 5, 6, 7]])
def test_a_near_constant_column_discloses_no_other_value(outliers, has_missing):
    values = np.full(80, 0.5)
    values[20 : 20 + len(outliers)] = outliers
    values[25:45] = np.nan if has_missing else 0.5
    assert fit_column(values) == (0.5, 0)
    values[:5] = range(1, 6)  # the table's own scale now comes from enough rows
    assert fit_column(values) == (0.5, 1)


@pytest.mark.parametrize(("row_count", "frequency"), [(1, 0), (4, 0), (5, 5 / 40), (36, 1)])
def test_category_frequency_needs_five_training_rows(row_count, frequency):
    indicators = np.zeros(80)
    indicators[20 : 20 + row_count] = 1
    assert fit_column(indicators, is_numeric=False) == (frequency, 1)


def test_four_training_rows_keep_the_table_statistics():
    scaler = TableScaler(True, np.array([True]), "number", None)
    statistics = scaler.fit_statistics(TARGETS[:, None], TARGETS, [np.arange(4)])
    assert statistics.concatenate_fields().tolist() == [[0, 1, 0, 1]]


def test_a_near_constant_target_discloses_no_other_value():
    targets = np.where(np.arange(80) == 30, 7, 0.5).astype(np.float32)
    scaler = TableScaler(True, np.array([True]), "number", None)
    statistics = scaler.fit_statistics(TARGETS[:, None], targets, [TRAINING_ROWS])
    assert (statistics.target_centers.item(), statistics.scales.item()) == (0.5, 1)
