"""Exported coefficients and predictions, against closed forms and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

import fedgap
from fedgap.analyzer.report.document import CsvSheet

ROWS = 400


@pytest.fixture
def table(tmp_path):
    """Columns in very different units, and a study that trains to the pooled optimum."""
    generator = np.random.default_rng(0)
    age, dose = generator.normal([[50], [0.01]], [[9], [0.002]], (2, ROWS))
    ward = generator.choice(["east", "north", "=west"], ROWS, p=[0.3, 0.5, 0.2])
    signal = 0.1 * (age - 50) + 400 * (dose - 0.01) + (ward == "east")
    frame = pd.DataFrame({"site": ["A", "B", "C", "D"] * (ROWS // 4), "age": age, "dose": dose})
    frame = frame.assign(ward=ward, smokes=generator.choice(["no", "yes"], ROWS))
    frame["y"], frame["z"] = 100 + 10 * signal + generator.normal(0, 5, ROWS), -age
    frame["ill"] = np.where(generator.random(ROWS) < expit(signal), "yes", "no")
    frame["stage"] = np.array([*"abc"])[
        np.digitize(signal + generator.normal(size=ROWS), [-0.5, 1])
    ]
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = {"source": "file", "path": str(tmp_path / "t.csv"), "client_column": "site"}
    return frame, {
        "rounds": 150,
        "replicates": {"datasets": 1},
        "data": data | {"features": ["age", "dose", "ward", "smokes"], "target": "y"},
        "model": {"kind": "linear"},
        "client": {"steps": 1, "lr": 0.5},
    }


def build_design_matrix(frame):
    """Return the design matrix, with the most frequent ward as the reference category."""
    others = [frame.ward == "=west", frame.ward == "east", frame.smokes == "yes"]
    return np.column_stack([np.ones(len(frame)), frame.age, frame.dose, *others]).astype(float)


def get_trained_rows(analysis):
    (sheet,) = analysis.document.get_blocks(CsvSheet)
    return sheet.columns["row"][sheet.columns["times_in"] == 1]


def predict_from_coefficients(coefficients, frame):
    """Return [row, output] predictions from the coefficients alone, as a spreadsheet would."""
    totals = {}
    for term in coefficients:
        values = frame.get(term.column, pd.Series(1.0, frame.index))
        named = {
            coefficient.category
            for coefficient in coefficients
            if coefficient.column == term.column
        } | {term.against}
        value = values
        if term.category:
            value = (
                ~values.isin(named) if term.category == "(any other)" else values == term.category
            )
        value = np.where(values.isna(), term.if_missing, value).astype(float)
        totals[term.output] = totals.get(term.output, 0) + term.coefficient * value
    return np.column_stack([*totals.values()])


def test_coefficients_match_least_squares_in_column_units(analyze_study, table):
    frame, study = table
    analysis = analyze_study(study)
    coefficients, rows = (
        fedgap.open(analysis.run_directory).model().coefficients(),
        get_trained_rows(analysis),
    )
    assert [coefficient[:4] for coefficient in coefficients] == [
        ("y", "(intercept)", None, None),
        ("y", "age", None, None),
        ("y", "dose", None, None),
        ("y", "ward", "=west", "north"),
        ("y", "ward", "east", "north"),
        ("y", "smokes", "yes", "no"),
    ]
    expected = np.linalg.lstsq(build_design_matrix(frame.iloc[rows]), frame.y[rows])[0]
    assert [coefficient.coefficient for coefficient in coefficients] == pytest.approx(
        expected, rel=1e-3
    )
    assert np.isnan(
        [coefficient.deviation for coefficient in coefficients]
    ).all()  # one replicate has no spread


@pytest.mark.slow
def test_export_matches_scikit_learn_odds_ratios_and_predictions(
    analyze_study, table, run_command, tmp_path
):
    frame, study = table
    settings = {"model.kind": "logistic", "data.target": "ill", "client.lr": 2, "rounds": 300}
    analysis = analyze_study(study, settings)
    frame.iloc[:9, 1:5].rename(columns=str.upper).to_csv(tmp_path / "new.csv", sep=";", index=False)
    process = run_command("export", analysis.run_directory, "--predict", "new.csv", "--out", "out")
    assert process.returncode == 0, process.stderr
    rows, units = get_trained_rows(analysis), np.array([1, 10, 0.002, 1, 1, 1])
    fit = LogisticRegression(alpha=0, tol=1e-10, fit_intercept=False, solver="newton-cholesky")
    fit.fit(build_design_matrix(frame.iloc[rows]) / units, frame.ill[rows])
    sheet = pd.read_csv(tmp_path / "out/coefficients.csv")
    assert np.log(sheet.odds_ratio).tolist() == pytest.approx(fit.coef_[0] / units, rel=2e-3)
    assert set(sheet.output) == {"yes"}
    assert sheet.category[3] == "'=west"
    assert "ward: east against north" in (tmp_path / "out/tables/coefficients.tex").read_text()
    predicted = pd.read_csv(tmp_path / "out/predictions.csv")["probability of yes"]
    expected = fit.predict_proba(build_design_matrix(frame[:9]) / units)[:, 1]
    assert predicted.tolist() == pytest.approx(expected, abs=1e-3)

    frame[["age", "ward", "smokes"]].to_csv(tmp_path / "new.csv", index=False)
    process = run_command(
        "export", analysis.run_directory, "--predict", "new.csv", "--out", "other"
    )
    assert process.returncode == 2
    assert "has no column 'dose'" in process.stderr
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_deviation_over_half_samples_equals_standard_error(analyze_study, table):
    """A half's estimate differs from the full table's by a variance of σ²/n - σ²/N = σ²/N."""
    (frame, study), datasets = table, 200
    run_directory = analyze_study(
        study, {"replicates.datasets": datasets, "rounds": 60}
    ).run_directory
    coefficients = pd.DataFrame(fedgap.open(run_directory).model().coefficients())
    inverse = np.linalg.pinv(build_design_matrix(frame))
    residuals = frame.y.to_numpy() - build_design_matrix(frame) @ inverse @ frame.y
    errors = np.sqrt(inverse**2 @ residuals**2)  # White's
    assert coefficients.deviation.tolist() == pytest.approx(errors, rel=4 / np.sqrt(2 * datasets))
    half_width = (coefficients.mean_high - coefficients.mean_low) / 2
    assert half_width.tolist() == pytest.approx(
        1.972 * coefficients.deviation / datasets**0.5, rel=1e-3
    )
    assert (abs(coefficients["mean"] - inverse @ frame.y) < 2 * half_width).all()
    assert ((coefficients.high - coefficients.low) / coefficients.deviation).between(3.3, 4.5).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"data.standardize": False, "client.lr": 1e-4},
        {"model.bias": False},
        {"model.kind": "logistic", "data.target": "stage"},
        pytest.param({"data.target": ["y", "z"]}, marks=pytest.mark.slow),
    ],
)
def test_coefficients_reproduce_predictions(analyze_study, table, tmp_path, settings):
    """With rare categories, and with missing values that are blank or have a code."""
    frame, study = table
    frame.loc[:2, "ward"], frame.loc[3::7, ["ward", "age"]] = "rare", np.nan
    frame.fillna({"age": -999}).to_csv(tmp_path / "t.csv", index=False)
    overrides = {"rounds": 3, "data.missing": {"age": [-999], "y": [-1]}} | settings
    model = fedgap.open(analyze_study(study, overrides).run_directory).model()
    outputs = predict_from_coefficients(model.coefficients(), frame)
    if model.columns.classes:
        outputs = softmax(np.column_stack([np.zeros(ROWS), outputs]), axis=1)
    for rows in (tmp_path / "t.csv", frame[["age", "dose", "ward", "smokes"]]):
        assert model.predict(rows).reshape(ROWS, -1) == pytest.approx(outputs, rel=1e-3, abs=1e-4)


def test_drawn_client_is_selected_by_name(analyze_study, table, tmp_path):
    """Site D's targets are 1,000 higher, and only its own last steps can learn that."""
    frame, study = table
    frame.assign(y=frame.y + 1000 * (frame.site == "D")).to_csv(tmp_path / "t.csv", index=False)
    settings = {"clients": 2, "rounds": 2, "replicates.datasets": 12, "client.personal_steps": 80}
    logs = fedgap.open(analyze_study(study, settings | {"data.features": ["smokes"]}).run_directory)
    for name, level in (("A", 103), ("D", 1103)):
        intercept = logs.model(name).coefficients()[0]
        assert level - 10 < intercept.low < intercept.high < level + 10
    first = logs.model()
    assert first.coefficients() == logs.model(first.identity.client).coefficients()
    with pytest.raises(fedgap.InputError, match="'D' is not in dataset"):
        for dataset in range(12):
            logs.model("D", dataset)


def test_default_model_is_first_scored_client(analyze_study, table):
    """Only two of the forty clients are scored, and they keep intercepts of their own."""
    study = table[1] | {"seed": 1, "clients": 40, "rounds": 2, "log": {"clients": 2}}
    del study["data"]["client_column"]
    analysis = analyze_study(study, {"model.private": ["*.bias"]})
    logs, names = (
        fedgap.open(analysis.run_directory),
        [c["name"] for c in analysis["cells"][0]["clients"]],
    )
    first, second = (logs.model(name).coefficients()[0].coefficient for name in names)
    assert "0" not in names
    assert logs.model().coefficients()[0].coefficient == first != second


PERSONALIZING_PLUGIN = """
from fedgap.client.algorithms import Choice
from fedgap.client.algorithms.sgd import Sgd

class Shifted(Sgd):
    def finish(self, turn):
        return Choice(super().finish(turn).models + turn.own_keys[:, None] % 1000 / 1000)

class Unchanged(Sgd):
    pass
"""


@pytest.mark.parametrize(
    "settings",
    [
        {"client.personal_steps": 2},
        {"client.algorithm": "ditto"},
        {"model.private": ["*.bias"]},
        {"server.algorithm": "none"},
        {"client.algorithm": "personalizing_plugin:Shifted"},
        {"client.algorithm": "personalizing_plugin:Shifted", "clients": 1},
    ],
)
def test_predict_with_personal_models_requires_client(analyze_study, plugin_table, settings):
    frame, study = plugin_table
    with pytest.raises(fedgap.InputError, match="Say whose with --client"):
        fedgap.export(analyze_study(study, settings | {"rounds": 1}).run_directory, predict=frame)


@pytest.fixture
def plugin_table(table, tmp_path, monkeypatch):
    (tmp_path / "personalizing_plugin.py").write_text(PERSONALIZING_PLUGIN)
    monkeypatch.chdir(tmp_path)
    return table


def test_plugin_with_equal_models_is_not_personal(analyze_study, plugin_table):
    settings = {"client.algorithm": "personalizing_plugin:Unchanged", "rounds": 1}
    assert (
        not fedgap.open(analyze_study(plugin_table[1], settings).run_directory).model().is_personal
    )


def test_network_has_no_coefficients(analyze_study, table):
    model = fedgap.open(
        analyze_study(table[1], {"model.kind": "mlp", "rounds": 1}).run_directory
    ).model()
    with pytest.raises(fedgap.InputError, match="Only the models 'linear' and 'logistic'"):
        model.coefficients()


@pytest.fixture
def workbook_model(analyze_study, table, tmp_path):
    """A model with a date, a truth value and a percentage, from a workbook's second sheet."""
    frame, study = table
    frame["day"] = pd.Timestamp("2024-03-01") + pd.to_timedelta(frame.index % 3, "D")
    frame["smokes"], frame["oxygen"] = frame.smokes == "yes", (frame.index % 40 + 50) / 100
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for sheet in ("old", "new"):
            frame.replace("=west", "west").to_excel(book, sheet_name=sheet, index=False)
    data = {"path": str(tmp_path / "t.xlsx"), "sheet": "new"}
    study["data"] |= data | {"features": ["day", "smokes", "oxygen", "ward"]}
    model = fedgap.open(analyze_study(study, {"rounds": 3}).run_directory).model()
    return frame.replace("=west", "west"), model, model.predict(tmp_path / "t.xlsx")


def test_equivalent_spellings_give_equal_predictions(workbook_model, tmp_path, caplog):
    frame, model, expected = workbook_model
    frame.to_excel(tmp_path / "other.xlsx", index=False)
    frame.to_csv(tmp_path / "other.csv", index=False, encoding="utf-16")
    for rows in (
        tmp_path / "other.xlsx",
        tmp_path / "other.csv",
        frame[frame.columns[::-1]],
        dict(frame.items()),
        frame.assign(smokes=frame.smokes * 1.0),
        frame.assign(ward=frame.ward.where(frame.index % 2 == 0, frame.ward.str.upper())),
        frame.assign(oxygen=[f"{100 * value:.0f}%" for value in frame.oxygen]),
    ):
        assert model.predict(rows) == pytest.approx(expected)
    assert model.predict(frame.iloc[5].to_dict()) == pytest.approx(expected[5:6])
    assert not caplog.records


def test_unknown_values_warn_or_raise(workbook_model, caplog):
    frame, model, _ = workbook_model
    blank = model.predict(frame.assign(ward=np.nan))
    assert model.predict(frame.assign(ward="south")) == pytest.approx(blank)
    assert "'ward' has 'south', which the study's table lacks" in caplog.text
    model.predict(frame.assign(oxygen=100 * frame.oxygen))
    assert "'oxygen' is about 69.5 here, and was 0.695" in caplog.text
    with pytest.raises(fedgap.InputError, match="'smokes' has 'no', 'yes'"):
        model.predict(frame.assign(smokes=np.where(frame.smokes, "yes", "no")))


@pytest.mark.parametrize(
    ("categories", "value", "settings"),
    [
        (["male"] * 397 + ["female"] * 3, "M", {}),
        (["250.1"] * 10 + ["flu", "cold"] * 195, "250.10", {}),
        (["01", "02", "03", "03"] * 100, "1", {"data.text": ["code"]}),
        (["AA", "Aa", "bb", "bb"] * 100, "aa", {"data.text": ["code"]}),
    ],
)
def test_unknown_category_matches_no_input(
    analyze_study, table, tmp_path, caplog, categories, value, settings
):
    frame, study = table
    frame.assign(code=categories).to_csv(tmp_path / "t.csv", index=False)
    analysis = analyze_study(study, settings | {"rounds": 1, "data.features": ["code"]})
    columns = fedgap.open(analysis.run_directory).model().columns
    known = columns.inputs({"code": [term.category for term in columns.terms]})
    assert not caplog.records
    assert (columns.inputs({"code": value}) != known).any(axis=1).all()
    assert f"'code' has {value!r}" in caplog.text


def test_third_value_in_binary_column_is_rejected(analyze_study, table, caplog):
    frame, study = table
    columns = fedgap.open(analyze_study(study, {"rounds": 1}).run_directory).model().columns
    columns.inputs(frame.assign(smokes="NO"))
    assert not caplog.records
    with pytest.raises(fedgap.InputError, match="has 'Y', but the model knows only 'yes' and 'no'"):
        columns.inputs(frame.assign(smokes="Y"))


def test_cell_and_reference_are_selected_by_name(analyze_study, table):
    overrides = {"rounds": 2, "references": ["none"], "sweep": {"cells": [{"name": "plain"}]}}
    logs = fedgap.open(analyze_study(table[1] | overrides).run_directory)
    for index, name in enumerate(("plain", "none")):
        assert (logs.model(cell=name).vector == logs.model(cell=index).vector).all()
