"""Numbers that are codes or dates get a note, and quantities get none."""

import datetime

import numpy as np
import pytest

ROW_COUNT = 400


@pytest.fixture
def get_notes(write_csv, open_file_source):
    def get_notes(columns, **options):
        path = write_csv({"site": np.arange(ROW_COUNT) % 4} | columns)
        notes = open_file_source(
            path=path, target="y", client_column="site", **options
        ).population.notes
        return [note for note in notes if note.startswith("Read as quantities")]

    return get_notes


def test_codes_are_detected_by_name_or_held_out_risk(get_notes):
    generator = np.random.default_rng(0)
    unit, age = generator.integers(6, size=ROW_COUNT), generator.integers(20, 80, ROW_COUNT)
    y = np.array([0, 3, -2, 4, -1, 2])[unit] + age / 10 + generator.normal(size=ROW_COUNT)
    columns = {"unit": 10 * unit, "age": age, "y": y}
    columns["zip"] = generator.integers(10_000, 99_999, ROW_COUNT)
    (note,) = get_notes(columns)
    assert "look like codes" in note
    assert note.endswith(": unit; zip.")
    assert not get_notes(columns, text=["unit"], features=["unit", "age"])


def test_dates_are_detected_but_similar_quantities_are_not(get_notes):
    generator = np.random.default_rng(1)
    days, start = generator.integers(1500, size=ROW_COUNT), datetime.date(2020, 1, 1)
    columns = {
        "seen": 43_831 + days,
        "dob": generator.integers(12_000, 36_000, ROW_COUNT),
        "left": [f"{start + datetime.timedelta(int(day)):%Y%m%d}" for day in days],
        "income": generator.normal(43_000, 6000, ROW_COUNT).round(),
        "revenue": generator.integers(19_500_000, 20_500_000, ROW_COUNT),
        "y": generator.normal(size=ROW_COUNT),
    }
    (note,) = get_notes(columns)
    assert note.endswith(": seen (serial date); dob (serial date); left (YYYYMMDD).")
