"""Four simulated GPUs behind vLLM's HTTP interface, and what they report about their own work."""

import hashlib
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.compare.servers import running
from benchmarks.scheduling.workloads import MODEL, Item
from queue_service.settings.engines import SimulatedArgs

REPLICAS = 4
GPU = SimulatedArgs(
    slots=256,
    kv_tokens=400_000,
    token_seconds=0.0074,
    batch_token_seconds=0.000044,
    prefill_token_seconds=0.000031,
    delta_seconds=0.2,
    min_output_tokens=16,
    max_output_tokens=1024,
)
"""The costs that `benchmarks.gpu_costs` measured on an H200, for Llama 3.1 8B's shape."""
_COSTS = ("token_seconds", "batch_token_seconds", "prefill_token_seconds")


@dataclass(frozen=True)
class Engines:
    urls: list[str]
    speedup: float
    _http: httpx.Client
    _traces: Path

    def totals(self) -> Counter[str]:
        return sum((Counter(self._get(url, "totals")) for url in self.urls), Counter())

    def loads(self) -> list[dict[str, float]]:
        return [self._get(url, "load") for url in self.urls]

    def first_token_times(self, items: list[Item]) -> list[float]:
        """Return the Unix time at which an engine first generated a token for each."""
        files = self._traces.iterdir()
        rows = [line.split("\t") for file in files for line in file.read_text().splitlines()]
        times = {name: float(at) for at, name, *_ in sorted(rows, reverse=True)}
        return [times[hashlib.sha256(item.prompt.encode()).hexdigest()[:16]] for item in items]

    def _get(self, url: str, route: str) -> dict[str, float]:
        return self._http.get(f"{url}/{route}").raise_for_status().json()


@contextmanager
def start(speedup: float, *, traced: bool = False) -> Iterator[Engines]:
    """Start empty engines that run `speedup` times as fast as `GPU`."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        costs = {name: getattr(GPU, name) / speedup for name in _COSTS}
        args = GPU.model_copy(update=costs | {"trace_folder": folder if traced else None})
        command = [sys.executable, "-P", "-m", "queue_service.engines.simulated.server"]
        command += [f"--model={MODEL}", f"--args={args.model_dump_json()}"]
        # The router first tries gRPC, for which each server would log a traceback.
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        servers = [stack.enter_context(running(command, **pipes)) for _ in range(REPLICAS)]
        urls = [server.stdout.readline().strip().removesuffix("/v1") for server in servers]
        if not all(urls):
            raise SystemExit("A simulated engine did not start.")
        http = stack.enter_context(httpx.Client(trust_env=False, timeout=30))
        yield Engines(urls, speedup, http, Path(folder))
