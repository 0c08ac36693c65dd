"""Provide weights on this node. A child does the download, since only a process can be stopped."""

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
from queue_service.engines.weights import Wanted, Weights, WeightsError

# A start that has waited this long for the hub fails, which shows the cause, and is tried again.
PATIENCE_SECONDS = 5


async def provide(
    wanted: Wanted,
    patience: float = PATIENCE_SECONDS,
    tell: Callable[[str], None] | None = None,
) -> Weights:
    """Cancelling ends the download. With `tell`, a person watches, and sees its progress."""
    if found := await in_daemon_thread(lambda: weights.find(wanted)):
        return found
    if tell:
        tell(f"Downloading the weights {wanted.name}")
    while not isinstance(outcome := await _ask_child(wanted, is_watched=bool(tell)), Weights):
        news = (
            f"The hub answered 429 (too many requests), so the download of {wanted.name!r} goes on "
            f"in {math.ceil(outcome)} s. Its limits are higher with an HF_TOKEN."
        )
        if (patience := patience - max(outcome, 1)) < 0:
            raise WeightsError(news)
        if tell:
            tell(news)
        await asyncio.sleep(outcome)
    return outcome


async def resolve_commit(wanted: Wanted) -> str:
    """The commit in this node's cache, or else the hub's. It downloads only the small files."""
    cached = await in_daemon_thread(lambda: weights.find(wanted))
    return (cached or await provide(replace(wanted, formats=()))).version


async def _ask_child(wanted: Wanted, *, is_watched: bool) -> Weights | float:
    # The hub's client would log each of its retries, before our one message.
    quiet = {"HF_HUB_VERBOSITY": os.environ.get("HF_HUB_VERBOSITY", "error")}
    if not (is_watched and sys.stderr.isatty()):
        quiet["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # Not asyncio's own: under uvloop, that forks a process which may have Ray's threads.
    child = subprocess.Popen(  # noqa: ASYNC220
        [sys.executable, "-P", "-m", __name__],
        env=os.environ | quiet,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    try:
        reply = await in_daemon_thread(lambda: _converse(child, asdict(wanted)))
    finally:
        child.kill()
    if "error" in reply:
        raise WeightsError(reply["error"])
    return Weights(**reply["weights"]) if "weights" in reply else float(reply["pause"])


def _converse(child: "subprocess.Popen[bytes]", question: dict[str, Any]) -> dict[str, Any]:
    """Through a pipe, since any user of the machine could read a token on a command line."""
    assert child.stdin and child.stdout
    try:
        with child:
            child.stdin.write(json.dumps(question).encode() + b"\n")
            child.stdin.flush()
            return dict(json.loads(child.stdout.readline()))
    except (OSError, ValueError):
        return {"error": f"The download of the weights ended with status {child.wait()}."}


def _main() -> None:
    wanted = Wanted(**json.loads(sys.stdin.readline()))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    replies, sys.stdout = sys.stdout, sys.stderr
    from queue_service.engines import hub

    reply: dict[str, Any]
    try:
        outcome = hub.fetch(wanted)
        reply = {"weights": asdict(outcome)} if isinstance(outcome, Weights) else {"pause": outcome}
    except WeightsError as error:
        reply = {"error": str(error)}
    print(json.dumps(reply), file=replies, flush=True)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    _main()
