"""Parse vLLM's output, to find why a start failed and to keep tenants' text out of the log."""

import math
import re
from dataclasses import dataclass

_MAX_CAUSE = 1000
_ERROR = re.compile(r"[\w.]*(Error|Exception|\berror): .+")
# vLLM's outer processes exit with errors that only refer to the real one.
_SECONDARY_ERROR = "root cause"
# Pydantic lists the reasons on the following lines, ending with one that has these details.
_INVALID, _DETAILS = re.compile(r"validation errors? for \w+$"), " [type="

# vLLM repeats a log record's prefix on each line. Ray and torch add a worker's name, and an
# exception group adds a margin.
_PREFIX = re.compile(
    r"(?P<process>(?:\([^()]* pid=\d[^()]*\) |\[rank\d+\]: ?)*)"
    r"(?:(?P<record>[A-Z]+ [\d :-]+ \[\S+:\d+\]) ?|(?P<uvicorn>INFO|WARNING|ERROR): +)?"
    r"(?: +[|+] )?"
)
_TRACEBACK = "Traceback (most recent call last):"
_FRAME = re.compile(r'  File "[^"]+", line \d+, in \S+')
_NATIVE_ERROR = re.compile(r" *what\(\): |Fatal Python error: |.{0,200}\bNCCL\b|CUDA error: ")
# A printed traceback has no prefixes, so only a pause marks its end.
_BURST_SECONDS = 1.0
# Matches to the end of the line, because quoted text may itself contain quotes.
_QUOTATION = re.compile(r"""(?<![\w.>])b?['"].*""")
_HIDDEN = "[hidden]"


class FailureCause:
    """Tracks the last informative error in the output, or else the last line."""

    def __init__(self) -> None:
        self._error = self._last_line = ""
        self._continues = False

    def __str__(self) -> str:
        return (self._error or self._last_line or "It printed nothing.")[:_MAX_CAUSE]

    def add_line(self, line: str) -> None:
        line = line[: 2 * _MAX_CAUSE]
        self._last_line = line or self._last_line
        if self._continues:
            reason, details, _ = _PREFIX.sub("", line, count=1).strip().partition(_DETAILS)
            self._error += f": {reason}"
            self._continues = not details and len(self._error) < _MAX_CAUSE
        elif _SECONDARY_ERROR not in line and (error := _ERROR.search(line)):
            self._error = error.group()
            self._continues = bool(_INVALID.search(line))


@dataclass(slots=True)
class _LogMessage:
    """The state of the multi-line message that a process is writing."""

    record: str | None = None
    is_from_server: bool = False
    ends_at: float = math.inf
    in_frames: bool = False
    is_marked: bool = False


class LogRedactor:
    """Hides text that may come from a request.

    Errors quote requests, and their continuation lines may do so without quotation marks.
    """

    def __init__(self) -> None:
        self._messages: dict[str, _LogMessage] = {}

    def redact(self, line: str, now: float) -> str | None:
        """Return the part of the line that is safe to log, or None."""
        prefix = _PREFIX.match(line)
        assert prefix
        text = line[prefix.end() :]
        message, is_first = self._message(prefix, text, now)
        if text.endswith(_TRACEBACK):
            message.in_frames = True
        elif message.in_frames:
            if text.startswith(" "):
                return line if _FRAME.fullmatch(text) else None
            message.in_frames = False
            kind, colon, _ = text.partition(": ")
            # An API server error concerns one request, whose own error already has the message.
            text = kind + colon + _HIDDEN if colon and message.is_from_server else text
        elif not (is_first or _NATIVE_ERROR.match(text)):
            was_marked, message.is_marked = message.is_marked, True
            return None if was_marked else prefix.group() + _HIDDEN
        message.is_marked = False
        return prefix.group() + _QUOTATION.sub(_HIDDEN, text)

    def _message(self, prefix: re.Match[str], text: str, now: float) -> tuple[_LogMessage, bool]:
        """Return the message that a line belongs to, and whether this is its first line."""
        process, record, uvicorn = prefix["process"], prefix["record"], prefix["uvicorn"]
        last = self._messages.get(process)
        # Records from the same source line and second look like one. INFO records quote nothing.
        is_new_message = uvicorn or (record and record.startswith("INFO"))
        if last and last.record == record and now < last.ends_at and not is_new_message:
            return last, False
        message = _LogMessage(record, bool(uvicorn) or process.lower().startswith("(apiserver"))
        if not record:
            is_long = uvicorn == "ERROR" or text.endswith(_TRACEBACK)
            message.ends_at = now + _BURST_SECONDS if is_long else now
        self._messages[process] = message
        return message, True
