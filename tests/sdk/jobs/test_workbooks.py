"""Workbooks as input and as output."""

import datetime as dt
import json
import re
import sys
import tracemalloc
import zipfile
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from queue_service.sdk.jobs import sheet_limits
from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.rows import xlsx_book
from queue_service.sdk.jobs.rows.reading import open_table
from queue_service.sdk.jobs.rows.table import TableError
from tests.support.runs import read_lines
from tests.support.tables import answered, notes, prompts, saying

IN, OUT = "in.xlsx", "out.xlsx"
SHEET = "xl/worksheets/sheet1.xml"
DAY = dt.date(2024, 2, 29)
MIDNIGHT = dt.datetime.combine(DAY, dt.time())
REVIEWS = [["id", "text"], [1, "Good"], [2, "Bad"]]


def save(rows=None, arrange=lambda sheet: None, options=None, **sheets):
    """Save as Excel does, with shared strings. A cell may be (value, number format)."""
    with xlsxwriter.Workbook(IN, options) as book:
        for name, content in (sheets or {"Reviews": rows}).items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(content):
                for column, cell in enumerate(row):
                    value, form = cell if isinstance(cell, tuple) else (cell, None)
                    sheet.write(
                        number, column, value, form and book.add_format({"num_format": form})
                    )
            arrange(sheet)


def rewrite(change, part=SHEET):
    with zipfile.ZipFile(IN) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts[part] = change(parts[part].decode()).encode()
    with zipfile.ZipFile(IN, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def written(column):
    [header, *rows] = openpyxl.load_workbook(OUT).active.rows
    return [row[[cell.value for cell in header].index(column)] for row in rows]


@pytest.mark.parametrize("is_1904", [False, True])
def test_a_cell_reads_as_the_value_that_excel_shows(is_1904):
    shown = [
        ("00123", "00123"),
        ((123, "00000"), "00123"),
        ((1234567, "00000"), "1234567"),
        ((78051120, "000\\-00\\-0000"), "078-05-1120"),
        ((7, '"INV-"000'), "INV-007"),
        ((21341234, "[<=99999]00000;00000\\-0000"), "02134-1234"),
        ((612345678, '0#" "##" "##" "##" "##'), "06 12 34 56 78"),
        ((7, "0"), "7"),
        ((1299.5, '"$"#,##0.00'), "1299.5"),
        ((0.15, "0%"), "0.15"),
        (1.1 * 3, "3.3"),
        (123456789012345, "123456789012345"),
        (True, "true"),
        ((DAY, "dd/mm/yyyy"), "2024-02-29"),
        ((DAY, 14), "2024-02-29"),
        ((DAY, 31), "2024-02-29"),
        ((DAY, "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy"), "2024-02-29"),
        ((MIDNIGHT, "d/m/yy h:mm"), "2024-02-29T00:00:00"),
        ((MIDNIGHT.replace(hour=9, second=1), "d/m/yy"), "2024-02-29T09:00:01"),
        ((dt.time(9, 30), "h:mm"), "09:30:00"),
        ((1.5, "[h]:mm"), "129600.0"),
        ("a\r\nb\x07 _x0041_ <&> 😀 ", "a\nb\x07 _x0041_ <&> 😀 "),
    ]
    save([["value"], *([cell] for cell, _ in shown)], options={"date_1904": is_1904})
    assert prompts(IN, "{{ value }}") == [text for _, text in shown]


def test_text_in_several_fonts_is_read_whole_and_without_its_reading_aid():
    save([["text"], ["Good"]])
    runs = "<r><t>Ve</t></r><r><rPr><b/></rPr><t>ry</t></r><rPh><t>aid</t></rPh>"
    rewrite(lambda xml: xml.replace("<t>Good</t>", runs), "xl/sharedStrings.xml")
    assert prompts(IN, "{{ text }}") == ["Very"]


def test_a_title_gaps_and_a_repeated_header_are_skipped_and_rows_keep_their_numbers():
    rows = [["Reviews of May"], [], [None, "Id", "Review\ntext"], [None, 1, "Good"], [" "]]
    save([*rows, [None, "ID", "Review text"], [None, 2], [None, 3, "Bad", None, "note"]])
    said = answered(IN, "out.jsonl", "{{ review_text }}")
    good, empty, bad = read_lines(Path("out.jsonl"))
    assert (good["answer"], bad["answer"], bad["column_5"]) == ("Good", "Bad", "note")
    assert re.fullmatch(r"empty_row: .* \(row 7\)", empty["error"])
    assert said == [
        "Took row 3 as the header, and skipped row 1.",
        "Skipped 1 row with the header again, in row 6.",
        "Column 5 has no name, so it is called 'column_5'.",
    ]


def test_a_merged_cell_counts_for_each_of_its_rows_and_hidden_rows_run():
    def arrange(sheet):
        sheet.merge_range("A1:A2", "Shop")
        sheet.merge_range("B1:C1", "Review")
        sheet.merge_range("A3:A4", "North")
        sheet.set_row(3, options={"hidden": True})

    save([[], [None, "Title", "Text"], *([None, "Hm", text] for text in "abc")], arrange)
    template = "{{ shop }} {{ text }}"
    assert prompts(IN, template) == ["North a", "North b", " c"]
    assert "hidden or filtered out run too: 1." in " ".join(notes(IN, template))


def test_a_formula_gives_its_result_and_fails_its_row_if_it_has_none():
    def arrange(sheet):
        for row, result in enumerate([4, "four", "#N/A", ""], 1):
            sheet.write_formula(row, 1, "=A2*4", None, result)

    save([["id", "total"], [1], [2], [3], [4], [5, (None, "0.0")]], arrange)
    number, text, error, uncalculated, blank = prompts(IN, "{{ id }}:{{ total }}")
    assert (number, text, blank) == ("1:4", "2:four", "5:")
    assert error == ("invalid_cell", "The column 'total' has the error '#N/A'.")
    assert "formula with no result" in uncalculated.message
    assert prompts(IN, "{{ id }}") == list("12345")


@pytest.mark.parametrize(
    "change",
    [
        lambda xml: xml,
        lambda xml: re.sub(r' r="\w+"', "", xml),
        lambda xml: re.sub(r'<dimension ref="[^"]*"', '<dimension ref="A1"', xml),
        lambda xml: re.sub(r"<(/?)(?=\w)", r"<\1x:", xml).replace("xmlns=", "xmlns:x="),
        lambda xml: re.sub("(?=<(row|c) )", "\n  ", xml),
    ],
    ids=["excel", "no references", "wrong size", "prefixes", "indented"],
)
@pytest.mark.parametrize("has_inline_text", [False, True])
def test_each_programs_way_to_save_gives_the_same_rows_across_pages(
    monkeypatch, change, has_inline_text
):
    monkeypatch.setattr(xlsx_book, "_PAGE_BYTES", 301)
    texts = [f"<row> {number} </sheetData>" for number in range(30)]
    save([["id", "text"], *enumerate(texts)], options={"constant_memory": has_inline_text})
    rewrite(change)
    rows = open_table(Path(IN), wanted=["text"]).rows()
    assert [(row.line, row.values["text"]) for row in rows] == list(enumerate(texts, 2))


def test_the_sheet_is_the_one_with_the_columns_or_the_one_that_is_named():
    def hide_old(sheet):
        if sheet.name == "Old":
            sheet.hide()

    save(arrange=hide_old, Notes=[["Read me"]], Old=[["text"], ["Gone"]], May=REVIEWS, Blank=[])
    assert prompts(IN, "{{ text }}") == prompts(IN, "{{ text }}", sheet="2") == ["Good", "Bad"]
    assert notes(IN, "{{ text }}") == ["Read the sheet 'May'. For another, give --sheet."]
    assert prompts(IN, "{{ text }}", sheet="old") == ["Gone"]
    for sheet, words in [("Mai", "Unknown sheet 'Mai'"), ("Blank", "sheet 'Blank' is empty")]:
        with pytest.raises(TableError, match=words):
            prompts(IN, "{{ text }}", sheet=sheet)
    save(May=REVIEWS, June=REVIEWS)
    with pytest.raises(TableError, match=r"sheets 'May', 'June'\. Choose with --sheet"):
        prompts(IN, "{{ text }}")


def test_a_file_that_is_no_workbook_says_what_it_is():
    Path("in.csv").write_text("text\nGood\n")
    with pytest.raises(TableError, match="has no sheets"):
        prompts("in.csv", "{{ text }}", sheet="May")
    Path("in.csv").rename(IN)
    assert prompts(IN, "{{ text }}") == ["Good"]
    save(REVIEWS)
    whole = Path(IN).read_bytes()
    rewrite(lambda xml: xml.partition('<row r="3"')[0])
    for content, words in [
        (Path(IN).read_bytes(), "stops before its end"),
        (whole[:-100], "can't be read as a workbook"),
        (b"\xd0\xcf\x11\xe0" + bytes(100), "or one with a password"),
    ]:
        Path(IN).write_bytes(content)
        with pytest.raises(TableError, match=words):
            prompts(IN, "{{ text }}")


def test_a_workbook_keeps_its_values_formats_and_sheet_name():
    row = ["007", (42, "00000"), (DAY, "dd/mm/yyyy"), (0.15, "0%"), False]
    save([["id", "zip", "day", "share", "paid"], row])
    answered(IN, OUT, "{{ id }}")
    sheet = openpyxl.load_workbook(OUT).active
    assert sheet.title == "Reviews"
    assert [cell.value for cell in sheet[2]][:6] == ["007", "00042", MIDNIGHT, 0.15, False, "007"]
    assert [cell.number_format for cell in sheet[2]][2:4] == ["dd/mm/yyyy", "0%"]
    answered(IN, "out.parquet", "{{ id }}")
    [found] = pq.read_table("out.parquet").to_pylist()
    assert list(found.values())[:5] == ["007", "00042", DAY, 0.15, False]


@pytest.mark.parametrize("built_in", [14, 31])
def test_a_date_format_that_follows_the_locale_stays_one(built_in):
    save([["day"], [(DAY, built_in)]])
    answered(IN, OUT, "{{ day }}")
    with zipfile.ZipFile(OUT) as archive:
        assert f'<xf numFmtId="{built_in}"' in archive.read("xl/styles.xml").decode()
    assert prompts(OUT, "{{ day }}") == ["2024-02-29"]


def test_text_is_never_written_as_a_formula_a_link_or_a_number():
    texts = ["=1+1", "{=A1}", "+A1", "@SUM(A1)", "http://127.0.0.1/", "1e5", "#N/A", "<r>x</r>"]
    Path("in.json").write_text(json.dumps([{"=name": text} for text in texts]))
    answered("in.json", OUT, "{{ row['=name'] }}")
    for column in ("=name", "answer"):
        found = [(cell.value, cell.data_type, cell.hyperlink) for cell in written(column)]
        assert found == [(text, "s", None) for text in texts]
    assert prompts(OUT, "{{ answer }}") == texts


def test_a_value_that_excel_would_change_is_written_as_text():
    cells = {
        "id": (2**53 + 1, "9007199254740993"),
        "price": (Decimal("1.50"), 1.5),
        "exact": (Decimal("0.12345678901234567"), "0.12345678901234567"),
        "born": (dt.date(1850, 1, 2), "1850-01-02"),
        "at": (MIDNIGHT.replace(tzinfo=dt.UTC), "2024-02-29T00:00:00+00:00"),
        "took": (dt.timedelta(hours=30), dt.timedelta(hours=30)),
        "none": (float("nan"), None),
        "tags": (["a"], '["a"]'),
    }
    pq.write_table(pa.table({name: [cell] for name, (cell, _) in cells.items()}), "in.parquet")
    answered("in.parquet", OUT, "{{ id }}")
    assert [written(name)[0].value for name in cells] == [shown for _, shown in cells.values()]


def test_what_excel_can_not_hold_is_refused_before_any_row_is_answered(monkeypatch):
    def refused(words, **options):
        with pytest.raises(JobError, match=words):
            answered("in.jsonl", OUT, "{{ text[:2] }}", pytest.fail, **options)

    lines = [{"text": "x" * 32_767}, {"text": "😀" * 16_384}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    refused("line 2 to out.xlsx: The column 'text' has 32,768 characters")
    monkeypatch.setattr(sheet_limits, "MAX_ROWS", 1)
    refused("would have 2 rows below its header, and Excel's limit is 1")
    Path("in.jsonl").write_text(json.dumps({"text": "a"} | dict.fromkeys(map(str, range(16_380)))))
    refused("columns, and Excel's limit is 16,384")


def test_an_answer_that_is_too_long_for_its_cell_is_marked():
    save(REVIEWS)
    said = answered(IN, OUT, "{{ text }}", lambda request: saying(request["prompt"] * 9000))
    assert [cell.value for cell in written("status")] == ["truncated", "succeeded"]
    assert [len(cell.value) for cell in written("answer")] == [32_767, 27_000]
    assert "32,767 characters: 1, the first in row 2" in said[-1]
    assert prompts(OUT, "{{ answer[:3] }}")[0].code == "earlier_failure"


def test_memory_follows_neither_the_text_nor_the_rows(monkeypatch):
    def peak(count):
        def arrange(sheet):
            for number in range(count):
                sheet.set_row(number, 30)

        save([["text"], *([f"{number} {'x' * 500}"] for number in range(count))], arrange)
        tracemalloc.start()
        try:
            assert open_table(Path(IN), wanted=["text"]).count == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(xlsx_book, "_PAGE_BYTES", 1 << 13)
    few = peak(200)
    assert peak(1200) < few + 200_000


def test_without_the_libraries_the_message_names_the_extra(monkeypatch):
    save(REVIEWS)
    monkeypatch.setitem(sys.modules, "xlsxwriter", None)
    for source, output in ((IN, "out.csv"), (__file__, OUT)):
        with pytest.raises(TableError, match="extra `excel`, or run: pip install xlsxwriter"):
            answered(source, output, "{{ text }}")
