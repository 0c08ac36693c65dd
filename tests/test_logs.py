"""What is logged of an unforeseen error. tests/local/test_running_dev.py searches real logs."""

import subprocess
import sys

SCRIPT = """
import asyncio, logging, sys, threading
import structlog
from queue_service.logs import configure_logging

configure_logging()
prompt = sys.argv[1]

def crash(kind, *_):
    try:
        int(prompt)
    except ValueError as cause:
        error = kind(prompt)
        error.add_note(prompt)
        raise error from cause

async def crash_later(kind):
    crash(kind)

async def main():
    asyncio.get_running_loop().call_soon(crash, IndexError, prompt)
    asyncio.create_task(crash_later(KeyError))
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(crash_later(TypeError))
    except Exception:
        structlog.get_logger().exception("ours")

asyncio.run(main())
threading.Thread(target=crash, args=[BufferError]).start()
library = logging.getLogger("library")
library.addHandler(logging.StreamHandler())
for step in (lambda: crash(EOFError), lambda: open(prompt), lambda: prompt.misspelt):
    try:
        step()
    except Exception:
        library.exception("theirs")
"""


def test_a_traceback_has_its_frames_and_types_and_no_value(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", "private"]
    logged = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "private" not in logged
    for kind in ("IndexError", "KeyError", "TypeError", "BufferError", "EOFError"):
        assert f"\n{kind}: " in logged
    assert logged.count("int(prompt)") == 5
    assert "No such file or directory" in logged
    assert "no attribute 'misspelt'" in logged
