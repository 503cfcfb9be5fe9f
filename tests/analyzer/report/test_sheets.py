"""results.csv, and the same rows as a data frame."""

import csv

import numpy as np
import pandas as pd

NAMES = ["<script>alert(1)</script>", "=1+1", "Zürich & <b>Bern</b>", "@home"]


def read_results_csv(analysis):
    with (analysis.run_directory / "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_client_names_are_not_formulas(run_study, tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    table = pd.DataFrame({"who": NAMES * 50, "x": x, "y": np.where(x > noise, "=ill", "well")})
    table.to_csv(path := tmp_path / "t.csv", index=False)
    data = {"source": "file", "path": str(path), "client_column": "who", "target": "y"}
    for clients in (4, 2):
        changes = {"clients": clients, "replicates.datasets": 32}
        analysis = run_study({"data": data, "model": {"kind": "logistic"}}, changes)
        rows, frame = read_results_csv(analysis), analysis.to_frame()
        assert {NAMES[0], "'=1+1", NAMES[2], "'@home"} <= {row["client"] for row in rows}
        assert not any(text.startswith(("=", "@")) for row in rows for text in row.values())
        assert len(frame) == len(rows)
        assert set(NAMES) <= set(frame.client)
        gap = frame.query("quantity == 'gap' and client.isna() and round == 20")
        assert gap[["value", "low", "high"]].to_dict("records") == [
            analysis["cells"][0]["mean"]["gap"]
        ]


def test_results_csv_has_budget_comparisons(run_study, make_small_study):
    sweep = {"uplink.bits_per_parameter, downlink.bits_per_parameter": [2, 32]}
    analysis = run_study(make_small_study({"sweep": sweep, "rounds": 20, "data.samples": 40}))
    (budget,) = analysis["sweep"]["budgets"][0]["budgets"]
    values = {
        row["quantity"]: row["value"] for row in read_results_csv(analysis) if row["cell"] == "0"
    }
    for key in ("relative_risk", "gain_lost"):
        assert float(values[f"against_float32.{key}"]) == budget[key]["value"]


def test_swept_table_does_not_shadow_client_column(analyze_study, make_small_study):
    frame = analyze_study(
        make_small_study({"sweep": {"client": [{"lr": 0.01}, {"lr": 0.02}]}})
    ).to_frame()
    assert frame.columns.is_unique
    assert set(frame.client.dropna()) == {"0", "1", "2"}
    assert set(frame["[client]"]) == {'{"lr": 0.01}', '{"lr": 0.02}'}
