"""Take docs/dashboard.png: the real service under a made-up load, on the simulated engine."""

import argparse
import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from benchmarks.chromium import chromium
from benchmarks.dev_stack import dev_with
from queue_service.tools.local.ports import free_port

_START_SECONDS = 120


def _model(name: str, slots: int, **more: Any) -> dict[str, Any]:
    args = {"slots": slots, "token_seconds": 0.02, "max_output_tokens": 200}
    return {"name": name, "engine": {"type": "simulated", "args": args}} | more


SETTINGS = {
    "default_model": "chat",
    "models": [
        _model("chat", 32, replicas={"min": 1, "max": 3, "up_delay": 10, "clear_within": 15}),
        _model("summarize", 24),
        _model("chat-large", 32, accelerator={"type": "H100", "count": 4}),
    ],
    "prices": {"chat": {"input": 0.2, "output": 0.6}, "summarize": {"input": 0.1, "output": 0.3}},
}


def _envelope(model: str, label: str) -> dict[str, Any]:
    body = {"model": model, "messages": [{"role": "user", "content": f"Sum up ticket {label}."}]}
    return {"custom_id": f"ticket-{label}", "url": "/v1/chat/completions", "body": body}


def _start_batch(http: httpx.Client, lines: int, job: str) -> None:
    content = "\n".join(json.dumps(_envelope("summarize", f"{job}-{n}")) for n in range(lines))
    upload = http.post("/v1/files", data={"purpose": "batch"}, files={"file": content.encode()})
    order = {"endpoint": "/v1/chat/completions", "metadata": {"job": job}}
    file_id = upload.raise_for_status().json()["id"]
    http.post("/v1/batches", json=order | {"input_file_id": file_id}).raise_for_status()


def _await_replica(http: httpx.Client) -> None:
    until = time.monotonic() + _START_SECONDS
    while time.monotonic() < until:
        with suppress(httpx.HTTPError):
            chat = http.get("/v1/fleet").raise_for_status().json()["models"][0]
            if any(replica["state"] == "ready" for replica in chat["replicas"]):
                return
        time.sleep(0.2)
    raise SystemExit(f"No replica was ready in {_START_SECONDS} s.")


def _apply_load(http: httpx.Client, seconds: int) -> None:
    """A steady trickle with one rush in it, two batches, and a model that finds no GPU."""
    batches = {seconds // 8: (14 * seconds, "nightly"), seconds * 2 // 3: (9 * seconds, "backfill")}
    _await_replica(http)
    began = time.monotonic()
    for second in range(seconds):
        rush = math.exp(-(((second / seconds - 0.5) / 0.2) ** 2))
        models = ["chat"] * round(20 + 92 * rush) + ["chat-large"] * 2
        envelopes = [_envelope(model, f"{second}-{n}") for n, model in enumerate(models)]
        http.post("/v1/requests", json=envelopes).raise_for_status()
        if second in batches:
            _start_batch(http, *batches[second])
        time.sleep(max(0, began + second + 1 - time.monotonic()))


def _take_picture(url: str, path: Path) -> None:
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 960}, device_scale_factor=1.5)
        page.goto(url)
        page.get_by_role("slider").first.wait_for()
        last = page.get_by_role("region", name="Batches under way").bounding_box()
        assert last is not None
        clip = {"x": 0, "y": 0, "width": 1280, "height": last["y"] + last["height"] + 15}
        page.screenshot(path=path, clip=clip, full_page=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=80, help="how long the load lasts")
    parser.add_argument("--output", type=Path, default=Path("docs/dashboard.png"))
    options = parser.parse_args()
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    http = httpx.Client(base_url=url, timeout=30, trust_env=False)
    with http, ThreadPoolExecutor() as threads:
        # `dev` is not ready until it has given up on the GPU, and the charts would be flat so long.
        load = threads.submit(_apply_load, http, options.seconds)
        with dev_with(SETTINGS, f"--port={port}"):
            load.result()
            _take_picture(url, options.output)
    print(f"{options.output}: {options.output.stat().st_size / 1000:.0f} KB")


if __name__ == "__main__":
    main()
