"""Turn an answer that may start over into text that is only ever appended to."""


class DivergedError(Exception):
    """An answer started over, and does not begin with the text that was already passed on."""


class Transcript:
    """The text passed on so far, for a stream that can't take any back.

    After a `reset`, the new answer is compared with that text, and only the rest is passed on.
    """

    def __init__(self) -> None:
        self._sent: list[str] = []
        self._to_repeat = ""
        """Text that was passed on before a reset, and that the new answer has not reached yet."""

    def add(self, text: str) -> str:
        """Return the part of `text` that is new, or raise `DivergedError`."""
        repeat, new = text[: len(self._to_repeat)], text[len(self._to_repeat) :]
        if not self._to_repeat.startswith(repeat):
            raise DivergedError
        self._to_repeat = self._to_repeat[len(repeat) :]
        self._sent.append(new)
        return new

    def reset(self) -> None:
        self._to_repeat = "".join(self._sent)

    def finish(self) -> None:
        """Raise `DivergedError` if the answer ended short of the text that was passed on."""
        if self._to_repeat:
            raise DivergedError
