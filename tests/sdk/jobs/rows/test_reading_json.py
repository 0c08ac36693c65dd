"""Rows of JSON, in each of the shapes that programs save them in."""

import gzip
import json

import pytest

from queue_service.sdk.jobs.rows import json_reading
from queue_service.sdk.jobs.rows.reading import open_table
from queue_service.sdk.jobs.rows.table import TableError

ROWS = [
    {"id": 2**70 + 1, "text": 'a\u2028é "b"', "tags": [{"x": -1.5e-7}]},
    {"text": "half \ud83d", "id": None, "more": True},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SAVED = {
    "array": json.dumps(ROWS),
    "indented": json.dumps(ROWS, indent=2),
    "lines": LINES,
    "cr": LINES.replace("\n", "\r"),
    "joined lines": "\ufeff" + LINES.replace("\n", "\r\n\ufeff"),
    "joined arrays": "\n".join(json.dumps([row]) for row in ROWS),
    "as jq prints": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped": json.dumps({"id": 12345.678, "links": [{"to": 1}], "data": ROWS, "next": None}),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.json", wanted=("id", "text")):
        (path := tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return open_table(path, wanted=wanted)

    return read


def values(table):
    return [row.values for row in table.rows()]


@pytest.mark.parametrize("name", ["in.json", "in.JSONL", "in"])
@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_each_shape_gives_the_same_rows_under_any_name(read, content, name):
    table = read(content, name)
    assert (values(table), table.count) == (ROWS, 2)
    assert table.columns == ["id", "text", "tags", "more"]


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_it_does_not_matter_where_the_buffer_ends(read, content, monkeypatch):
    for size in range(1, 40):
        monkeypatch.setattr(json_reading, "_CHUNK", size)
        assert values(read(content)) == ROWS


def test_lines_keep_their_physical_numbers_in_gzip_and_utf16(read):
    table = read(gzip.compress(("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-16")))
    assert list(table.rows()) == [(2, ROWS[0], None), (4, ROWS[1], None)]


def test_one_row_with_an_array_of_objects_is_not_taken_for_a_wrapper(read):
    assert values(read(json.dumps(ROWS[0]))) == ROWS[:1]
    assert values(read(json.dumps(ROWS[0]), "in.jsonl", wanted=())) == ROWS[:1]


def test_an_array_of_strings_is_the_column_text(read):
    assert values(read('["a", "b"]')) == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES * 2000 + "{'id': 1}\n" + LINES, "line 4001: Not JSON"),
        (LINES + '{"id": 1\n' + LINES, "starts on line 3"),
        (LINES + '{"text": "cut', "line 3: Not JSON: unterminated string"),
        ('[{"id": 1},\n{"id": 2}', "line 2: The JSON stops before its end"),
        ('[{"id": 1}\n{"id": 2}]', "line 2: Not JSON: expecting ','"),
        ('[{"id": 1}]\n{"id": 2}', "line 2: There is more after"),
        (LINES + '{"id": 1, "id": 2}', "line 3: An object has the key 'id' twice"),
        ("[[1, 2]]", "must be an object"),
        ('["id", "text"]\n["1", "a"]', "must be an object"),
        ('{"id": {"0": 1}, "text": {"0": "a"}}', 'orient="records"'),
        ('{"id": [1], "text": ["a"]}', 'orient="records"'),
        ('{"train": [{"id": 1}], "test": [{"id": 2}]}', "could be in 'train' and 'test'"),
        ('[{"id": ' + "[" * 70 + "]" * 70 + "}]", "Row 1 is nested deeper"),
        ('[{"id": ' + "[" * 100_000, "nested too deep"),
        ("[]", "is empty"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_is_not_rows_is_refused_with_its_place(read, content, message):
    with pytest.raises(TableError, match=message):
        read(content)


def test_a_row_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(json_reading, "MAX_CHARACTERS", 100_000)
    with pytest.raises(TableError, match="line 3: A row is over the limit"):
        read(LINES + '{"text": "' + "x" * 1_000_000)
