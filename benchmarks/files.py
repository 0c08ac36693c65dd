"""Upload and download a generated file through `dev`: MB a second, and the API's peak memory.

A file of a tenth of the size goes first, on a stack of its own, since memory must not grow with
the size. The content is JSON lines of random words, and is never on the client's disk.
"""

import argparse
import hashlib
import itertools
import json
import random
import string
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.dev_stack import dev_with
from benchmarks.report import machine

MEMORY_TARGET = 1.2
_BLOCK_BYTES = 1 << 20
_HEAD = (
    b'--B\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    b'--B\r\nContent-Disposition: form-data; name="file"; filename="big.jsonl"\r\n\r\n'
)


@dataclass(frozen=True)
class Run:
    size: int
    upload_seconds: float
    download_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        up, down = (self.size / 1e6 / s for s in (self.upload_seconds, self.download_seconds))
        return (
            f"{self.size / 2**30:.2f} GiB: up {up:.0f} MB/s, down {down:.0f} MB/s, "
            f"the API's peak memory {self.peak_bytes / 2**20:.0f} MiB"
        )


def generate(size: int) -> Iterator[bytes]:
    """Each block starts with its offset, so that the hash tells if two change places."""
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=2 + i % 8)) for i in range(5000)]
    prompts = (" ".join(chance.choices(words, k=160)) for _ in range(1200))
    block = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts).encode()
    for start in range(0, size, _BLOCK_BYTES):
        yield (b"%d\n%b" % (start, block))[: min(_BLOCK_BYTES, size - start)]


@contextmanager
def watching_memory(pid: int) -> Iterator[list[int]]:
    process, done, samples = psutil.Process(pid), threading.Event(), list[int]()

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def upload(http: httpx.Client, blocks: Iterator[bytes]) -> Any:
    form = itertools.chain([_HEAD], blocks, [b"\r\n--B--\r\n"])
    headers = {"Content-Type": "multipart/form-data; boundary=B"}
    return http.post("/v1/files", content=form, headers=headers).raise_for_status().json()


def transfer(http: httpx.Client, size: int) -> tuple[float, float]:
    sent, received = hashlib.sha256(), hashlib.sha256()

    def blocks() -> Iterator[bytes]:
        for block in generate(size):
            sent.update(block)
            yield block

    started = time.perf_counter()
    file = upload(http, blocks())
    uploaded = time.perf_counter()
    with http.stream("GET", f"/v1/files/{file['id']}/content") as content:
        for chunk in content.raise_for_status().iter_raw():
            received.update(chunk)
    if sent.digest() != received.digest() or file["bytes"] != size:
        raise SystemExit("The file came back changed.")
    return uploaded - started, time.perf_counter() - uploaded


def measure(size: int, in_folder: bool) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "models": [{"name": "chat", "engine": {"type": "simulated"}}],
            "files": {"url": Path(folder).as_uri() if in_folder else None},
        }
        with (
            dev_with(settings) as facts,
            httpx.Client(base_url=facts["url"], timeout=120, trust_env=False) as http,
            watching_memory(facts["pids"]["api"]) as samples,
        ):
            up, down = transfer(http, size)
    return Run(size, up, down, max(samples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=1)
    parser.add_argument("--folder", action="store_true", help="use file:// and not Postgres")
    options = parser.parse_args()
    print(machine())
    runs = []
    for size in (options.gib * 2**30 / 10, options.gib * 2**30):
        runs.append(measure(int(size), options.folder))
        print(runs[-1], flush=True)
    ratio = runs[1].peak_bytes / runs[0].peak_bytes
    verdict = "met" if ratio <= MEMORY_TARGET else "MISSED"
    print(f"memory over a tenth's: {ratio:.2f} (at most {MEMORY_TARGET}: {verdict}); hashes match")


if __name__ == "__main__":
    main()
