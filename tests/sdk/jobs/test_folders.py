"""Folders and globs on this machine, as input and as output."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.inputs import open_input
from queue_service.sdk.jobs.outcomes import RowOutcome
from queue_service.sdk.jobs.outputs import output_at
from queue_service.sdk.jobs.rows import writing
from queue_service.sdk.jobs.rows.table import TableError
from tests.support.runs import read_lines
from tests.support.tables import answered, job_of, prompts, saying

TEXT = "{{ text }}"


def save(name, *rows):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(list(rows)), path)
    else:
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        data = "".join(f"{line}\n" for line in lines).encode()
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize("suffix", ["snappy.parquet", "jsonl", "json.gz"])
def test_a_folder_is_its_tables_in_order_with_their_partitions(suffix):
    save(f"in/lang=de%2FAT/part-10.{suffix}", {"text": "c", "stars": 4.5})
    save(f"in/lang=de%2FAT/part-2.{suffix}", {"text": "a"}, {"text": "b"})
    save(f"in/lang=de%2FAT/part-3.{suffix}")
    save(f"in/lang=z/x=__HIVE_DEFAULT_PARTITION__/p.{suffix}", {"text": "", "stars": 1})
    for other in ("_SUCCESS", "README.txt", ".p.jsonl", "_temporary/p.jsonl", "p.jsonl.old"):
        save(f"in/{other}", {"text": "no"})
    assert prompts("in", "{{ lang }} {{ text }}") == ["de/AT a", "de/AT b", "de/AT c", "z "]
    said = answered("in/", "out.parquet", TEXT)
    assert ("Skipped empty files: 1," in str(said)) == ("json" in suffix)
    found = pq.read_table("out.parquet").to_pydict()
    assert (found["stars"], found["x"]) == ([None, None, 4.5, 1.0], [None] * 4)
    assert found["error"][3].endswith(f" 1 of lang=z/x=__HIVE_DEFAULT_PARTITION__/p.{suffix})")


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("in/*.jsonl", "a"),
        ("in/*/*", "bd"),
        ("in/**/*.jsonl", "abc"),
        ("in/**", "abcd"),
        ("in/[xy]/?.jsonl", "b"),
        ("~/in/_*", "e"),
        ("odd[1].jsonl", "f"),
    ],
)
def test_a_glob_chooses_the_files(glob, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = ["in/a.jsonl", "in/x/b.jsonl", "in/x/y/c.jsonl", "in/z/d", "in/_e", "odd[1].jsonl"]
    for name, text in zip(files, "abcdef", strict=True):
        save(name, {"text": text})
    assert "".join(prompts(glob, TEXT)) == expected


def test_a_bad_line_fails_alone_and_is_named_in_its_own_file():
    save("in/a.jsonl", {"prompt": "a"}, "", {"prompt": "b"})
    save("in/b.jsonl", {"prompt": "c"}, '{"prompt": "cut', {"prompt": "d"})
    answered("in", "table.jsonl", "{{ prompt }}")
    errors = [line["error"] for line in read_lines(Path("table.jsonl"))]
    assert [error and error[-19:] for error in errors] == [*[None] * 3, "(line 2 of b.jsonl)", None]
    answered("in", "results/", None)
    error = read_lines(Path("results/part-00000.jsonl"))[3]["error"]
    assert (error["file"], error["line"]) == ("b.jsonl", 2)


def test_parquet_files_whose_types_differ_get_types_that_hold_them_all():
    Path("in").mkdir()
    first = {"text": pa.array(["a"]).dictionary_encode(), "who": [{"age": 1}], "tags": [[]]}
    second = {"tags": [["x"]], "text": pa.array(["b"], pa.large_string()), "who": [{"name": "B"}]}
    pq.write_table(pa.table(first), "in/a.parquet")
    pq.write_table(pa.table(second), "in/b.parquet")
    answered("in", "out.parquet", "{{ text }} {{ who }} {{ tags }}")
    found = pq.read_table("out.parquet").to_pydict()
    assert found["answer"] == ['a {"age": 1} []', 'b {"name": "B"} ["x"]']
    assert (found["text"], found["tags"]) == (["a", "b"], [[], ["x"]])


def test_files_beyond_the_limit_are_not_read():
    save("in/a.parquet", {"text": "a"})
    Path("in/b.parquet").write_text("damaged")
    assert prompts("in", TEXT, limit=1) == ["a"]
    with pytest.raises(TableError, match=r"in/b\.parquet can't be read as Parquet"):
        prompts("in", TEXT)


@pytest.mark.parametrize(
    ("files", "source", "words"),
    [
        ({"a.parquet": [{"text": "a"}], "b.jsonl": [{"text": "b"}]}, "in", "b.jsonl is JSON"),
        ({"a.parquet": [{"text": "a"}], "b.parquet": [{"text": 1}]}, "in", "column of b.parquet"),
        ({"a.csv": ["text", "a"], "b.csv": ["text,n", "b,1"]}, "in", "has the column 'n'"),
        ({"a.txt": ["a"], "b.txt": ["b"]}, "in/*", "one by one"),
        ({"a.parquet": [{"text": "a"}], "_delta_log/0.json": [{}]}, "in", "deleted rows"),
        ({"000000_0": [{"text": "a"}]}, "in", r"such as 'in/\*'"),
        ({"a.jsonl": [{"text": "a"}]}, "in/*.parquet", "No file with content matches"),
        ({"a.jsonl": [""]}, "in", "has no rows"),
        ({}, "https://127.0.0.1/in.csv", "Only s3:// and gs://"),
    ],
)
def test_files_that_make_no_one_table_are_refused(files, source, words):
    for name, rows in files.items():
        save(f"in/{name}", *rows)
    with pytest.raises((JobError, TableError), match=words):
        prompts(source, TEXT)


@pytest.mark.parametrize(
    ("source", "output", "suffix"),
    [
        ("in.parquet", "out/", "parquet"),
        ("in.jsonl", "out/", "jsonl"),
        ("in.jsonl", "out/*.parquet", "parquet"),
        ("in.parquet", "out/*.jsonl.gz", "jsonl.gz"),
    ],
)
def test_a_folder_gets_numbered_files_and_loses_those_of_an_earlier_run(
    monkeypatch, source, output, suffix
):
    monkeypatch.setattr(writing, "PART_ROWS", 2)
    for texts, count in (("abcde", 3), ("fghi", 2)):
        save(source, *({"text": text} for text in texts))
        answered(source, output, TEXT)
        assert names("out") == ["_SUCCESS", *(f"part-0000{n}.{suffix}" for n in range(count))]
        assert prompts("out", "{{ text }}{{ answer }}") == [2 * text for text in texts]
    assert names(".") == [source, "out"]


@pytest.mark.parametrize("kept", [[], [1], [1, 3, 4]])
def test_rows_may_be_left_out_of_a_parquet_output(kept):
    Path("in").mkdir()
    for name, texts in (("a", ["a", "b", "c"]), ("b", ["d", "e"])):
        pq.write_table(pa.table({"text": pa.array(texts, pa.string_view())}), f"in/{name}.parquet")
    with open_input(job_of("in", "out/", TEXT)) as opened:
        items = [item for item in opened.items() if item.line in kept]
        with opened.writing(shows_revision=False) as write:
            for item in items:
                write(item, RowOutcome(None))
    assert pq.read_table("out")["text"].to_pylist() == ["abcde"[line - 1] for line in kept]


def test_a_failure_leaves_the_folder_as_it_was(monkeypatch):
    def reply(request):
        if request["prompt"] == "b":
            raise KeyboardInterrupt
        return saying("new")

    monkeypatch.setattr(writing, "PART_ROWS", 1)
    save("in.jsonl", {"text": "a"}, {"text": "a"}, {"text": "b"})
    answered("in.jsonl", "out/", TEXT)
    stamp = output_at("out").stamp()
    with pytest.raises(KeyboardInterrupt):
        answered("in.jsonl", "out", TEXT, reply)
    assert (output_at("out/").stamp(), names(".")) == (stamp, ["in.jsonl", "out"])
    answered("in.jsonl", "out", TEXT, lambda _: saying("newer"))
    assert output_at("out/").stamp() != stamp
    assert prompts(output_at("out").back_up(), "{{ answer }}") == ["newer"] * 3


@pytest.mark.parametrize(
    ("output", "journal", "partial"),
    [
        ("a/out.jsonl.gz", "a/out.jsonl.gz.journal", "a/out.partial.jsonl.gz"),
        ("a/out/", "a/out.journal", "a/out.partial/"),
        ("a/out/*.parquet", "a/out.journal", "a/out.partial/"),
    ],
)
def test_the_journal_and_a_partial_output_are_beside_the_output(output, journal, partial):
    assert (output_at(output).journal, str(output_at(output).partial())) == (Path(journal), partial)


@pytest.mark.parametrize(
    ("source", "output", "words"),
    [
        ("in", "in/", "both the input and the output"),
        ("in", "in/out.jsonl", "part of the input"),
        ("in/**/*.jsonl", "in/out/", "part of the input"),
        ("in/part-00000.jsonl", "in/", "within the output"),
        ("in", ".", "within the output"),
        ("in", "mine/", "other files, such as notes.txt"),
        ("in", "mine/notes.txt/", "can hold Parquet or JSON lines"),
        ("in", "out/*.csv", "can hold Parquet or JSON lines"),
        ("in", "out/part-*.parquet", "must name a file or a folder"),
        ("in", "no/out/", "there is no folder no"),
    ],
)
def test_an_output_that_would_harm_other_files_is_refused(source, output, words):
    save("in/part-00000.jsonl", {"text": "a"})
    save("mine/notes.txt", "Mine")
    with pytest.raises(JobError, match=words):
        answered(source, output, TEXT, pytest.fail)
