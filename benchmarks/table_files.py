"""The time and peak memory of reading a table and writing its answers, in each format.

No service takes part: every row gets the same typed answer. Each measurement has a process of its
own. Exits non-zero if memory follows the number of rows.
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.report import machine
from queue_service.sdk.jobs.inputs import open_input
from queue_service.sdk.jobs.items import Spool
from queue_service.sdk.jobs.job import Job
from queue_service.sdk.jobs.outcomes import RowOutcome
from queue_service.templates import Template

FORMATS = ("csv", "jsonl", "parquet", "xlsx", "parquet/", "jsonl/")
MEMORY_GOAL = 1.5
"""Parquet's buffers are not yet full at 100,000 short rows."""
FILES_IN_A_FOLDER = 10
TOPICS = {"type": "array", "items": {"type": "string"}}
SCHEMA = {"type": "object", "properties": {"sentiment": {"type": "string"}, "topics": TOPICS}}
TEMPLATE = {
    "prompt": "Classify: {{ review }}",
    "response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": SCHEMA}},
}
OUTCOME = RowOutcome(None, answer={"sentiment": "bad", "topics": ["speed"]}, finish_reason="stop")
COLUMNS = ("id", "review")


def reviews(count: int) -> Iterator[tuple[int, str]]:
    for number in range(count):
        yield number, f"Order {number * 7919 % 1_000_003} came late, and the box was open. " * 3


def save(path: Path, rows: list[tuple[int, str]]) -> None:
    if path.suffix == ".xlsx":
        import xlsxwriter

        # As Excel saves wrapped text: with shared strings, and a height for each row.
        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            for number, row in enumerate([COLUMNS, *rows]):
                sheet.set_row(number, 30)
                sheet.write_row(number, 0, row)
    elif path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.table(list(zip(*rows, strict=True)), COLUMNS), path)
    else:
        with path.open("w", newline="") as file:
            if path.suffix == ".csv":
                csv.writer(file).writerows([COLUMNS, *rows])
            else:
                file.writelines(f"{json.dumps({'id': n, 'review': text})}\n" for n, text in rows)


def make_input(location: str, count: int) -> None:
    path, rows = Path(location), reviews(count)
    if not location.endswith("/"):
        save(path, list(rows))
        return
    path.mkdir()
    for number in range(FILES_IN_A_FOLDER):
        part = itertools.islice(rows, -(-count // FILES_IN_A_FOLDER))
        save(path / f"{number}{path.suffix}", list(part))


def measure(source: str, output: str) -> tuple[float, float, float]:
    """Return the CPU seconds of reading and of writing, and the peak memory in MiB."""
    start = time.process_time()
    job = Job(source, output, Template(TEMPLATE))
    with open_input(job) as opened, closing(Spool(Path(output).parent)) as spool:
        assert not any(item.failure for item in spool.keep(opened.items()))
        read = time.process_time()
        with opened.writing(shows_revision=False) as write:
            for item in spool:
                write(item, OUTCOME)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    unit = 1 << (20 if sys.platform == "darwin" else 10)
    return read - start, time.process_time() - read, peak / unit


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()
    print(machine())
    print("| Format | Rows | Reading, CPU s | Writing, CPU s | Peak MiB |")
    print("| --- | --- | --- | --- | --- |")
    is_flat = True
    for suffix in options.formats:
        peaks = []
        for count in options.rows:
            with tempfile.TemporaryDirectory() as folder:
                source, output = (f"{folder}/{name}.{suffix}" for name in ("in", "out"))
                in_own_process(make_input, source, count)
                reading, writing, peak = in_own_process(measure, source, output)
            print(
                f"| {suffix} | {count:,} | {reading:.1f} | {writing:.1f} | {peak:.0f} |", flush=True
            )
            peaks.append(peak)
        is_flat &= max(peaks) <= MEMORY_GOAL * peaks[0]
    return 0 if is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
