"""Run attempts on vLLM's OpenAI server."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace

from queue_service.base.threads import in_daemon_thread
from queue_service.engines import downloads
from queue_service.engines.http import runner
from queue_service.engines.http.client import HttpClient
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BusyError,
    Delta,
    EngineDeadError,
    EngineError,
    Load,
    Restart,
    TransientError,
)
from queue_service.engines.vllm import command, loading, validation
from queue_service.engines.vllm.process import VllmProcess
from queue_service.engines.weights import Weights, WeightsError, WeightsSpec
from queue_service.protocol.bodies import CHAT
from queue_service.protocol.body_fields import Object
from queue_service.settings.engines import VllmSettings
from queue_service.settings.models import ModelSettings

_POLL_SECONDS = 0.1
_DYING_SECONDS = 0.5
_PARSER_ARGS = ("reasoning_parser", "tool_call_parser")


class VllmEngine:
    """Supervises a `vllm serve` child process, and talks to it over a private Unix socket."""

    def __init__(self, model: ModelSettings, settings: VllmSettings) -> None:
        sequences = settings.args.get("max_num_seqs")
        known = isinstance(sequences, int) and "data_parallel_size" not in settings.args
        self.slots: int | None = sequences if known else None
        self.revision = model.revision
        self._model = model
        self._settings = settings
        parsed = {CHAT} if any(map(settings.args.get, _PARSER_ARGS)) else set()
        self._extensions = runner.ServerExtensions(
            secrets.token_bytes(32), runner.RESUMING_URLS - parsed
        )
        self._server: tuple[VllmProcess, HttpClient] | None = None

    async def start(self) -> None:
        seconds = self._settings.start_timeout_seconds
        deadline = asyncio.get_running_loop().time() + seconds
        try:
            async with asyncio.timeout_at(deadline):
                source = await self._prepare()
        except TimeoutError:
            raise EngineDeadError(f"The weights were not downloaded after {seconds:g} s.") from None
        except WeightsError as error:
            raise EngineDeadError(str(error)) from None
        process, client = self._launch(source)
        try:
            async with asyncio.timeout_at(deadline):
                cards = await _models_once_ready(process, client)
        except TimeoutError:
            cause = await process.cause()
            raise EngineDeadError(f"vLLM was not ready after {seconds:g} s: {cause}") from None
        self._use_models(client, cards)
        process.start_redacting()
        await process.record_descendants()

    async def run(self, attempt: Attempt) -> AsyncGenerator[Restart | Delta | Answer]:
        _, client = self._require_running()
        validation.check_parameters(attempt.body)
        if self._model.prompt_format and attempt.url == CHAT:
            # A model's own template adds the BOS token, but a prompt format doesn't.
            attempt = replace(attempt, body=attempt.body | {"add_special_tokens": True})
        try:
            async with aclosing(runner.run(client, self._extensions, attempt)) as events:
                async for event in events:
                    yield event
        except BusyError:
            await self._is_healthy()
            raise
        except TransientError:
            await self._raise_if_dying()
            raise

    async def load(self) -> Load:
        _, client = self._require_running()
        if await self._is_healthy():
            with suppress(EngineError):
                if load := await client.read_load():
                    return load
        return client.estimate_load()

    async def stop(self) -> None:
        server, self._server = self._server, None
        if server:
            process, client = server
            await asyncio.gather(client.close(), process.stop())

    async def _prepare(self) -> loading.WeightsSource:
        """Make the weights available on each of the replica's hosts."""
        provide: Callable[[WeightsSpec], Awaitable[Weights]] = downloads.provide
        ray_environment: dict[str, str] = {}
        if command.spans_hosts(self._model):
            # Imported here, so that a single-host engine doesn't need Ray.
            from queue_service.engines.vllm.hosts import find_hosts

            hosts = await in_daemon_thread(find_hosts)
            provide, ray_environment = hosts.provide, hosts.environment
        spec = loading.spec_for(self._model, self._settings)
        found = await provide(spec) if spec else None
        source = await asyncio.to_thread(loading.source, self._model, self._settings, found)
        self.revision = found.revision(self._model) if found else source.revision
        return replace(source, environment=source.environment | ray_environment)

    def _launch(self, source: loading.WeightsSource) -> tuple[VllmProcess, HttpClient]:
        try:
            process = VllmProcess()
            client = HttpClient("http://vllm/v1", self._settings, socket=process.socket)
            self._server = process, client
            process.start(
                command.command_line(self._model, self._settings, source, process.socket),
                command.environment(self._model, self._settings) | source.environment,
            )
        except (OSError, ValueError) as error:
            raise EngineDeadError(f"Can't start vLLM: {error}") from None
        return process, client

    def _use_models(self, client: HttpClient, cards: dict[str, Object]) -> None:
        client.use_model(self._model.name, cards.get(self._model.name, {}))
        try:
            client.use_adapters({name: name for name in self._model.adapters}, cards)
        except EngineDeadError as error:
            advice = "Leave `enable_lora` and `lora_modules` out of the engine's `args`."
            raise EngineDeadError(f"{error} {advice}") from None

    async def _raise_if_dying(self) -> None:
        """A dying vLLM first causes errors and broken streams, while it may still look healthy."""
        if await self._is_healthy():
            await asyncio.sleep(_DYING_SECONDS)
            if await self._is_healthy():
                return
        raise EngineDeadError("vLLM has stopped answering.")

    async def _is_healthy(self) -> bool:
        """Return False if the server doesn't answer, and raise if it has died.

        The server outlives its engine core for a while, and answers 503 during that time.
        """
        _, client = self._require_running()
        # A dying process may accept one more connection. The second try is then refused.
        for _ in range(2):
            try:
                await client.check_health()
            except TransientError:
                continue
            except EngineError:
                self._require_running()
                raise EngineDeadError("vLLM has died. Its log has the cause.") from None
            return True
        return False

    def _require_running(self) -> tuple[VllmProcess, HttpClient]:
        if self._server is None:
            raise EngineDeadError("The engine is not running.")
        # Don't include its output, which by now may quote a tenant's text.
        if exit_reason := self._server[0].exit_reason():
            raise EngineDeadError(f"vLLM {exit_reason}. Its log has the cause.")
        return self._server


async def _models_once_ready(process: VllmProcess, client: HttpClient) -> dict[str, Object]:
    while not (exit_reason := process.exit_reason()):
        with suppress(EngineError):
            await client.check_health()
            return await client.list_models() or {}
        await asyncio.sleep(_POLL_SECONDS)
    raise EngineDeadError(f"vLLM {exit_reason} before it was ready: {await process.cause()}")
