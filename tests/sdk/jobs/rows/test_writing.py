"""The output keeps the input's columns unchanged, and is written atomically."""

import csv
import datetime
import gzip
import json
import sys
import tracemalloc
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_service.sdk.jobs.rows import parquet_reading, parquet_writing
from queue_service.sdk.jobs.rows.reading import open_table
from queue_service.sdk.jobs.rows.table import TableError
from queue_service.sdk.jobs.rows.values import to_json_value
from queue_service.sdk.jobs.rows.writing import (
    atomic,
    check_output,
    open_writer,
    remove_temp_files,
)

SUFFIXES = ["csv", "tsv.gz", "json", "ndjson.gz", "parquet", "parquet.gz", "xlsx"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def copy(source, target, answer="ok", kind="string", keeps=lambda row: True):
    table = open_table(source, wanted=["id", "text"])
    with open_writer(target, table, {"answer": kind}) as writer:
        for row in filter(keeps, table.rows()):
            writer.write(row, {"answer": answer})
    return target


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def values(path):
    return [row.saved or row.values for row in open_table(path, wanted=["id", "text"]).rows()]


@seeded
@given(
    texts=st.lists(
        st.text(st.sampled_from(',;\t|"\r\n #=\\\0é😀\u2028\x85a1')), min_size=1, max_size=6
    ),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    suffix=st.sampled_from(SUFFIXES),
)
def test_any_cells_survive_from_csv_to_any_format(
    tmp_path_factory, texts, delimiter, encoding, suffix
):
    folder = tmp_path_factory.mktemp("trip")
    rows = [{"text": text, "id": f"0{number}"} for number, text in enumerate(texts)]
    with (folder / "in.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([rows[0], *(r.values() for r in rows)])
    output = copy(folder / "in.csv", folder / f"out.{suffix}")
    if suffix in ("csv", "tsv.gz"):
        for row in rows:
            is_formula = row["text"].lstrip().startswith("=") or row["text"][:1] in ("\t", "\r")
            row["text"] = "'" * is_formula + row["text"]
    if suffix == "xlsx":
        rows = [row | {"text": row["text"] or None} for row in rows]
    assert values(output) == [row | {"answer": "ok"} for row in rows]


@seeded
@given(
    cells=st.lists(
        st.recursive(
            st.none()
            | st.booleans()
            | st.integers()
            | st.floats(allow_nan=False, allow_infinity=False)
            | st.text(),
            lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
            max_leaves=5,
        ),
        min_size=1,
        max_size=4,
    ),
    suffix=st.sampled_from(["json", "jsonl.gz"]),
)
def test_any_values_survive_from_json_to_json(tmp_path_factory, cells, suffix):
    folder, rows = tmp_path_factory.mktemp("trip"), [{"id": 1, "text": cell} for cell in cells]
    output = copy(saved(folder / "in.json", json.dumps(rows)), folder / f"out.{suffix}")
    assert values(output) == [row | {"answer": "ok"} for row in rows]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("\ufeffid;text\r\n1;a,b\r\n", "\ufeffid;text;answer\r\n1;a,b;ok\r\n"),
        ("id;text\n1;é\n".encode("utf-16"), "\ufeffid;text;answer\n1;é;ok\n"),
        ("sep=;\nid;text\n1;a\n", "sep=;\nid;text;answer\n1;a;ok\n"),
        ("id\ttext\n1\ta,b\n", 'id,text,answer\n1,"a,b",ok\n'),
        ('Title\n,text\n0,"a\rb"\n', ',text,answer\n0,"a\rb",ok\n'),
        ("text,Answer\n=A1,x\n", "text,Answer,answer_2\n'=A1,x,ok\n"),
    ],
)
def test_csv_comes_out_as_it_was_saved(tmp_path, content, expected):
    output = copy(saved(tmp_path / "in.csv", content), tmp_path / "out.csv")
    assert output.read_bytes() == expected.encode()


@pytest.mark.parametrize(
    ("answer", "is_guarded"),
    [
        *((text, True) for text in ["=1+1", " =A1", "+A1", "-E1", "-1+1", "@SUM(A1)", "\tx"]),
        *((text, False) for text in ["-5", "-1.5e-3", "+3%", "a=b", -2.5, "-$5", "-"]),
    ],
)
def test_an_answer_never_becomes_a_formula(tmp_path, answer, is_guarded):
    output = copy(saved(tmp_path / "in.csv", "id\n1\n"), tmp_path / "out.csv", answer)
    assert values(output)[0]["answer"] == "'" * is_guarded + str(answer)


@pytest.mark.parametrize(("suffix", "gap"), [("csv", ","), ("tsv", "\t")])
def test_no_input_cell_or_name_becomes_a_formula_and_a_second_pass_changes_none(
    tmp_path, suffix, gap
):
    source = saved(tmp_path / "in.csv", "id,text,=B1,status,error\n-5,=1+1,'a,@x,\n")
    first = copy(source, tmp_path / f"first.{suffix}", "- item")
    lines = ["id,text,'=B1,status,error,answer", "-5,'=1+1,'a,'@x,,'- item"]
    assert first.read_text().replace(gap, ",").splitlines() == lines
    [row] = values(first)
    assert (row["text"], row["answer"]) == ("=1+1", "- item")
    second = copy(first, tmp_path / f"second.{suffix}").read_text().replace(gap, ",")
    assert second.splitlines() == [f"{lines[0]},answer_2", f"{lines[1]},ok"]


@pytest.mark.parametrize("kind", [pa.float32(), pa.float16()], ids=str)
def test_a_narrow_float_has_the_digits_that_were_saved(tmp_path, kind):
    def column(cells, wrap):
        return pa.array(cells, wrap(pa.float64())).cast(wrap(kind))

    columns = {
        "id": column([4.7, None], lambda t: t),
        "list": column([[0.1, None], None], pa.list_),
        "pair": column([[0.1, -2.35], [0.0, 1.0]], lambda t: pa.list_(t, 2)),
        "deep": column([{"a": [4.7]}, None], lambda t: pa.struct({"a": pa.list_(t)})),
        "map": column([[("k", 4.7)], []], lambda t: pa.map_(pa.string(), t)),
    }
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    assert values(tmp_path / "in.parquet") == [
        {"id": 4.7, "list": [0.1, None], "pair": [0.1, -2.35], "deep": {"a": [4.7]}}
        | {"map": [("k", 4.7)]},
        {"id": None, "list": None, "pair": [0.0, 1.0], "deep": None, "map": []},
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_lone_surrogate_is_replaced_in_every_format(tmp_path, suffix):
    source = saved(tmp_path / "in.jsonl", '{"text": "a\\ud83d"}')
    output = copy(source, tmp_path / f"out.{suffix}", "b\ud83d")
    assert values(output) == [{"text": "a\ufffd", "answer": "b\ufffd"}]


def test_json_lines_are_strict_and_one_line_each(tmp_path):
    source = saved(tmp_path / "in.jsonl", '{"id": NaN}')
    output = copy(source, tmp_path / "out.jsonl", {"a": "\u2028"}, "json")
    assert output.read_text() == '{"id":null,"answer":{"a":"\\u2028"}}\n'


@pytest.fixture
def typed(tmp_path):
    moment = 1_700_000_000_000_000_001
    row = {
        "small": pa.array([1], pa.uint8()),
        "price": pa.array([Decimal("1.50")], pa.decimal128(5, 2)),
        "day": pa.array([datetime.date(2024, 1, 2)]),
        "at": pa.array([moment], pa.timestamp("ns")),
        "log": pa.array([[{"at": moment}]], pa.list_(pa.struct({"at": pa.timestamp("ns")}))),
        "kind": pa.array(["a"]).dictionary_encode(),
        "data": pa.array([b"\xff"]),
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int32())),
        "none": pa.array([None], pa.float32()),
    }
    table = pa.concat_tables([pa.table(row)] * 50).append_column("id", pa.array(range(50)))
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=20)
    return tmp_path / "in.parquet"


def test_parquet_keeps_its_types_and_values_across_batches(tmp_path, typed, monkeypatch):
    monkeypatch.setattr(parquet_reading, "_BATCH_ROWS", 7)
    monkeypatch.setattr(parquet_writing, "_CHUNK_ROWS", 5)
    monkeypatch.setattr(parquet_writing, "_GROUP_BYTES", 1)
    output = copy(typed, tmp_path / "out.parquet", 2, "number", lambda row: row.line % 4)
    written, kept = pq.read_table(output), [place for place in range(50) if (place + 1) % 4]
    assert written.drop_columns("answer").equals(pq.read_table(typed).take(kept))
    assert written["answer"].equals(pa.chunked_array([[2.0] * len(kept)]))
    assert pq.ParquetFile(output).num_row_groups > 1


def test_parquet_values_have_a_plain_form(typed):
    moment = "2023-11-14T22:13:20.000000001"
    assert to_json_value(values(typed)[0]) == {
        "small": 1,
        "price": "1.50",
        "day": "2024-01-02",
        "at": moment,
        "log": [{"at": moment}],
        "kind": "a",
        "data": "/w==",
        "map": [["k", 1]],
        "none": None,
        "id": 0,
    }


def test_json_gets_parquet_types_that_lose_nothing(tmp_path):
    rows = [
        {"id": 1, "n": 1, "big": 2**53 + 1, "mixed": "a", "list": [1]},
        {"id": 2, "n": 0.5, "big": 0.5, "mixed": 1, "flag": True},
    ]
    source = saved(tmp_path / "in.json", json.dumps(rows))
    assert pq.read_table(copy(source, tmp_path / "out.parquet", "x", "json")).to_pydict() == {
        "id": [1, 2],
        "n": [1.0, 0.5],
        "big": ["9007199254740993", "0.5"],
        "mixed": ["a", "1"],
        "list": [[1], None],
        "flag": [None, True],
        "answer": ['"x"', '"x"'],
    }


@pytest.mark.parametrize("is_categorical", [False, True])
def test_parquet_that_repeats_a_long_text_is_read_in_small_batches(tmp_path, is_categorical):
    texts = pa.DictionaryArray.from_arrays([0] * 400, ["x" * 100_000])
    path = tmp_path / "in.parquet"
    pq.write_table(pa.table({"text": texts}), path, store_schema=is_categorical)
    tracemalloc.start()
    try:
        assert sum(1 for _ in open_table(path).rows()) == 400
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20


def test_damaged_parquet_is_refused(typed):
    with pytest.raises(TableError, match="can't be read as Parquet"):
        open_table(saved(typed, typed.read_bytes()[:-20]))


def test_without_pyarrow_the_message_says_how_to_install_it(tmp_path, typed, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for attempt in (open_table, check_output):
        with pytest.raises(TableError, match="pip install pyarrow"):
            attempt(typed)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, suffix):
    table = open_table(saved(tmp_path / "in.csv", "id\n1\n"))
    output = saved(tmp_path / f"out.{suffix}", "old")
    with pytest.raises(KeyboardInterrupt), open_writer(output, table, {}) as writer:
        writer.write(next(table.rows()), {})
        raise KeyboardInterrupt
    assert output.read_text() == "old"
    assert set(tmp_path.iterdir()) == {table.path, output}


def test_a_file_that_is_replaced_keeps_its_mode_and_its_links(tmp_path):
    (target := saved(tmp_path / "target", "old")).chmod(0o600)
    (link := tmp_path / "out.GZ").symlink_to(target)
    with atomic(link) as file:
        file.write(b"new")
    assert gzip.decompress(target.read_bytes()) == b"new"
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)


def test_an_output_that_could_not_be_written_is_refused_early(tmp_path):
    (tmp_path / "folder.csv").mkdir()
    check_output(tmp_path / "out.csv")
    for name, message in [
        ("out.xls", "End its name in .csv"),
        ("out.xlsx.gz", "End its name in .csv"),
        ("csv", "End its name in .csv"),
        ("no/out.csv", "there is no folder"),
        ("folder.csv", "is a folder"),
    ]:
        with pytest.raises(TableError, match=message):
            check_output(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["folder.csv"]


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl.gz", "xlsx"])
@pytest.mark.long
def test_memory_does_not_follow_the_size_of_the_file(tmp_path, suffix):
    source = saved(tmp_path / "seed.csv", "id,text\n" + f"1,{'x' * 4000}\n" * 2000)
    source = copy(source, tmp_path / f"in.{suffix}")
    tracemalloc.start()
    try:
        copy(source, tmp_path / f"out.{suffix}")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20


def test_temp_files_of_a_long_name_are_removed_and_those_of_a_similar_one_stay(tmp_path):
    ours, theirs = (tmp_path / f"{'long' * 50}{end}.csv" for end in "ab")
    with atomic(theirs), pytest.raises(FileNotFoundError), atomic(ours):
        remove_temp_files(ours)
        assert len(list(tmp_path.iterdir())) == 1
    assert list(tmp_path.iterdir()) == [theirs]
