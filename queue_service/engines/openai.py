"""The `openai` engine: a client of an OpenAI-compatible server that the user runs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import PurePosixPath
from typing import Any

import structlog

from queue_service.engines.http import runner
from queue_service.engines.http.client import HttpClient
from queue_service.engines.http.errors import (
    ForbiddenError,
    GatewayError,
    NoRouteError,
    NotReadyError,
    UnavailableError,
)
from queue_service.engines.llama_cpp import runner as llama_cpp
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BadRequestError,
    Delta,
    EngineDeadError,
    EngineError,
    Load,
    Restart,
    TransientError,
)
from queue_service.engines.vllm import validation
from queue_service.settings.engines import OpenAISettings
from queue_service.settings.models import ModelSettings

log = structlog.get_logger()


class OpenAIEngine:
    """Runs attempts on a remote server.

    Once the server is known to be down or misconfigured, requests are not charged for it: `run`
    raises `BusyError`, and `load` raises `EngineDeadError` only when no attempt is in flight. So
    users see the cause, no attempt is blamed for the death, and a draining server can finish.
    """

    slots = None

    def __init__(self, model: ModelSettings, settings: OpenAISettings) -> None:
        self.revision = model.revision
        self._model = model
        self._settings = settings
        self._api_key = settings.api_key.get_secret_value() if settings.api_key else None
        self._client: HttpClient | None = None
        self._extensions = runner.ServerExtensions()
        self._outage: str | None = None
        self._has_metrics = True
        self._base_url_works = False
        self._card: dict[str, Any] = {}

    async def start(self) -> None:
        self._client = HttpClient(self._settings.base_url, self._settings, api_key=self._api_key)
        try:
            cards = await self._client.list_models() or {}
        except EngineError as error:
            raise EngineDeadError(str(error)) from None
        name = name_on_server(self._model, cards)
        self._card = _card_of(name, cards)
        self._client.use_model(name, self._card)
        self._client.use_adapters(self._model.adapters, cards)
        if self._card.get("owned_by") == "llamacpp":
            # It closes the connection after a stream without saying so, which fails the next call.
            self._client.stop_reusing_connections()
        self._base_url_works = bool(cards)
        self._extensions = self._extensions_for(is_vllm=self._card.get("owned_by") == "vllm")

    async def run(self, attempt: Attempt) -> AsyncGenerator[Restart | Delta | Answer]:
        client, seemed_up = self._require_client(), self._outage is None
        try:
            async with aclosing(self._run_on(client, attempt)) as events:
                async for event in events:
                    self._base_url_works, self._outage = True, None
                    yield event
        except UnavailableError as error:
            if isinstance(error, ForbiddenError) and await _lists_models(client):
                raise TransientError("The server answered 403 to this request.") from None
            self._outage = str(error)
            raise
        except NoRouteError as error:
            if self._base_url_works:
                raise
            log.warning("no route has answered yet: check base_url", url=self._settings.base_url)
            raise UnavailableError(f"{error} Check `base_url`.") from None
        except (GatewayError, NotReadyError) as error:
            if await _lists_models(client):
                raise
            self._outage = str(error)
            # This attempt may have crashed the server, and could do so on every retry.
            raise (TransientError if seemed_up else UnavailableError)(str(error)) from None

    async def load(self) -> Load:
        client = self._require_client()
        outage = None
        try:
            load = await self._poll(client)
        except UnavailableError as error:
            load, outage = None, str(error)
        except EngineError:
            load = None
        if (cause := outage or self._outage) and not client.in_flight:
            raise EngineDeadError(cause)
        return load or client.estimate_load()

    async def stop(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    def _run_on(
        self, client: HttpClient, attempt: Attempt
    ) -> AsyncGenerator[Restart | Delta | Answer]:
        owner = self._card.get("owned_by")
        if owner == "llamacpp":
            context = llama_cpp.context_of(self._card)
            return llama_cpp.run(client, self._extensions, attempt, context)
        if owner == "vllm":
            validation.check_parameters(attempt.body)
        return runner.run(client, self._extensions, attempt)

    def _extensions_for(self, *, is_vllm: bool) -> runner.ServerExtensions:
        salted = is_vllm if self._settings.cache_salt is None else self._settings.cache_salt
        # The salt isn't random, so that replicas that share a server also share its cache.
        secret = (self._api_key or "").encode() if salted else None
        resumes = is_vllm and self._settings.resume
        return runner.ServerExtensions(secret, runner.RESUMING_URLS if resumes else frozenset())

    async def _poll(self, client: HttpClient) -> Load | None:
        if self._has_metrics:
            try:
                if load := await client.read_load():
                    return load
                self._has_metrics = False
            except TransientError:
                return None
            except (BadRequestError, UnavailableError):
                # A gateway may block /metrics. Listing the models shows if the server is down.
                await client.list_models()
                self._has_metrics = False
        elif not client.in_flight:
            await client.list_models()
        return None

    def _require_client(self) -> HttpClient:
        if self._client is None:
            raise EngineDeadError("The engine is not running.")
        return self._client


def name_on_server(model: ModelSettings, cards: dict[str, dict[str, Any]]) -> str:
    """Return the name to send as `model`, given the cards that the server lists."""
    if model.weights or model.name in cards:
        return model.weights or model.name
    # Adapters are listed too. vLLM gives each its base model as `parent`.
    adapters = {*model.adapters.values(), *(n for n, card in cards.items() if card.get("parent"))}
    names = [name for name in cards if name not in adapters]
    matches = [name for name in names if PurePosixPath(name).name.lower() == model.name.lower()]
    candidates = matches or names
    return candidates[0] if len(candidates) == 1 else model.name


def _card_of(name: str, cards: dict[str, dict[str, Any]]) -> dict[str, Any]:
    only = next(iter(cards.values())) if len(cards) == 1 else {}
    # With one model, llama.cpp answers to any name.
    return only if only.get("owned_by") == "llamacpp" else cards.get(name, {})


async def _lists_models(client: HttpClient) -> bool:
    try:
        await client.list_models()
    except EngineError:
        return False
    return True
