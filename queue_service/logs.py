"""How the service's processes log.

An unforeseen error's message often quotes the value that caused it, which may be a prompt or a
secret. So a logged traceback has every frame and type, and only those messages that hold no value.
"""

import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, TextIO

import structlog
from structlog.typing import ExcInfo

# Python words these from names in the code.
_ABOUT_CODE = (AttributeError, ImportError, NameError, RecursionError, ZeroDivisionError)


def configure_logging() -> None:
    """One line an event on stderr. Values are quoted, so users' text can't forge a line."""
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(),
                repr_native_str=True,
                exception_formatter=_write_traceback,
            ),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    # Not a handler or a formatter: uvicorn, Ray and transformers each bring their own.
    logging.setLogRecordFactory(_library_record)
    threading.excepthook = _log_thread_crash
    # It logs each failed reconnection, ten times a second. Its errors reach us as exceptions.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


def _write_traceback(output: TextIO, exc_info: ExcInfo) -> None:
    output.write("\n" + _traceback(exc_info[1]))


def _library_record(*arguments: Any, **options: Any) -> logging.LogRecord:
    record = logging.LogRecord(*arguments, **options)
    if record.exc_info and (error := record.exc_info[1]):
        record.exc_info, record.exc_text = None, _traceback(error)
        if record.name == "asyncio":
            # It goes on to show a task's result, or a callback's arguments.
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
    if constraint := getattr(error, "constraint_name", None):  # An error of Postgres's.
        return f"the constraint {constraint}"
    return "(the message is withheld, as it may quote a request)"
