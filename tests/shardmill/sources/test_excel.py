"""Workbooks as offices keep them."""

import zipfile
from datetime import UTC, datetime

import openpyxl
import pytest

from shardmill import limits
from shardmill.errors import DataError, SpecError
from tests.support.data.reading import read, saved


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "t.xlsx")
    return folder / "t.xlsx"


def test_a_report_with_a_title_and_totals(tmp_path):
    rows = [
        ["Sales, March"],
        [],
        ["Day", "Code", "Amount", "Note"],
        [datetime(2024, 3, 4), "007", 1.234, 'two\nlines, "quoted"'],
        [],
        [datetime(2024, 3, 5, 12, 30), 7, "#N/A", None],
        ["Total", None, 1.234],
    ]
    features = {"day": "timestamp", "code": "category", "amount": "number", "note": "keep"}
    result = read(workbook(tmp_path, Sales=rows, Empty=[]), features)
    days = [datetime(2024, 3, 4, tzinfo=UTC), datetime(2024, 3, 5, 12, 30, tzinfo=UTC)]
    assert result.columns == {
        "day": [each.timestamp() for each in days],
        "code": ["007", "7"],
        "amount": [1.234, None],
        "note": ['two\nlines, "quoted"', None],
    }
    assert [(each.place, each.reason) for each in result.rejects] == [("row 7", "is a row of totals")]


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = workbook(tmp_path, March=[["x"], [3]], April=[["x"], [4]])
    with pytest.raises(SpecError, match=r"several sheets \('March', 'April'\)"):
        read(path, {"x": "number"})
    assert read(path, {"x": "number"}, sheet="april").columns == {"x": [4]}
    with pytest.raises(SpecError, match="Did you mean 'April'"):
        read(path, {"x": "number"}, sheet="Aprill")


def test_a_formula_without_a_result_is_not_taken_for_missing(tmp_path):
    with pytest.raises(DataError, match="the formula in B2 was never calculated"):
        read(workbook(tmp_path, S=[["x", "y"], [1, "=A2*2"]]), {"x": "number", "y": "number"})


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"\xd0\xcf\x11\xe0" + bytes(99), "old .xls format"), (b"x\n1\n", "not a readable")],
)
def test_other_files_are_refused(tmp_path, content, words):
    with pytest.raises(DataError, match=words):
        read(saved(tmp_path, content, "t.xlsx"), {"x": "number"})


def test_too_much_text_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "WORKBOOK_TEXT_BYTES", 100)
    with zipfile.ZipFile(path := workbook(tmp_path, S=[["x"], [1]]), "a") as archive:
        archive.writestr("xl/sharedStrings.xml", "y" * 200)
    with pytest.raises(DataError, match="the limit for a workbook"):
        read(path, {"x": "category"})
