"""Turn tokens into text as they come, and never give out text that must be taken back."""

from collections.abc import Callable, Sequence

from queue_service.engines.parameters import find_stop

_BROKEN = "\ufffd"
_LEAD_TOKENS = 4


class Detokenizer:
    """Holds back half a character, and whatever may still turn out to be a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], stops: Sequence[str], prompt: Sequence[int] = ()
    ) -> None:
        self.stopped = False
        self._decode = decode
        self._stops = stops
        # A token's text depends on those before it, so each is decoded behind a few others.
        self._lead = list(prompt[-_LEAD_TOKENS:])
        self._fresh: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        """The text that has now become final."""
        self._fresh.append(token)
        text = self._fresh_text()
        if not text or text.endswith(_BROKEN):
            return ""
        self._lead, self._fresh = self._fresh, []
        return self._release(text)

    def flush(self) -> str:
        """All that is still held, once no more tokens will come."""
        return "" if self.stopped else self._release(self._fresh_text()) + self._held

    def _fresh_text(self) -> str:
        known, text = self._decode(self._lead), self._decode(self._lead + self._fresh)
        # A prompt of token ids may itself end in half a character.
        return text[len(known if text.startswith(known) else known.rstrip(_BROKEN)) :]

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := find_stop(text, self._stops):
            self.stopped, self._held = True, ""
            return text[: found[0]]
        places = range(len(text)) if self._stops else ()
        open_ends = (i for i in places if any(stop.startswith(text[i:]) for stop in self._stops))
        cut = next(open_ends, len(text))
        self._held = text[cut:]
        return text[:cut]
