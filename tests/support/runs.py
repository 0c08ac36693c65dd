"""Run `queue-service run FILE` in the test's process, and write and read its files."""

import csv
import json
import sys
from contextlib import contextmanager
from dataclasses import dataclass

from typer.testing import CliRunner

from queue_service.cli import app
from queue_service.cli.options import CommandError
from queue_service.engines.simulated import expected_text

COMMAND = [sys.executable, "-P", "-m", "queue_service", "run"]


@dataclass
class RunResult:
    code: int
    said: str


def run(url, *arguments):
    ran = CliRunner().invoke(app, ["run", *map(str, arguments), *(["--url", url] if url else [])])
    if isinstance(ran.exception, CommandError):
        return RunResult(1, f"{ran.stderr}error: {ran.exception}")
    if not isinstance(ran.exception, SystemExit | None):
        raise ran.exception
    return RunResult(ran.exit_code, ran.stderr)


def answer(prompt, **fields):
    return expected_text({"prompt": prompt, **fields})


def chat(custom_id, prompt, **fields):
    body = {"messages": [{"role": "user", "content": prompt}], **fields}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def write_lines(path, *lines):
    path.write_text("".join((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in lines))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def text_of(line):
    return line["response"]["body"]["choices"][0]["message"]["content"]


def requests_in(service, status=None):
    if status is None:
        return service.sql("SELECT count(*) FROM ledger.requests")[0][0]
    return service.sql("SELECT count(*) FROM ledger.results WHERE status = $1", status)[0][0]


@contextmanager
def paused(service):
    service.client.pause(all=True)
    try:
        yield
    finally:
        service.client.resume(all=True)


def files_in(service):
    return service.http.get("/v1/files").json()["data"]
