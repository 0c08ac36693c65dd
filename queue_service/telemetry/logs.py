"""Logging for the service's processes.

An unexpected error's message often quotes the value that caused it, which may be a prompt or a
secret. So a logged traceback has every frame and type, but only messages that can't hold a value.
"""

import json
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from queue_service.settings.telemetry import LogSettings

# The messages of these errors hold only names from the code.
_ABOUT_CODE = (AttributeError, ImportError, NameError, RecursionError, ZeroDivisionError)

_is_verbose = False


def configure_logging(settings: LogSettings | None = None, **fields: str) -> None:
    """Log one line for each event to stderr. Values are quoted, so users' text can't forge a line.

    `fields` identify the process, and appear in every JSON line.
    """
    global _is_verbose
    settings = settings or LogSettings()
    _is_verbose = settings.level == "debug"
    level = logging.getLevelNamesMapping()[settings.level.upper()]
    is_text = settings.format == "text" or (settings.format == "auto" and sys.stderr.isatty())
    steps: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.ExceptionRenderer(lambda raised: _traceback(raised[1])),
        structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(),
            repr_native_str=True,
            exception_formatter=structlog.dev.plain_traceback,
        )
        if is_text
        else partial(_as_json, fields),
    ]
    structlog.configure(
        processors=steps,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
    )
    _take_over_libraries(steps, level)
    threading.excepthook = _log_thread_crash


def is_verbose() -> bool:
    """Whether each request is logged. On a hot path, check this before building a log line."""
    return _is_verbose


def log_crashes() -> None:
    """Log an uncaught exception as a structured event."""
    sys.excepthook = lambda _kind, error, _frames: structlog.get_logger().critical(
        "the process crashed", exc_info=error
    )


class _Stderr:
    def write(self, line: str) -> None:
        """Write once, so that threads don't interleave. A closed or full stderr is ignored."""
        with suppress(OSError, ValueError):
            sys.stderr.write(line + "\n")
            sys.stderr.flush()

    debug = info = warning = error = critical = write


def _as_json(fields: dict[str, str], _logger: object, _method: str, event: EventDict) -> str:
    """Render as ASCII, so that no character acts as a line break or a terminal control."""
    first = {name: event.pop(name, None) for name in ("timestamp", "level", "event")}
    return json.dumps({**first, **fields, **event}, default=str, separators=(",", ":"))


def _take_over_libraries(steps: list[Processor], level: int) -> None:
    """Render the log records of libraries in the service's format.

    uvicorn, Ray and Hugging Face each add their own handler and formatter, at different times. So
    this patches `StreamHandler`, which they share. File handlers are left unchanged.
    """

    def render(handler: logging.Handler, record: logging.LogRecord) -> str:
        if isinstance(handler, logging.FileHandler):
            return logging.Handler.format(handler, record)
        event: Any = {"event": record.getMessage().strip(), "logger": record.name}
        if record.exc_text:
            event["exception"] = record.exc_text
        for step in steps:
            event = step(None, _level_name(record.levelno), event)
        return str(event)

    logging.StreamHandler.format = render  # type: ignore[assignment, method-assign]
    logging.setLogRecordFactory(_library_record)
    # A library's debug lines may quote a request, so they stay off even at the debug level.
    logging.disable(max(level, logging.INFO) - 1)
    logging.captureWarnings(capture=True)
    logging.getLogger("py.warnings").addHandler(logging.lastResort or logging.NullHandler())
    # aiokafka logs each failed reconnection, ten times a second. Its errors also raise.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


def _level_name(number: int) -> str:
    return logging.getLevelName(min(max(number // 10, 1), 5) * 10).lower()


def _library_record(*arguments: Any, **options: Any) -> logging.LogRecord:
    record = logging.LogRecord(*arguments, **options)
    if record.exc_info and (error := record.exc_info[1]):
        record.exc_info, record.exc_text = None, _traceback(error)
        if record.name == "asyncio":
            # The rest of asyncio's message shows a task's result or a callback's arguments.
            record.msg, record.args = re.split(r"[\n(<]", record.getMessage())[0], ()
    return record


def _log_thread_crash(crash: threading.ExceptHookArgs) -> None:
    if crash.exc_type is not SystemExit:
        structlog.get_logger().error("a thread crashed", exc_info=crash.exc_value)


def _traceback(error: BaseException) -> str:
    return "".join(_lines(error, set())).rstrip()


def _lines(error: BaseException, seen: set[int]) -> Iterator[str]:
    seen.add(id(error))
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier is not None and id(earlier) not in seen:
        yield from _lines(earlier, seen)
        yield "That led to:\n"
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    kind = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
    yield f"{kind}: {_harmless_message(error)}\n"
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        if id(member) not in seen:
            yield "In that group:\n"
            yield from _lines(member, seen)


def _harmless_message(error: BaseException) -> str:
    if type(error) in _ABOUT_CODE or isinstance(error, ModuleNotFoundError):
        return str(error)
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        return os.strerror(error.errno)
    if constraint := getattr(error, "constraint_name", None):  # An error from Postgres.
        return f"the constraint {constraint}"
    return "(the message is withheld, as it may quote a request)"
