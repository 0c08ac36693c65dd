"""One attempt at one request: generate, and record what came of it."""

import secrets
from contextlib import aclosing

import orjson
import structlog

from queue_service import strict_json
from queue_service.backoff import backoff
from queue_service.consumers.recorder import Recorder
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BadRequestError,
    BusyError,
    Engine,
    EngineDeadError,
    EngineError,
    PassingError,
)
from queue_service.ledger.claims import Claim
from queue_service.ledger.endings import Ending
from queue_service.settings.service import WorkerSettings

_LONGEST_RETRY_SECONDS = 60

log = structlog.get_logger()


async def attempt(engine: Engine, claim: Claim, recorder: Recorder, rules: WorkerSettings) -> None:
    """`BusyError` and `EngineDeadError` pass through: they are the replica's to deal with."""

    def fail(code: str, message: str) -> None:
        recorder.end(Ending(claim, engine.revision, error_code=code, error_message=message))

    try:
        recorder.end(Ending(claim, engine.revision, await _generate(engine, claim)))
    except BadRequestError as error:
        fail(error.code, str(error))
    except (BusyError, EngineDeadError):
        raise
    except Exception as error:
        cause, faults = explain(error), claim.faults + 1
        # An engine's own message may quote the prompt, so it goes to the status and not the log.
        unforeseen = not isinstance(error, PassingError)
        log.warning("an attempt failed", id=claim.request_id, faults=faults, exc_info=unforeseen)
        if faults >= rules.max_faults:
            fail("engine_error", f"The engine failed on this request {faults} times. Last: {cause}")
        else:
            recorder.postpone(claim, backoff(faults, rules.first_retry, _LONGEST_RETRY_SECONDS))


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, EngineError) else f"{type(error).__name__}: {error}"


async def _generate(engine: Engine, claim: Claim) -> bytes:
    attempt_id = f"{claim.request_id}-{secrets.token_hex(4)}"
    run = engine.run(Attempt(attempt_id, claim.tenant, claim.url, orjson.loads(claim.body)))
    async with aclosing(run) as events:
        async for event in events:
            if isinstance(event, Answer):
                return strict_json.dumps(event.response)
    raise PassingError("The engine's stream ended without an answer.")
