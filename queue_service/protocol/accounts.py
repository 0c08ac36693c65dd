"""An account says whom a request's usage is charged to: its API key, and some of its metadata.

It is a JSON object of text, such as `{"key": "key_1a2b", "metadata.project": "atlas"}`. It is part
of an index's key, and so must stay far below Postgres's limit of 2,700 bytes for one.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import orjson

from queue_service.protocol.selector import METADATA_PREFIX, as_text

KEY = "key"
MAX_NAMES, MAX_VALUE_BYTES, MAX_BYTES = 4, 100, 1200


def account_of(key_id: str | None, metadata: Mapping[str, Any], names: Iterable[str]) -> str | None:
    account = {KEY: key_id} if key_id else {}
    for name in sorted(names) if metadata else ():
        if isinstance(value := metadata.get(name), str | int | float):
            text = as_text(value).encode()[:MAX_VALUE_BYTES].decode(errors="ignore")
            account[METADATA_PREFIX + name] = "".join(c if c >= " " else " " for c in text)
    return orjson.dumps(account).decode() if account else None


def check(account: str) -> str:
    """Raise `ValueError` unless Postgres can index the text and read it as an object."""
    is_object = isinstance(parsed := orjson.loads(account), dict)
    if (
        not is_object
        or len(account.encode()) > MAX_BYTES
        or "\0" in "".join(map(str, parsed.values()))
    ):
        raise ValueError("is not an account")
    return account
