"""One attempt on a server: from its checkpoint where the server is vLLM, or else from the start."""

import hmac
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

import structlog

from queue_service.engines.http.assembly import Piece, UnjoinableError
from queue_service.engines.http.client import HttpClient
from queue_service.engines.http.continuation import Continuation, NoWayOnError
from queue_service.engines.http.errors import UnavailableError
from queue_service.engines.protocol import Answer, Attempt, BadRequestError, Delta, Restart
from queue_service.engines.resuming import is_resumable
from queue_service.protocol.bodies import CHAT, COMPLETIONS, EMBEDDINGS

Object = dict[str, Any]

log = structlog.get_logger()

RESUMING_URLS = frozenset({CHAT, COMPLETIONS})


@dataclass(frozen=True, slots=True)
class Dialect:
    """What a server is sent beyond OpenAI's fields. By default, nothing."""

    salt_secret: bytes | None = None
    resuming_urls: frozenset[str] = frozenset()


async def run(
    client: HttpClient, dialect: Dialect, attempt: Attempt
) -> AsyncGenerator[Restart | Delta | Answer]:
    resumes = attempt.url in dialect.resuming_urls and is_resumable(attempt.url, attempt.body)
    extras = _extras(dialect, attempt, resumes=resumes)
    if salt := extras.get("cache_salt"):
        attempt = _with_own_media_ids(attempt, salt)
    if attempt.checkpoint and resumes:
        continuation, has_begun = Continuation(client, attempt, attempt.checkpoint, extras), False
        try:
            async with aclosing(continuation.run()) as events:
                async for event in events:
                    has_begun = True
                    yield event
            return
        except (NoWayOnError, BadRequestError, UnavailableError) as error:
            if has_begun:
                raise
            # Without the message, in which a server may quote the prompt.
            log.info("checkpoint not used", attempt=attempt.id, cause=type(error).__name__)
    try:
        streamed = _from_the_start(client.run(attempt, extras), bool(attempt.checkpoint), resumes)
        async with aclosing(streamed):
            async for fresh_event in streamed:
                yield fresh_event
    except UnjoinableError:
        log.info("asking again without streaming", attempt=attempt.id)
        reply = client.run(attempt, _extras(dialect, attempt, resumes=False), stream=False)
        async with aclosing(_from_the_start(reply, owes_restart=True, resumes=False)) as whole:
            async for fresh_event in whole:
                yield fresh_event


async def _from_the_start(
    events: AsyncGenerator[Piece | Answer], owes_restart: bool, resumes: bool
) -> AsyncGenerator[Restart | Delta | Answer]:
    """A restart waits until the server has answered, so that an outage costs no checkpoint."""
    async with aclosing(events):
        async for event in events:
            if owes_restart:
                owes_restart = False
                yield Restart()
            if isinstance(event, Answer):
                yield event
                continue
            # No server would know, from a prompt, that its last token had ended the answer.
            resumes = resumes and event.token_ids is not None and not event.is_last
            token_ids, read = event.token_ids if resumes else None, len(event.prompt_ids or ())
            yield Delta(event.text, token_ids, event.made, read or None)


def _extras(dialect: Dialect, attempt: Attempt, *, resumes: bool) -> Object:
    extras: Object = {}
    if dialect.salt_secret is not None:
        # So that a tenant can't time the prefix cache for another's prompts.
        extras["cache_salt"] = _digest(dialect.salt_secret, attempt.tenant)
    if dialect.resuming_urls and attempt.url != EMBEDDINGS:
        # vLLM may take these from the model's files, and a resumed attempt would forget them.
        penalties = ("presence_penalty", "frequency_penalty")
        extras |= {name: attempt.body.get(name) or 0 for name in penalties}
    # Not for every request: with `echo`, vLLM would then leave the prompt's text out.
    return extras | ({"return_token_ids": True} if resumes else {})


def _with_own_media_ids(attempt: Attempt, salt: str) -> Attempt:
    """vLLM caches media under a part's `uuid`, with no salt: one tenant could name another's."""

    def own_part(part: Object) -> Object:
        name = part.get("uuid")
        return part if name is None else part | {"uuid": _digest(salt.encode(), str(name))}

    def own_message(message: Object) -> Object:
        if not isinstance(parts := message.get("content"), list):
            return message
        return message | {"content": [own_part(part) for part in parts]}

    if attempt.url != CHAT:
        return attempt
    messages = [own_message(message) for message in attempt.body["messages"]]
    return replace(attempt, body=attempt.body | {"messages": messages})


def _digest(secret: bytes, text: str) -> str:
    return hmac.new(secret, text.encode(), "sha256").hexdigest()
