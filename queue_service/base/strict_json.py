"""Read and write strict JSON, keeping the sender's key order and limiting its size and depth."""

import json
import math
from contextlib import suppress
from typing import Any

import orjson

from queue_service.base import wording

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
MAX_OTHER_VALUES = 100_000
"""The limit on values outside lists of integers. Token ids cost far less to check."""

MAX_PARSED_VALUES = 4_000_000
MAX_PARSED_CONTAINERS = 500_000
"""Limits for a whole call or record, which may hold many requests. Checked before parsing."""

_PLAIN_DEPTH, _PLAIN_WIDTH = 4, 16
"""A document within this depth and width is always within the limits above."""

Steps = tuple[str | int, ...]

_ALL_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * 19
_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[{,'))
_HALF = "holds half of a character (a lone surrogate), as when an emoji is cut"
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"


class NotJsonError(ValueError):
    """The bytes are not a JSON document, or exceed the limits on parsing."""


def loads(data: bytes) -> Any:
    """Parse a user's JSON, which may have a byte order mark or be in UTF-16.

    Values that strict JSON can't hold are let through. `find_problem` then reports their path, so
    only the request that holds them fails.
    """
    _check_structure(data)
    # orjson would silently round an integer of more than 64 bits.
    if _LONG_NUMBER not in data.translate(_ALL_DIGITS_ALIKE):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(data)
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise NotJsonError(f"Not JSON: {error.msg.removesuffix(' at')} at {place}.") from None
    except UnicodeDecodeError as error:
        raise NotJsonError(f"Not JSON: byte {error.start} is not valid UTF-8.") from None
    except RecursionError:
        raise NotJsonError(f"The JSON {_TOO_DEEP}.") from None
    except ValueError:
        raise NotJsonError("The JSON holds a number that is too long to read.") from None


def find_problem(document: dict[str, Any]) -> str | None:
    """An error message if part of a parsed document can't be stored, or else None."""
    if _is_plain(document, _PLAIN_DEPTH):
        return None
    values = others = 0
    containers: list[tuple[Steps, Any]] = [((), document)]
    while containers:
        steps, container = containers.pop()
        if (values := values + len(container)) > MAX_VALUES:
            return f"The request has more than the limit of {MAX_VALUES:,} JSON values."
        if len(steps) >= MAX_DEPTH:
            return _sentence(steps, _TOO_DEEP)
        if _is_list_of_integers(container):
            continue
        if (others := others + len(container)) > MAX_OTHER_VALUES:
            limit = f"{MAX_OTHER_VALUES:,} JSON values"
            return f"The request has more than the limit of {limit}, apart from lists of token ids."
        if isinstance(container, dict) and not all(map(_is_whole, container)):
            return _sentence(steps, f"has a key that {_HALF}")
        for step, value in (
            container.items() if isinstance(container, dict) else enumerate(container)
        ):
            if isinstance(value, dict | list):
                containers.append(((*steps, step), value))
            elif problem := _problem_of(value):
                return _sentence((*steps, step), problem)
    return None


def dumps(document: Any) -> bytes:
    """Encode any parsed document as strict JSON: infinity becomes null, a lone surrogate U+FFFD."""
    try:
        return orjson.dumps(document)
    except orjson.JSONEncodeError:
        text = json.dumps(document, ensure_ascii=False)
        whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        finite = json.loads(whole, parse_constant=lambda _: None)
        return json.dumps(finite, ensure_ascii=False, separators=(",", ":")).encode()


def _is_plain(container: dict[str, Any] | list[Any], depth: int) -> bool:
    """A fast path: true for a typical valid request, in a third of the time of the full check."""
    if not depth or len(container) > _PLAIN_WIDTH:
        return False
    if isinstance(container, dict) and not _is_whole("".join(container)):
        return False
    for value in container.values() if isinstance(container, dict) else container:
        if type(value) is str:
            if not (value.isascii() or _is_whole(value)):
                return False
        elif type(value) in (dict, list):
            if not _is_plain(value, depth - 1):
                return False
        elif isinstance(value, dict | list) or _problem_of(value):
            return False
    return True


def _check_structure(data: bytes) -> None:
    """Count brackets before parsing, since parsing 16 MiB of them takes seconds and a gigabyte."""
    if len(data) <= MAX_PARSED_CONTAINERS or not _excess(data.translate(None, _NO_STRUCTURE)):
        return
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_STRUCTURE)
    # Every remaining string contains a bracket or comma. Any past the last split count as
    # structure.
    pieces = marks.replace(b'""', b"").split(b'"', 2 * MAX_PARSED_CONTAINERS)
    if excess := _excess(b"".join(pieces[::2])):
        raise NotJsonError(f"The JSON has more than the limit of {excess}.")


def _excess(marks: bytes) -> str | None:
    if marks.count(b"[") + marks.count(b"{") > MAX_PARSED_CONTAINERS:
        return f"{MAX_PARSED_CONTAINERS:,} arrays and objects"
    return f"{MAX_PARSED_VALUES:,} values" if marks.count(b",") >= MAX_PARSED_VALUES else None


def _is_list_of_integers(container: Any) -> bool:
    if not isinstance(container, list) or set(map(type, container)) != {int}:
        return False
    return not (_problem_of(min(container)) or _problem_of(max(container)))


def _problem_of(value: object) -> str | None:
    if isinstance(value, int):
        return None if -(2**63) <= value < 2**64 else "is an integer of more than 64 bits"
    if isinstance(value, float):
        return None if math.isfinite(value) else "is not a finite number"
    return _HALF if isinstance(value, str) and not _is_whole(value) else None


def _sentence(steps: Steps, problem: str) -> str:
    return f"{wording.path(steps[:8]) or 'The request'} {problem}."


def _is_whole(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
