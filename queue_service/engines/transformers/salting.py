"""Keep tenants apart in transformers' prefix cache, which has no salt of its own.

A block's key is a hash of its tokens and of its parent's key. So it is enough to mask the first
tokens on their way to that hash. The mask travels in the request's name.
"""

import hashlib
import secrets
import struct
from collections.abc import Callable
from typing import Any

_SECRET = secrets.token_bytes(32)
_MASK = struct.Struct("<4i")


def request_name(tenant: str, number: int) -> str:
    mask = hashlib.blake2b(tenant.encode(), key=_SECRET, digest_size=_MASK.size)
    return f"{mask.hexdigest()}-{number}"


def salt(cache: Any) -> None:
    cache.search_prefix_match = _masking(cache.search_prefix_match)
    for allocator in cache.cache_allocators.values():
        allocator.mark_complete_blocks = _masking(allocator.mark_complete_blocks)


def _masking(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(name: str, tokens: list[int], *rest: Any) -> Any:
        mask = _MASK.unpack(bytes.fromhex(name.partition("-")[0]))
        masked = [token ^ word for token, word in zip(tokens, mask, strict=False)]
        return method(name, masked + tokens[len(masked) :], *rest)

    return call
