"""One batch at both limits, through the API: the time of each stage, and every line checked.

Its lines have 1,000 system prompts in turn, so all of them are ranked. The full size needs about
60 GB in TMPDIR.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import orjson

from benchmarks.big_job import ENGINE
from benchmarks.dev_stack import dev_with
from benchmarks.files import upload
from benchmarks.peaks import Peaks
from benchmarks.report import machine
from queue_service.engines.simulated.model import expected_text
from queue_service.protocol.limits import MAX_BATCH_LINES, MAX_FILE_BYTES
from queue_service.settings.engines import SimulatedArgs

LINE_BYTES = MAX_FILE_BYTES // MAX_BATCH_LINES
_CHECKED_TEXTS = 100
"""One line in so many has its text checked too."""


def envelope(number: int, padding: int = 0) -> dict[str, Any]:
    rules = {"role": "system", "content": f"Rules {number % 1000:03d}.".ljust(padding, ".")}
    question = {"role": "user", "content": f"Question {number:08d}"}
    return {"custom_id": f"{number:08d}", "messages": [rules, question]}


PADDING = LINE_BYTES - len(orjson.dumps(envelope(0))) + len("Rules 000.") - 1


def content(lines: int) -> Iterator[bytes]:
    for start in range(0, lines, 1000):
        numbers = range(start, min(start + 1000, lines))
        yield b"".join(orjson.dumps(envelope(n, PADDING)) + b"\n" for n in numbers)


def count_wrong(http: httpx.Client, file_id: str, lines: int) -> int:
    args, wrong = SimulatedArgs.model_validate(ENGINE), 0
    with http.stream("GET", f"/v1/files/{file_id}/content") as reply:
        for number, line in itertools.zip_longest(range(lines), reply.iter_lines()):
            if number is None or line is None or f'"custom_id":"{number:08d}"' not in line:
                wrong += 1
            elif number % _CHECKED_TEXTS == 0:
                [choice] = orjson.loads(line)["response"]["body"]["choices"]
                right = expected_text(envelope(number, PADDING), args)
                wrong += choice["message"]["content"] != right
    return wrong


def run(http: httpx.Client, peaks: Peaks, lines: int) -> dict[str, Any]:
    began = time.monotonic()
    file = upload(http, content(lines))
    print(f"{lines:,} lines, {file['bytes']:,} bytes, sent in {time.monotonic() - began:.0f} s")
    asked = {"input_file_id": file["id"], "endpoint": "/v1/chat/completions"}
    batch: dict[str, Any] = http.post("/v1/batches", json=asked).raise_for_status().json()
    print(batch["id"])
    while (status := batch["status"]) in ("validating", "in_progress", "finalizing"):
        began = time.monotonic()
        while batch["status"] == status:
            time.sleep(1)
            peaks.sample()
            batch = http.get(f"/v1/batches/{batch['id']}").raise_for_status().json()
        print(f"{status}: {time.monotonic() - began:.0f} s")
    return batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=MAX_BATCH_LINES)
    lines = parser.parse_args().lines
    model = {"name": "chat", "engine": {"type": "simulated", "args": ENGINE}}
    print(machine())
    with (
        tempfile.TemporaryDirectory() as folder,
        dev_with({"models": [model]}) as facts,
        (peaks := Peaks(Path(folder))).watching(facts),
        httpx.Client(base_url=facts["url"], timeout=120, trust_env=False) as http,
    ):
        batch = run(http, peaks, lines)
        if batch["request_counts"] != {"total": lines, "completed": lines, "failed": 0}:
            raise SystemExit(f"MISSED: {batch}")
        wrong = count_wrong(http, batch["output_file_id"], lines)
    print("peak MiB:", ", ".join(f"{name} {size:.0f}" for name, size in peaks.mebibytes.items()))
    print(f"Lines of the output that are missing, extra, out of place or wrong: {wrong:,}")
    if wrong:
        raise SystemExit("MISSED")


if __name__ == "__main__":
    main()
