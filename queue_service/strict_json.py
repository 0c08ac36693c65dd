"""JSON as the service reads and writes it: strict, in the sender's key order, and bounded."""

import json
import math
from collections.abc import Iterator
from typing import Any

import orjson

from queue_service import wording

MAX_DEPTH = 64

_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"


class NotJsonError(ValueError):
    """The bytes are no JSON document."""


def loads(data: bytes) -> Any:
    """Parse what a user sent, also with a byte order mark or in UTF-16.

    Values that strict JSON can't hold get through, so that `find_flaw` can name their place and
    the request that holds them can fail alone.
    """
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        pass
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


def find_flaw(document: Any) -> str | None:
    """A sentence on the first part of a parsed document that can't be stored, if there is one."""
    for steps, flaw in _flaws(document, ()):
        return f"{wording.path(steps[:8]) or 'The value'} {flaw}."
    return None


def dumps(document: Any) -> bytes:
    """Strict JSON for any parsed document: an infinity is null, and half a character U+FFFD."""
    try:
        return orjson.dumps(document)
    except orjson.JSONEncodeError:
        text = json.dumps(document, ensure_ascii=False)
        whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        finite = json.loads(whole, parse_constant=lambda _: None)
        return json.dumps(finite, ensure_ascii=False, separators=(",", ":")).encode()


def _flaws(value: Any, steps: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], str]]:
    if isinstance(value, str):
        if not _is_whole(value):
            yield steps, "holds half of a character (a lone surrogate), as when an emoji is cut"
    elif isinstance(value, dict | list):
        if len(steps) >= MAX_DEPTH:
            yield steps, _TOO_DEEP
            return
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(step, str) and not _is_whole(step):
                yield steps, "has a key that holds half of a character (a lone surrogate)"
            yield from _flaws(item, (*steps, step))
    elif isinstance(value, float) and not math.isfinite(value):
        yield steps, "is not a finite number"
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        yield steps, "is an integer of more than 64 bits"


def _is_whole(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
