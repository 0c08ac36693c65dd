"""Make a model's weights available on this node.

The download (`hub.py`) runs in a child process, because a thread can't be cancelled.
"""

import asyncio
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from queue_service.base.threads import in_daemon_thread
from queue_service.engines import weights
from queue_service.engines.weights import Weights, WeightsError, WeightsSpec

# How long a start waits out the hub's rate limit. It then fails, which shows users the cause, and
# is retried.
MAX_RATE_LIMIT_WAIT_SECONDS = 5


async def provide(
    spec: WeightsSpec,
    max_wait: float = MAX_RATE_LIMIT_WAIT_SECONDS,
    report: Callable[[str], None] | None = None,
) -> Weights:
    """Return the weights, downloading them if necessary. Cancelling stops the download.

    `max_wait` limits the total seconds spent waiting out rate limits. `report` receives progress
    messages for a user, and turns on progress bars in a terminal.
    """
    if found := await in_daemon_thread(lambda: weights.find(spec)):
        return found
    if report:
        report(f"Downloading the weights {spec.name}")
    while not isinstance(
        outcome := await _download_in_child(spec, show_progress=bool(report)), Weights
    ):
        message = (
            f"The hub answered 429 (too many requests), so the download of {spec.name!r} resumes "
            f"in {math.ceil(outcome)} s. Set HF_TOKEN for higher limits."
        )
        if (max_wait := max_wait - max(outcome, 1)) < 0:
            raise WeightsError(message)
        if report:
            report(message)
        await asyncio.sleep(outcome)
    return outcome


async def resolve_commit(spec: WeightsSpec) -> str:
    """Return the commit in this node's cache, or else the hub's. Downloads only the small files."""
    cached = await in_daemon_thread(lambda: weights.find(spec))
    return (cached or await provide(replace(spec, formats=()))).version


async def _download_in_child(spec: WeightsSpec, *, show_progress: bool) -> Weights | float:
    # Otherwise huggingface_hub logs every retry before our single error message.
    overrides = {"HF_HUB_VERBOSITY": os.environ.get("HF_HUB_VERBOSITY", "error")}
    if not (show_progress and sys.stderr.isatty()):
        overrides["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # Not an asyncio subprocess: uvloop would fork this process, which may be running Ray's threads.
    child = subprocess.Popen(  # noqa: ASYNC220
        [sys.executable, "-P", "-m", __name__],
        env=os.environ | overrides,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    try:
        reply = await in_daemon_thread(lambda: _exchange(child, asdict(spec)))
    finally:
        child.kill()
    if "error" in reply:
        raise WeightsError(reply["error"])
    return Weights(**reply["weights"]) if "weights" in reply else float(reply["pause"])


def _exchange(child: "subprocess.Popen[bytes]", request: dict[str, Any]) -> dict[str, Any]:
    """Send the request through a pipe, because other users could read a token in the arguments."""
    assert child.stdin and child.stdout
    try:
        with child:
            child.stdin.write(json.dumps(request).encode() + b"\n")
            child.stdin.flush()
            return dict(json.loads(child.stdout.readline()))
    except (OSError, ValueError):
        return {"error": f"The weights download exited with status {child.wait()}."}


def _main() -> None:
    spec = WeightsSpec(**json.loads(sys.stdin.readline()))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    replies, sys.stdout = sys.stdout, sys.stderr
    from queue_service.engines import hub

    reply: dict[str, Any]
    try:
        outcome = hub.fetch(spec)
        reply = {"weights": asdict(outcome)} if isinstance(outcome, Weights) else {"pause": outcome}
    except WeightsError as error:
        reply = {"error": str(error)}
    print(json.dumps(reply), file=replies, flush=True)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    _main()
