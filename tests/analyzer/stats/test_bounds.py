"""The interval of a nonnegative quantity never extends below 0, even with very little data."""

import re

import numpy as np
import pandas as pd
import pytest

from fedgap.analyzer.sections.flower_app.losses import ClientLosses, MetricNames, estimate_mean

NEVER_NEGATIVE = re.compile(
    r"(risk|error|accuracy|bits|parameters|auc|distortion|rate|brier|sensitivity|specificity|"
    r"precision|threshold|data_allow|bound|floor|participating|new_clients)$"
)
DIFFERENCES = re.compile("versus|difference|against|relative")


@pytest.fixture
def outlier_site_study(tmp_path):
    """Four small sites, of which one has another slope and far larger features."""
    generator, site = np.random.default_rng(0), np.repeat(range(4), 40)
    x = generator.normal(size=160) * np.where(site == 3, 8, 1)
    y = x * np.where(site == 3, 2, 1) + generator.normal(size=160)
    frame = pd.DataFrame({"site": site, "x": x, "y": y, "high": y > 2})
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = {"source": "file", "path": str(tmp_path / "t.csv"), "client_column": "site"}
    return {
        "clients": 3,
        "rounds": 3,
        "references": ["pooled", "float32"],
        "replicates": {"datasets": 16},
        "data": data | {"target": "y", "features": ["x"]},
        "model": {"kind": "linear"},
        "client": {"steps": 10, "lr": 0.03},
        "uplink": {"bits": 16},
    }


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"replicates.datasets": 2},
        {"model.kind": "logistic", "data.target": "high"},
        pytest.param({"model.loss": "torch.nn.functional:l1_loss"}, marks=pytest.mark.slow),
    ],
)
def test_no_interval_reaches_below_zero(analyze_study, outlier_site_study, settings):
    frame = analyze_study(outlier_site_study, settings).to_frame().dropna(subset="value")
    names = frame.quantity
    nonnegative_rows = frame[
        [bool(NEVER_NEGATIVE.search(n) and not DIFFERENCES.search(n)) for n in names]
    ]
    assert len(nonnegative_rows) > 30
    assert set(nonnegative_rows.query("low < 0").quantity) == set()
    assert (
        nonnegative_rows.query("quantity == 'test_risk'").low == 0
    ).any() or "data.target" in settings


def test_app_test_risk_is_clipped_at_zero_unless_a_loss_is_negative():
    def estimate_lower_bound(*held_out):
        clients = [ClientLosses(0.1, loss, None, 0) for loss in held_out]
        return estimate_mean(clients, MetricNames()).test_risk.low

    assert estimate_lower_bound(0.1, 0.2, 30) == 0
    assert estimate_lower_bound(-0.1, 0.2, 30) < -0.1
