"""The roles that `init` infers. Column names are neutral wherever the values should suffice."""

import numpy as np
import pytest

import fedgap

ROWS = np.arange(480)
SITE = ROWS // 40


@pytest.fixture(params=[0, pytest.param(1, marks=pytest.mark.slow)])
def generator(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def infer_data(init_study, generator):
    """infer_data(columns, signal): [data] for twelve sites, where y is x + signal + noise."""

    def infer_data(columns, signal=0, shuffled=False, **settings):
        x, noise = generator.normal(size=(2, len(ROWS)))
        order = generator.permutation(ROWS) if shuffled else ROWS
        columns = {"x": x, "y": x + signal + noise} | columns
        ordered = {name: np.asarray(values)[order] for name, values in columns.items()}
        return init_study(ordered, **{"model": "linear"} | settings)["data"]

    return infer_data


def test_site_level_and_increasing_features_are_kept(infer_data, generator):
    arm, beds, dose = SITE % 2, generator.integers(50, 90, 12)[SITE], ROWS % 40
    columns = {"site": SITE, "arm": np.where(arm, "drug", "placebo"), "beds": beds, "dose": dose}
    data_settings = infer_data(columns | {"day": ROWS}, 3 * arm + dose / 4)
    assert data_settings["features"][:4] == ["x", "arm", "beds", "dose"]
    assert "group_column" not in data_settings
    assert "text" not in data_settings


def test_row_number_is_kept_only_if_predictive(infer_data, generator):
    columns = {"site": ROWS % 12, "n": ROWS, "serial": 10**6 + generator.permutation(10**5)[ROWS]}
    assert infer_data(columns)["features"] == ["x"]
    assert infer_data(columns, ROWS / 50)["features"] == ["x", "n"]


def test_row_number_that_only_identifies_sites_is_excluded(infer_data):
    assert infer_data({"site": SITE, "n": ROWS, "other": SITE + 100}, 0 * SITE)["features"] == ["x"]
    assert infer_data({"site": SITE, "n": ROWS}, SITE)["features"] == ["x"]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("restarts", [False, True])
def test_an_id_that_repeats_within_a_site_is_the_group(infer_data, generator, shuffled, restarts):
    person = ROWS // 4
    columns = {"site": SITE, "k": person % 10 if restarts else person, "wave": ROWS % 4}
    columns["height"] = generator.normal(size=120)[person]
    data_settings = infer_data(columns, generator.normal(size=120)[person], shuffled)
    assert (data_settings["client_column"], data_settings["group_column"]) == ("site", "k")
    assert data_settings["features"] == ["x", "wave", "height"]


@pytest.mark.parametrize("name", ["district", "inst", "region", "schoolid", "provnum", "city"])
def test_client_column_is_inferred_from_name(infer_data, name):
    data_settings = infer_data({name: 3 * SITE, "sex": ROWS % 2}, shuffled=True)
    assert (data_settings["client_column"], data_settings["features"]) == (name, ["x", "sex"])


def test_client_column_is_inferred_from_values(infer_data, generator):
    effect, beds = generator.normal(size=12)[SITE], generator.permutation(900)[SITE]
    assert infer_data({"beds": beds, "k": SITE}, 2 * effect)["client_column"] == "k"
    assert infer_data({"k": [f"H{n}" for n in SITE]}, shuffled=True)["client_column"] == "k"


def test_uncertain_client_column_is_only_suggested(infer_data, capsys):
    trades = np.array(["baker", "cook", "judge", "nurse", "smith", "tailor"])[ROWS % 6]
    data_settings = infer_data({"a trade": trades, "dose": SITE}, SITE**2 / 20)
    assert (data_settings["partition"], data_settings["features"]) == (
        "iid",
        ["x", "a trade", "dose"],
    )
    assert "--client-column 'a trade'" in " ".join(capsys.readouterr().out.split())


def test_codes_are_categorical_and_ordinal_values_are_numeric(infer_data, generator):
    k, zone, school = generator.integers(0, [[15], [5], [12]], (3, len(ROWS)))
    columns = {"site": SITE, "k": k, "zip_code": 10_001 + zone, "school": school}
    data_settings = infer_data(columns, 2 * generator.normal(size=15)[k] + school / 2)
    assert (data_settings["client_column"], data_settings["text"]) == ("site", ["k", "zip_code"])


def test_follow_up_time_is_excluded_and_visit_time_is_kept(infer_data, generator):
    onset, exit_time = generator.exponential(100, (2, len(ROWS)))
    for name, end in (("k", 90), ("futime", exit_time), ("time", exit_time)):
        columns = {"site": SITE, name: np.minimum(onset, end), "y": 1 * (onset < end)}
        assert infer_data(columns, model="logistic")["features"] == ["x"]
    columns = {"site": SITE, "time": ROWS % 40 / 2, "y": 1 * (onset < 2 * (ROWS % 40))}
    assert infer_data(columns, model="logistic")["features"] == ["x", "time"]


def test_predictive_column_named_after_event_is_excluded(save_table, generator):
    onset, end, family = generator.exponential([[50], [500], [1]], (3, len(ROWS)))
    ill = (onset < end) & (generator.random(len(ROWS)) < 0.5)
    columns = {"ill_at": np.where(ill, onset, 100 + end), "ill_kin": family + ill / 2, "ill": ill}
    text = fedgap.init(save_table(columns), target="ill", model="logistic").read_text(
        encoding="utf-8"
    )
    assert 'features = ["ill_kin"]' in text


def test_codes_need_not_be_integers(infer_data):
    data_settings = infer_data(
        {"hospital": 1.1 * SITE, "stage": np.array(["1", "2", "3", "3a"])[ROWS % 4]}
    )
    assert (data_settings["client_column"], data_settings["text"]) == ("hospital", ["stage"])


def test_invalid_cells_raise_only_in_used_columns(infer_data):
    notes = ["Fine", "fine", *(f"note {n}" for n in ROWS[2:])]
    ids = ["x9", *map(str, ROWS[1:])]
    assert infer_data({"site": SITE, "notes": notes, "record_id": ids})["features"] == ["x"]
    with pytest.raises(fedgap.InputError, match="'x9' in column 'weight'"):
        infer_data({"site": SITE, "weight": ids})


def test_small_integer_target_is_categorical_unless_values_are_rare(init_study, generator):
    columns = {"site": SITE, "x": generator.normal(size=len(ROWS))}
    assert init_study(columns | {"y": ROWS % 4})["model"]["kind"] == "logistic"
    assert init_study(columns | {"y": ROWS % 4}, model="linear")["model"]["kind"] == "linear"
    counts = np.append(generator.poisson(1.5, len(ROWS) - 1), 9)
    assert init_study(columns | {"y": counts})["model"]["kind"] == "linear"
