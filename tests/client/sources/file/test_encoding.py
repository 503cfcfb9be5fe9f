"""`data.encoding`, and the note on an encoding that was guessed."""

import pytest

from fedgap.protocol.errors import InputError


def test_detected_encoding_is_noted_and_can_be_overridden(open_file_source, tmp_path):
    rows = [f"{site},{x},{x * x}\n" for site in ("Москва", "Казань") for x in range(10)]
    (tmp_path / "t.csv").write_text("site,x,y\n" + "".join(rows), "cp1251")
    options = {"path": "t.csv", "target": "y", "client_column": "site"}
    detected, explicit = (
        open_file_source(**options).population,
        open_file_source(**options, encoding="cp1251").population,
    )
    assert detected.names == explicit.names == ("Казань", "Москва")
    (note,) = set(detected.notes) - set(explicit.notes)
    assert "t.csv was guessed as Windows-1251" in note
    with pytest.raises(InputError, match=r"data\.encoding.*'ansi-ish' is not a text encoding"):
        open_file_source(**options, encoding="ansi-ish")
