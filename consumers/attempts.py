"""The attempts on one engine: generate, and record what came of each."""

import asyncio
import secrets
import traceback
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

import orjson
import structlog

from queue_service import bodies, logs, strict_json, tracing, usage
from queue_service.backoff import backoff
from queue_service.consumers.attempt_spans import AttemptSpan
from queue_service.consumers.drafts import Draft
from queue_service.consumers.recorder import Recorder
from queue_service.consumers.shares import Shares
from queue_service.consumers.steady import SteadyDraft
from queue_service.consumers.suspects import KILLS_TO_CONVICT, Suspects
from queue_service.consumers.token_counts import TokenCount
from queue_service.consumers.watchdog import Watchdog, explain
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BadRequestError,
    BusyError,
    Delta,
    Engine,
    EngineDeadError,
    PassingError,
)
from queue_service.engines.resuming import is_resumable
from queue_service.ledger.claims import Claim
from queue_service.ledger.endings import Ending
from queue_service.responses import answering, asking
from queue_service.settings.service import WorkerSettings

_LONGEST_RETRY_SECONDS = 60
_DYING_SECONDS = 1
"""How long an engine that is going down may take to fail all its attempts."""

log = structlog.get_logger()


@dataclass(slots=True, kw_only=True)
class Attempts:
    engine: Engine
    lineage: str
    watchdog: Watchdog
    recorder: Recorder
    suspects: Suspects
    shares: Shares
    rules: WorkerSettings
    is_remote: bool
    """Whether the engine is a server that other replicas may use, and that we can't restart."""
    _witnesses: set[int] = field(default_factory=set)
    """The attempts that would fail if the engine went down now."""

    async def run(self, claim: Claim) -> None:
        """`BusyError` and `EngineDeadError` pass through: they are the feeder's to deal with."""
        about = tracing.for_the_log(claim.request_id, claim.trail.parent if claim.trail else None)
        with structlog.contextvars.bound_contextvars(**about):
            await self._run(claim, AttemptSpan(claim, self.engine.revision))

    async def _run(self, claim: Claim, span: AttemptSpan) -> None:
        try:
            draft = self.recorder.begin(claim)
            response, result = await self._answer(claim, draft, span)
            stored, used = strict_json.dumps(result), draft.tokens.of_answer(response)
            tokens = self.shares.close(claim.token, usage.count(response, "total_tokens") or None)
            self.recorder.end(
                Ending(claim, self.engine.revision, stored, tokens=tokens, usage=used)
            )
            span.succeed(response, used)
            if logs.is_verbose():
                log.debug("an attempt succeeded", **used._asdict())
        except BadRequestError as error:
            span.fail(error.code)
            if logs.is_verbose():
                log.debug("the engine refused a request", code=tracing.as_code(error.code))
            self.fail(claim, error.code, str(error))
        except BusyError:
            raise
        except EngineDeadError:
            span.fail("engine_crashed")
            raise
        except asyncio.CancelledError:
            span.interrupt()
            raise
        except Exception as error:
            span.fail("engine_error")
            await self._on_fault(claim, error)

    def fail(self, claim: Claim, code: str, message: str) -> None:
        used = self.recorder.used(claim)
        self.recorder.end(Ending(claim, self.engine.revision, None, code, message, usage=used))

    def strike(self, claim: Claim, code: str, message: str) -> None:
        """Count a failure alone on a server, in the ledger, since a restart there may take long."""
        if claim.strikes + 1 >= KILLS_TO_CONVICT:
            self.fail(claim, code, message)
        else:
            struck = replace(claim, strikes=claim.strikes + 1)
            self.recorder.postpone(struck, self.rules.first_retry)

    async def _answer(
        self, claim: Claim, draft: Draft, span: AttemptSpan
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The engine's response, and the result. They differ where chat stood in for Responses."""
        body = orjson.loads(claim.body)
        if claim.url != bodies.RESPONSES:
            attempt = self._begin(draft, claim.url, body)
            response = await self._generate(claim, attempt, draft, draft.tokens, span)
            return response, response
        attempt = self._begin(draft, bodies.CHAT, asking.to_chat(body))
        output = SteadyDraft(draft, attempt) if body.get("background") else draft
        chat = await self._generate(claim, attempt, output, draft.tokens, span)
        mark = {answering.STARTED_OVER: True} if draft.has_started_over else {}
        return chat, answering.from_chat(claim.request_id, body, chat) | mark

    def _begin(self, draft: Draft, url: str, body: dict[str, Any]) -> Attempt:
        checkpoint = draft.begin(self.lineage, resumable=is_resumable(url, body))
        attempt_id = f"{draft.claim.request_id}-{secrets.token_hex(4)}"
        return Attempt(attempt_id, draft.claim.tenant, url, body, checkpoint)

    async def _generate(
        self,
        claim: Claim,
        attempt: Attempt,
        draft: Draft | SteadyDraft,
        tokens: TokenCount,
        span: AttemptSpan,
    ) -> dict[str, Any]:
        # One that a server has not answered yet may have reached it only after a restart.
        if not self.is_remote:
            self._witnesses.add(claim.token)
        has_begun = False
        try:
            async with aclosing(self.engine.run(attempt)) as events:
                async for event in events:
                    self.watchdog.feed()
                    if isinstance(event, Delta):
                        if not has_begun:
                            span.notice_output()
                            self._witnesses.add(claim.token)
                        has_begun = True
                        tokens.add(event)
                        draft.add(event)
                        self.shares.add(claim.token, len(event.token_ids or ()) or 1)
                    elif isinstance(event, Answer):
                        return event.response
                    else:
                        tokens.begin(0)
                        draft.restart()
        except BusyError as error:
            # Giving up in the middle is a fault, and one that this request may cause each time.
            raise PassingError(str(error)) if has_begun else error from None
        finally:
            self._witnesses.discard(claim.token)
        raise PassingError("The engine's stream ended without an answer.")

    async def _on_fault(self, claim: Claim, error: Exception) -> None:
        faults = claim.faults + 1
        log.warning("an attempt failed", faults=faults, **_for_the_log(error))
        if faults < self.rules.max_faults:
            pause = backoff(faults, self.rules.first_retry, _LONGEST_RETRY_SECONDS)
            self.recorder.postpone(claim, pause)
            return
        message = f"The engine failed on this request {faults} times. Last: {explain(error)}"
        if self.suspects.is_alone(claim) and self.is_remote:
            self.strike(claim, "engine_error", message)
        elif self.suspects.is_alone(claim) or await self._spared_the_others():
            self.fail(claim, "engine_error", message)
        else:
            self.suspects.accuse(claim)

    async def _spared_the_others(self) -> bool:
        """Whether a fault was the request's own. A server that crashes or breaks fails them all."""
        witnesses = set(self._witnesses)
        if witnesses:
            await asyncio.sleep(_DYING_SECONDS)
        return bool(witnesses & self._witnesses) and await self.watchdog.is_healthy(self.engine)


def _for_the_log(error: Exception) -> dict[str, str]:
    """An error's message may quote the prompt, so it goes to the status and not the log."""
    if isinstance(error, PassingError):
        return {}
    [*_, frame] = traceback.extract_tb(error.__traceback__)
    return {"error": type(error).__name__, "at": f"{frame.filename}:{frame.lineno}"}
