"""What is logged, and in what form. tests/tools/local/test_running_dev.py searches real logs."""

import json
import subprocess
import sys

import pytest

START = """
import asyncio, logging, sys, threading, warnings
import structlog
from queue_service.telemetry import startup
from queue_service.settings import parse_settings

prompt, form, level = sys.argv[1:]
startup.start(parse_settings({"logs": {"format": form, "level": level}}), "test", "actor-1")
"""

CRASHES = """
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


LIBRARIES = """
import huggingface_hub.utils, ray, uvicorn
uvicorn.Config(None)
for name in ("huggingface_hub.download", "ray.worker", "uvicorn.error", "plain"):
    logging.getLogger(name).warning("two\\n%s", "lines")
logging.getLogger("ray").setLevel("DEBUG")
logging.getLogger("ray").debug(prompt)
warnings.warn("old")
structlog.get_logger().debug("ours")
raise ValueError(prompt)
"""

LEVELS = """
logging.getLogger("library").warning("theirs")
structlog.get_logger().warning("ours")
structlog.get_logger().error("kept", cause=prompt + "\\ud83d")
"""


@pytest.fixture
def logged(tmp_path):
    def logged(script, form, level="info", prompt="private"):
        (tmp_path / "script.py").write_text(START + script)
        command = [sys.executable, tmp_path / "script.py", prompt, form, level]
        return subprocess.run(command, capture_output=True, text=True, check=False).stderr

    return logged


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_traceback_has_its_frames_and_types_and_no_value(logged, form):
    log = logged(CRASHES, form)
    assert "private" not in log
    if form == "json":
        log = "".join(json.loads(line)["exception"] for line in log.splitlines())
    for kind in ("IndexError", "KeyError", "TypeError", "BufferError", "EOFError"):
        assert f"\n{kind}: " in log
    assert log.count("int(prompt)") == 5
    assert "No such file or directory" in log
    assert "no attribute 'misspelt'" in log


def test_libraries_warnings_and_the_last_crash_are_json_lines_too(logged):
    log = logged(LIBRARIES, "json", "debug")
    events = [json.loads(line) for line in log.splitlines()]
    assert [(event.get("logger"), event["level"]) for event in events] == [
        ("huggingface_hub.download", "warning"),
        ("ray.worker", "warning"),
        ("uvicorn.error", "warning"),
        ("plain", "warning"),
        ("py.warnings", "warning"),
        (None, "debug"),
        (None, "critical"),
    ]
    assert {event["event"] for event in events[:4]} == {"two\nlines"}
    assert {(event["role"], event["actor"]) for event in events} == {("test", "actor-1")}
    assert "private" not in log


@pytest.mark.parametrize("form", ["text", "json"])
def test_the_level_holds_for_all_and_a_value_forges_no_line(logged, form):
    [line] = logged(LEVELS, form, "error", prompt="a\n\u2028\x1b[2J").splitlines()
    assert "kept" in line
    assert line.isprintable()
