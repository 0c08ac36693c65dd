"""Read vLLM's output: for the cause of a failed start, and for what may be a tenant's text."""

import math
import re
from dataclasses import dataclass

_MAX_CAUSE = 1000
_FAULT = re.compile(r"[\w.]*(Error|Exception|\berror): .+")
# vLLM's outer processes end with errors that only point at the one that matters.
_POINTER = "root cause"
# Pydantic gives the reasons on the lines after this one, down to one with these details.
_INVALID, _DETAILS = re.compile(r"validation errors? for \w+$"), " [type="

# Each line of a vLLM record repeats its head. Ray and torch add the name of a worker, and a group
# of exceptions draws a margin.
_HEAD = re.compile(
    r"(?P<process>(?:\([^()]* pid=\d[^()]*\) |\[rank\d+\]: ?)*)"
    r"(?:(?P<record>[A-Z]+ [\d :-]+ \[\S+:\d+\]) ?|(?P<uvicorn>INFO|WARNING|ERROR): +)?"
    r"(?: +[|+] )?"
)
_TRACEBACK = "Traceback (most recent call last):"
_FRAME = re.compile(r'  File "[^"]+", line \d+, in \S+')
_NATIVE_FAULT = re.compile(r" *what\(\): |Fatal Python error: |.{0,200}\bNCCL\b|CUDA error: ")
# A traceback that is printed has no heads, and only a pause marks its end.
_BURST_SECONDS = 1.0
# To the end of the line, since a quotation may hold quotes itself.
_QUOTATION = re.compile(r"""(?<![\w.>])b?['"].*""")
_HIDDEN = "[hidden]"


class Cause:
    """The last error that says something, or else the last line."""

    def __init__(self) -> None:
        self._fault = self._last_line = ""
        self._goes_on = False

    def __str__(self) -> str:
        return (self._fault or self._last_line or "It printed nothing.")[:_MAX_CAUSE]

    def note(self, line: str) -> None:
        line = line[: 2 * _MAX_CAUSE]
        self._last_line = line or self._last_line
        if self._goes_on:
            reason, details, _ = _HEAD.sub("", line, count=1).strip().partition(_DETAILS)
            self._fault += f": {reason}"
            self._goes_on = not details and len(self._fault) < _MAX_CAUSE
        elif _POINTER not in line and (fault := _FAULT.search(line)):
            self._fault = fault.group()
            self._goes_on = bool(_INVALID.search(line))


@dataclass(slots=True)
class _Message:
    """The one that a process is writing."""

    record: str | None = None
    is_servers: bool = False
    ends_at: float = math.inf
    in_frames: bool = False
    is_marked: bool = False


class Censor:
    """Errors quote requests, and on their further lines may do so without quotes."""

    def __init__(self) -> None:
        self._messages: dict[str, _Message] = {}

    def passed(self, line: str, now: float) -> str | None:
        """What the log may have of this line."""
        head = _HEAD.match(line)
        assert head
        text = line[head.end() :]
        message, is_first = self._message(head, text, now)
        if text.endswith(_TRACEBACK):
            message.in_frames = True
        elif message.in_frames:
            if text.startswith(" "):
                return line if _FRAME.fullmatch(text) else None
            message.in_frames = False
            kind, colon, _ = text.partition(": ")
            # The server's errors are about one request, whose own error has the message.
            text = kind + colon + _HIDDEN if colon and message.is_servers else text
        elif not (is_first or _NATIVE_FAULT.match(text)):
            was_marked, message.is_marked = message.is_marked, True
            return None if was_marked else head.group() + _HIDDEN
        message.is_marked = False
        return head.group() + _QUOTATION.sub(_HIDDEN, text)

    def _message(self, head: re.Match[str], text: str, now: float) -> tuple[_Message, bool]:
        """The message of a line, and whether the line begins it."""
        process, record, uvicorn = head["process"], head["record"], head["uvicorn"]
        last = self._messages.get(process)
        # Records of one place and second look like one, and those that inform quote nothing.
        is_news = uvicorn or (record and record.startswith("INFO"))
        if last and last.record == record and now < last.ends_at and not is_news:
            return last, False
        message = _Message(record, bool(uvicorn) or process.lower().startswith("(apiserver"))
        if not record:
            is_long = uvicorn == "ERROR" or text.endswith(_TRACEBACK)
            message.ends_at = now + _BURST_SECONDS if is_long else now
        self._messages[process] = message
        return message, True
