"""A file as people save it reads like a clean one, splits included."""

import gzip
import re

import pytest

from shardmill.errors import DataError
from shardmill.sources.text_files import HEAD_BYTES
from tests.support.data.reading import read, saved, shrink_pieces

CLEAN = """\
city|amount|order_date|paid
Zürich|1234.5|2024-01-15|true
São Paulo|-20.25|2024-02-03|false
Málaga||2024-03-28|true
|0|2024-04-05|false
Köln|3.125||true
Besançon|98765.75|2023-11-02|false
"""
FEATURES = {"city": "category", "amount": "number", "order_date": "timestamp"}
OPTIONS = {"label": {"column": "paid", "task": "binary"}, "shares": {"eval": 0.35, "test": 0.35}}
HEADER, BODY = CLEAN.split("\n", 1)


def commas(text=CLEAN):
    return text.replace("|", ",")


def dates(spelling):
    return commas(re.sub(r"(\d{4})-(\d\d)-(\d\d)", spelling, CLEAN))


def cells(change):
    return "".join(",".join(change(line.split("|"))) + "\n" for line in CLEAN.splitlines())


SAVED = {
    "semicolons": CLEAN.replace("|", ";"),
    "tabs": CLEAN.replace("|", "\t"),
    "bars": CLEAN,
    "decimal commas": CLEAN.replace(".", ",").replace("|", ";"),
    "thousands": CLEAN.replace(".", ",").replace("98765", "98.765").replace("|", "\t"),
    "bracketed negatives": commas().replace("-20.25", "(20.25)"),
    "byte order mark": commas().encode("utf-8-sig"),
    "windows text": commas().encode("cp1252"),
    "utf-16": CLEAN.replace("|", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + commas()).encode("utf-16-be"),
    "utf-32": commas().encode("utf-32"),
    "crlf": commas().replace("\n", "\r\n"),
    "cr": commas().replace("\n", "\r"),
    "no last line end": commas().rstrip(),
    "titles": "Orders; all cities\ncity\nExported,2024-05-01,,\n\n" + commas(),
    "separator hint": "sep=;\n" + CLEAN.replace("|", ";"),
    "blank rows": commas().replace("\n", "\n\n,,,\n  \n"),
    "header case and spaces": " City ,AMOUNT,Order Date,Paid\n" + commas(BODY),
    "header again": commas().replace("Köln", commas(HEADER) + "\nKöln"),
    "column order": cells(reversed),
    "all quoted": cells(lambda row: [f'"{cell}"' for cell in row]),
    "padded": cells(lambda row: [f' "{cell}"' for cell in row]),
    "trailing delimiter": commas(HEADER + "\n" + BODY.replace("\n", ",\n")),
    "NA": cells(lambda row: [cell or "NA" for cell in row]),
    "null": cells(lambda row: [cell or "null" for cell in row]),
    "capital booleans": commas().replace("true", "TRUE").replace("false", "False"),
    "day first": dates(r"\3/\2/\1"),
    "month first": dates(r"\2/\3/\1"),
    "dotted dates": dates(r"\3.\2.\1"),
    "midnight": dates(r"\1-\2-\3T00:00:00Z"),
}


@pytest.fixture
def clean(tmp_path):
    return read(saved(tmp_path, commas(), "clean.csv"), FEATURES, **OPTIONS)


def test_the_clean_file(clean):
    assert clean.columns == {
        "city": ["Zürich", "São Paulo", "Málaga", "", "Köln", "Besançon"],
        "amount": [1234.5, -20.25, None, 0, 3.125, 98765.75],
        "order_date": [1705276800, 1706918400, 1711584000, 1712275200, None, 1698883200],
        "label": ["true", "false"] * 3,
    }


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_reads_like_the_clean_file(tmp_path, clean, form):
    assert read(saved(tmp_path, SAVED[form]), FEATURES, **OPTIONS) == clean


@pytest.mark.parametrize("totals", ["Total,99983.125,,", '"Grand Total:","99,983.125",,\r\n,,,\r\n', "SUM,1"])
@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
@pytest.mark.parametrize("piece_bytes", [70, len(BODY.encode()), 2**20])
def test_a_last_row_of_totals_is_rejected(tmp_path, monkeypatch, clean, totals, name, piece_bytes):
    shrink_pieces(monkeypatch, piece_bytes)
    data = (commas() + totals).encode()
    path = saved(tmp_path, gzip.compress(data) if name.endswith("gz") else data, name)
    result = read(path, {"city": "category", "amount": "number"}, decimal=".")
    assert result.columns == {name: clean.columns[name] for name in ("city", "amount")}
    assert [(each.place, each.reason) for each in result.rejects] == [("line 8", "is a row of totals")]


@pytest.mark.parametrize(
    "rows", ["Total,1\nShell,2\nTotal,3\n", "Shell,1\nTotal,2\nBP,3\n", 'a,1\nb,2\n"c\nTotal,",3\n']
)
def test_a_category_may_be_called_total(tmp_path, rows):
    assert read(saved(tmp_path, "firm,x\n" + rows), {"x": "number"}).columns == {"x": [1, 2, 3]}


@pytest.mark.parametrize("word", ["−3", "€", "é", "Ã", "😀", "漢字", "½°"])
def test_utf8_is_never_taken_for_windows_text(tmp_path, word):
    assert read(saved(tmp_path, f"x\n{word}\n"), {"x": "category"}).columns == {"x": [word]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(3))
def test_the_sampled_head_may_end_inside_a_character(tmp_path, encoding, shift):
    words = ["a" * (shift + 1), *["漢😀" * 500] * (HEAD_BYTES // 3000 + 1)]
    path = saved(tmp_path, "\n".join(["x", *words]).encode(encoding))
    assert read(path, {"x": "category"}, split="train").columns == {"x": words}


def test_windows_text_beyond_the_sampled_head_names_the_option(tmp_path):
    path = saved(tmp_path, ("x\n" + ("a" * 1023 + "\n") * 1024 + "é\n").encode("cp1252"))
    with pytest.raises(DataError, match="line 1026, is not utf-8 text.*`encoding: cp1252`"):
        read(path, {"x": "category"})
    assert read(path, {"x": "category"}, encoding="cp1252").columns["x"][-1] == "é"


def test_a_header_may_hold_another_delimiter(tmp_path):
    features = {"x": "number", "price": {"type": "number", "column": "price, net"}}
    expected = {"x": [3], "price": [1.5]}
    assert read(saved(tmp_path, "price, net;size;x\n1,5;2,5;3\n"), features).columns == expected
    path = saved(tmp_path, "price, net;size, net, in m;x\n1,5;2,5;3\n")
    with pytest.raises(DataError, match="check `delimiter`"):
        read(path, features)
    assert read(path, features, delimiter=";").columns == expected


@pytest.mark.parametrize(
    ("city", "encoding"), [("Москва", "cp1251"), ("Αθήνα", "cp1253"), ("東京都", "shift_jis")]
)
def test_another_code_page_asks_for_its_name(tmp_path, city, encoding):
    path = saved(tmp_path, ("id,city\n" + "".join(f"{n},{city}\n" for n in range(20))).encode(encoding))
    with pytest.raises(DataError, match="`encoding:`"):
        read(path, {"id": "number", "city": "category"})
    assert read(path, {"city": "category", "id": "number"}, encoding=encoding).columns["city"] == [city] * 20
