"""Run attempts on one engine, and pass each outcome to the completer."""

from __future__ import annotations

import asyncio
import secrets
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

import orjson
import structlog

from queue_service.base import strict_json
from queue_service.base.backoff import backoff
from queue_service.consumers.replica.completer import Completer
from queue_service.consumers.replica.isolation import CRASHES_TO_FAIL, PoisonIsolation
from queue_service.consumers.replica.output import AppendOnlyOutput, OutputBuffer, TokenCount
from queue_service.consumers.replica.permits import Permit
from queue_service.consumers.replica.watchdog import Watchdog, explain
from queue_service.engines.parameters import CONTEXT_EXCEEDED
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BadRequestError,
    BusyError,
    Delta,
    Engine,
    EngineDeadError,
    TransientError,
)
from queue_service.engines.resuming import is_resumable
from queue_service.ledger.queue.claims import Claim
from queue_service.ledger.queue.completion import Completion
from queue_service.protocol import bodies, usage
from queue_service.protocol.responses import from_chat, to_chat
from queue_service.protocol.status import SIMULATED
from queue_service.protocol.usage import Usage
from queue_service.scheduling.fair import FairScheduler
from queue_service.settings.service import WorkerSettings
from queue_service.telemetry import logs, tracing
from queue_service.telemetry.tracing import Span

_OPERATIONS = {
    bodies.COMPLETIONS: "text_completion",
    bodies.EMBEDDINGS: "embeddings",
    bodies.RERANK: "rerank",
    bodies.SCORE: "score",
}
_MAX_REASONS = 16

_LONGEST_RETRY_SECONDS = 60
_DYING_SECONDS = 1
"""How long an engine that is going down may take to fail all its attempts."""

log = structlog.get_logger()


@dataclass(slots=True, kw_only=True)
class Executor:
    """Runs claims on one engine, and decides whether an error is retried or final."""

    engine: Engine
    model_fingerprint: str
    adapter_revisions: Mapping[str, str]
    watchdog: Watchdog
    completer: Completer
    isolation: PoisonIsolation
    scheduler: FairScheduler
    rules: WorkerSettings
    is_remote: bool
    """Whether the engine is a server that other replicas may use, and that we can't restart."""
    on_first_output: Callable[[int], None]
    """Called with the claim's token, each time that an attempt enters the engine and starts."""
    _active: set[int] = field(default_factory=set)
    """The attempts that would fail if the engine went down now."""

    async def run(self, claim: Claim, permit: Permit) -> None:
        """Run one attempt. `BusyError` and `EngineDeadError` propagate to the dispatcher."""
        about = tracing.log_fields(claim.request_id, claim.trace.parent if claim.trace else None)
        structlog.contextvars.bind_contextvars(**about)  # They end with the attempt's task.
        await self._run(claim, permit, AttemptSpan(claim, self._revision(claim)))

    async def _run(self, claim: Claim, permit: Permit, span: AttemptSpan) -> None:
        try:
            buffer = self.completer.begin(claim)
            response, result = await permit.run(lambda: self._answer(claim, buffer, span))
            stored, used = strict_json.dumps(result), buffer.tokens.of_answer(response)
            tokens = self.scheduler.close(
                claim.token, usage.count(response, "total_tokens") or None
            )
            self.completer.end(
                Completion(claim, self._revision(claim), stored, tokens=tokens, usage=used)
            )
            span.succeed(response, used)
            if logs.is_verbose():
                log.debug("an attempt succeeded", **used._asdict())
        except BadRequestError as error:
            span.fail(error.code)
            if logs.is_verbose():
                log.debug("the engine refused a request", code=tracing.as_code(error.code))
            if error.code == CONTEXT_EXCEEDED:
                self.scheduler.waive_prompt(claim.token)
            self.fail(claim, error.code, str(error))
        except BusyError:
            self.scheduler.waive_prompt(claim.token)
            raise
        except EngineDeadError:
            span.fail("engine_crashed")
            raise
        except asyncio.CancelledError:
            span.interrupt()
            raise
        except Exception as error:
            span.fail("engine_error")
            await self._on_error(claim, error)

    def fail(self, claim: Claim, code: str, message: str) -> None:
        used = self.completer.used(claim)
        self.completer.end(
            Completion(claim, self._revision(claim), None, code, message, usage=used)
        )

    def strike(self, claim: Claim, code: str, message: str) -> None:
        """Count a failure alone on a server. It is stored, because the restart may take long."""
        if claim.strikes + 1 >= CRASHES_TO_FAIL:
            self.fail(claim, code, message)
        else:
            struck = replace(claim, strikes=claim.strikes + 1)
            self.completer.postpone(struck, self.rules.first_retry)

    async def _answer(
        self, claim: Claim, buffer: OutputBuffer, span: AttemptSpan
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the engine's response and the result. They differ for the Responses API."""
        body = orjson.loads(claim.body)
        if claim.url != bodies.RESPONSES:
            attempt = self._begin(buffer, claim.url, body)
            response = await self._generate(claim, attempt, buffer, buffer.tokens, span)
            return response, response
        attempt = self._begin(buffer, bodies.CHAT, to_chat.to_chat(body))
        output = AppendOnlyOutput(buffer, attempt) if body.get("background") else buffer
        chat = await self._generate(claim, attempt, output, buffer.tokens, span)
        mark = {from_chat.STARTED_OVER: True} if buffer.has_started_over else {}
        return chat, from_chat.from_chat(claim.request_id, body, chat) | mark

    def _begin(self, buffer: OutputBuffer, url: str, body: dict[str, Any]) -> Attempt:
        claim = buffer.claim
        fingerprint = self.model_fingerprint + self.adapter_revisions.get(claim.adapter, "")
        checkpoint = buffer.begin(fingerprint, resumable=is_resumable(url, body))
        attempt_id = f"{claim.request_id}-{secrets.token_hex(4)}"
        return Attempt(attempt_id, claim.tenant, url, body, checkpoint, claim.adapter)

    def _revision(self, claim: Claim) -> str | None:
        if not claim.adapter or (base := self.engine.revision) == SIMULATED:
            return self.engine.revision
        return f"{base or ''}+{self.adapter_revisions[claim.adapter]}"

    async def _generate(
        self,
        claim: Claim,
        attempt: Attempt,
        buffer: OutputBuffer | AppendOnlyOutput,
        tokens: TokenCount,
        span: AttemptSpan,
    ) -> dict[str, Any]:
        # A remote attempt counts only from its first output: it may have arrived after a restart.
        if not self.is_remote:
            self._active.add(claim.token)
        has_begun = False
        try:
            async with aclosing(self.engine.run(attempt)) as events:
                async for event in events:
                    self.watchdog.feed()
                    if isinstance(event, Delta):
                        if not has_begun:
                            span.notice_output()
                            self._active.add(claim.token)
                            self.on_first_output(claim.token)
                        has_begun = True
                        tokens.add(event)
                        buffer.add(event)
                        made = event.new_tokens or len(event.token_ids or ()) or 1
                        self.scheduler.add(claim.token, made, event.prompt_tokens)
                    elif isinstance(event, Answer):
                        return event.response
                    else:
                        tokens.begin(0)
                        buffer.restart()
        except BusyError as error:
            # A refusal in mid-answer counts as an error, because this request may cause it each
            # time.
            raise TransientError(str(error)) if has_begun else error from None
        finally:
            self._active.discard(claim.token)
        raise TransientError("The engine's stream ended without an answer.")

    async def _on_error(self, claim: Claim, error: Exception) -> None:
        faults = claim.faults + 1
        log.warning("an attempt failed", faults=faults, **_for_the_log(error))
        if faults < self.rules.max_faults:
            pause = backoff(faults, self.rules.first_retry, _LONGEST_RETRY_SECONDS)
            self.completer.postpone(claim, pause)
            return
        message = f"The engine failed on this request {faults} times. Last: {explain(error)}"
        if self.isolation.is_alone(claim) and self.is_remote:
            self.strike(claim, "engine_error", message)
        elif self.isolation.is_alone(claim) or await self._others_survived():
            self.fail(claim, "engine_error", message)
        else:
            self.isolation.add_suspect(claim)

    async def _others_survived(self) -> bool:
        """Return whether other attempts survived an error. A server crash would fail them all."""
        active = set(self._active)
        if active:
            await asyncio.sleep(_DYING_SECONDS)
        return bool(active & self._active) and await self.watchdog.is_healthy(self.engine)


def _for_the_log(error: Exception) -> dict[str, str]:
    """Return log fields for an error. Its message may quote the prompt, so it is left out."""
    if isinstance(error, TransientError):
        return {}
    [*_, frame] = traceback.extract_tb(error.__traceback__)
    return {"error": type(error).__name__, "at": f"{frame.filename}:{frame.lineno}"}


class AttemptSpan:
    """Traces one attempt. If the engine is busy there was no attempt, and the span never ends."""

    def __init__(self, claim: Claim, revision: str | None) -> None:
        self._began = time.time_ns()
        self._first_output: int | None = None
        self._wait: Span | None = None
        self._span = Span(None)
        if (trace := claim.trace) is None or not tracing.is_on():
            return
        about = tracing.base_attributes(claim.request_id, claim.tenant, trace.model)
        if trace.attempt == 1:
            self._wait = Span.begin("wait", trace.parent, about, at=trace.accepted_at)
            self._began = max(self._began, round(trace.accepted_at.timestamp() * 1e6) * 1000)
        operation = _OPERATIONS.get(claim.url, "chat")
        attributes = about | {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "queue-service",
            "gen_ai.request.model": trace.model,
            "queue_service.revision": revision,
            "queue_service.attempt": trace.attempt,
            "queue_service.has_checkpoint": claim.checkpoint is not None,
        }
        self._span = Span.begin(f"{operation} {trace.model}", trace.parent, attributes)
        trace.attempt += 1

    def notice_output(self) -> None:
        """Note the first output, and export the wait span now so that a crash can't lose it."""
        self._first_output = self._first_output or time.time_ns()
        self._end_wait()

    def succeed(self, response: dict[str, Any], used: Usage) -> None:
        if self._span.traceparent:
            self._end(_outcome(response, used))

    def fail(self, code: str) -> None:
        self._end({}, code)

    def interrupt(self) -> None:
        """End the span of an attempt that was cancelled or expired, or whose engine is stopping."""
        self._end({"queue_service.is_interrupted": True})

    def _end(self, attributes: dict[str, Any], error: str | None = None) -> None:
        self._end_wait()
        delay = self._first_output and max(self._first_output - self._began, 0) / 1e9
        self._span.end(attributes | {"gen_ai.response.time_to_first_chunk": delay}, error=error)

    def _end_wait(self) -> None:
        if self._wait:
            self._wait.end(at=self._began)
            self._wait = None


def _outcome(response: dict[str, Any], used: Usage) -> dict[str, Any]:
    choices = response.get("choices")
    reasons = [
        tracing.as_code(choice.get("finish_reason"))
        for choice in (choices[:_MAX_REASONS] if isinstance(choices, list) else ())
        if isinstance(choice, dict)
    ]
    return {
        "gen_ai.response.finish_reasons": reasons or None,
        "gen_ai.usage.input_tokens": used.input_tokens,
        "gen_ai.usage.cache_read.input_tokens": used.cached_tokens,
        "gen_ai.usage.output_tokens": used.output_tokens,
        "gen_ai.usage.reasoning.output_tokens": used.reasoning_tokens or None,
    }
