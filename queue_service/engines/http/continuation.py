"""Resume from a checkpoint on vLLM, by sending the prompt and earlier output as token ids.

Three behaviours of vLLM 0.35 complicate this:

- It looks for stop strings only in new output. So this module looks for them, and sends none.
- Its stream lags the tokens by the longest stop string minus one character. So the withheld text is
  recovered with /detokenize.
- It wrongly decodes a prompt that ends in a partial character. So that character is completed
  first, one token at a time.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from queue_service.engines import parameters, responses
from queue_service.engines.http.assembly import Piece, join
from queue_service.engines.http.client import HttpClient
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BadRequestError,
    Checkpoint,
    Delta,
    TransientError,
)
from queue_service.engines.responses import Choice
from queue_service.protocol.bodies import CHAT, COMPLETIONS
from queue_service.protocol.body_fields import Object

_REPLACEMENT = "\ufffd"
# A token's text can depend on the tokens before it, for example for a leading space.
_LEAD_TOKENS = 8
_MAX_CHARACTER_TOKENS = 8
_SAMPLING = (
    *("model", "user", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("repetition_penalty", "ignore_eos", "stop_token_ids", "skip_special_tokens"),
)


class ResumeError(TransientError):
    """Resuming might change the answer, or this server doesn't support it."""


class Continuation:
    """One attempt that resumes from a checkpoint."""

    def __init__(
        self, client: HttpClient, attempt: Attempt, checkpoint: Checkpoint, extras: Object
    ) -> None:
        self._client = client
        self._attempt = attempt
        self._checkpoint = checkpoint
        self._extras = extras
        self._stops = parameters.stop_strings(attempt.body)
        self._lag = parameters.held_characters(attempt.body)
        self._prompt: list[int] = []
        self._lead_text = ""
        self._output = list(checkpoint.token_ids)
        self._sent_tokens = len(self._output)
        self._sent_texts = [checkpoint.text]
        self._held = ""

    async def run(self) -> AsyncGenerator[Delta | Answer]:
        first_response = await self._fetch_prompt()
        limit = self._limit()
        await self._recover_text(limit)
        finish = self._cut_at_stop(self._held)
        if not finish and len(self._output) < limit:
            async with aclosing(self._generate(limit - len(self._output))) as events:
                has_ended = False
                async for event in events:
                    if isinstance(event, Answer):
                        finish = event.response["choices"][0]
                    elif finish := await self._add_piece(event):
                        break
                    elif not (has_ended := has_ended or event.is_last):
                        yield self._release()
        yield Delta(self._held, None)
        yield self._answer(first_response, finish or {"finish_reason": "length"})

    async def _fetch_prompt(self) -> Object:
        """Generate one token to learn the prompt's token ids. This also fills the prefix cache."""
        body = self._attempt.body | {"max_tokens": 1, "max_completion_tokens": None}
        # With this, vLLM omits the token ids if the route has a reasoning or tool parser.
        hidden = {"include_reasoning": False} if self._attempt.url == CHAT else {}
        events = self._client.run(replace(self._attempt, body=body), self._extras | hidden)
        piece, response = await _read_all(events)
        if not (piece.token_ids and piece.prompt_ids):
            raise ResumeError("The server returned no token ids.")
        self._prompt = piece.prompt_ids
        return response

    def _limit(self) -> int:
        body, context = self._attempt.body, self._client.context
        limit = parameters.max_tokens(body)
        if context:
            # vLLM ends an answer at the end of the context, even if more was requested.
            limit = min(limit or context, context - len(self._prompt))
        if limit is None or limit < len(self._output):
            raise ResumeError("The token limit is unknown, or the checkpoint exceeds it.")
        return limit

    async def _recover_text(self, limit: int) -> None:
        self._lead_text = await self._decode([])
        saved, text = self._checkpoint.text, await self._decode(self._output)
        clean = await self._last_complete_text(text)
        # /detokenize includes special tokens, which a stream skips. They show up as a wrong lag,
        # unless the answer is still shorter than the lag.
        has_lag = len(clean) - len(saved) == self._lag and (saved or not self._lag)
        if not (has_lag and clean.startswith(saved)):
            raise ResumeError("The checkpoint's text doesn't match its tokens.")
        if text != clean:
            text = await self._finish_character(limit)
            if not text.startswith(clean) or _REPLACEMENT in text[len(clean) :]:
                raise ResumeError("The checkpoint ends in an incomplete character.")
        self._held = text[len(saved) :]

    async def _last_complete_text(self, text: str) -> str:
        """Return the text up to the last token that completed a character."""
        for dropped in range(1, _MAX_CHARACTER_TOKENS):
            if not text.endswith(_REPLACEMENT):
                return text
            text = await self._decode(self._output[:-dropped])
        raise ResumeError("The checkpoint ends in an incomplete character.")

    async def _finish_character(self, limit: int) -> str:
        for _ in range(min(_MAX_CHARACTER_TOKENS, limit - len(self._output))):
            piece, _response = await _read_all(self._generate(1))
            self._output += piece.token_ids or ()
            if not (text := await self._decode(self._output)).endswith(_REPLACEMENT):
                return text
        raise ResumeError("The checkpoint ends in an incomplete character.")

    def _generate(self, tokens: int) -> AsyncGenerator[Piece | Answer]:
        body = {name: self._attempt.body.get(name) for name in _SAMPLING}
        body |= {"prompt": self._prompt + self._output, "max_tokens": tokens}
        return self._client.run(replace(self._attempt, url=COMPLETIONS, body=body), self._extras)

    async def _add_piece(self, piece: Piece) -> Object | None:
        """Add new output. Return the finish reason's fields if it completes a stop string."""
        if piece.token_ids is None:
            raise ResumeError("The server returned no token ids.")
        before = len(self._output)
        self._output += piece.token_ids
        if finish := self._cut_at_stop(self._held + piece.text):
            await self._drop_tokens_after(finish["stop_reason"], before + 1)
        return finish

    def _cut_at_stop(self, text: str) -> Object | None:
        found = parameters.find_stop(text, self._stops)
        self._held = text[: found[0]] if found else text
        return {"finish_reason": "stop", "stop_reason": found[1]} if found else None

    async def _drop_tokens_after(self, stop: str, low: int) -> None:
        """Drop a chunk's tokens that follow the stop string, so that usage doesn't count them."""
        start, high = sum(map(len, self._sent_texts)) + len(self._held), len(self._output)
        while low < high:
            middle = (low + high) // 2
            if stop in (await self._decode(self._output[:middle]))[start:]:
                high = middle
            else:
                low = middle + 1
        del self._output[high:]

    def _release(self) -> Delta:
        """Return the new text, with the same lag as vLLM's, which the next continuation checks."""
        cut = max(0, len(self._held) - self._lag)
        token_ids = tuple(self._output[self._sent_tokens :])
        delta = Delta(self._held[:cut], token_ids, prompt_tokens=len(self._prompt))
        self._sent_texts.append(delta.text)
        self._held, self._sent_tokens = self._held[cut:], len(self._output)
        return delta

    async def _decode(self, output: list[int]) -> str:
        try:
            text = await self._client.detokenize(self._prompt[-_LEAD_TOKENS:] + output)
        except (BadRequestError, TransientError) as error:
            raise ResumeError(f"/detokenize failed. {error}") from None
        if not text.startswith(self._lead_text):
            raise ResumeError("The prompt ends in an incomplete character.")
        return text[len(self._lead_text) :]

    def _answer(self, first_response: Object, finish: Object) -> Answer:
        text, generated = "".join(self._sent_texts) + self._held, len(self._output)
        choice = Choice(text, finish["finish_reason"], generated)
        response = responses.generation(self._attempt, [choice], len(self._prompt)).response
        if (reason := finish.get("stop_reason")) is not None:
            response["choices"][0]["stop_reason"] = reason
        usage = first_response.get("usage") or response["usage"]
        counts = {"completion_tokens": generated, "total_tokens": len(self._prompt) + generated}
        return Answer(first_response | {"choices": response["choices"], "usage": usage | counts})


async def _read_all(events: AsyncGenerator[Piece | Answer]) -> tuple[Piece, Object]:
    *pieces, answer = [event async for event in events]
    assert isinstance(answer, Answer)
    return join([piece for piece in pieces if isinstance(piece, Piece)]), answer.response
