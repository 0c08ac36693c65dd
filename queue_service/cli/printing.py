"""Output for commands. Control characters from users and models are escaped on a terminal."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from queue_service.base import wording
from queue_service.cli.options import CommandError
from queue_service.protocol.status import Reply
from queue_service.sdk.errors import StreamResetError
from queue_service.sdk.handles import Handle


def say(message: str) -> None:
    """Print a message on standard error, leaving standard output for the command's result."""
    print(wording.printable(message), file=sys.stderr)


def check_form(*, stream: bool, as_json: bool) -> None:
    if stream and as_json:
        raise CommandError("--stream prints text, so it can't go with --json.")


def print_submitted(handle: Handle, *, as_json: bool) -> None:
    if as_json:
        print_json(handle.status())
    else:
        print(handle.id)


def print_answer(text: str) -> None:
    print(wording.printable(text) if sys.stdout.isatty() else text)


def print_stream(handle: Handle, timeout: float | None = None) -> None:
    """Print the answer as it is generated. Raises the same errors as `Handle.stream`.

    On a terminal, an answer that starts over is printed again. On a pipe that is an error, because
    text can't be taken back.
    """
    while True:
        try:
            return _print_pieces(handle.stream(timeout))
        except StreamResetError:
            if not sys.stdout.isatty():
                raise
            say("[The answer was started over.]")


def _print_pieces(pieces: Iterable[str]) -> None:
    is_terminal, has_begun = sys.stdout.isatty(), False
    try:
        for text in pieces:
            has_begun = True
            print(wording.printable(text) if is_terminal else text, end="", flush=True)
    finally:
        if has_begun:
            print(flush=True)


def print_json(document: Reply | dict[str, Any]) -> None:
    plain = document.model_dump(mode="json") if isinstance(document, Reply) else document
    print(json.dumps(plain, indent=2))


def print_table(headings: tuple[str, ...], rows: Iterable[tuple[Any, ...]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*(Text(wording.printable("" if c is None else str(c))) for c in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)
