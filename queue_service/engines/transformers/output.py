"""Turn one choice's tokens into its text and tool calls."""

from collections.abc import Sequence

from queue_service.engines.protocol import Delta
from queue_service.engines.responses import Choice
from queue_service.engines.transformers.detokenizer import Detokenizer
from queue_service.engines.transformers.tool_calls import CallReader


class Output:
    """One choice being generated. Tokens after a stop string are neither returned nor counted."""

    def __init__(
        self, detokenizer: Detokenizer, end_tokens: list[int], limit: int, calls: CallReader | None
    ) -> None:
        self.end_tokens = end_tokens
        self.tokens: list[int] = []
        self._detokenizer = detokenizer
        self._limit = limit
        self._calls = calls
        self._texts: list[str] = []
        self._ended = False

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def remaining(self) -> int:
        """How many more tokens it can take."""
        return 0 if self._is_stopped() else self._limit - len(self.tokens)

    def add(self, tokens: Sequence[int]) -> Delta:
        text, before = "", len(self.tokens)
        for token in tokens:
            self.tokens.append(token)
            self._ended = token in self.end_tokens
            text += "" if self._ended else self._detokenizer.add(token)
            if not self.remaining:
                text += self._detokenizer.flush()
                break
        if self._calls:
            text = self._calls.add(text) + ("" if self.remaining else self._calls.flush())
        self._texts.append(text)
        return Delta(text, tuple(self.tokens[before:]))

    def choice(self) -> Choice:
        calls = tuple(self._calls.calls()) if self._calls else ()
        return Choice(
            self.text,
            "stop" if self._is_stopped() else "length",
            len(self.tokens),
            calls,
            stop=self._detokenizer.stopped,
        )

    def _is_stopped(self) -> bool:
        return self._ended or bool(self._detokenizer.stopped)
