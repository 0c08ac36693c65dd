"""Resuming over HTTP, on a server that turns real tokens into text in the way that vLLM does."""

import asyncio
import json
from contextlib import aclosing
from dataclasses import replace

import pytest
from aiohttp import web
from tokenizers import Tokenizer, decoders, models, normalizers

from queue_service.engines.protocol import BusyError, Checkpoint, Delta, Restart
from queue_service.protocol.bodies import CHAT, COMPLETIONS
from tests.support.attempts import (
    CHAT_WEIGHTS,
    chat,
    checkpoints,
    completion,
    downloaded,
    events_of,
    outcome,
    resumed,
)
from tests.support.scripted_server import engine_on

ANSWER = " A naïve 猫 sat 😀😀 on the mat."
END = "<|im_end|>"
CONTEXT = 100


class FakeVllm:
    """Answers every request with the same tokens, and can resume from any prefix of them."""

    def __init__(self, server, tokenizer):
        self.tokenizer, self.group, self.has_parser = tokenizer, 1, False
        self.prompt = tokenizer.encode("Say something").ids
        self.tokens = tokenizer.encode(f"Say something{ANSWER}{END}").ids
        server.lists("theirs", owned_by="vllm", max_model_len=CONTEXT)
        server.replies({"count": len(self.prompt)}, path="/tokenize")
        server.routes |= {CHAT: self.generate, COMPLETIONS: self.generate}
        server.routes["/detokenize"] = self.detokenize

    async def detokenize(self, request):
        tokens = (await request.json())["tokens"]
        return web.json_response({"prompt": self.tokenizer.decode(tokens, False)})

    async def generate(self, request):
        body = await request.json()
        prompt = body["prompt"] if isinstance(body.get("prompt"), list) else self.prompt
        assert prompt == self.tokens[: len(prompt)]
        hides_ids = self.has_parser and body.get("include_reasoning") is False
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        chunks, made = [], 0
        for text, ids, ending in self.stream_output(prompt, body):
            output = {"delta": {"content": text}} if request.path == CHAT else {"text": text}
            choice = {"index": 0, **output, **ending, "token_ids": None if hides_ids else ids}
            chunks.append({"choices": [choice]})
            made += len(ids)
        opening = chunks[0] if request.path == CHAT else chunks[0]["choices"][0]
        opening["prompt_token_ids"] = prompt
        usage = {"prompt_tokens": len(prompt), "completion_tokens": made}
        chunks.append({"choices": [], "usage": usage | {"total_tokens": len(prompt) + made}})
        for chunk in chunks:
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            await self.pause()
        await response.write(b"data: [DONE]\n\n")
        return response

    async def pause(self):
        """Let the client read most chunks by themselves."""
        for _ in range(4):
            await asyncio.sleep(0)

    def cuts(self, attempt):
        chunks = self.stream_output(self.prompt, attempt.body)
        return checkpoints([Delta(text, tuple(ids)) for text, ids, _ in chunks])

    def stream_output(self, prompt, body):
        stream = decoders.DecodeStream(ids=prompt, skip_special_tokens=True)
        stops, text, sent, ids = body.get("stop", []), "", 0, []
        lag = max(map(len, stops), default=1) - 1
        limit = body.get("max_completion_tokens") or body.get("max_tokens") or CONTEXT
        for made, token in enumerate(self.tokens[len(prompt) :], 1):
            ids.append(token)
            text += stream.step(self.tokenizer, token) or ""
            if stop := next((stop for stop in stops if stop in text), None):
                ending = {"finish_reason": "stop", "stop_reason": stop}
                yield text[sent : text.index(stop)], ids, ending
                return
            if (is_end := len(prompt) + made == len(self.tokens)) or made == limit:
                yield text[sent:], ids, {"finish_reason": "stop" if is_end else "length"}
                return
            if len(ids) == self.group:
                upto = max(sent, len(text) - lag)
                yield text[sent:upto], ids, {}
                sent, ids = upto, []


@pytest.fixture(scope="module")
def byte_level():
    folder = downloaded(CHAT_WEIGHTS)
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def sentencepiece():
    """Like Llama 2's: it drops a text's first space, and spells rare characters in bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁.ASaeghimnostvy", "▁s", "at", "▁sat"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    merges = [("▁", "s"), ("a", "t"), ("▁s", "at")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens([END])
    return tokenizer


def half_done(fake, attempt):
    cuts = fake.cuts(attempt)
    return replace(attempt, checkpoint=cuts[len(cuts) // 2])


@pytest.mark.parametrize("tokenizer", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("group", [1, 3])
@pytest.mark.parametrize(
    "attempt",
    [
        chat(),
        chat(stop=["no", "😀 on"]),
        chat(stop=["猫"]),
        chat(stop=["mat!"], max_completion_tokens=8),
        completion(stop=["at."]),
    ],
    ids=["to the end", "stop across tokens", "stop in a split character", "limit", "completion"],
)
async def test_every_checkpoint_gives_the_uninterrupted_answer(
    server, request, tokenizer, group, attempt
):
    fake = FakeVllm(server, request.getfixturevalue(tokenizer))
    async with engine_on(server) as engine:
        events = await events_of(engine, attempt)
        cuts = [cut for cut in fake.cuts(attempt) if cut.text]
        fake.group = group
        for cut in cuts:
            response, later = await resumed(engine, attempt, cut)
            assert outcome(response) == outcome(events[-1].response)
            assert response["choices"] == events[-1].response["choices"]
            for again in later[:1]:
                assert outcome((await resumed(engine, attempt, again))[0]) == outcome(response)
    assert len(cuts) >= 3


@pytest.mark.parametrize("limit", [None, CONTEXT])
async def test_the_rest_is_asked_for_with_the_same_salt_and_sampling(server, byte_level, limit):
    fake = FakeVllm(server, byte_level)
    async with engine_on(server) as engine:
        attempt = chat(top_k=5, logit_bias={"7": 1}, stop=["no"], max_tokens=limit)
        await events_of(engine, attempt)
        await events_of(engine, half_done(fake, attempt))
    first, last = server.bodies[0], server.bodies[-1]
    same = ("cache_salt", "temperature", "top_p", "top_k", "logit_bias", "presence_penalty")
    assert [last[name] for name in same] == [first[name] for name in same]
    assert last["prompt"][: len(fake.prompt)] == fake.prompt
    assert last["max_tokens"] == CONTEXT - len(last["prompt"])
    assert not last.keys() & {"messages", "stop"}


@pytest.mark.parametrize(
    ("path", "status"),
    [("/detokenize", 404), ("/detokenize", 403), ("/detokenize", 500), (COMPLETIONS, 400)],
)
async def test_a_server_that_refuses_to_resume_starts_over(server, byte_level, path, status):
    attempt = half_done(FakeVllm(server, byte_level), chat())
    async with engine_on(server) as engine:
        server.replies("No", status, path=path)
        first, *deltas, _ = await events_of(engine, attempt)
    assert first == Restart()
    assert "".join(delta.text for delta in deltas) == ANSWER


async def test_a_chat_behind_a_parser_starts_over(server, byte_level):
    fake = FakeVllm(server, byte_level)
    fake.has_parser = True
    async with engine_on(server) as engine:
        assert (await events_of(engine, half_done(fake, chat())))[0] == Restart()


async def test_an_end_token_among_the_held_text_is_never_spelt_out(server, byte_level):
    fake = FakeVllm(server, byte_level)
    everything = Checkpoint(ANSWER[:-3], tuple(fake.tokens[len(fake.prompt) :]))
    async with engine_on(server) as engine:
        first, *_, last = await events_of(
            engine, replace(chat(stop=["four"]), checkpoint=everything)
        )
    assert (first, outcome(last.response)[0]) == (Restart(), ANSWER)


@pytest.mark.parametrize("status", [401, 429])
async def test_an_outage_costs_no_checkpoint(server, byte_level, status):
    attempt = half_done(FakeVllm(server, byte_level), chat())
    async with engine_on(server) as engine:
        server.replies("Not now", status)
        with pytest.raises(BusyError):
            await anext(engine.run(attempt))


@pytest.mark.parametrize(
    ("owner", "options"), [("sglang", {}), ("vllm", {"resume": False, "cache_salt": False})]
)
async def test_another_server_gets_none_of_vllms_fields(server, byte_level, owner, options):
    FakeVllm(server, byte_level)
    server.lists("theirs", owned_by=owner)
    async with engine_on(server, **options) as engine:
        attempt = replace(chat(), checkpoint=Checkpoint(" A", (330,)))
        first, *deltas, _ = await events_of(engine, attempt)
    (body,) = server.bodies
    assert body.keys() == {"model", "messages", "temperature", "top_p", "stream", "stream_options"}
    assert first == Restart()
    assert {delta.token_ids for delta in deltas} == {None}


async def test_reasoning_shows_progress_and_enters_no_checkpoint(server):
    chunk = {"choices": [{"delta": {"reasoning": "Hm"}, "token_ids": [1]}]}
    server.lists("theirs", owned_by="vllm")
    server.streams([f"data: {json.dumps(chunk)}\n\n".encode()], then="ping")
    async with engine_on(server) as engine, aclosing(engine.run(chat())) as events:
        assert await anext(events) == Delta("", None)


async def test_an_echo_is_not_asked_for_token_ids(server, byte_level):
    FakeVllm(server, byte_level)
    async with engine_on(server) as engine:
        await events_of(engine, completion(echo=True))
    assert "return_token_ids" not in server.bodies[-1]
