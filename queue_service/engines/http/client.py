"""The client of an OpenAI-compatible server, which the `openai` and `vllm` engines share."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any

import aiohttp

from queue_service.base import strict_json
from queue_service.base.process import allow_open_files
from queue_service.engines import parameters
from queue_service.engines.http import errors
from queue_service.engines.http.assembly import Assembly, Piece, join
from queue_service.engines.http.errors import NoRouteError, UnavailableError
from queue_service.engines.http.metrics import parse_load
from queue_service.engines.http.reading import Reader, parse, parse_chunk
from queue_service.engines.http.replies import checked, first_text
from queue_service.engines.http.server_queue import Line
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BadRequestError,
    EngineDeadError,
    EngineError,
    Load,
    PassingError,
)
from queue_service.protocol.bodies import COMPLETIONS, EMBEDDINGS
from queue_service.settings.engines import HttpSettings

PROBE_SECONDS = 10
# Below the 5 s after which uvicorn closes an idle connection, so that we never write into that.
_KEEP_ALIVE_SECONDS = 2
_OPEN_FILES = 10_240
"""Above the highest `max_in_flight`. Many systems start a process with 1,024."""


Object = dict[str, Any]

_MAX_ERROR_BYTES = 1 << 16
_MAX_ADDED_TOKENS = 8
# vLLM refuses a top_p of 0. This too leaves only the likeliest token.
_LEAST_TOP_P = 1e-6


class HttpClient:
    def __init__(
        self,
        base_url: str,
        bounds: HttpSettings,
        *,
        socket: str | None = None,
        api_key: str | None = None,
    ) -> None:
        self.in_flight = 0
        self.model = ""
        """The server's name for the model."""
        self.context: int | None = None
        self._base = base_url
        self._root = base_url.removesuffix("/v1")
        self._bounds = bounds
        self._api_key = api_key
        self._session = open_session(socket, api_key)
        self._replies: set[aiohttp.ClientResponse] = set()
        self._line = Line()

    async def close(self) -> None:
        # Closing the session alone would wake no read that already waits.
        for reply in list(self._replies):
            reply.close()
        await self._session.close()

    async def list_models(self) -> dict[str, Object] | None:
        """What the server serves, by name, or None where it has no such list."""
        try:
            page = await self._probe(f"{self._base}/models")
        except NoRouteError:
            return None
        listed = parse(page).get("data")
        cards = listed if isinstance(listed, list) else []
        return {str(card["id"]): card for card in cards if isinstance(card, dict) and "id" in card}

    def use_model(self, name: str, card: Object) -> None:
        context = card.get("max_model_len")
        self.model, self.context = name, context if isinstance(context, int) else None

    async def check_health(self) -> None:
        await self._probe(f"{self._root}/health")

    async def read_load(self) -> Load | None:
        load = parse_load((await self._probe(f"{self._root}/metrics")).decode(errors="replace"))
        # Its gauges miss a queue in a proxy or a tokenizer, and the other servers of a balancer.
        return load and replace(load, waiting=max(load.waiting, self.guess_load().waiting))

    def guess_load(self) -> Load:
        """Our own attempts. One that was sent just now counts as neither running nor waiting."""
        waiting = self._line.overdue(self.in_flight, time.monotonic())
        return Load(self.in_flight - len(self._line), waiting)

    async def detokenize(self, token_ids: list[int]) -> str:
        text = (await self._ask("/detokenize", {"tokens": token_ids})).get("prompt")
        if not isinstance(text, str):
            raise PassingError("The server's reply holds no text.")
        return text

    async def run(
        self, attempt: Attempt, extras: Object, *, stream: bool = True
    ) -> AsyncGenerator[Piece | Answer]:
        """Leaving early closes the connection, which is how these servers learn of a cancel."""
        self.in_flight += 1
        ticket = self._line.join(time.monotonic())
        try:
            with self._minding_close():
                body = await self._body(attempt, stream=stream) | extras
                async with (
                    self._call(self._base + attempt.url.removeprefix("/v1"), body) as response,
                    aclosing(self._read(attempt, response)) as events,
                ):
                    async for event in events:
                        self._line.begin(ticket, time.monotonic())
                        yield event
        finally:
            self._line.leave(ticket)
            self.in_flight -= 1

    async def _body(self, attempt: Attempt, *, stream: bool) -> Object:
        body = {key: value for key, value in attempt.body.items() if value is not None}
        body["model"] = self.model
        if attempt.url == EMBEDDINGS:
            return body
        # A server's own defaults often come from the model, and ours are OpenAI's.
        body.setdefault("temperature", 1.0)
        body["top_p"] = body.get("top_p", 1.0) or _LEAST_TOP_P
        if attempt.url == COMPLETIONS and "max_tokens" not in body and self.context:
            body |= await self._rest_of_context(body, self.context)
        body.pop("stream_options", None)
        # The best of several is known only at the end, and most audio formats can't be streamed.
        has_audio = "audio" in body or "audio" in body.get("modalities", ())
        if not stream or has_audio or body.get("best_of", 1) > 1:
            return body | {"stream": False}
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    async def _rest_of_context(self, body: Object, context: int) -> Object:
        """vLLM stops a completion at 16 tokens unless told a number, and refuses one too large."""
        longest = 0
        for prompt in parameters.prompts(body):
            tokens = await self._count_tokens(prompt) if isinstance(prompt, str) else len(prompt)
            if tokens is None:
                # No tokenizer makes more than a token of a byte.
                tokens = min(len(str(prompt).encode()) + _MAX_ADDED_TOKENS, context - 16)
            longest = max(longest, tokens)
        longest = min(longest, parameters.prompt_limit(body, context) or longest)
        return {"max_tokens": parameters.output_limit(body, longest, context)}

    async def _count_tokens(self, prompt: str) -> int | None:
        with suppress(BadRequestError, UnavailableError):
            count = (await self._ask("/tokenize", {"prompt": prompt})).get("count")
            return count if isinstance(count, int) else None
        return None

    async def _ask(self, path: str, body: Object) -> Object:
        with self._minding_close():
            async with self._call(self._root + path, {"model": self.model} | body) as response:
                return parse(await Reader(response, self._bounds).whole())

    @contextmanager
    def _minding_close(self) -> Iterator[None]:
        try:
            yield
        except (PassingError, RuntimeError):  # aiohttp's, for a read after our own `close`.
            if self._session.closed:
                raise EngineDeadError("The engine was stopped.") from None
            raise

    async def _read(
        self, attempt: Attempt, response: aiohttp.ClientResponse
    ) -> AsyncGenerator[Piece | Answer]:
        reader = Reader(response, self._bounds)
        if response.content_type != "text/event-stream":
            answer = checked(attempt, self._without_error(parse(await reader.whole())))
            if text := first_text(answer.response):
                yield Piece(text, None, is_last=True)
            yield answer
            return
        assembly, done = Assembly(attempt), False
        async with aclosing(reader.events()) as groups:
            async for events in groups:
                done = b"[DONE]" in events
                chunks = events[: events.index(b"[DONE]")] if done else events
                if chunks:
                    documents = (self._without_error(parse_chunk(chunk)) for chunk in chunks)
                    yield join([assembly.add(document) for document in documents])
                if done:
                    break
        yield assembly.answer(saw_done=done)

    def _without_error(self, document: Object) -> Object:
        if errors.is_error(document):
            raise errors.from_event(document, self._api_key)
        return document

    async def _probe(self, url: str) -> bytes:
        try:
            async with asyncio.timeout(PROBE_SECONDS), self._call(url) as response:
                return await Reader(response, self._bounds).whole()
        except TimeoutError:
            raise PassingError(f"The server gave no answer within {PROBE_SECONDS} s.") from None

    @asynccontextmanager
    async def _call(
        self, url: str, body: Object | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A good response. No error keeps its cause, since aiohttp's hold the request's headers."""
        try:
            async with await self._send(url, body) as response:
                self._replies.add(response)
                try:
                    if response.status >= 300:
                        raise await self._refusal(response)
                    yield response
                finally:
                    self._replies.remove(response)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = getattr(error, "os_error", "no answer")
            raise UnavailableError(f"Can't connect to {self._base}: {cause}.") from None
        except TimeoutError:
            seconds = self._bounds.stall_seconds
            raise PassingError(f"The server sent nothing for {seconds:g} s.") from None
        except (aiohttp.ClientError, OSError) as error:
            kind = type(error).__name__
            raise PassingError(f"The connection to the server broke ({kind}).") from None
        except (AttributeError, LookupError, TypeError):
            raise PassingError("The server's reply does not have OpenAI's shape.") from None

    async def _send(self, url: str, body: Object | None) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise UnavailableError("The engine was stopped.")
        async with asyncio.timeout(self._bounds.stall_seconds):
            if body is None:
                return await self._session.get(url, allow_redirects=False)
            data = aiohttp.BytesPayload(strict_json.dumps(body), content_type="application/json")
            return await self._session.post(url, data=data, allow_redirects=False)

    async def _refusal(self, response: aiohttp.ClientResponse) -> EngineError:
        """The status decides, even where the body is cut, endless or not JSON."""
        data = b""
        with suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(min(PROBE_SECONDS, self._bounds.stall_seconds)):
                while piece := await response.content.read(_MAX_ERROR_BYTES - len(data)):
                    data += piece
        try:
            document = parse(data)
        except PassingError:
            document = {"message": " ".join(data.decode(errors="replace").split())}
        retry_after = response.headers.get("Retry-After")
        return errors.from_reply(response.status, document, self._api_key, retry_after)


def open_session(socket: str | None, api_key: str | None) -> aiohttp.ClientSession:
    allow_open_files(_OPEN_FILES)
    # No limit on connections: the replica bounds what is in flight, and probes must not queue.
    options: dict[str, Any] = {"limit": 0, "keepalive_timeout": _KEEP_ALIVE_SECONDS}
    connector = (
        aiohttp.UnixConnector(socket, **options) if socket else aiohttp.TCPConnector(**options)
    )
    return aiohttp.ClientSession(
        connector=connector,
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(total=None, connect=PROBE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
    )
