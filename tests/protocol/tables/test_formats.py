"""Workbooks, tables over the size limit, and corrupt files."""

import datetime
import io
import random
import tracemalloc
from contextlib import suppress

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal

from fedgap.protocol.errors import InputError
from fedgap.protocol.tables import read_table

ROWS = [
    ["Trial 7; spring, 2024"],
    [],
    ["site", "dose\n(mg)", "note", "day"],
    [1001, 1.234, "1,5", datetime.date(2024, 2, 1)],
    ["007", 5.678, "a\tb", datetime.date(2024, 2, 2)],
    [1001, None, "2,5", datetime.date(2024, 2, 1)],
]


def write_workbook(file, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(file)
    return file


@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
def test_a_workbooks_numbers_keep_their_values_and_its_codes_their_spelling(tmp_path, options):
    table = read_table(write_workbook(tmp_path / "t.xlsx", Data=ROWS), **options)
    assert table.names == ("site", "dose (mg)", "note", "day")
    assert table.read_labels("site").values == ("007", "1001")
    assert_array_equal(table.read_numbers("dose (mg)"), [1.234, 5.678, np.nan])
    assert table.read_categories("day").values == ("2024-02-01", "2024-02-02")
    with pytest.raises(InputError, match=r"line 5: 'a b' in column 'note'"):
        table.read_numbers("note")


def test_numbers_that_a_workbook_holds_as_text_are_read_as_in_a_text_file(tmp_path):
    rows = [["rate", "income"], ["0,65", "38.072"], ["0,2", "1.250"]]
    table = read_table(write_workbook(tmp_path / "t.xlsx", Data=rows))
    assert [*table.read_numbers("rate"), *table.read_numbers("income")] == [0.65, 0.2, 38072, 1250]


def test_a_sheet_is_chosen_by_name_or_number(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", About=[["By"], ["us"]], Data=ROWS)
    assert len(read_table(path, sheet="data")) == len(read_table(path, sheet=2)) == 3
    assert read_table(path, sheet=1).names == ("By",)
    with pytest.raises(InputError, match=r"no sheet 3\. It has 'About', 'Data'"):
        read_table(path, sheet=3)
    with pytest.raises(InputError, match="is not a workbook"):
        read_table(np.ones(3), sheet="Data")


COVER = [["Exported by the registry"], [], ["Version", 3]]
METADATA = [["Author", "Registry"], ["Version", "3a"]]
LONG_TABLE = [["site", "age"], *[["a", age] for age in range(10)]]


@pytest.mark.parametrize(
    "sheets",
    [
        {"Cover": COVER, "Data": ROWS},
        {"Empty": [], "Data": ROWS, "Cover": COVER},
        {"Data": ROWS, "Metadata": METADATA},
        {"Data": ROWS, "Later": ROWS + ROWS[3:]},
    ],
    ids=lambda sheets: "-".join(sheets),
)
def test_the_sheet_with_the_table_is_read_and_the_others_are_named(tmp_path, sheets):
    table = read_table(write_workbook(tmp_path / "t.xlsx", **sheets))
    assert (table.names, len(table)) == (("site", "dose (mg)", "note", "day"), 3)
    (note,) = table.reading_notes
    assert all(repr(name) in note for name in sheets)
    assert "--sheet" in note
    with pytest.raises(InputError, match=r"sheet 'Data' has no column 'x'.*`sheet = "):
        table.resolve_name("x")


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_read_only_if_it_is_named(tmp_path, state):
    workbook = openpyxl.load_workbook(
        path := write_workbook(tmp_path / "t.xlsx", Old=LONG_TABLE, Data=ROWS)
    )
    workbook["Old"].sheet_state = state
    workbook.save(path)
    assert (len(read_table(path)), len(read_table(path, sheet="Old"))) == (3, 10)


@pytest.mark.parametrize(
    ("sheets", "problem"),
    [
        ({"Metadata": METADATA, "Data": LONG_TABLE}, "more than one"),
        ({"Cover": COVER, "Other": ROWS, "Data": LONG_TABLE}, "more than one"),
        ({"Data": []}, "no visible one"),
    ],
)
def test_ambiguous_workbook_error_lists_its_sheets(tmp_path, sheets, problem):
    with pytest.raises(InputError, match=f'{problem}.*`sheet = "Data"`.*--sheet') as raised:
        read_table(write_workbook(tmp_path / "t.xlsx", **sheets))
    assert all(repr(name) in str(raised.value) for name in sheets)


def test_oversized_array_is_rejected_before_reading(tmp_path):
    path = tmp_path / "large.npy"
    np.lib.format.open_memmap(path, "w+", np.float64, (6_000_000, 100))  # a sparse file
    tracemalloc.start()
    with pytest.raises(InputError, match=r"4\.8 GB, past the limit of 4 GB"):
        read_table(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.unlink()
    assert peak < 1e7


def build_sample_files():
    columns = {"site": np.array(list("abab")), "x": np.arange(4) / 2, "y": np.arange(4)}
    npy, npz, parquet = io.BytesIO(), io.BytesIO(), io.BytesIO()
    np.save(npy, np.eye(4))
    np.savez(npz, **columns)
    pyarrow.parquet.write_table(pa.table(columns), parquet)
    text = (
        'Title\n\nsite,x,y,z\nZürich,1.5,"$1,200",3+\nb,-2e3,$5,1\n"c, d",NA,($7),2\nb,0,$1,12%\n'
    )
    files = {
        "npy": npy,
        "npz": npz,
        "parquet": parquet,
        "xlsx": write_workbook(io.BytesIO(), Data=ROWS),
    }
    texts = {"csv": text.encode(), "txt": text.replace(",", " ").encode("utf-16")}
    return {suffix: file.getvalue() for suffix, file in files.items()} | texts


PIECES = [*(bytes([c]) for c in b',;\t|" \n\r\0.-+()%$e9#\xff'), b"", b"9" * 400, b"sep=", b"Total"]


def corrupt_bytes(content, generator):
    for _ in range(generator.randint(1, 6)):
        start = generator.randrange(len(content) + 1)
        end = start + generator.choice([0, 1, 1, 1, 1, 1, 8, 10_000])
        content = (
            content[:start] + generator.choice([*PIECES, generator.randbytes(1)]) + content[end:]
        )
    return content


def read_all_columns(path, **options):
    table = read_table(path, **options)
    for name in table.names:
        with suppress(InputError):
            assert len(table.read_labels(name).codes) == len(table)
        with suppress(InputError):
            values = (
                table.read_numbers(name)
                if table.is_numeric(name)
                else table.read_categories(name).codes
            )
            assert values.shape == (len(table),)
            assert not np.isinf(values).any()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["csv", "txt", "npy", "npz", "parquet", "xlsx"])
def test_corrupt_file_is_read_or_raises_input_error(tmp_path, suffix):
    path, content, generator = (
        tmp_path / f"t.{suffix}",
        build_sample_files()[suffix],
        random.Random(0),
    )
    path.write_bytes(content)
    read_all_columns(path)
    for _ in range(80):
        path.write_bytes(corrupt_bytes(content, generator))
        with suppress(InputError):
            read_all_columns(path, **generator.choice([{}, {}, {"columns": list("abcd")}]))
