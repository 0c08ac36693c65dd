"""Send requests to an OpenAI-compatible server, and convert its replies and errors."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any

import aiohttp

from queue_service.base import strict_json
from queue_service.base.process import allow_open_files
from queue_service.engines import parameters, responses
from queue_service.engines.http import corrections, errors
from queue_service.engines.http.assembly import Piece, StreamAssembler, join
from queue_service.engines.http.errors import NoRouteError, UnavailableError
from queue_service.engines.http.metrics import parse_load
from queue_service.engines.http.reading import ResponseReader, parse, parse_chunk
from queue_service.engines.http.replies import first_text, validate
from queue_service.engines.http.server_queue import ServerQueue
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BadRequestError,
    EngineDeadError,
    EngineError,
    Load,
    TransientError,
)
from queue_service.protocol.bodies import CHAT, COMPLETIONS, POOLING, SCORE
from queue_service.protocol.body_fields import Object
from queue_service.settings.engines import HttpSettings

PROBE_SECONDS = 10
# uvicorn closes an idle connection after 5 s. Closing ours first avoids writing to a closed one.
_KEEP_ALIVE_SECONDS = 2
_OPEN_FILES = 10_240
"""Above the highest `max_in_flight`. Many systems start a process with 1,024."""


_MAX_ERROR_BYTES = 1 << 16
_MAX_ADDED_TOKENS = 8
_MAX_TRIES = 8
# vLLM rejects a top_p of 0. This value also selects only the likeliest token.
_MIN_TOP_P = 1e-6


class HttpClient:
    """The connections to one server, and the load that this replica puts on it."""

    def __init__(
        self,
        base_url: str,
        settings: HttpSettings,
        *,
        socket: str | None = None,
        api_key: str | None = None,
    ) -> None:
        self.in_flight = 0
        self.model = ""
        """The server's name for the model."""
        self.context: int | None = None
        self._adapters: Mapping[str, str] = {}
        self._base = base_url
        self._root = base_url.removesuffix("/v1")
        self._is_own_vllm = socket is not None
        self._settings = settings
        self._api_key = api_key
        self._session = open_session(socket, api_key)
        self._open_responses: set[aiohttp.ClientResponse] = set()
        self._queue = ServerQueue()
        self._corrections = corrections.Corrections()

    async def close(self) -> None:
        # Closing only the session would not wake reads that are already waiting.
        for reply in list(self._open_responses):
            reply.close()
        await self._session.close()

    async def list_models(self) -> dict[str, Object] | None:
        """Return the server's model cards by name, or None if it has no such route."""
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

    def use_adapters(self, adapters: Mapping[str, str], listed: Collection[str]) -> None:
        """Take the server's name for each adapter, or raise `EngineDeadError` if one isn't listed.

        Asked for a name that they lack, some servers answer with their only model.
        """
        for name, theirs in adapters.items():
            if theirs not in listed:
                raise EngineDeadError(
                    f"The server lists no model {theirs!r}, for the adapter {name!r}."
                )
        self._adapters = adapters

    def stop_reusing_connections(self) -> None:
        self._session.headers["Connection"] = "close"

    async def check_health(self) -> None:
        await self._probe(f"{self._root}/health")

    async def read_load(self) -> Load | None:
        load = parse_load((await self._probe(f"{self._root}/metrics")).decode(errors="replace"))
        # The metrics miss queues in a proxy, a tokenizer or other servers behind a load balancer.
        return load and replace(load, waiting=max(load.waiting, self.estimate_load().waiting))

    def estimate_load(self) -> Load:
        """Estimate from our own attempts. One that was just sent is neither running nor waiting."""
        waiting = self._queue.count_waiting(self.in_flight, time.monotonic())
        return Load(self.in_flight - len(self._queue), waiting)

    async def detokenize(self, token_ids: list[int]) -> str:
        text = (await self.post_json("/detokenize", {"tokens": token_ids})).get("prompt")
        if not isinstance(text, str):
            raise TransientError("The server's reply has no text.")
        return text

    async def run(
        self, attempt: Attempt, extras: Object, *, stream: bool = True
    ) -> AsyncGenerator[Piece | Answer]:
        """Run an attempt. Closing the generator disconnects, which cancels it on the server."""
        self.in_flight += 1
        ticket = self._queue.add(time.monotonic())
        try:
            with self._detect_close():
                body = await self._body(attempt, stream=stream) | extras
                async with aclosing(self._exchange(attempt, body)) as events:
                    async for event in events:
                        self._queue.mark_started(ticket, time.monotonic())
                        yield event
        finally:
            self._queue.remove(ticket)
            self.in_flight -= 1

    async def _exchange(self, attempt: Attempt, body: Object) -> AsyncGenerator[Piece | Answer]:
        """Send the body, and again whenever a refusal shows how to correct it."""
        # vLLM logs a warning for each call to /v1/score, but a gateway may pass on only /v1.
        is_at_root = self._is_own_vllm and attempt.url == SCORE
        url = (self._root if is_at_root else self._base) + attempt.url.removeprefix("/v1")
        first = body = self._corrections.apply(body)
        has_output = False
        for tries in itertools.count(1):
            try:
                async with (
                    self._call(url, body) as response,
                    aclosing(self._read(attempt, response)) as events,
                ):
                    async for event in events:
                        if not has_output and (isinstance(event, Answer) or event.new_tokens):
                            has_output = True
                            self._corrections.learn(first, body)
                        yield event
                return
            except BadRequestError as error:
                if has_output:
                    raise
                if attempt.url == CHAT and corrections.is_out_of_tokens(str(error)):
                    yield responses.out_of_tokens(attempt)
                    return
                if tries == _MAX_TRIES or not (better := corrections.corrected(body, str(error))):
                    raise
                body = better

    async def _body(self, attempt: Attempt, *, stream: bool) -> Object:
        body = {key: value for key, value in attempt.body.items() if value is not None}
        body["model"] = self._adapters[attempt.adapter] if attempt.adapter else self.model
        if attempt.url in POOLING:
            return body
        body = corrections.SAMPLING_DEFAULTS | corrections.with_one_limit(body)
        body["top_p"] = body["top_p"] or _MIN_TOP_P
        if body.get("truncate_prompt_tokens") == -1 and self.context:
            # vLLM would keep so much of the prompt that only one token of the answer fits.
            body["truncate_prompt_tokens"] = parameters.prompt_limit(body, self.context)
        if attempt.url == COMPLETIONS and "max_tokens" not in body and self.context:
            body |= await self._default_max_tokens(body, self.context)
        body.pop("stream_options", None)
        # `best_of` is decided only at the end, and most audio formats can't be streamed.
        has_audio = "audio" in body or "audio" in body.get("modalities", ())
        if not stream or has_audio or body.get("best_of", 1) > 1:
            return body | {"stream": False}
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    async def _default_max_tokens(self, body: Object, context: int) -> Object:
        """Allow the rest of the context. vLLM defaults to 16 tokens, and rejects more than fit."""
        longest = 0
        for prompt in parameters.prompts(body):
            tokens = await self._count_tokens(prompt) if isinstance(prompt, str) else len(prompt)
            if tokens is None:
                # No tokenizer produces more than one token per byte.
                tokens = min(len(str(prompt).encode()) + _MAX_ADDED_TOKENS, context - 16)
            longest = max(longest, tokens)
        longest = min(longest, parameters.prompt_limit(body, context) or longest)
        return {"max_tokens": parameters.output_limit(body, longest, context)}

    async def _count_tokens(self, prompt: str) -> int | None:
        with suppress(BadRequestError, UnavailableError):
            count = (await self.post_json("/tokenize", {"prompt": prompt})).get("count")
            return count if isinstance(count, int) else None
        return None

    async def post_json(self, path: str, body: Object) -> Object:
        with self._detect_close():
            async with self._call(self._root + path, {"model": self.model} | body) as response:
                return parse(await ResponseReader(response, self._settings).read_all())

    @contextmanager
    def _detect_close(self) -> Iterator[None]:
        try:
            yield
        except (TransientError, RuntimeError):  # aiohttp raises RuntimeError after `close`.
            if self._session.closed:
                raise EngineDeadError("The engine was stopped.") from None
            raise

    async def _read(
        self, attempt: Attempt, response: aiohttp.ClientResponse
    ) -> AsyncGenerator[Piece | Answer]:
        reader = ResponseReader(response, self._settings)
        if response.content_type != "text/event-stream":
            answer = validate(attempt, self._raise_if_error(parse(await reader.read_all())))
            if text := first_text(answer.response):
                yield Piece(text, None, is_last=True)
            yield answer
            return
        assembler, done = StreamAssembler(attempt), False
        async with aclosing(reader.events()) as groups:
            async for events in groups:
                done = b"[DONE]" in events
                chunks = events[: events.index(b"[DONE]")] if done else events
                if chunks:
                    documents = (self._raise_if_error(parse_chunk(chunk)) for chunk in chunks)
                    yield join([assembler.add(document) for document in documents])
                if done:
                    break
        yield assembler.answer(saw_done=done)

    def _raise_if_error(self, document: Object) -> Object:
        if errors.is_error(document):
            raise errors.from_event(document, self._api_key)
        return document

    async def _probe(self, url: str) -> bytes:
        try:
            async with asyncio.timeout(PROBE_SECONDS), self._call(url) as response:
                return await ResponseReader(response, self._settings).read_all()
        except TimeoutError:
            raise TransientError(f"The server did not answer within {PROBE_SECONDS} s.") from None

    @asynccontextmanager
    async def _call(
        self, url: str, body: Object | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a 2xx response. Errors omit their cause, which holds the request's headers."""
        try:
            async with await self._send(url, body) as response:
                self._open_responses.add(response)
                try:
                    if response.status >= 300:
                        raise await self._read_error(response)
                    yield response
                finally:
                    self._open_responses.remove(response)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = getattr(error, "os_error", "no answer")
            raise UnavailableError(f"Can't connect to {self._base}: {cause}.") from None
        except TimeoutError:
            seconds = self._settings.stall_seconds
            raise TransientError(f"The server sent nothing for {seconds:g} s.") from None
        except (aiohttp.ClientError, OSError) as error:
            kind = type(error).__name__
            raise TransientError(f"The connection to the server broke ({kind}).") from None
        except (AttributeError, LookupError, TypeError):
            raise TransientError("The server's reply is not in OpenAI's format.") from None

    async def _send(self, url: str, body: Object | None) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise UnavailableError("The engine was stopped.")
        async with asyncio.timeout(self._settings.stall_seconds):
            if body is None:
                return await self._session.get(url, allow_redirects=False)
            data = aiohttp.BytesPayload(strict_json.dumps(body), content_type="application/json")
            return await self._session.post(url, data=data, allow_redirects=False)

    async def _read_error(self, response: aiohttp.ClientResponse) -> EngineError:
        """Classify by status, even if the body is truncated, endless or not JSON."""
        data = b""
        with suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(min(PROBE_SECONDS, self._settings.stall_seconds)):
                while piece := await response.content.read(_MAX_ERROR_BYTES - len(data)):
                    data += piece
        try:
            document = parse(data)
        except TransientError:
            document = {"message": " ".join(data.decode(errors="replace").split())}
        retry_after = response.headers.get("Retry-After")
        return errors.from_reply(response.status, document, self._api_key, retry_after)


def open_session(socket: str | None, api_key: str | None) -> aiohttp.ClientSession:
    """Open a session that uses one connection for each attempt in flight."""
    allow_open_files(_OPEN_FILES)
    # No connection limit: the replica limits concurrency, and probes must not wait in a queue.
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
