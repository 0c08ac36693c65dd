"""Formatting for messages: safely quoted user input, durations and rates."""

import difflib
from collections.abc import Iterable, Sequence

MAX_QUOTED = 80


def quoted(value: object) -> str:
    """Quote a user's value, truncated and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= MAX_QUOTED else text[:MAX_QUOTED] + "…")


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """A message that `name` is an unknown `kind`, with the closest match or else the choices."""
    choices = sorted(known)
    sentence = f"Unknown {kind} {quoted(name)}."
    if nearest := difflib.get_close_matches(str(name)[:MAX_QUOTED].lower(), choices, n=1):
        return f"{sentence} Did you mean {nearest[0]!r}?"
    if 0 < len(choices) <= 12:
        return f"{sentence} Choose from: {', '.join(choices)}."
    return sentence


def path(steps: Sequence[str | int]) -> str:
    """A path in a document, such as `messages[0].role`."""
    parts = (f"[{s}]" if isinstance(s, int) else f".{quoted(s)[1:-1]}" for s in steps)
    return "".join(parts).removeprefix(".")


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 10 else f"{per_second:.2g}"


def one_line(data: bytes, length: int) -> str:
    """The start of `data` as one line, with unprintable characters escaped."""
    text = data[: 4 * length + 4].decode(errors="backslashreplace")
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return shown if len(shown) <= length else shown[:length] + "…"


def printable(text: str) -> str:
    """Escape control characters, so that the text is safe to print on a terminal."""
    return "".join(
        repr(c)[1:-1] if (c < " " and c not in "\n\t") or "\x7f" <= c <= "\x9f" else c for c in text
    )
