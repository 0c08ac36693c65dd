"""`client.run` on the tables of pandas, polars and Arrow."""

import asyncio
import datetime
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy
import pandas
import polars
import pyarrow
import pyarrow.parquet
import pytest
from jupyter_client.manager import start_new_kernel
from pydantic import BaseModel, Field, field_validator

from queue_service import AsyncClient, Client, JobError, WaitTimeoutError
from queue_service.sdk.frames import job
from queue_service.sdk.frames.journals import default_journal
from queue_service.sdk.frames.reading import as_frame, as_table
from tests.support.runs import answer, paused, requests_in
from tests.support.service import closed_port, eventually, simulated

LIBRARIES = pytest.mark.parametrize("make", [pandas.DataFrame, polars.DataFrame, pyarrow.table])
TEXTS = {"review": ["Loved it", None, "Late again"], "status": [1, 2, 3]}


class Review(BaseModel):
    sentiment: Literal["good", "bad"]
    topics: list[str] = Field(description="Not a template: {{ nothing }}")
    stars: int


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def cells(table, name):
    return [row.values[name] for row in as_table(as_frame(table), [name]).rows()]


@LIBRARIES
def test_cells_reach_the_template_as_they_were_meant(make):
    arrow = pyarrow.table(
        {
            "price": pyarrow.array([4.7, None], pyarrow.float32()),
            "at": [datetime.datetime(2024, 2, 29, 9, tzinfo=datetime.UTC), None],
            "kind": pyarrow.array(["a", None]).dictionary_encode(),
            "vector": pyarrow.array([[0.1], None], pyarrow.list_(pyarrow.float32())),
            "pair": [{"tags": ["x"]}, None],
        }
    )
    table = arrow.to_pandas() if make is pandas.DataFrame else make(arrow)
    first, second = (row.values for row in as_table(as_frame(table), None).rows())
    assert first == arrow.to_pylist()[0] | {"price": 4.7, "vector": [0.1]}
    assert all(value is None or value != value for value in second.values())


@LIBRARIES
def test_a_table_comes_back_with_typed_columns_and_feeds_the_next_job(service, make):
    client, table = service.client, make(TEXTS)
    typed = client.run(table, prompt="Classify: {{ review }}", output=Review)
    assert (type(typed), cells(typed, "status")) == (type(table), [1, 2, 3])
    assert cells(typed, "status_2") == ["succeeded", "failed", "succeeded"]
    assert "(row 2)" in cells(typed, "error")[1]
    right = client.run("Classify: Late again", output=Review).parsed
    assert cells(typed, "answer")[1:] == [None, right.model_dump()]
    schema = pyarrow.table(typed).schema
    assert schema.field("answer.stars").type == pyarrow.int64()
    assert "list" in str(schema.field("answer.topics").type)
    prompt = '{{ answer.sentiment }}: {{ answer.topics | join(", ") }}'
    chained = client.run(typed, prompt=prompt, max_tokens=2)
    asked = f"{right.sentiment}: {', '.join(right.topics)}"
    assert cells(chained, "answer_2")[2] == answer(asked, max_tokens=2)


@LIBRARIES
def test_embed_adds_vectors_and_pays_once_for_a_text(service, make, tmp_path):
    before, table = requests_in(service), make({"text": ["a", "", "b", "a"]})
    job = service.client.job(table, embed="{{ text }}", model="chat")
    embedded = pyarrow.table(job.run())
    assert (requests_in(service) - before, job.summary.duplicates) == (2, 1)
    assert embedded["answer"].type.value_type == pyarrow.float32()
    pyarrow.parquet.write_table(embedded, tmp_path / "out.parquet")
    a, empty, b, again = pyarrow.parquet.read_table(tmp_path / "out.parquet")["answer"].to_pylist()
    right = service.client.run(url="/v1/embeddings", body={"input": "b"}).response["data"][0]
    assert (a, empty, b) == (again, None, pytest.approx(right["embedding"]))


@pytest.mark.parametrize(
    "index", [[7, 7, 2], pandas.MultiIndex.from_tuples([("b", 1), ("a", 1), ("a", 0)])]
)
def test_pandas_keeps_its_index_and_its_columns(service, index):
    table = pandas.DataFrame({"word": list("xyz"), 0: numpy.int8([1, 2, 3])}, index=index)
    original = table.copy()
    result = service.client.run(table, prompt="{{ word }}", max_tokens=numpy.int64(2))
    pandas.testing.assert_frame_equal(table, original)
    pandas.testing.assert_frame_equal(result.iloc[:, :2], original, check_column_type=False)
    assert list(result["answer"]) == [answer(word, max_tokens=2) for word in "xyz"]


def test_validators_change_or_fail_a_row(service):
    class Checked(BaseModel):
        word: Literal["a"]
        source: Literal["model"] = "model"

        @field_validator("word")
        @classmethod
        def _passes_once(cls, word):
            seen.append(word)
            if len(seen) > 1:
                raise ValueError("was taken")
            return word

    seen, table = [], polars.DataFrame({"n": [1, 2]})
    with pytest.warns(UserWarning, match="row 2: .*word: was taken"):
        result = service.client.run(table, prompt="N{{ n }}", output=Checked, progress=False)
    assert result["answer.source"].to_list() == ["model", None]


def test_rows_keep_their_answers_across_tables_unless_the_journal_is_off(service):
    def requests_for(words, **fields):
        before = requests_in(service)
        service.client.run(polars.DataFrame({"w": list(words)}), prompt="{{ w }}", **fields)
        return requests_in(service) - before

    assert requests_for("ab", max_tokens=2, seed=1) == 2
    assert requests_for("cba", seed=1, max_tokens=2, priority=-1) == 1
    assert [requests_for("ab", max_tokens=2, seed=1, journal=False) for _ in "12"] == [2, 2]


def test_the_default_journal_does_not_answer_for_replaced_weights(new_service, monkeypatch):
    services = [new_service(models=[simulated() | {"revision": r}]) for r in ("v1", "v1", "v2")]
    # As if one address served all three in turn.
    monkeypatch.setattr(job, "default_journal", lambda _: default_journal("same"))
    for service in services:
        service.client.run(polars.DataFrame({"w": ["a", "b"]}), prompt="{{ w }}")
    assert list(map(requests_in, services)) == [2, 0, 2]


def test_a_few_rows_do_not_cancel_the_whole_table(service):
    before, table = requests_in(service), polars.DataFrame({"w": list("abcd")})
    with ThreadPoolExecutor(1) as pool, paused(service):
        job = service.client.job(table, prompt="{{ w }}")
        running = pool.submit(job.run, timeout=1)
        assert isinstance(running.exception(), WaitTimeoutError)
        with pytest.raises(WaitTimeoutError):
            service.client.run(table.head(1), prompt="{{ w }}", timeout=0.3)
    assert job.run()["answer"].to_list() == [answer(word) for word in "abcd"]
    assert requests_in(service) - before == 4


async def test_asyncio_jobs_show_partial_answers_stop_when_cancelled_and_take_turns(new_service):
    service = await asyncio.to_thread(new_service, models=[simulated(), simulated("held")])
    service.client.pause(model="held")
    table = pandas.DataFrame({"w": list("abc"), "m": ["chat", "held", "chat"]}, index=[9, 8, 7])
    async with AsyncClient(service.url) as client:
        job = client.job(table, prompt="{{ w }}", model="{{ m }}")
        running = asyncio.create_task(job.run())
        await asyncio.to_thread(eventually, lambda: requests_in(service, "succeeded") == 2)
        so_far = await job.partial()
        assert (list(so_far.index), job.summary.unfinished) == ([9, 7], 1)
        assert list(so_far["answer"]) == [answer("a"), answer("c")]
        probe = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('VACUUM')"
        other = subprocess.run([sys.executable, "-c", probe, job.journal], capture_output=True)
        assert b"locked" in other.stderr
        running.cancel()
        service.client.resume(model="held")
        again = client.run(table, prompt="{{ w }}", model="{{ m }}")
        for result in await asyncio.gather(job.run(), again):
            assert list(result["answer"]) == [answer(word) for word in "abc"]
    assert requests_in(service) == 3


@pytest.mark.long
def test_a_notebook_shows_progress_and_a_new_kernel_repeats_nothing(service):
    cell = (
        "import asyncio, polars, queue_service; asyncio.get_running_loop()\n"
        f"client = queue_service.Client({service.url!r})\n"
        "table = client.run(polars.DataFrame({'w': ['a', 'b']}), prompt='<{{ w }}')\n"
        "import json; print(json.dumps(table['answer'].to_list()))"
    )

    def outputs_until(words):
        manager, kernel = start_new_kernel(startup_timeout=90)
        try:
            kernel.execute(cell)
            shown = [""]
            while words not in shown[-1]:
                content = kernel.get_iopub_msg(timeout=90)["content"]
                assert "traceback" not in content, content["evalue"]
                shown.append(content.get("text") or content.get("data", {}).get("text/html", ""))
            return "".join(shown)
        finally:
            kernel.stop_channels()
            manager.shutdown_kernel(now=True)

    before = requests_in(service)
    with paused(service):
        assert '<progress value="0" max="2">' in outputs_until("Running: 0/2 rows")
    assert "2 succeeded" in outputs_until(json.dumps([answer("<a"), answer("<b")]))
    assert requests_in(service) - before == 2


@pytest.mark.parametrize(
    ("table", "fields", "error", "words"),
    [
        (pandas.DataFrame(TEXTS), {"prompt": "{{ reveiw }}"}, JobError, "mean 'review'"),
        (pandas.DataFrame(TEXTS), {"prompt": "Rate {review}"}, JobError, "uses no column"),
        (pandas.DataFrame(TEXTS), {"prompt": "{{ review }"}, JobError, "prompt: "),
        (pandas.DataFrame(TEXTS), {"prompt": "{{ review }}", "max_token": 1}, JobError, "mean"),
        (pandas.DataFrame(TEXTS).head(0), {"prompt": "{{ review }}"}, JobError, "no rows"),
        (pandas.DataFrame([[1, 2]], columns=["a", "a"]), {"embed": "{{ a }}"}, JobError, "same"),
        (pandas.DataFrame(TEXTS), {}, TypeError, "needs one of"),
        (pandas.DataFrame(TEXTS), {"embed": "{{ review }}", "output": Review}, TypeError, "none"),
        (pandas.DataFrame(TEXTS)["review"], {"prompt": "{{ review }}"}, TypeError, "the table"),
        (polars.LazyFrame(TEXTS), {"prompt": "{{ review }}"}, TypeError, "collect"),
        ([{"review": "Hi"}], {"prompt": "{{ review }}"}, TypeError, "a DataFrame"),
    ],
)
def test_a_mistake_is_named_before_the_service_is_called(table, fields, error, words):
    with closed_port() as port, Client(f"127.0.0.1:{port}") as client:
        with pytest.raises(error, match=words):
            client.run(table, **fields)


def test_journals_that_are_long_unused_are_deleted():
    old, recent, wanted = map(default_journal, "abc")
    for journal in (old, recent, wanted):
        journal.touch()
    for journal in (old, wanted):
        os.utime(journal, (0, 0))
    assert {*default_journal("c").parent.iterdir()} == {recent, wanted}


def test_importing_the_sdk_loads_nothing_that_only_tables_need():
    code = "import sys, queue_service; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"narwhals", "jinja2", "jsonschema_rs", "sqlite3", "pyarrow"}.isdisjoint(loaded)
