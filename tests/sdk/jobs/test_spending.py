"""What a job spends: paying once, the summary, the estimate, and partial answers."""

import json
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from queue_service.cli import run as run_command
from tests.support.runs import (
    COMMAND,
    answer,
    chat,
    files_in,
    paused,
    read_csv,
    read_lines,
    requests_in,
    run,
    text_of,
    write_lines,
)
from tests.support.service import eventually, simulated

IN, OUT = Path("in.jsonl"), Path("out.jsonl")
PRICES = {"chat": {"input": 2, "output": 10}}


def requests_for(service, *lines):
    before = requests_in(service)
    write_lines(IN, *lines)
    ran = run(service.url, IN, "-o", OUT)
    assert ran.code == 0, ran.said
    return requests_in(service) - before


def greedy(custom_id, prompt):
    return chat(custom_id, prompt, temperature=0)


@pytest.mark.parametrize(
    ("line", "requests"),
    [
        ({"prompt": "Hi", "temperature": 0}, 1),
        ({"url": "/v1/responses", "body": {"input": "Hi", "temperature": 0.0}}, 1),
        ({"url": "/v1/embeddings", "body": {"input": "Hi"}}, 1),
        ({"prompt": "Hi"}, 3),
        ({"prompt": "Hi", "temperature": 0.1, "seed": 1}, 3),
    ],
)
def test_identical_rows_are_one_request_unless_they_are_sampled(service, line, requests):
    lines = [line | {"custom_id": "x"}, line | {"custom_id": "y", "priority": -1}, line]
    assert requests_for(service, *lines) == requests
    written = read_lines(OUT)
    assert [each["custom_id"] for each in written] == ["x", "y", None]
    assert len({each["id"] for each in written}) == 3
    assert len({each["response"]["request_id"] for each in written}) == requests


def test_each_row_with_a_webhook_gets_its_call(service, new_receiver):
    line = {"prompt": "Hi", "temperature": 0, "webhook": new_receiver().url}
    assert requests_for(service, line, line) == 2


def test_a_duplicate_keeps_the_answer_when_the_row_that_was_sent_goes(service):
    assert requests_for(service, greedy("1", "a"), greedy("2", "b"), greedy("3", "a")) == 2
    assert requests_for(service, greedy("3", "a"), greedy("4", "b"), greedy("5", "c")) == 1
    assert [text_of(line) for line in read_lines(OUT)] == [answer(p, temperature=0) for p in "abc"]


def test_a_failure_reaches_every_duplicate_and_is_redone_once(service):
    write_lines(IN, *[{"prompt": "Hi", "temperature": 0, "max_tokens": 999_999}] * 3)
    before = requests_in(service)
    for _ in range(2):
        assert "0 succeeded, 3 failed" in run(service.url, IN, "-o", OUT).said
    assert requests_in(service) - before == 2


def test_duplicates_in_a_journal_of_the_first_release_keep_their_answers(service):
    """That release sent `a` twice, as rows 1 and 3."""
    with closing(sqlite3.connect("out.jsonl.journal")) as database:
        database.executescript(Path(__file__).with_name("journal_7c708ca_greedy.sql").read_text())
    lines = [greedy("1", "a"), greedy("2", "b"), greedy("3", "a"), greedy("4", "a")]
    assert requests_for(service, *lines) == 0
    assert [text_of(line) for line in read_lines(OUT)] == ["first", "second", "third", "first"]


def test_the_estimate_and_the_summary_add_up_to_the_bill(new_service):
    engine = simulated(slots=4, token_seconds=0.005, min_output_tokens=8, max_output_tokens=8)
    service = new_service(models=[engine], prices=PRICES)
    prompts = [f"{n % 120} " + "word " * (n % 120) for n in range(150)]
    write_lines(IN, *({"prompt": prompt, "temperature": 0} for prompt in prompts))

    def document(*flags):
        command = [*COMMAND, IN, "-o", OUT, "--url", service.url, "--json", *flags]
        return json.loads(subprocess.check_output(command))

    estimate = document("--estimate")
    sample = estimate["sample"]
    assert (estimate["requests"], requests_in(service), OUT.exists()) == (90, 30, False)
    assert estimate["rows"] == sample["unfinished"] == 150 - sample["succeeded"]
    summary = document()
    assert (summary["succeeded"], summary["duplicates"], requests_in(service)) == (150, 30, 120)
    bill = service.http.get("/v1/usage").json()["total"]
    for name in ("input_tokens", "output_tokens", "cost"):
        assert estimate[name] == pytest.approx(summary[name], rel=0.2)
        assert sample[name] + summary[name] == pytest.approx(bill[name])
    assert estimate["seconds"] > 0 < summary["seconds"]
    assert "Nothing is left to send" in run(service.url, IN, "-o", OUT, "--estimate").said
    assert files_in(service) == []


def test_an_estimate_names_every_kind_of_bad_row_without_sending_it(service):
    good = [{"prompt": f"Row {n}"} for n in range(4)]
    write_lines(IN, *good, "{", {"prompt": "a", "top_p": 9}, {"prompt": "a", "model": "chta"})
    before = requests_in(service)
    ran = run(service.url, IN, "-o", OUT, "--estimate")
    assert (ran.code, requests_in(service) - before) == (1, 1)
    for words in ("line 5: Not JSON", "line 6: top_p", "line 7: Unknown model", "run: 3 rows"):
        assert words in ran.said


@pytest.mark.parametrize(
    ("max_tokens", "words"), [(999_999, "There is no estimate"), (1, "Raise max_tokens")]
)
def test_a_sample_stops_at_once_if_no_answer_is_good(service, max_tokens, words):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["a" * 20]}}}
    asked = {"max_tokens": max_tokens, "response_format": form}
    write_lines(IN, *({"prompt": str(n)} | asked for n in range(400)))
    before = requests_in(service)
    ran = run(service.url, IN, "-o", OUT, "--estimate")
    assert (ran.code, requests_in(service) - before) == (1, 8)
    assert words in ran.said
    assert "Left to run: 400 rows" in ran.said


@pytest.mark.parametrize("is_own_stack", [False, True])
def test_partial_answers_leave_a_running_job_alone(new_service, monkeypatch, is_own_stack):
    service = new_service(models=[simulated(), simulated("held")])
    service.client.pause(model="held")
    Path("in.csv").write_text("word,on\na,chat\nb,held\n,chat\na,chat\n")
    Path("t.yaml").write_text('prompt: "{{ word }}"\nmodel: "{{ row.on }}"\ntemperature: 0\n')
    job = ["in.csv", "-o", "out.csv", "--template", "t.yaml"]
    assert "has not been run" in run(service.url, *job, "--partial").said
    monkeypatch.setattr(run_command, "_service", lambda *_: nullcontext(service.url))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, None if is_own_stack else service.url, *job)
        try:
            eventually(lambda: requests_in(service, "succeeded") == 1)
            url = ["--data-dir", "data"] if is_own_stack else ["--url", service.url]
            ran = subprocess.run([*COMMAND, *job, "--partial", *url], capture_output=True)
        finally:
            service.client.resume(model="held")
        assert b"out.partial.csv: 2 succeeded, 1 failed, 1 unfinished" in ran.stderr
        assert "3 succeeded, 1 failed" in running.result().said
    rows = read_csv(Path("out.csv"))
    assert read_csv(Path("out.partial.csv")) == [rows[0], *rows[2:]]
    assert (requests_in(service), [*Path().glob("*.old")]) == (2, [])


def test_an_estimate_leaves_an_open_batch_alone_and_collects_a_cancelled_one(service):
    write_lines(IN, *({"prompt": prompt} for prompt in "abcd"))
    before = requests_in(service)
    with paused(service):
        arguments = [*COMMAND, IN, "-o", OUT, "--url", service.url]
        with subprocess.Popen(arguments, stderr=subprocess.PIPE) as command:
            assert any(line.startswith(b"Sent 4") for line in command.stderr)
            eventually(lambda: requests_in(service) == before + 4)
            command.terminate()
        said = run(service.url, IN, "-o", OUT, "--estimate").said
        batch = next(service.client.batches())
        assert (batch["status"], requests_in(service)) == ("in_progress", before + 4)
        assert "Nothing is left to send" in said
        service.client.cancel_batch(batch["id"])
    assert "Left to run: 3 rows" in run(service.url, IN, "-o", OUT, "--estimate").said


def test_scores_and_rankings_are_answers_and_are_computed_once(service):
    Path("in.csv").write_text("text\nred apple\nblue sky\nred apple\n")
    Path("score.yaml").write_text('url: /score\nbody: {queries: apple, documents: "{{ text }}"}')
    Path("rank.yaml").write_text(
        'url: /v1/rerank\nbody: {query: "{{ text }}", documents: [sky, apple]}'
    )
    before = requests_in(service)
    for name in ("score", "rank"):
        flags = ["--template", f"{name}.yaml", "--max-tokens", 5]
        ran = run(service.url, "in.csv", "-o", f"{name}.jsonl", *flags)
        assert ran.code == 0, ran.said
    near, far, again = (row["answer"] for row in read_lines(Path("score.jsonl")))
    assert near == again > far
    assert [row["answer"][0]["index"] for row in read_lines(Path("rank.jsonl"))] == [1, 0, 1]
    assert requests_in(service) - before == 4
