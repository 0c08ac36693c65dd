"""A CSV file as people save it gives the clean file's rows, or a message that names the cause."""

import gzip
import io
import os
import zipfile

import pytest

from queue_service.sdk.jobs.rows.reading import open_table
from queue_service.sdk.jobs.rows.table import TableError
from queue_service.sdk.jobs.rows.text import MAX_CHARACTERS

CLEAN = 'id,review text\n007,"Café, très bon"\n2,"It’s ""1.50""\nor so"\n3,=1+1\n'
ROWS = [("007", "Café, très bon"), ("2", 'It’s "1.50"\nor so'), ("3", "=1+1")]
BODY = CLEAN.partition("\n")[2]


def separated_by(separator, end="\n"):
    return end.join(
        [
            f"id{separator}review text",
            f'007{separator}"Café, très bon"',
            f'2{separator}"It’s ""1.50""\nor so"',
            f"3{separator}=1+1",
            "",
        ]
    )


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.csv", wanted=("id", "review_text"), **options):
        (path := tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return open_table(path, wanted=wanted, **options)

    return read


def cells(table):
    return [tuple(row.values.values()) for row in table.rows()]


SAVED = {
    "clean": (CLEAN, None),
    "no final newline": (CLEAN.rstrip(), None),
    "crlf": (CLEAN.replace("\n", "\r\n"), None),
    "cr": (CLEAN.replace("\n", "\r"), None),
    "ctrl-z": (CLEAN + "\x1a", None),
    "blank lines": ("\n" + separated_by(",", "\n\n"), None),
    **{
        encoding: (CLEAN.encode(encoding), None)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "gzip": (gzip.compress(CLEAN.encode("utf-16")), None),
    "semicolons": (separated_by(";"), None),
    "tabs": (separated_by("\t"), None),
    "bars": (separated_by("|"), None),
    "declared": ("sep=~\n" + separated_by("~"), None),
    "spaces": (separated_by(", "), "spaces next to separators"),
    "empty cells": (CLEAN + ",\n ,\n", "2 rows with only empty cells, the first on line 6"),
    "empty columns": (separated_by(",", ",,\n"), None),
    "long rows": (CLEAN.replace("=1+1", "=1+1,,"), "beyond the header in 1 row, on line 5"),
    "title": (
        "Reviews, by month\n\n" + separated_by(";"),
        "line 3 as the header, and skipped line 1",
    ),
    "padded title": ("Reviews,\n,\n" + CLEAN, "line 3 as the header"),
    "title with a quote": ('"Best" reviews\n' + CLEAN, "line 2 as the header"),
    "title that is a column's name": ("Review text\n" + CLEAN, "line 2 as the header"),
    "facts above": ("From,shop\nOn,Monday\n" + CLEAN, "skipped lines 1 to 2"),
    "comments": ("# id, review text\n" + CLEAN + "# end\n", "comment"),
    "fence": (f"```csv\n{CLEAN}```\n", "code fence, on line 7"),
    "dashes": ("id,review text\n---,-----\n" + BODY, "only dashes"),
    "joined": (CLEAN.replace("3,", '\ufeff"ID",Review Text\n3,'), "header again, on line 5"),
    "other letter case": (" ID ,Review-Text\n" + BODY, None),
}


@pytest.mark.parametrize(("content", "note"), SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(read, content, note):
    table = read(content, "IN.CSV")
    assert cells(table) == cells(table) == ROWS
    assert [table.find("id"), table.find("review_text")] == table.columns
    assert table.count == 3
    assert note in " ".join(table.notes) if note else not table.notes


@pytest.mark.parametrize("name", ["semicolons", "tabs", "bars", "title", "padded title"])
def test_the_layout_is_found_without_wanted_names(read, name):
    assert cells(read(SAVED[name][0], wanted=())) == ROWS


@pytest.mark.parametrize(
    "title", ["Reviews, by month", "Exported,2024-01-02", "Made,by,a,tool", "From,shop\n"]
)
def test_one_wanted_name_finds_the_header_below_a_title_with_commas(read, title):
    assert cells(read(f"{title}\n{CLEAN}", wanted=["review_text"])) == ROWS


def test_rows_have_the_physical_line_on_which_they_start(read):
    assert [row.line for row in read("Title\n\n" + CLEAN).rows()] == [4, 5, 7]


def workbook():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return data.getvalue()


REFUSED = {
    "unclosed quote": ('id,text\n1,a\n2,"b\n3,c\n', "line 3: A quote opens .* never closed"),
    "closed by a later cell": ('id,text\n1,"a\n2,b\n3,"c"\n', "line 2: .* wrongly on line 4"),
    "undoubled quote": ('id,text\n1,"a "b" c"\n', "line 2: A quoted cell continues"),
    "unquoted comma": ("id,text\n1,a\n2,b,c\n", "line 3: The row has 3 cells, .* has 2"),
    "shifted into an empty cell": ("id,text,x\n1,Hi, you,\n", "line 2: The row has 4 cells"),
    "unquoted line break": ("id,text\n1,a\nb\n2,c\n", "line 3: The row has 1 cell"),
    "joined in another order": ("id,text\n1,a\ntext,id\nb,2\n", "line 3: .* another order"),
    "joined with more columns": ("id,text\n1,a\nid,text,x\n2,b,c\n3,d,e\n", "line 3: The header"),
    "joined with fewer": ("id,text,x\n1,a,b\nid,text\n2,c\n3,d\n", "line 3: The header"),
    "wanted twice": ("id,text,id\n1,a,2\n", "Columns 1 and 3 are both 'id'"),
    "western": ("id,text\n1,café\n".encode("cp1252"), "line 2: .*--encoding.* cp1252 .* Excel"),
    "czech": ("id,text\r1,a\r2,Děkuji\r".encode("cp1250"), "line 3: .*--encoding"),
    "one row on two lines": ("id,text,x\n1,Hi\nyou,b\n", "line 2: .* as if one row were split"),
    "two stray quotes": ('id,text\n1,"a\n2,b\n3,c"\n', "line 2: .* two quotes were stray"),
    "two stray inch marks": ('id,text\n1,"a\n2,5"\n', "line 2: .* two quotes were stray"),
    "one column's name again": ("text\na\ntext\nb\n", "line 3: This is the header again"),
    "cyrillic": ("id,text\n1,Привет\n".encode("cp1251"), "line 2: .*--encoding"),
    "polish": ("id,text\n1,Zażółć gęślą\n".encode("cp1250"), "line 2: .*--encoding"),
    "japanese": ("id,text\n1,こんにちは\n".encode("cp932"), "line 2: .*--encoding"),
    "mac": ("id,text\n1,café\n".encode("mac_roman"), "line 2: .*--encoding"),
    "two encodings": ("id,text\n1,é\n2,".encode() + b"\xe9\n", "line 3: Not UTF-8"),
    "cut utf-16": ("id,text\n1,a".encode("utf-16")[:-1], "line 2: Not UTF-16"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-9], "gzip data is damaged"),
    "workbook": (workbook(), "Save it again as .xlsx"),
    "binary": (bytes(range(1, 128)) * 9, "is not text"),
    "web page": ("<!DOCTYPE html>\n<html>", "web page"),
    "empty": ("", "is empty"),
    "only separators": ("\ufeff,,\n\n", "is empty"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_file_that_could_be_misread_is_refused_on_opening(read, content, message):
    with pytest.raises(TableError, match=message):
        read(content, wanted=("id", "text"))


@pytest.mark.parametrize(
    ("content", "rows", "note"),
    [
        ("id,text,x\n1,a\n", [("1", "a", "")], "Filled 1 row"),
        ('id\ttext\n1\t"a\n2\t5"\n', [("1", '"a'), ("2", '5"')], "ordinary characters"),
        ('id\ttext\n1\t"A" b\n2\t"c\n', [("1", '"A" b'), ("2", '"c')], "ordinary characters"),
    ],
)
def test_a_doubtful_reading_is_noted(read, content, rows, note):
    table = read(content, wanted=["text"])
    assert cells(table) == rows
    assert note in " ".join(table.notes)


def test_an_empty_cell_of_one_column_is_a_row(read):
    assert cells(read('text\na\n""\n\nb\n', wanted=["text"])) == [("a",), ("",), ("b",)]


def test_a_cell_of_several_lines_is_one_cell_if_it_is_prose_or_the_user_says_so(read):
    prose = "Hi\nwell, yes\nor, no"
    assert cells(read(f'id,text\n1,"{prose}"\n', wanted=["text"])) == [("1", prose)]
    assert cells(read('id,text\n1,"a\n2,b"\n', delimiter=",")) == [("1", "a\n2,b")]


@pytest.mark.parametrize(
    "table",
    [
        "name,review\nAnn,Good\nBo,Bad one\n",
        "id,review\n1,Good\n2,Bad one\n",
        "Id;Name;Review\n1;Ann;Good, really\n2;Bo;Bad\n",
        "id, name, review\n1, Ann, Good\n2, Bo, Bad\n",
        'review\nIt is good.\n"It broke, sadly."\n',
        "Review text\nIt is good.\nIt broke.\n",
        "Name\nAnn Lee\nBo Chan\n",
        "country,2022,2023\nPeru,1,2\nChad,3,4\n",
    ],
)
def test_without_wanted_names_a_title_is_skipped_or_refused(read, table):
    clean = [row.values for row in read(table, wanted=()).rows()]
    assert len(clean) == 2
    for title in (
        *("Reviews", "Customer reviews Q3\n", "Reviews,,\n,,", "Reviews, by month", "# Mine"),
        *("Exported,2024-01-02", "From,shop", "Report,Q3,Final", "Report\nBy Ann, 2024\n"),
        *("Sales by year,in euros,final", "Exported by,Ann"),
    ):
        try:
            assert [row.values for row in read(f"{title}\n{table}", wanted=()).rows()] == clean
        except TableError as error:
            assert "header" in str(error)


@pytest.mark.parametrize(
    "table",
    [
        "Country\nPeru\nChad\n",
        "Word\napple\npear\n",
        "name,score\nAl,NA\nBo,5\n",
        "id,a\n\n1,b\n2,c",
    ],
)
def test_a_clean_file_needs_no_wanted_names(read, table):
    assert ",".join(read(table, wanted=()).columns) == table.split()[0]


@pytest.mark.parametrize(
    "content",
    [
        "reviews\nreview\nIt is good.\nIt broke.\n",
        "reviews\nText\nIt is good.\nIt broke.\n",
        "Exported by,Ann\nName,Review\nAl,Good one\nBo,Bad one\n",
        "Survey\nName,Q1,Q2\nAl,yes\nBo,no\n",
    ],
)
def test_a_title_or_a_row_that_looks_like_a_header_is_refused(read, content):
    with pytest.raises(TableError, match="may be the header"):
        read(content, wanted=())


def test_a_file_that_seems_to_have_no_header_needs_a_name(read):
    with pytest.raises(TableError, match=r"line 1: .*--id-column"):
        read("Ann,31\nBo,45\n", wanted=())
    assert read("region,2023\nNorth,45\n", wanted=["region"]).columns == ["region", "2023"]


def test_one_column_keeps_its_commas(read):
    table = read('text\nHello, world\n"a, b"\nc; d, e\n', wanted=["text"])
    assert cells(table) == [("Hello, world",), ("a, b",), ("c; d, e",)]


@pytest.mark.parametrize("first", ["1", "chair"])
def test_a_cell_that_spells_a_missing_column_is_not_taken_for_the_header(read, first):
    table = read(f"name,type\n{first},text\nb,image\n", wanted=["text"])
    assert (table.columns, table.count) == (["name", "type"], 2)


def test_blank_and_repeated_names_get_names_of_their_own(read):
    table = read(",text,x,x,x_2\n0,a,b,c,d\n", wanted=["text"])
    assert table.columns == ["column_1", "text", "x", "x_3", "x_2"]
    assert len(table.notes) == 2


def test_a_name_that_could_mean_two_columns_must_be_exact(read):
    table = read("Text,TEXT\na,b\n", wanted=["Text"])
    assert (table.find("TEXT"), table.find("other")) == ("TEXT", None)
    with pytest.raises(TableError, match="'Text' or 'TEXT'"):
        table.find("text")


def test_a_header_alone_is_a_table_without_rows(read):
    table = read("id;review text\n")
    assert (table.columns, cells(table)) == (["id", "review text"], [])


def test_the_options_settle_what_is_not_guessed(read):
    content = "id:text\n1:Привет\n".encode("cp1251")
    assert cells(read(content, delimiter=":", encoding="windows-1251")) == [("1", "Привет")]
    for options, message in [
        ({"encoding": "utf-8"}, "line 2: Not UTF-8"),
        ({"encoding": "utf-16"}, "--encoding"),
        ({"encoding": "hex"}, "Unknown --encoding"),
        ({"encoding": "cp1251", "delimiter": "::"}, "one character"),
    ]:
        with pytest.raises(TableError, match=message):
            read(content, **options)


def test_a_legacy_byte_far_into_the_file_is_found(read):
    content = ("id,text\n" + "1,plain\r\n" * 50_000 + "2,£5\n").encode("cp1252")
    with pytest.raises(TableError, match="line 50002: Not UTF-8"):
        read(content)
    assert cells(read(content, encoding="cp1252"))[-1] == ("2", "£5")


def test_cells_may_be_large_up_to_the_limit(read):
    text = "\0\u2028" + "x" * 1_000_000
    assert cells(read(f"id,text\n1,{text}\n")) == [("1", text)]
    with pytest.raises(TableError, match="line 2: It is over the limit of 16,777,216"):
        read("id,text\n1," + "x" * MAX_CHARACTERS)


def test_plain_lines_are_one_column_whatever_they_hold(read):
    table = read('a, b \r\n\r\n  "c\r\nword\r\n', "in.txt", wanted=["word"])
    assert [(row.line, row.values) for row in table.rows()] == [
        (1, {"text": "a, b"}),
        (3, {"text": '  "c'}),
        (4, {"text": "word"}),
    ]


def test_the_table_that_excel_saves_as_unicode_text_is_a_table(read):
    assert cells(read(separated_by("\t").encode("utf-16"), "in.txt")) == ROWS


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("pipe", "is a pipe"), (".", "is a folder"), ("no.csv", "No such file")]:
        with pytest.raises(TableError, match=message):
            open_table(tmp_path / name)


def test_a_file_that_changes_between_two_readings_is_refused(read):
    table = read(CLEAN)
    table.path.write_text(CLEAN + "4,more\n")
    with pytest.raises(TableError, match="changed while it was in use"):
        cells(table)
