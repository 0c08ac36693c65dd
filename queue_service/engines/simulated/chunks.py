"""Format the simulated engine's output as the chunks that vLLM would stream."""

from queue_service.engines import responses
from queue_service.engines.http.replies import first_text
from queue_service.engines.protocol import Attempt, Delta
from queue_service.engines.simulated import vocabulary
from queue_service.engines.simulated.engine import LastDelta
from queue_service.engines.simulated.model import prompt_texts
from queue_service.protocol.bodies import CHAT
from queue_service.protocol.body_fields import Object


class ChunkEncoder:
    """Builds the chunks of one streamed response."""

    def __init__(self, attempt: Attempt, *, with_ids: bool) -> None:
        self._attempt = attempt
        self._with_ids = with_ids
        self._is_chat = attempt.url == CHAT
        kind = {"object": "chat.completion.chunk"} if self._is_chat else {}
        self._fields = responses.common_fields(attempt) | kind
        self._needs_prompt_ids = with_ids
        self._last = Delta("")

    def encode_delta(self, delta: Delta) -> list[Object]:
        if isinstance(delta, LastDelta):
            self._last = delta
            return []
        return [self._chunk(0, delta, None)]

    def encode_answer(self, response: Object) -> list[Object]:
        """Return the last chunks. Choices after the first are sent in one chunk each."""
        chunks = []
        for index, choice in enumerate(response["choices"]):
            delta = Delta(first_text({"choices": [choice]}), None) if index else self._last
            chunks.append(self._chunk(index, delta, choice["finish_reason"]))
            if "stop_reason" in choice:
                chunks[-1]["choices"][0]["stop_reason"] = choice["stop_reason"]
            if calls := choice.get("message", {}).get("tool_calls"):
                numbered = [call | {"index": number} for number, call in enumerate(calls)]
                chunks[-1]["choices"][0]["delta"]["tool_calls"] = numbered
        if (self._attempt.body.get("stream_options") or {}).get("include_usage"):
            usage = without_checkpoint(self._attempt, response)["usage"]
            chunks.append(self._fields | {"choices": [], "usage": usage})
        return chunks

    def _chunk(self, index: int, delta: Delta, finish_reason: str | None) -> Object:
        message = {"role": "assistant", "content": delta.text}
        output: Object = {"delta": message} if self._is_chat else {"text": delta.text}
        choice = {"index": index, **output, "finish_reason": finish_reason}
        chunk = self._fields | {"choices": [choice]}
        if self._with_ids:
            choice["token_ids"] = delta.token_ids
        if self._needs_prompt_ids:
            self._needs_prompt_ids = False
            (chunk if self._is_chat else choice)["prompt_token_ids"] = self._prompt_ids()
        return chunk

    def _prompt_ids(self) -> list[int]:
        saved = self._attempt.checkpoint.token_ids if self._attempt.checkpoint else ()
        return [*vocabulary.encode(prompt_texts(self._attempt.body)[0]), *saved]


def without_checkpoint(attempt: Attempt, response: Object) -> Object:
    """Remove the checkpoint from the output, because the client sent it as part of the prompt."""
    if not (saved := attempt.checkpoint):
        return response
    (choice,), usage, moved = response["choices"], response["usage"], len(saved.token_ids)
    counts = {
        "prompt_tokens": usage["prompt_tokens"] + moved,
        "completion_tokens": usage["completion_tokens"] - moved,
    }
    choices = [choice | {"text": choice["text"][len(saved.text) :]}]
    return response | {"choices": choices, "usage": usage | counts}
