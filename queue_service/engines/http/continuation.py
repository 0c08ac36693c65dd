"""Go on from a checkpoint on vLLM, as a completion whose prompt is prompt plus token ids.

Three things about vLLM 0.35 shape this. It looks for stop strings only in new output, so they are
looked for here, and it gets none. Its stream lags the tokens by the longest stop string less one
character, so /detokenize must give back what was held. And it decodes a prompt that ends in half
a character wrongly, so that character is first finished, a token at a time.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from queue_service.engines import parameters, responses
from queue_service.engines.http.assembly import Piece, join
from queue_service.engines.http.client import HttpClient
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BadRequestError,
    Checkpoint,
    Delta,
    PassingError,
)
from queue_service.engines.responses import Choice
from queue_service.protocol.bodies import CHAT, COMPLETIONS

Object = dict[str, Any]

_BROKEN = "\ufffd"
# A token's text depends on those before it, as a leading space does.
_LEAD_TOKENS = 8
_MAX_BROKEN_TOKENS = 8
_SAMPLING = (
    *("model", "user", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("repetition_penalty", "ignore_eos", "stop_token_ids", "skip_special_tokens"),
)


class NoWayOnError(PassingError):
    """Going on might change the answer, or this server can't do it."""


class Continuation:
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
        self._given_tokens = len(self._output)
        self._given_texts = [checkpoint.text]
        self._held = ""

    async def run(self) -> AsyncGenerator[Delta | Answer]:
        opening = await self._open()
        limit = self._limit()
        await self._recover_text(limit)
        ending = self._cut_at_stop(self._held)
        if not ending and len(self._output) < limit:
            async with aclosing(self._generate(limit - len(self._output))) as events:
                has_ended = False
                async for event in events:
                    if isinstance(event, Answer):
                        ending = event.response["choices"][0]
                    elif ending := await self._take(event):
                        break
                    elif not (has_ended := has_ended or event.is_last):
                        yield self._release()
        yield Delta(self._held, None)
        yield self._answer(opening, ending or {"finish_reason": "length"})

    async def _open(self) -> Object:
        """One token of the request itself shows the exact prompt, and fills the prefix cache."""
        body = self._attempt.body | {"max_tokens": 1, "max_completion_tokens": None}
        # With this, vLLM withholds the token ids if any parser stands behind the route.
        hidden = {"include_reasoning": False} if self._attempt.url == CHAT else {}
        events = self._client.run(replace(self._attempt, body=body), self._extras | hidden)
        piece, response = await _read_whole(events)
        if not (piece.token_ids and piece.prompt_ids):
            raise NoWayOnError("The server gave no token ids.")
        self._prompt = piece.prompt_ids
        return response

    def _limit(self) -> int:
        body, context = self._attempt.body, self._client.context
        limit = parameters.max_tokens(body)
        if context:
            # vLLM cuts an answer at the end of the context, also where more was asked for.
            limit = min(limit or context, context - len(self._prompt))
        if limit is None or limit < len(self._output):
            raise NoWayOnError("The answer's limit is unknown, or behind the checkpoint.")
        return limit

    async def _recover_text(self, limit: int) -> None:
        self._lead_text = await self._decode([])
        given, text = self._checkpoint.text, await self._decode(self._output)
        clean = await self._last_whole_text(text)
        # /detokenize spells out special tokens, which a stream skips. They show as a wrong lag,
        # except in an answer that is still shorter than the lag.
        has_lag = len(clean) - len(given) == self._lag and (given or not self._lag)
        if not (has_lag and clean.startswith(given)):
            raise NoWayOnError("The checkpoint's text is not that of its tokens.")
        if text != clean:
            text = await self._finish_character(limit)
            if not text.startswith(clean) or _BROKEN in text[len(clean) :]:
                raise NoWayOnError("The checkpoint ends in a broken character.")
        self._held = text[len(given) :]

    async def _last_whole_text(self, text: str) -> str:
        """The text at the last token that ended a character."""
        for dropped in range(1, _MAX_BROKEN_TOKENS):
            if not text.endswith(_BROKEN):
                return text
            text = await self._decode(self._output[:-dropped])
        raise NoWayOnError("The checkpoint ends in a broken character.")

    async def _finish_character(self, limit: int) -> str:
        for _ in range(min(_MAX_BROKEN_TOKENS, limit - len(self._output))):
            piece, _response = await _read_whole(self._generate(1))
            self._output += piece.token_ids or ()
            if not (text := await self._decode(self._output)).endswith(_BROKEN):
                return text
        raise NoWayOnError("The checkpoint ends in a broken character.")

    def _generate(self, tokens: int) -> AsyncGenerator[Piece | Answer]:
        body = {name: self._attempt.body.get(name) for name in _SAMPLING}
        body |= {"prompt": self._prompt + self._output, "max_tokens": tokens}
        return self._client.run(replace(self._attempt, url=COMPLETIONS, body=body), self._extras)

    async def _take(self, piece: Piece) -> Object | None:
        """Add new output, and give the ending if it completes a stop string."""
        if piece.token_ids is None:
            raise NoWayOnError("The server gave no token ids.")
        before = len(self._output)
        self._output += piece.token_ids
        if ending := self._cut_at_stop(self._held + piece.text):
            await self._drop_tokens_after(ending["stop_reason"], before + 1)
        return ending

    def _cut_at_stop(self, text: str) -> Object | None:
        found = parameters.find_stop(text, self._stops)
        self._held = text[: found[0]] if found else text
        return {"finish_reason": "stop", "stop_reason": found[1]} if found else None

    async def _drop_tokens_after(self, stop: str, fewest: int) -> None:
        """A chunk may hold many tokens, and usage counts none beyond the stop string."""
        start, most = sum(map(len, self._given_texts)) + len(self._held), len(self._output)
        while fewest < most:
            middle = (fewest + most) // 2
            if stop in (await self._decode(self._output[:middle]))[start:]:
                most = middle
            else:
                fewest = middle + 1
        del self._output[most:]

    def _release(self) -> Delta:
        """With vLLM's own lag, which the next continuation will check."""
        cut = max(0, len(self._held) - self._lag)
        token_ids = tuple(self._output[self._given_tokens :])
        delta = Delta(self._held[:cut], token_ids, prompt_tokens=len(self._prompt))
        self._given_texts.append(delta.text)
        self._held, self._given_tokens = self._held[cut:], len(self._output)
        return delta

    async def _decode(self, output: list[int]) -> str:
        try:
            text = await self._client.detokenize(self._prompt[-_LEAD_TOKENS:] + output)
        except (BadRequestError, PassingError) as error:
            raise NoWayOnError(f"/detokenize failed. {error}") from None
        if not text.startswith(self._lead_text):
            raise NoWayOnError("The prompt ends in a broken character.")
        return text[len(self._lead_text) :]

    def _answer(self, opening: Object, ending: Object) -> Answer:
        text, made = "".join(self._given_texts) + self._held, len(self._output)
        choice = Choice(text, ending["finish_reason"], made)
        whole = responses.generation(self._attempt, [choice], len(self._prompt)).response
        if (reason := ending.get("stop_reason")) is not None:
            whole["choices"][0]["stop_reason"] = reason
        usage = opening.get("usage") or whole["usage"]
        counts = {"completion_tokens": made, "total_tokens": len(self._prompt) + made}
        return Answer(opening | {"choices": whole["choices"], "usage": usage | counts})


async def _read_whole(events: AsyncGenerator[Piece | Answer]) -> tuple[Piece, Object]:
    *pieces, answer = [event async for event in events]
    assert isinstance(answer, Answer)
    return join([piece for piece in pieces if isinstance(piece, Piece)]), answer.response
