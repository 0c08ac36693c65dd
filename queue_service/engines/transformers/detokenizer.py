"""Decode tokens incrementally, without ever returning text that would have to be retracted."""

from collections.abc import Callable, Sequence

from queue_service.engines.parameters import find_stop

_REPLACEMENT = "\ufffd"
_LEAD_TOKENS = 4


class Detokenizer:
    """Withholds an incomplete character, and any text that may be the start of a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], stops: Sequence[str], prompt: Sequence[int] = ()
    ) -> None:
        self.stopped = ""
        """The stop string that has ended the text."""
        self._decode = decode
        self._stops = stops
        # A token's text depends on the tokens before it, so a few of them are decoded with it.
        self._lead = list(prompt[-_LEAD_TOKENS:])
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        """Add a token, and return the text that is now final."""
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._lead, self._pending = self._pending, []
        return self._release(text)

    def flush(self) -> str:
        """Return all withheld text. Call this after the last token."""
        return "" if self.stopped else self._release(self._pending_text()) + self._held

    def _pending_text(self) -> str:
        known, text = self._decode(self._lead), self._decode(self._lead + self._pending)
        # A prompt of token ids may itself end in half a character.
        return text[len(known if text.startswith(known) else known.rstrip(_REPLACEMENT)) :]

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := find_stop(text, self._stops):
            self.stopped, self._held = found[1], ""
            return text[: found[0]]
        cut = partial_start(text, self._stops)
        self._held = text[cut:]
        return text[:cut]


def partial_start(text: str, markers: Sequence[str]) -> int:
    """Where the text's end starts to spell one of the markers, or else the text's length."""
    positions = range(len(text)) if markers else ()
    starts = (i for i in positions if any(marker.startswith(text[i:]) for marker in markers))
    return next(starts, len(text))
