"""`queue-service dev` as a user starts it, for as long as a benchmark needs it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import yaml


@contextmanager
def dev_in(folder: Path, *flags: str, env: Mapping[str, str] = {}) -> Iterator[dict[str, Any]]:
    """What it writes to dev.json once it is ready."""
    ready_file = folder / "dev.json"
    ready_file.unlink(missing_ok=True)  # One that was killed leaves it behind.
    command = [sys.executable, "-P", "-m", "queue_service", "dev", "--port=0"]
    command += [f"--data-dir={folder}", *flags]
    with subprocess.Popen(
        command, env={**os.environ, **env}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as dev:
        try:
            while not ready_file.exists():
                if dev.poll() is not None:
                    raise SystemExit("dev did not start. Run it by hand to see why.")
                time.sleep(0.05)
            yield json.loads(ready_file.read_text())
        finally:
            dev.terminate()


@contextmanager
def dev_with(
    settings: dict[str, Any], *flags: str, data: Path | None = None, env: Mapping[str, str] = {}
) -> Iterator[dict[str, Any]]:
    """The same with these settings, and in a new data folder unless one is given."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "settings.yaml")
        config.write_text(yaml.safe_dump(settings))
        with dev_in(data or Path(folder, "data"), f"--config={config}", *flags, env=env) as facts:
            yield facts


def wait_until_ready(url: str, replicas: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        reply = httpx.get(f"{url}/v1/fleet", timeout=30, trust_env=False)
        models = reply.raise_for_status().json()["models"]
        if sum(r["state"] == "ready" for model in models for r in model["replicas"]) == replicas:
            return
        time.sleep(0.5)
    raise SystemExit(f"{replicas} replicas were not ready within {seconds} s.")
