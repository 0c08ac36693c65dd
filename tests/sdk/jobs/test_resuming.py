"""Resuming a job after an edit or a crash."""

import os
import pty
import shlex
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from queue_service.cli import app
from queue_service.cli import run as run_command
from queue_service.sdk.jobs import batches, dispatch, wait_reasons
from queue_service.sdk.jobs.client import JobClient
from queue_service.sdk.jobs.journal import Journal
from queue_service.sdk.jobs.progress import Progress
from tests.support.runs import (
    COMMAND,
    answer,
    files_in,
    paused,
    read_csv,
    read_lines,
    requests_in,
    run,
    text_of,
    write_lines,
)
from tests.support.service import closed_port, eventually, simulated

IN, OUT = Path("in.jsonl"), Path("out.jsonl")


class Killed(BaseException):
    """Nothing catches this, so the journal is left as if the process had been killed."""


def write(prompts):
    write_lines(IN, *({"prompt": prompt} for prompt in prompts))


def texts():
    return [text_of(line) for line in read_lines(OUT)]


def runs(service, prompts, *flags):
    """Run the prompts, check their answers, and return how many requests that made."""
    before = requests_in(service)
    write(prompts)
    ran = run(service.url, IN, "-o", OUT, *flags)
    assert ran.code == 0, ran.said
    assert flags or texts() == [answer(prompt) for prompt in prompts]
    return requests_in(service) - before


def killed_after(service, kind, step):
    original = getattr(kind, step)

    def and_die(*arguments):
        original(*arguments)
        raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(kind, step, and_die)
        run(service.url, IN, "-o", OUT)


def leave_open_batch(service, prompts):
    """Call within `paused`. Returns the batch's id once all of its lines are queued."""
    before = requests_in(service)
    write(prompts)
    killed_after(service, JobClient, "batch")
    eventually(lambda: requests_in(service) == before + len(prompts))
    return service.http.get("/v1/batches").json()["first_id"]


def test_an_edit_costs_only_the_rows_that_it_changes(service):
    assert runs(service, "abca") == 4
    first = read_lines(OUT)
    assert first[0]["id"] != first[3]["id"]
    assert runs(service, "caab") == 0
    assert sorted(map(str, read_lines(OUT))) == sorted(map(str, first))
    assert runs(service, "adaac") == 2
    assert runs(service, "abcde", "--limit", 2) == 0
    assert len(texts()) == 2
    assert runs(service, "abcde") == 1
    assert runs(service, "abcde", "--max-tokens", 1) == 5


def test_rows_that_ask_the_same_keep_their_own_answers_by_id(service):
    def ids_of(labels):
        write_lines(IN, *({"custom_id": label, "prompt": "Hi"} for label in labels))
        run(service.url, IN, "-o", OUT)
        return {line["custom_id"]: line["id"] for line in read_lines(OUT)}

    assert ids_of("xyz") == ids_of("zxy")


def at_revision(new_service, revision):
    return new_service(models=[simulated() | {"revision": revision}])


def test_a_rehearsal_is_redone_on_a_real_model(service, new_service):
    real = at_revision(new_service, "v1")
    assert [runs(each, "ab") for each in (service, service, real, real)] == [2, 0, 2, 0]


def test_a_finished_job_needs_no_service(new_service):
    runs(at_revision(new_service, "v1"), "ab")
    OUT.unlink()
    with closed_port() as port:
        assert run(f"http://127.0.0.1:{port}", IN, "-o", OUT).code == 0
    assert texts() == [answer("a"), answer("b")]


def test_only_what_failed_is_redone(service):
    write(["a", "word " * 200_000])
    before = requests_in(service)
    assert [run(service.url, IN, "-o", OUT).code for _ in range(2)] == [1, 1]
    assert requests_in(service) == before + 3


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        (Journal, "open_batch"),
        (JobClient, "upload"),
        (Journal, "save"),
        (JobClient, "create_batch"),
        (JobClient, "batch"),
        (Journal, "store"),
        (JobClient, "delete_file"),
        (Journal, "close_batch"),
        (Journal, "commit"),
    ],
)
def test_a_kill_after_any_step_repeats_nothing(service, kind, step):
    before = requests_in(service)
    write("abca")
    killed_after(service, kind, step)
    runs(service, "caba")
    assert (requests_in(service) - before, files_in(service)) == (4, [])


def test_a_large_job_is_split(service, monkeypatch):
    monkeypatch.setattr(batches, "MAX_BATCH_LINES", 2)
    assert runs(service, "abcda") == 5
    listed = service.http.get("/v1/batches?limit=3").json()["data"]
    assert [batch["request_counts"]["total"] for batch in listed] == [1, 2, 2]


@pytest.mark.parametrize(("most", "cancelled"), [(10, 1), (0, 3)], ids=["lines", "batch"])
def test_the_work_of_a_removed_row_is_stopped(service, monkeypatch, most, cancelled):
    monkeypatch.setattr(dispatch, "MAX_SINGLE_CANCELS", most)
    before = requests_in(service, "cancelled"), requests_in(service, "succeeded")
    with ThreadPoolExecutor(1) as pool:
        with paused(service):
            leave_open_batch(service, "abc")
            running = pool.submit(runs, service, "cda")
            eventually(lambda: requests_in(service, "cancelled") == before[0] + cancelled)
        running.result()
    assert requests_in(service, "succeeded") == before[1] + 3


def test_a_removed_row_keeps_the_answer_that_it_had_in_an_open_batch(new_service, monkeypatch):
    service = new_service(models=[simulated(), simulated("held")], default_model="chat")
    done, held = {"prompt": "a"}, {"prompt": "b", "model": "held"}
    service.client.pause(model="held")
    write_lines(IN, done, held)
    killed_after(service, JobClient, "batch")
    eventually(lambda: (requests_in(service), requests_in(service, "succeeded")) == (2, 1))
    cancel_line = JobClient.cancel_line

    def and_resume(*arguments):
        service.client.resume(model="held")
        return cancel_line(*arguments)

    monkeypatch.setattr(JobClient, "cancel_line", and_resume)
    for lines in ([held], [done, held]):
        write_lines(IN, *lines)
        assert run(service.url, IN, "-o", OUT).code == 0
    assert (texts(), requests_in(service)) == ([answer("a"), answer("b")], 2)


def test_a_batch_that_was_cancelled_or_is_unknown_is_sent_again(service, new_service):
    with paused(service):
        service.http.post(f"/v1/batches/{leave_open_batch(service, 'ab')}/cancel")
    assert runs(service, "ab") == 2
    with paused(service):
        service.client.cancel(batch=leave_open_batch(service, "ef"))
    assert runs(service, "ef") == 2
    with paused(service):
        batch_id = leave_open_batch(service, "cd")
    other = new_service()
    assert f"batches cancel {batch_id}" in run(other.url, IN, "-o", OUT).said
    assert (texts(), requests_in(other)) == ([answer("c"), answer("d")], 2)
    state = lambda: service.http.get(f"/v1/batches/{batch_id}").json()  # noqa: E731
    eventually(lambda: state()["output_file_id"])
    for file in files_in(service):
        service.http.delete(f"/v1/files/{file['id']}")


def test_a_cancel_during_the_run_is_final_and_an_edit_mixes_nothing_up(service):
    before = requests_in(service)
    write_lines(IN, *({"custom_id": label, "prompt": label} for label in "ab"))
    with paused(service), ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, service.url, IN, "-o", OUT)
        eventually(lambda: requests_in(service) == before + 2)
        write("xyz")
        service.http.post(
            f"/v1/batches/{service.http.get('/v1/batches').json()['first_id']}/cancel"
        )
        assert "2 batch_cancelled" in running.result().said
    assert [line["custom_id"] for line in read_lines(OUT)] == ["a", "b"]


def test_lost_replies_and_a_broken_stream_are_retried(service, monkeypatch):
    """The service handles every call, but the first reply of each kind is lost or cut off."""
    send, seen = httpx.Client.send, set()

    def cut_short(chunks):
        data = b"".join(chunks)
        yield data[: len(data) // 2]
        raise httpx.ReadError("gone")

    def lossy(self, request, **options):
        reply = send(self, request, **options)
        if (kind := (request.method, *request.url.path.split("/")[2::2])) in seen:
            return reply
        seen.add(kind)
        if "results" in kind:
            return httpx.Response(200, content=cut_short(reply.iter_bytes()))
        raise httpx.ReadError("gone")

    with monkeypatch.context() as patch:
        patch.setattr(httpx.Client, "send", lossy)
        assert runs(service, "abcde") == 5
    assert (("GET", "batches", "results") in seen, files_in(service)) == (True, [])


def test_ctrl_c_says_how_to_go_on_and_a_terminal_gets_a_bar(service):
    before, shown = requests_in(service), b""
    write("ab")
    ours, theirs = pty.openpty()
    arguments = [*COMMAND, IN, "-o", OUT, "--url", service.url]
    environ = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with paused(service), subprocess.Popen(arguments, stderr=theirs, env=environ) as command:
        os.close(theirs)
        while b"0/2 rows, 0 tokens/s, 0 failed, ETA" not in shown:
            shown += os.read(ours, 4096)
        command.send_signal(signal.SIGINT)
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert command.returncode == 130
    assert b"run the same command again" in shown
    assert b"queue-service batches cancel batch_" in shown
    runs(service, "ab")
    assert requests_in(service) == before + 2


def interrupted_after(url, kind, step, *flags):
    """Return a run's stderr when Ctrl-C arrives just after a step."""
    original = getattr(kind, step)

    def and_interrupt(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, step, and_interrupt)
        ran = run(url, IN, "-o", OUT, *flags)
    assert ran.code == 130
    return ran.said


@pytest.mark.parametrize(("step", "count"), [("batch", 2), ("create_batch", 1)])
def test_the_commands_that_ctrl_c_prints_stop_the_whole_job(new_service, monkeypatch, step, count):
    service = new_service(tenants={"default": {"max_queued": 5}})
    monkeypatch.setattr(batches, "MAX_BATCH_LINES", 100)
    write(map(str, range(200)))
    with paused(service):
        said = interrupted_after(service.url, JobClient, step)
        eventually(lambda: requests_in(service))
        commands = [shlex.split(line) for line in said.splitlines() if line.startswith("  queue-")]
        assert len(commands) == count
        for _, *arguments in commands:
            assert CliRunner().invoke(app, arguments).exit_code == 0
        eventually(lambda: {batch["status"] for batch in service.client.batches()} == {"cancelled"})
    assert requests_in(service, "cancelled") == requests_in(service)


def test_a_limit_waits_for_its_own_rows_and_lets_an_open_batch_go_on(new_service, monkeypatch):
    service = new_service(models=[simulated(), simulated("held")], default_model="chat")
    monkeypatch.setattr(dispatch, "MAX_SINGLE_CANCELS", 1)
    service.client.pause(model="held")
    held = [{"prompt": prompt, "model": "held"} for prompt in "cde"]
    write_lines(IN, {"prompt": "a"}, {"prompt": "b"}, *held, {"prompt": "f"})
    interrupted_after(service.url, JobClient, "batch")
    for _ in ("waits", "has them"):
        ran = run(service.url, IN, "-o", OUT, "--limit", 2)
        assert (ran.code, texts()) == (0, [answer("a"), answer("b")])
        assert "goes on" in ran.said
    service.client.resume(model="held")
    assert run(service.url, IN, "-o", OUT).code == 0
    assert texts() == [answer(prompt) for prompt in "abcdef"]
    assert requests_in(service) == requests_in(service, "succeeded") == 6


def test_answers_of_earlier_weights_are_redone_unless_they_may_be_mixed(new_service):
    service, newer = at_revision(new_service, "v1"), at_revision(new_service, "v2")
    runs(service, "ab")
    write("abc")
    said = run(newer.url, IN, "-o", OUT, "--mix-revisions").said
    assert "1 from chat at revision v2, 2 from chat at revision v1" in said
    assert [line["revision"] for line in read_lines(OUT)] == ["v1", "v1", "v2"]
    assert "Redoing 2 of 3 rows" in run(newer.url, IN, "-o", OUT).said
    assert (requests_in(newer), "revision" in read_lines(OUT)[0]) == (3, False)
    assert "answers are from chat at revision v2. If" in run(newer.url, IN, "-o", OUT).said
    assert runs(newer, "abcd") == 1
    # Back on the first weights, one new row shows that the others are no longer the model's.
    assert runs(service, "abcde") == 5


def test_a_journal_of_the_first_release_keeps_its_answers(service):
    with closing(sqlite3.connect("out.csv.journal")) as database:
        database.executescript(Path(__file__).with_name("journal_7c708ca.sql").read_text())
    Path("in.csv").write_text("id,word\n1,pear\n2,pear\n3,plum\n5,kiwi\n")
    Path("t.yaml").write_text('prompt: "Define {{ word }}"\nmax_tokens: 3\n')
    before = requests_in(service)
    ran = run(service.url, "in.csv", "-o", "out.csv", "--template", "t.yaml", "--id-column", "id")
    assert (ran.code, requests_in(service) - before) == (0, 1)
    assert "3 from chat at an unknown revision" in ran.said
    rows = read_csv(Path("out.csv"))
    assert [row["answer"] for row in rows] == [
        answer(f"Define {row['word']}", max_tokens=3) for row in rows
    ]
    assert [row["revision"] for row in rows] == ["", "", "", "simulated"]


def test_a_model_that_cannot_start_is_named_and_ends_a_run_on_its_own_stack(
    new_service, monkeypatch
):
    broken = simulated(faults={"start_error": "No memory"}) | {"adapters": {"sql": "sql"}}
    service = new_service(models=[broken])
    monkeypatch.setattr(wait_reasons, "REPORT_SECONDS", 0.05)
    write("a")

    def stop_at_cause(_, reason):
        if "No memory" in reason:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Progress, "report_wait", stop_at_cause)
        run(service.url, IN, "-o", OUT)
    monkeypatch.setattr(run_command, "_service", lambda *_: nullcontext(service.url))
    for arguments in ([IN, "-o", OUT], ["Hi"], ["Hi", "--stream"], ["Hi", "--model", "sql"]):
        assert "can't start" in run(None, *arguments).said
