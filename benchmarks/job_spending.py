"""What `queue-service run FILE` spends, on the `simulated` engine.

`estimate` compares `--estimate` with the run that follows, for several uniform jobs.
`duplicates` counts the requests that are billed for a file with repeated rows.
`memory` gives the command's peak memory for a tenth of `--rows` and for all, with `--estimate`,
with `--partial` during the run, and for the run. Each exits non-zero if it misses its goal.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import yaml

from benchmarks.dev_stack import dev_with, wait_until_ready
from benchmarks.report import machine

ESTIMATE_GOAL = 0.2
MEMORY_GOAL = 1.2
DUPLICATE_SHARE = 0.4

# Each job's rows and engine. They take about half a minute each.
JOBS: dict[str, tuple[int, dict[str, Any]]] = {
    "varied": (3000, {}),
    "equal": (3000, {"min_output_tokens": 64, "max_output_tokens": 64}),
    "one-slot": (400, {"slots": 1, "min_output_tokens": 4, "max_output_tokens": 12}),
    "shared-steps": (5000, {"slots": 128, "token_seconds": 0.005, "batch_token_seconds": 5e-5}),
}
FAST = {"slots": 256, "token_seconds": 0, "min_output_tokens": 2, "max_output_tokens": 4}


class Job:
    """A CSV file in which the last rows repeat the text of the first, under their own ids."""

    def __init__(self, folder: Path, url: str, model: str, rows: int, duplicates: int = 0) -> None:
        self._folder, self._url = folder, url
        template = {"prompt": "Classify this ticket: {{ text }}", "temperature": 0, "model": model}
        (folder / "t.yaml").write_text(yaml.safe_dump(template))
        texts = (f"Order {n % (rows - duplicates)} of {rows} came late" for n in range(rows))
        with (folder / "in.csv").open("w", newline="") as file:
            csv.writer(file).writerow(["id", "text"])
            csv.writer(file).writerows(enumerate(texts))

    def start(self, *flags: str) -> "subprocess.Popen[bytes]":
        arguments = [sys.executable, "-P", "-m", "queue_service", "run", "in.csv", "-o", "out.csv"]
        arguments += ["--template=t.yaml", "--id-column=id", f"--url={self._url}", "--json", *flags]
        return subprocess.Popen(arguments, cwd=self._folder, stdout=subprocess.PIPE)

    def run(self, *flags: str) -> dict[str, Any]:
        return report_of(self.start(*flags))


def report_of(command: "subprocess.Popen[bytes]") -> dict[str, Any]:
    """The command's JSON, and its peak memory as `mebibytes`."""
    with command:
        assert command.stdout is not None
        printed = command.stdout.read()
        _, status, usage = os.wait4(command.pid, 0)
    if status:
        raise SystemExit("The command failed.")
    unit = 1 if sys.platform == "darwin" else 1024
    return {**json.loads(printed), "mebibytes": usage.ru_maxrss * unit / 2**20}


@contextmanager
def service(engines: dict[str, dict[str, Any]]) -> Iterator[str]:
    models = [{"name": n, "engine": {"type": "simulated", "args": a}} for n, a in engines.items()]
    prices = {name: {"input": 1, "output": 4} for name in engines}
    with dev_with({"models": models, "prices": prices}) as facts:
        wait_until_ready(facts["url"], len(models), 120)
        yield facts["url"]


def billed(url: str) -> int:
    reply = httpx.get(f"{url}/v1/usage", timeout=60, trust_env=False)
    return int(reply.raise_for_status().json()["total"]["requests"])


def estimate(_: int | None) -> list[str]:
    lines, misses = [], []
    with service({name: engine for name, (_, engine) in JOBS.items()}) as url:
        for name, (rows, _engine) in JOBS.items():
            with tempfile.TemporaryDirectory() as folder:
                job = Job(Path(folder), url, name, rows)
                said, real = job.run("--estimate"), job.run()
            figures = ("input_tokens", "output_tokens", "cost", "seconds")
            errors = {figure: said[figure] / real[figure] - 1 for figure in figures}
            cells = "".join(f"{error:>+9.1%}" for error in errors.values())
            lines.append(f"{name:<14}{rows:>6,}{rows - said['rows']:>8,}{cells}")
            misses += [f"{name}: {f}" for f, error in errors.items() if abs(error) > ESTIMATE_GOAL]
    print(f"\nThe estimate's error (goal: within {ESTIMATE_GOAL:.0%})")
    print("job             rows  sample    input   output     cost     time", *lines, sep="\n")
    return misses


def duplicates(rows: int | None) -> list[str]:
    rows = rows or 50_000
    repeated = int(rows * DUPLICATE_SHARE)
    with service({"chat": FAST}) as url, tempfile.TemporaryDirectory() as folder:
        answered = Job(Path(folder), url, "chat", rows, repeated).run()["succeeded"]
        paid = billed(url)
    print(f"\n{rows:,} rows with {repeated:,} duplicates: {answered:,} answered, {paid:,} billed")
    return [] if (answered, paid) == (rows, rows - repeated) else ["the requests that were billed"]


def memory(rows: int | None) -> list[str]:
    rows = rows or 1_000_000
    small, large = _peaks(rows // 10), _peaks(rows)
    print(f"\n{'peak MiB':<12}{rows // 10:>10,}{rows:>11,}  (goal: at most +20%)")
    for name, peak in large.items():
        print(f"{name:<12}{small[name]:>10.0f}{peak:>11.0f}  {peak / small[name] - 1:+.0%}")
    return [f"the memory of {name}" for name in large if large[name] > MEMORY_GOAL * small[name]]


def _peaks(rows: int) -> dict[str, float]:
    with service({"chat": FAST}) as url, tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), url, "chat", rows, int(rows * DUPLICATE_SHARE))
        reports = {"--estimate": job.run("--estimate")}
        running = job.start()
        try:
            deadline = time.monotonic() + 3600
            while billed(url) < rows // 4 and time.monotonic() < deadline:
                time.sleep(1)
            reports["--partial"] = job.run("--partial")
            reports["run"] = report_of(running)
        finally:
            running.kill()
    return {name: report["mebibytes"] for name, report in reports.items()}


def main() -> None:
    measures = {measure.__name__: measure for measure in (estimate, duplicates, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--rows", type=int, help="For duplicates (50,000) and memory (1,000,000).")
    arguments = parser.parse_args()
    misses = measures[arguments.measure](arguments.rows)
    print(machine())
    if misses:
        raise SystemExit("\n".join(f"MISSED: {miss}" for miss in misses))


if __name__ == "__main__":
    main()
