"""Common variants of a text file give the clean file's table, or an error with the cause."""

import csv
import gzip
import re
import shlex
import tomllib
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fedgap.protocol.config.settings import apply_overrides, parse_settings
from fedgap.protocol.errors import InputError
from fedgap.protocol.tables import read_table

CLEAN = """hospital,age,blood pressure,dose
Zürich,63,145.5,1.25
Zürich,67,160.0,
São Paulo,41,130.25,1234.5
Long Beach,56,120.0,-0.075
"""
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "big-endian UTF-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "dollars": CLEAN.replace("1234.5", '"$1,234.50"').replace("-0", "-$0"),
    "euros": GERMAN.replace("1234,5", "1.234,50 €").replace("1,25", "1,25 €").encode("cp1252"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + HEADER + "\n" + ROWS[0] + "  \n" + "".join(ROWS[1:]) + "\n\n",
    "rows of separators": HEADER + ROWS[0] + ",,,\n" + "".join(ROWS[1:]) + ",,,\n",
    "title": "Trial 7, spring export\n\n" + CLEAN,
    "padded title": "Trial 7,,,\nExported,2024,,\n,,,\n" + CLEAN,
    "title of two lines": '"Trial 7\nspring",,,\r\n\r\n' + CLEAN.replace("\n", "\r\n"),
    "title with a comma over semicolons": "\ufeffTrial 7, spring\r\n\r\n" + GERMAN,
    "separator line": "sep=;\n" + GERMAN,
    "other case and spaces": " Hospital,AGE ,BloodPressure,Dose\n" + "".join(ROWS),
    "spaces before quotes": CLEAN.replace(",", ", ").replace("145.5", '"145.5"'),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "one decomposed accent": CLEAN.replace("ü", unicodedata.normalize("NFD", "ü"), 1),
    "NUL padding": CLEAN.replace("Zürich", "Zürich\0", 1),
    "typographic minus": CLEAN.replace("-", "−"),
    "a spreadsheet's error": CLEAN.replace("160.0,", "160.0,#DIV/0!"),
    "NA": CLEAN.replace("160.0,", "160.0, NA"),
}


def read_column(table, name):
    return table.read_numbers(name) if table.is_numeric(name) else table.read_categories(name)


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, /, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, **options)

    return write_and_read


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_table(read_text, variant):
    table = read_text(VARIANTS[variant])
    assert len(table.names) == 4
    hospitals = table.read_labels("hospital")
    assert hospitals.values == ("Long Beach", "São Paulo", "Zürich")
    assert hospitals.codes.tolist() == [2, 2, 1, 0]
    assert_array_equal(read_column(table, "age"), [63, 67, 41, 56])
    assert_array_equal(read_column(table, "blood pressure"), [145.5, 160, 130.25, 120])
    assert_array_equal(read_column(table, "dose"), [1.25, np.nan, 1234.5, -0.075])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (HEADER, "no rows of data"),
        (CLEAN.replace("160.0,", "160.0"), "line 3 has 3 cells"),
        (CLEAN + "Total,227,555.75,\n", "line 6 looks like a summary"),
        (CLEAN.replace(",dose", ""), "line 1 has 3 names"),
        ("x\n1,5\n2,25\n3,5\n", "line 1 has 1 names"),
        ("a,b\n" + "1,x\n" * 99 + '2,"y\n3,z\n', "line 101 has a quote"),
        ("a,b\n" + "1,x\n" * 99 + '2,"y\n3,"z"\n4,x\n', "line 101 has a quote"),
        ("0,1,2,3\n5,3,2,2\n7,0,0,1\n", "names or data"),
        (bytes(range(256)), "cannot be read"),
    ],
    ids=range(10),
)
def test_malformed_file_error_names_the_cause(read_text, text, cause):
    with pytest.raises(InputError, match=cause):
        read_text(text)


@pytest.mark.parametrize("row", [0, 1, 2500])
def test_invalid_cell_is_an_error_only_in_a_used_column(read_text, row):
    lines = [f"{index},{index}.5\n" for index in range(3000)]
    lines[row] = f"{row},about 3\n"
    table = read_text("Title\n\nid,dose\n\n" + "".join(lines))
    assert_array_equal(read_column(table, "id"), np.arange(3000))
    assert table.is_numeric("dose")
    with pytest.raises(
        InputError, match=rf"line {row + 5}: 'about 3' in column 'dose'.*`missing = "
    ):
        read_column(table, "dose")


def test_one_accent_far_down_decides_the_encoding(read_text):
    text = "a,b\n" + "1,x\n" * 99_999 + "2,Zürich\n"
    for encoding in ("cp1252", "utf-8"):
        assert read_text(text.encode(encoding)).read_labels("b").values == ("Zürich", "x")


@pytest.mark.parametrize("repeat_count", [1, 100])
@pytest.mark.parametrize(
    ("encoding", "cities"),
    [
        ("cp1250", ["Łódź", "Gdańsk", "Wrocław"]),
        ("cp1251", ["Москва", "Казань", "Омск"]),
        ("gbk", ["北京", "上海", "广州"]),
        ("cp932", ["東京", "さいたま", "つくば"]),
        ("cp1252", ["Zürich", "Köln", "Gießen"]),
        ("latin-1", ["São Paulo", "Goiânia", "Belém"]),
        ("utf-16", ["Zürich", "Łódź", "北京"]),
        ("utf-16-le", ["Zürich", "Łódź", "Bern"]),
    ],
)
def test_encoding_is_detected(read_text, encoding, cities, repeat_count):
    text = "city,age\n" + "".join(f"{city},41\n" for city in cities) * repeat_count
    table = read_text(text.encode(encoding))
    assert table.read_labels("city").values == tuple(sorted(cities))
    assert bool(table.reading_notes) != encoding.startswith("utf")


def test_explicit_encoding_overrides_detection(read_text):
    content = "city,age\nLogroño,41\n".encode("cp1252")
    for encoding, city in (("cp1252", "Logroño"), ("cp1250", "Logrońo")):
        table = read_text(content, encoding=encoding)
        assert table.read_labels("city").values == (city,)
        assert not table.reading_notes
    assert read_text("\ufeffcity,age\nBern,41\n", encoding="utf-8").names == ("city", "age")
    with pytest.raises(InputError, match=r"cannot be read as text.*`encoding = "):
        read_text(content, encoding="utf-8")


def read_single_column(read_text, cells, **options):
    return read_text("id\tv\n" + "".join(f"r{i}\t{c}\n" for i, c in enumerate(cells)), **options)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["65.3%", "-7 %", "0", "NA", "(2%)"], [0.653, -0.07, 0, np.nan, -0.02]),
        (["65,3 %", "100 %"], [0.653, 1]),
        (["$38,072", "$950"], [38072, 950]),
        (["$1,200.50", "-$3", "$-4", "($5.00)", "$ (6)", "7"], [1200.5, -3, -4, -5, -6, 7]),
        (["1.200,50 €", "-3 €", "(4 €)"], [1200.5, -3, -4]),
        (["CHF 1'200.5", "CHF 3"], [1200.5, 3]),
        (["5 EUR", "1e+2"], [5, 100]),
        ([*range(60, 90), "90+"], range(60, 91)),
    ],
)
def test_units_and_signs_are_parsed(read_text, cells, numbers):
    assert_array_equal(read_column(read_single_column(read_text, cells), "v"), numbers)


@pytest.mark.parametrize(
    ("cells", "invalid_cell"),
    [
        (["12%", "7%", "5"], "5"),
        (["$12", "$7", "€5"], "€5"),
        ([*range(30), "<0.1"], "<0.1"),
        (["1", "2", "3", "1", "5%"], "1"),
    ],
)
def test_mixed_units_are_rejected(read_text, cells, invalid_cell):
    with pytest.raises(InputError, match=f"'{invalid_cell}' in column 'v' is not a number"):
        read_column(read_single_column(read_text, cells), "v")


@pytest.mark.parametrize("bound", ["3+", ">2", "≥ 3", "3 or more", "3-5"])
@pytest.mark.parametrize("rows", [4, 4000])
def test_a_few_values_with_a_bound_are_categories(read_text, bound, rows):
    column = read_column(read_single_column(read_text, [0, 1, 2] * rows + [bound, "NA"]), "v")
    assert (column.values, column.codes[-3:].tolist()) == (("0", "1", "2", bound), [2, 3, -1])


@pytest.mark.parametrize("invalid_cell", ["n.d.", 'the "odd" one\'s', "a\\b"])
def test_each_suggested_setting_works_as_it_is_printed(read_text, invalid_cell):
    cells = [*range(30), invalid_cell]
    with pytest.raises(InputError) as raised:
        read_column(read_single_column(read_text, cells), "v")
    message = str(raised.value)
    study_options = [tomllib.loads(text) for text in re.findall("`(.*?)` under", message)]
    flags = [shlex.split(text)[0] for text in re.findall(r"--set (.*?\][}]?')", message)]
    assert study_options == [apply_overrides({}, parse_settings([flag]))["data"] for flag in flags]
    as_missing, as_text = (
        read_column(read_single_column(read_text, cells, **options), "v")
        for options in study_options
    )
    assert np.isnan(as_missing[-1])
    assert as_text.values[-1] == invalid_cell


@pytest.mark.parametrize(
    ("text", "point", "comma"),
    [("a;b\n1;1,234\n2;5,678\n", 1234, 1.234), ("a;b\n1;1.234\n2;5.678\n", 1.234, 1234)],
)
def test_ambiguous_decimal_mark_requires_the_option(read_text, text, point, comma):
    with pytest.raises(InputError, match=r"line 2.*`decimal = "):
        read_text(text).read_numbers("b")
    assert read_text(text, decimal=".").read_numbers("b")[0] == point
    assert read_text(text, decimal=",").read_numbers("b")[0] == comma
    assert read_text(text.replace("\n1;", "\n1.5;")).read_numbers("b")[0] == point
    assert read_text(text.replace("\n1;", "\n1,5;")).read_numbers("b")[0] == comma


def test_a_file_without_a_header_keeps_its_first_row(read_text):
    text = "32,?,0,.7\n34,1,250,?\n0,4,0,-.5\n"
    table = read_text(text, columns=["age", "cp", "chol", "peak"], missing={"Chol": 0})
    expected = [[32, np.nan, np.nan, 0.7], [34, 1, 250, np.nan], [0, 4, np.nan, -0.5]]
    assert_array_equal(np.transpose([*map(table.read_numbers, table.names)]), expected)
    assert_array_equal(read_text(text).read_numbers("column 1"), [32, 34, 0])
    assert len(read_text("Basel\n" + text, columns=list("abcd"))) == 3
    assert len(read_text("A,B,C,D\n" + text, columns=list("abcd"))) == 3
    with pytest.raises(InputError, match="has no header"):
        read_text(text).resolve_name("age")
    with pytest.raises(InputError, match="4 columns, but `columns` has 3"):
        read_text(text, columns=list("abc"))
    with pytest.raises(InputError, match="line 1 looks like a header"):
        read_text("w,x,y,z\n" + text, columns=list("abcd"))


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2.0\n3.0 40.0\n",
        "  1.5  -2.0\n  3.0  40.0\n",
        "# x y\n1.5e+00 -2.0e+00\n3.0e+00 4.0e+01\n",
        "0,1\n1.5,-2.0\n3.0,40.0\n",
        ",0,1\n0,1.5,-2.0\n1,3.0,40.0\n",
        "place,2019,2020\nOslo,1.5,-2\nLyon,3.0,40\n",
        "1,5;-2,0\n3,0;40,0\n",
    ],
)
def test_matrices_as_numpy_and_data_frames_write_them(read_text, text):
    table = read_text(text)
    assert_array_equal(
        np.transpose([*map(table.read_numbers, table.names[-2:])]), [[1.5, -2], [3, 40]]
    )


def test_compressed_text(tmp_path):
    path = tmp_path / "table.csv.gz"
    path.write_bytes(gzip.compress(CLEAN.encode()))
    assert_array_equal(read_table(path).read_numbers("age"), [63, 67, 41, 56])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["Zürich", "St. John's", "a;b", "Paris, TX", 'the "Mayo"', "x\ny"]),
            st.floats(allow_nan=False, allow_infinity=False),
            st.integers(-9999, 9999),
        ),
        min_size=2,
        max_size=30,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
)
def test_csv_round_trip(tmp_path_factory, rows, separator, mark):
    path = tmp_path_factory.mktemp("written") / "table.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(["site", "x", "n"])
        writer.writerows((site, f"{x:.17e}".replace(".", mark), n) for site, x, n in rows)
    table = read_table(path)
    sites = table.read_labels("site")
    assert [sites.values[code] for code in sites.codes] == [r[0].replace("\n", " ") for r in rows]
    assert np.transpose([*map(table.read_numbers, ["x", "n"])]).tolist() == [
        [x, n] for _, x, n in rows
    ]


@pytest.mark.parametrize("unit", ["x", "words, and more; ", 'a "quote", a line\n', "one; two\n"])
@pytest.mark.parametrize("row", [0, 90])
@pytest.mark.parametrize("separator", ",;")
def test_a_cell_may_be_of_any_length(tmp_path, unit, row, separator):
    note = unit * (200_000 // len(unit)) + "end"
    rows = [[number, note if number == row else "none", 0.5] for number in range(100)]
    with (tmp_path / "notes.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["id", "note", "dose"], *rows])
    table = read_table(tmp_path / "notes.csv")
    assert_array_equal(table.read_numbers("id"), np.arange(100))
    assert table.read_numbers("dose").sum() == 50
    notes = table.read_categories("note")
    assert notes.values[notes.codes[row]].split() == note.split()
