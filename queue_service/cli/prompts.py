"""Build a request's envelope from a command's arguments."""

import sys
from typing import Any

from queue_service.cli.options import CommandError
from queue_service.protocol.limits import MAX_REQUEST_BYTES


def envelope(prompt: str | None, **fields: Any) -> dict[str, Any]:
    if prompt == "-":
        prompt = _decode(sys.stdin.buffer.read(MAX_REQUEST_BYTES + 1))
    given = {"prompt": prompt} | fields
    return {name: value for name, value in given.items() if value is not None}


def _decode(data: bytes) -> str:
    if len(data) > MAX_REQUEST_BYTES:
        raise CommandError(f"The prompt is over the limit of {MAX_REQUEST_BYTES >> 20} MiB.")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise CommandError(
            f"Byte {error.start} of the prompt is not valid {error.encoding}."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
