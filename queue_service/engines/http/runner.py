"""Run one attempt on a server: from its checkpoint on vLLM, or else from the start."""

import hmac
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

import structlog

from queue_service.engines.http.assembly import AssemblyError, Piece
from queue_service.engines.http.client import HttpClient
from queue_service.engines.http.continuation import Continuation, ResumeError
from queue_service.engines.http.errors import UnavailableError
from queue_service.engines.protocol import Answer, Attempt, BadRequestError, Delta, Restart
from queue_service.engines.resuming import is_resumable
from queue_service.protocol import scoring
from queue_service.protocol.bodies import CHAT, COMPLETIONS, POOLING
from queue_service.protocol.body_fields import Object

log = structlog.get_logger()

RESUMING_URLS = frozenset({CHAT, COMPLETIONS})


@dataclass(frozen=True, slots=True)
class ServerExtensions:
    """Which of vLLM's extensions to OpenAI's API are used. By default, none."""

    salt_secret: bytes | None = None
    resuming_urls: frozenset[str] = frozenset()


async def run(
    client: HttpClient, extensions: ServerExtensions, attempt: Attempt
) -> AsyncGenerator[Restart | Delta | Answer]:
    resumes = attempt.url in extensions.resuming_urls and is_resumable(attempt.url, attempt.body)
    extras = _extras(extensions, attempt, resumes=resumes)
    if salt := extras.get("cache_salt"):
        attempt = _salt_media_ids(attempt, salt)
    if attempt.checkpoint and resumes:
        continuation, has_output = Continuation(client, attempt, attempt.checkpoint, extras), False
        try:
            async with aclosing(continuation.run()) as events:
                async for event in events:
                    has_output = True
                    yield event
            return
        except (ResumeError, BadRequestError, UnavailableError) as error:
            if has_output:
                raise
            # Don't log the message, because a server may quote the prompt in it.
            log.info("checkpoint not used", attempt=attempt.id, cause=type(error).__name__)
    try:
        streamed = _from_the_start(client.run(attempt, extras), bool(attempt.checkpoint), resumes)
        async with aclosing(streamed):
            async for fresh_event in streamed:
                yield fresh_event
    except AssemblyError:
        log.info("asking again without streaming", attempt=attempt.id)
        reply = client.run(attempt, _extras(extensions, attempt, resumes=False), stream=False)
        async with aclosing(
            _from_the_start(reply, needs_restart=True, resumes=False)
        ) as unstreamed:
            async for fresh_event in unstreamed:
                yield fresh_event


async def _from_the_start(
    events: AsyncGenerator[Piece | Answer], needs_restart: bool, resumes: bool
) -> AsyncGenerator[Restart | Delta | Answer]:
    """Convert pieces to deltas. `Restart` waits for output, so an outage keeps the checkpoint."""
    async with aclosing(events):
        async for event in events:
            if needs_restart:
                needs_restart = False
                yield Restart()
            if isinstance(event, Answer):
                yield event
                continue
            # Don't checkpoint the last piece: a resuming server would generate past its end.
            resumes = resumes and event.token_ids is not None and not event.is_last
            token_ids = event.token_ids if resumes else None
            yield Delta(
                event.text, token_ids, event.new_tokens, len(event.prompt_ids or ()) or None
            )


def _extras(extensions: ServerExtensions, attempt: Attempt, *, resumes: bool) -> Object:
    extras: Object = {}
    if extensions.salt_secret is not None:
        extras["cache_salt"] = _digest(extensions.salt_secret, attempt.cache_scope)
    if extensions.resuming_urls and attempt.url not in POOLING:
        # vLLM may default to values from the model's files, which would make resuming unsafe.
        penalties = ("presence_penalty", "frequency_penalty")
        extras |= {name: attempt.body.get(name) or 0 for name in penalties}
    # Only when resuming is possible: with `echo`, this makes vLLM omit the prompt's text.
    return extras | ({"return_token_ids": True} if resumes else {})


def _salt_media_ids(attempt: Attempt, salt: str) -> Attempt:
    """vLLM caches media by a part's unsalted `uuid`, so a tenant could read another's media."""

    def salt_part(part: Object) -> Object:
        name = part.get("uuid")
        return part if name is None else part | {"uuid": _digest(salt.encode(), str(name))}

    def salt_message(message: Any) -> Any:
        if isinstance(message, list):
            return [salt_message(each) for each in message]
        if isinstance(message, str) or not isinstance(parts := message.get("content"), list):
            return message
        return message | {"content": [salt_part(part) for part in parts]}

    body = attempt.body
    names = ("messages",) if attempt.url == CHAT else scoring.names_in(body)
    return replace(attempt, body=body | {name: salt_message(body[name]) for name in names})


def _digest(secret: bytes, text: str) -> str:
    return hmac.new(secret, text.encode(), "sha256").hexdigest()
