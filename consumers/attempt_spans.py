"""The spans of a request's wait and of its attempts, by OpenTelemetry's GenAI conventions."""

import time
from typing import Any

from queue_service import bodies, tracing
from queue_service.ledger.claims import Claim
from queue_service.tracing import Span
from queue_service.usage import Usage

_OPERATIONS = {bodies.COMPLETIONS: "text_completion", bodies.EMBEDDINGS: "embeddings"}
_MOST_REASONS = 16


class AttemptSpan:
    """An attempt that the engine turns away is not one, so its span is simply never ended."""

    def __init__(self, claim: Claim, revision: str | None) -> None:
        self._began = time.time_ns()
        self._first_output: int | None = None
        self._wait: Span | None = None
        self._span = Span(None)
        if (trail := claim.trail) is None or not tracing.is_on():
            return
        about = tracing.about(claim.request_id, claim.tenant, trail.model)
        if trail.attempt == 1:
            self._wait = Span.begin("wait", trail.parent, about, at=trail.accepted_at)
            self._began = max(self._began, round(trail.accepted_at.timestamp() * 1e6) * 1000)
        operation = _OPERATIONS.get(claim.url, "chat")
        attributes = about | {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "queue-service",
            "gen_ai.request.model": trail.model,
            "queue_service.revision": revision,
            "queue_service.attempt": trail.attempt,
            "queue_service.has_checkpoint": claim.checkpoint is not None,
        }
        self._span = Span.begin(f"{operation} {trail.model}", trail.parent, attributes)
        trail.attempt += 1

    def notice_output(self) -> None:
        """The wait is sent now, so that a crash in mid-answer does not take it along."""
        self._first_output = time.time_ns()
        self._end_wait()

    def succeed(self, response: dict[str, Any], used: Usage) -> None:
        if self._span.traceparent:
            self._end(_outcome(response, used))

    def fail(self, code: str) -> None:
        self._end({}, code)

    def interrupt(self) -> None:
        """The request was cancelled or has expired, or its replica or its engine is stopping."""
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
        for choice in (choices[:_MOST_REASONS] if isinstance(choices, list) else ())
        if isinstance(choice, dict)
    ]
    return {
        "gen_ai.response.finish_reasons": reasons or None,
        "gen_ai.usage.input_tokens": used.input_tokens,
        "gen_ai.usage.cache_read.input_tokens": used.cached_tokens,
        "gen_ai.usage.output_tokens": used.output_tokens,
        "gen_ai.usage.reasoning.output_tokens": used.reasoning_tokens or None,
    }
