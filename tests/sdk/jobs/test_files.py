"""The inputs and outputs of `run FILE`, against a running service."""

import gzip
import json
import sqlite3
import subprocess
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from queue_service.sdk.jobs.journal_file import open_journal
from queue_service.settings import parse_settings
from tests.support import ROOT
from tests.support.runs import (
    COMMAND,
    answer,
    chat,
    files_in,
    read_csv,
    read_lines,
    requests_in,
    run,
    text_of,
    write_lines,
)
from tests.support.service import Service, closed_port, simulated

EXAMPLE = ROOT / "examples" / "table"
IN, CSV, OUT, TEMPLATE = map(Path, ("in.jsonl", "in.csv", "out.jsonl", "t.yaml"))
SCHEMA = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/n"}, "status": {"type": "string"}},
    "required": ["n"],
    "$defs": {"n": {"type": "integer"}},
}


def with_schema(schema):
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    return {"response_format": form}


class EchoServer(BaseHTTPRequestHandler):
    """An OpenAI server that echoes its prompt, or sends the choice that the prompt describes.

    It gives all of the example's reviews the same sentiment.
    """

    def do_GET(self):
        self._reply("application/json", json.dumps({"data": [{"id": "parrot"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        text = body["messages"][-1]["content"]
        if text.startswith("Product:"):
            text = json.dumps({"sentiment": "mixed", "needs_reply": "Please" in text})
        reason = "length" if text.endswith(":") else "stop"
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": reason}
        if text.startswith("Reply "):
            choice |= json.loads(text.removeprefix("Reply "))
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        chunk = json.dumps({"id": "c", "choices": [choice], "usage": usage})
        self._reply("text/event-stream", f"data: {chunk}\n\ndata: [DONE]\n\n")

    def _reply(self, kind, text):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def service(new_document):
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoServer) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        engine = {"type": "openai", "base_url": f"http://127.0.0.1:{server.server_port}/v1"}
        parrot = {"name": "parrot", "engine": engine, "max_in_flight": 4}
        document = new_document(models=[simulated(), parrot], default_model="chat")
        with closing(Service(parse_settings(document))) as shared:
            yield shared
        server.shutdown()


@pytest.fixture
def closed_url():
    with closed_port() as port:
        yield f"http://127.0.0.1:{port}"


def test_a_file_of_vllm_gives_a_line_for_each_line_in_order(service):
    write_lines(
        IN,
        chat("a", "Hi\u2028you"),
        {"custom_id": "b", "url": "/v1/embeddings", "body": {"input": "Hi"}},
        {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Once"}},
        {"prompt": "Flat"},
    )
    ran = run(service.url, "-i", IN, "-o", OUT)
    assert (ran.code, "'a' in line 1 and line 3" in ran.said) == (0, True)
    lines = read_lines(OUT)
    assert [list(line) for line in lines] == [["id", "custom_id", "response", "error"]] * 4
    assert [line["custom_id"] for line in lines] == ["a", "b", "a", None]
    assert [text_of(lines[0]), text_of(lines[3])] == [answer("Hi\u2028you"), answer("Flat")]
    assert len(lines[1]["response"]["body"]["data"][0]["embedding"]) == 32
    assert lines[2]["response"]["body"]["choices"][0]["text"] == answer("Once")
    assert files_in(service) == []


def test_each_bad_line_fails_alone_with_its_physical_number(service):
    bad = {
        "{oops": "invalid_json",
        "[1]": "invalid_request",
        "{}": "invalid_request",
        '{"prompt": "\\ud83d"}': "invalid_request",
        '{"prompt": "a", "temperature": NaN}': "invalid_request",
        '{"prompt": "a", "model": 1}': "invalid_request",
        '{"prompt": "a", "max_token": 1}': "invalid_request",
        '{"custom_id": "x", "body": 1}': "invalid_request",
        json.dumps(chat("x", "a") | {"method": "GET"}): "invalid_request",
        json.dumps(chat("x", "a") | {"url": "/v1/score"}): "invalid_request",
        json.dumps(chat("x", "a", model="caht")): "model_not_found",
        json.dumps(chat("x", "a", **with_schema({"type": "text"}))): "invalid_schema",
        json.dumps(chat("y", "word " * 200_000)): "context_length_exceeded",
    }
    write_lines(IN, chat(7, "First"), "", *bad, chat("", "Last"))
    ran = run(service.url, IN, "-o", OUT)
    first, *failed, last = read_lines(OUT)
    assert [text_of(first), text_of(last)] == [answer("First"), answer("Last")]
    errors = [(line["error"]["line"], line["error"]["code"]) for line in failed]
    assert errors == list(enumerate(bad.values(), 3))
    assert ran.code == 1
    for words in (
        "2 succeeded, 13 failed",
        "9 invalid_request",
        "line 3: Not JSON",
        "Unknown model 'caht'. Did you mean 'chat'?",
    ):
        assert words in ran.said


def test_a_line_that_is_too_large_only_once_escaped_fails_alone(service):
    IN.write_text('{"prompt": "Hi"}\n{"prompt": "' + "\u2028" * 2_900_000 + '"}')
    run(service.url, IN, "-o", OUT)
    good, bad = read_lines(OUT)
    assert (good["error"], bad["error"]["code"]) == (None, "request_too_large")


def test_flags_override_each_line(service):
    write_lines(IN, chat("a", "Hi", model="llama", max_completion_tokens=99))
    ran = run(service.url, IN, "-o", OUT, "--model", "chat", "--max-tokens", 2)
    assert (ran.code, "cut short by max_tokens or the context: 1," in ran.said) == (0, True)
    assert text_of(read_lines(OUT)[0]) == answer("Hi", max_tokens=2)


def test_without_a_default_model_only_the_lines_that_name_none_fail(new_service):
    service = new_service(models=[simulated(), simulated("other")])
    write_lines(IN, chat("a", "Hi"), chat("b", "Hi", model="other"))
    assert "Choose from: chat, other" in run(service.url, IN, "-o", OUT).said
    assert [line["error"] is None for line in read_lines(OUT)] == [False, True]


def test_a_table_keeps_its_columns_and_gains_four(service):
    CSV.write_text('Key,First Name,status\n1,Ann,new\n1,"B\n{{ 1 }}",old\n3,,new\n')
    TEMPLATE.write_text(
        "prompt: '{{ first_name[0] }}{{ row[\"first name\"] }} {{ x | default(1) }}'"
    )
    ran = run(service.url, CSV, "-o", "out.csv", "--template", TEMPLATE, "--id-column", "key")
    rows = read_csv(Path("out.csv"))
    assert list(rows[0]) == [
        "Key",
        "First Name",
        "status",
        "answer",
        "status_2",
        "error",
        "finish_reason",
    ]
    assert [(row["status"], row["status_2"], row["answer"]) for row in rows] == [
        ("new", "succeeded", answer("AAnn 1")),
        ("old", "succeeded", answer("BB\n{{ 1 }} 1")),
        ("new", "failed", ""),
    ]
    assert rows[2]["error"].startswith("template_error: ")
    assert (ran.code, "line 5: prompt" in ran.said, "'status_2'" in ran.said) == (1, True, True)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("in.txt", b"Hi, you\r\n\r\nHo"),
        ("in.csv.gz", gzip.compress(b'n,Prompt\n1,"Hi, you"\n2,Ho\n', mtime=0)),
        ("in.json", b'[\n{"prompt": "Hi, you"},\n{"prompt": "Ho"}\n]'),
        ("in.jsonl", b'{"id": 1, "prompt": "Hi, you"}\n{"id": 2, "prompt": "Ho"}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_prompts_need_no_template(service, name, data):
    Path(name).write_bytes(data)
    assert run(service.url, name, "-o", OUT).code == 0
    assert [line["answer"] for line in read_lines(OUT)] == [answer("Hi, you"), answer("Ho")]


def test_the_input_can_be_a_pipe(service):
    arguments = [*COMMAND, "-", "-o", OUT, "--url", service.url, "--json"]
    done = subprocess.run(arguments, input=b'{"prompt": "Hi"}', capture_output=True, check=True)
    assert json.loads(done.stdout)["succeeded"] == 1
    assert text_of(read_lines(OUT)[0]) == answer("Hi")


def test_a_broken_row_of_json_fails_alone(service):
    write_lines(IN, {"q": "Hi"}, "", '{"q": "cut', {"q": "\ud83d"}, {"other": 1}, {"q": "Ho"})
    TEMPLATE.write_text("prompt: '{{ q }}'")
    ran = run(service.url, IN, "-o", OUT, "--template", TEMPLATE)
    answers = [line["answer"] for line in read_lines(OUT)]
    assert answers == [answer("Hi"), None, None, None, answer("Ho")]
    assert all(f"line {number}: " in ran.said for number in (3, 4, 5))


def test_embeddings_give_the_vector_and_responses_the_text(service):
    pq.write_table(pa.table({"n": [1, 2], "text": ["Hi", "Ho"]}), "in.parquet")
    for url, out in (("embeddings", OUT), ("responses", "out.parquet")):
        TEMPLATE.write_text(f"url: /v1/{url}\nbody: {{input: '{{{{ text }}}}'}}")
        assert run(service.url, "in.parquet", "-o", out, "--template", TEMPLATE).code == 0
    assert [len(line["answer"]) for line in read_lines(OUT)] == [32, 32]
    assert pq.read_table("out.parquet")["answer"].to_pylist() == [answer("Hi"), answer("Ho")]


def test_a_sheet_goes_through_a_folder_and_a_second_job_to_a_workbook(service):
    book = openpyxl.Workbook()
    for name in ("May", "June"):
        sheet = book.create_sheet(name)
        sheet.append(["id", "say"])
        sheet.append(["007", json.dumps({"n": 1, "status": name})])
        sheet.append(["008", "Sure!"])
    book.save("in.xlsx")
    TEMPLATE.write_text(
        json.dumps({"model": "parrot", "prompt": "{{ say }}"} | with_schema(SCHEMA))
    )
    before = requests_in(service)
    for _ in range(2):
        flags = ("--sheet", "June", "--template", TEMPLATE)
        ran = run(service.url, "in.xlsx", "-o", "first/*.parquet", *flags)
    assert (requests_in(service), "row 3: " in ran.said) == (before + 3, True)
    assert not Path("first.old").exists()
    TEMPLATE.write_text("prompt: '{{ answer.status }} {{ answer.n + 1 }}'")
    ran = run(service.url, "first/", "-o", "out.xlsx", "--template", TEMPLATE)
    assert "row 2 of part-00000.parquet: `answer` is no whole answer" in ran.said
    header, row, _ = openpyxl.load_workbook("out.xlsx").active.values
    assert (row[0], row[header.index("answer_2")]) == ("007", answer("June 2"))


def test_an_answer_that_does_not_fit_its_schema_fails_and_is_redone(service):
    said = ['{"n": 1, "status": "ok"}', "Sure!", '{"n":', '{"n": "one"}', '{"n": NaN}']
    write_lines(IN, *({"say": text} for text in said))
    TEMPLATE.write_text(
        json.dumps({"model": "parrot", "prompt": "{{ say }}"} | with_schema(SCHEMA))
    )
    assert "4 invalid_output" in run(service.url, IN, "-o", OUT, "--template", TEMPLATE).said
    good, *bad = read_lines(OUT)
    assert (good["answer"], good["answer.n"]) == ({"n": 1, "status": "ok"}, 1)
    assert (good["status"], good["answer.status"]) == ("succeeded", "ok")
    assert [row["answer"] for row in bad] == said[1:]
    for row, words in zip(bad, ("not JSON", "max_tokens", 'n: "one"', "finite"), strict=True):
        assert row["error"].startswith("invalid_output: ")
        assert words in row["error"]
    before = requests_in(service)
    run(service.url, IN, "-o", OUT, "--template", TEMPLATE)
    assert requests_in(service) == before + 4


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_an_unusable_reply_fails_and_is_redone(service, out):
    def calling(arguments):
        function = {"name": "stock", "arguments": arguments}
        return [{"index": 0, "id": "c", "type": "function", "function": function}]

    replies = [
        ({"content": "Once upon"}, "length"),
        ({"content": "On it", "tool_calls": calling('{"sku": 1}')}, "tool_calls"),
        ({"tool_calls": calling('{"sku":')}, "length"),
        ({"reasoning_content": "Hm"}, "length"),
        ({"refusal": "No"}, "stop"),
        ({"content": "Half"}, "content_filter"),
    ]
    write_lines(IN, *({"say": {"delta": delta, "finish_reason": end}} for delta, end in replies))
    tools = [{"type": "function", "function": {"name": "stock"}}]
    TEMPLATE.write_text(
        json.dumps({"model": "parrot", "prompt": "Reply {{ say }}", "tools": tools})
    )
    before = requests_in(service)
    for _ in range(2):
        assert run(service.url, IN, "-o", out, "--template", TEMPLATE).code == 1
    assert requests_in(service) == before + 6 + 4
    rows = read_lines(OUT) if out == OUT.name else pq.read_table(out).to_pylist()
    assert [(row["error"] or row["status"]).split(":")[0] for row in rows] == [
        *("succeeded", "succeeded", "invalid_output", "empty_answer", "refusal", "content_filter")
    ]
    assert [row["finish_reason"] for row in rows] == [end for _, end in replies]
    assert ("On it" in rows[1]["answer"], "sku" in str(rows[1]["tool_calls"])) == (True, True)


def test_a_line_that_does_not_fit_keeps_its_response(service):
    wish = {"model": "parrot", "response_format": {"type": "json_object"}}
    write_lines(IN, chat("a", "{}", **wish), chat("b", "[]", **wish))
    assert run(service.url, IN, "-o", OUT).code == 1
    good, bad = read_lines(OUT)
    assert (good["error"], bad["error"]["code"], text_of(bad)) == (None, "invalid_output", "[]")


def test_a_row_with_a_bad_schema_or_too_large_an_integer_costs_no_other(service):
    rows = [
        (SCHEMA, '{"n": 1}', "succeeded", 1),
        (SCHEMA, '{"n": 1e30}', "succeeded", None),
        ({}, '{"n": "one"}', "succeeded", None),
        ({"type": "text"}, "{}", "invalid_schema", None),
        (
            {"$ref": "#/components/a", "components": {"a": {"type": "int"}}},
            "1",
            "invalid_schema",
            None,
        ),
        ({"$ref": "#/a/b", "a": 1}, "1", "invalid_schema", None),
        ({"pattern": "a{99999999999999999999}"}, "1", "invalid_schema", None),
        ({"$ref": "#/a", "a": {"$ref": "#/b"}, "b": {"type": "int"}}, "1", "invalid_schema", None),
    ]
    write_lines(IN, *({"schema": json.dumps(schema), "say": say} for schema, say, *_ in rows))
    asked = {"model": "parrot", "prompt": "{{ say }}"} | with_schema("{{ schema }}")
    TEMPLATE.write_text(json.dumps(asked))
    run(service.url, IN, "-o", "out.parquet", "--template", TEMPLATE)
    written = pq.read_table("out.parquet").to_pylist()
    ends = [((row["error"] or row["status"]).split(":")[0], row["answer.n"]) for row in written]
    assert ends == [row[2:] for row in rows]
    assert written[1]["answer"] == '{"n":1e+30}'


def test_a_schema_that_is_invalid_or_remote_is_refused_first(closed_url, new_receiver):
    host = new_receiver()
    CSV.write_text("q\nHi\n")
    for schema in ({"type": "text"}, {"items": {"$ref": f"{host.url}/s"}}, {"pattern": "("}):
        TEMPLATE.write_text(json.dumps({"prompt": "{{ q }}"} | with_schema(schema)))
        assert "schema is not valid" in run(closed_url, CSV, "-o", OUT, "--template", TEMPLATE).said
    assert (host.received, OUT.exists()) == ([], False)


def test_the_example(service):
    flags = ("--template", EXAMPLE / "classify.yaml", "--id-column", "id", "--model", "parrot")
    assert run(service.url, EXAMPLE / "reviews.csv", "-o", "sorted.csv", *flags).code == 0
    rows = read_csv(Path("sorted.csv"))
    assert [row["id"] for row in rows if row["answer.needs_reply"] == "true"] == ["104"]
    assert {row["answer.sentiment"] for row in rows} == {"mixed"}
    flags = ("--template", EXAMPLE / "reply.yaml", "--id-column", "id")
    assert run(service.url, EXAMPLE / "reviews.csv", "-o", "replies.csv", *flags).code == 0
    assert [bool(row["answer"]) for row in read_csv(Path("replies.csv"))] == [True] * 6


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("in.csv", "add -o OUT"),
        ("Hi --limit 1", "needs -o"),
        ("gone.csv -o out.csv", "no file gone.csv"),
        (". -o out.csv", "part of the input"),
        ("in.csv -o -", "-o must name a file"),
        ("in.csv -o out.csv --template {{question}}", "--template names a YAML file"),
        ("in.csv -o ./in.csv", "both the input and the output"),
        ("in.csv -o link.csv", "both the input and the output"),
        ("in.csv -o t.yaml --template t.yaml", "both the template and the output"),
        ("in.csv -o no/out.csv", "no folder"),
        ("in.csv -o out.csv", "--template"),
        ("in.csv -o out.csv --template t.yaml", "Did you mean 'question'"),
        ("in.csv -o out.csv --id-column n", "--id-column: Unknown column"),
        ("in.csv -o out.csv --encoding klingon", "Unknown --encoding"),
        ("in.jsonl -o out.csv", "JSON lines"),
        ("in.json -o out.jsonl", "Save one request per line"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(closed_url, arguments, words):
    CSV.write_text("question\nHi\n")
    TEMPLATE.write_text("prompt: '{{ questoin }}'")
    write_lines(IN, chat("a", "Hi"))
    write_lines(Path("in.json"), [chat("a", "Hi")])
    Path("link.csv").symlink_to(CSV)
    ran = run(closed_url, *arguments.split())
    assert (ran.code, CSV.read_text()) == (1, "question\nHi\n")
    assert words in ran.said


def test_a_journal_that_is_locked_newer_or_another_file_is_left_alone(closed_url):
    write_lines(IN, chat("a", "Hi"))
    journal = Path("out.jsonl.journal")
    for _ in ("new", "old"):
        with open_journal(journal):
            assert "Another run holds" in run(closed_url, IN, "-o", OUT).said
    with closing(sqlite3.connect(journal)) as database:
        database.execute("PRAGMA user_version = 2")
    assert "format 2" in run(closed_url, IN, "-o", OUT).said
    journal.write_text("Dear diary")
    assert "is another file" in run(closed_url, IN, "-o", OUT).said
    assert journal.read_text() == "Dear diary"


def test_an_output_that_the_job_did_not_write_is_kept(service):
    write_lines(IN, chat("a", "Hi"))
    OUT.write_text("Mine")
    Path(".out.jsonl.0123abcd.part").touch()
    for _ in range(2):
        assert run(service.url, IN, "-o", OUT).code == 0
    assert Path("out.jsonl.old").read_text() == "Mine"
    names = sorted(path.name for path in Path().iterdir())
    assert names == ["in.jsonl", "out.jsonl", "out.jsonl.journal", "out.jsonl.old"]
