"""Build a response's stream events, with the same sequence numbers on any process at any time.

Nothing is stored. Deltas are split at points that depend only on the text, not on how it arrived.
So the same text always yields the same events, and counting them gives their numbers.
"""

import re
from collections.abc import Iterator
from typing import Any

from queue_service.protocol.body_fields import Object
from queue_service.protocol.responses.from_chat import NO_OUTCOME, message_item, text_part

LAST_NUMBER = 2**31 - 1
"""The last number of a failed or cancelled response, whose text is gone and can't be counted."""

# A delta is a word and the space after it, 16 characters of a longer word, or one character of a
# script without spaces. Each is known to be complete without looking ahead.
_BREAK = r"\s\u2e80-\U0010ffff"
_DELTA = re.compile(rf"[^{_BREAK}]{{0,15}}[{_BREAK}]|[^{_BREAK}]{{16}}", re.ASCII)
# For each kind of content: the stem of its events' types, and the field with its text.
_CONTENT = {
    "output_text": ("response.output_text", "text"),
    "reasoning_text": ("response.reasoning_text", "text"),
    "refusal": ("response.refusal", "refusal"),
}


class ResponseEvents:
    """Numbers one stream's events. Each method yields the events for one change in the request."""

    def __init__(self, request_id: str) -> None:
        self._message = message_item(request_id, [], "in_progress")
        self._number = -1
        self._has_started = self._has_text = False
        self._uncut = ""

    def of_creation(self, response: Object, *, is_background: bool) -> Iterator[Object]:
        early = _unfinished(response, "queued" if is_background else "in_progress")
        yield self._event("response.created", response=early)
        if is_background:
            yield self._event("response.queued", response=early)

    def of_start(self, response: Object) -> Iterator[Object]:
        """Yield `response.in_progress` on the first call only. Call it before any text."""
        if not self._has_started:
            self._has_started = True
            yield self._event("response.in_progress", response=_unfinished(response, "in_progress"))

    def of_text(self, text: str) -> Iterator[Object]:
        if text and not self._has_text:
            self._has_text = True
            yield self._event("response.output_item.added", output_index=0, item=self._message)
            yield self._event(
                "response.content_part.added", **self._text_location, part=text_part("")
            )
        self._uncut += text
        deltas = _DELTA.findall(self._uncut)
        self._uncut = self._uncut[sum(map(len, deltas)) :]
        yield from map(self._text_delta, deltas)

    def of_end(self, response: Object) -> Iterator[Object]:
        """Yield the closing events. OpenAI has no event for a cancel, so it is `incomplete`."""
        state = response["status"]
        if state in ("failed", "cancelled"):
            self._number = LAST_NUMBER - 1
        else:
            if self._uncut:
                yield self._text_delta(self._uncut)
            # The streamed message comes first: its text was sent before any reasoning was known.
            items = sorted(response["output"], key=lambda item: not self._is_live(item))
            for index, item in enumerate(items):
                yield from self._of_item(index, item)
        kind = "incomplete" if state == "cancelled" else state
        yield self._event(f"response.{kind}", response=response)

    @property
    def _text_location(self) -> Object:
        return {"item_id": self._message["id"], "output_index": 0, "content_index": 0}

    def _is_live(self, item: Object) -> bool:
        return self._has_text and item["type"] == "message"

    def _text_delta(self, delta: str) -> Object:
        fields = self._text_location | {"delta": delta, "logprobs": []}
        return self._event("response.output_text.delta", **fields)

    def _of_item(self, index: int, item: Object) -> Iterator[Object]:
        location, is_call = {"item_id": item["id"], "output_index": index}, "arguments" in item
        if not self._is_live(item):
            unwritten: Object = {"arguments": ""} if is_call else {"content": []}
            empty = item | unwritten | {"status": "in_progress"}
            yield self._event("response.output_item.added", output_index=index, item=empty)
        if is_call:
            stem, arguments = "response.function_call_arguments", item["arguments"]
            yield self._event(f"{stem}.delta", **location, delta=arguments)
            yield self._event(f"{stem}.done", **location, arguments=arguments, name=item["name"])
        for nth, part in enumerate(item.get("content", ())):
            is_sent = self._is_live(item) and nth == 0
            yield from self._of_part(location | {"content_index": nth}, part, is_sent=is_sent)
        yield self._event("response.output_item.done", output_index=index, item=item)

    def _of_part(self, location: Object, part: Object, *, is_sent: bool) -> Iterator[Object]:
        stem, field = _CONTENT[part["type"]]
        if not is_sent:
            yield self._event("response.content_part.added", **location, part=part | {field: ""})
            if part[field]:
                yield self._event(f"{stem}.delta", **location, delta=part[field])
        whole = {name: part[name] for name in (field, "logprobs") if name in part}
        yield self._event(f"{stem}.done", **location, **whole)
        yield self._event("response.content_part.done", **location, part=part)

    def _event(self, kind: str, **fields: Any) -> Object:
        self._number += 1
        return {"type": kind, "sequence_number": self._number, **fields}


def _unfinished(response: Object, state: str) -> Object:
    return response | NO_OUTCOME | {"status": state, "output": []}
