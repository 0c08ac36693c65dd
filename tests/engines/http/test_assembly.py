"""However a server splits a reply into chunks, the engine returns the same complete response."""

import base64
import copy
import itertools
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_service.engines.http.assembly import AssemblyError, StreamAssembler
from queue_service.engines.http.reading import parse_chunk
from queue_service.engines.http.replies import validate
from queue_service.engines.protocol import BadRequestError, Delta, Restart, TransientError
from tests.support.attempts import answer, chat, completion, embedding, events_of, text
from tests.support.scripted_server import END, HELLO, USAGE, chunk, engine_on, event

NAMES = ["stock", "price", "aa"]
TOOLS = [{"type": "function", "function": {"name": name}} for name in NAMES]
TEXT = st.text('ab "\\\né😀', min_size=1, max_size=8)
CALLS = st.lists(st.tuples(st.sampled_from(NAMES), TEXT), min_size=1, max_size=3).map(
    lambda calls: [
        {
            "id": f"c{position}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps({"sku": sku}, ensure_ascii=False)},
        }
        for position, (name, sku) in enumerate(calls)
    ]
)
DETAILS = st.lists(TEXT, min_size=1, max_size=3).map(
    lambda texts: [
        {"type": "reasoning.text", "index": position, "text": words, "signature": f"s{position}"}
        for position, words in enumerate(texts)
    ]
)
AUDIO = st.fixed_dictionaries(
    {
        "id": st.just("audio_1"),
        "transcript": TEXT,
        "data": st.binary(min_size=1, max_size=12).map(lambda raw: base64.b64encode(raw).decode()),
    }
)
MESSAGES = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": TEXT},
    optional={
        "reasoning": TEXT,
        "refusal": TEXT,
        "tool_calls": CALLS,
        "reasoning_details": DETAILS,
        "audio": AUDIO,
        "annotations": st.lists(st.fixed_dictionaries({"url": TEXT}), min_size=1, max_size=2),
        "vendor_notes": TEXT,
    },
)


class RandomChunker:
    """Splits replies at random, always in a way that some real server does."""

    def __init__(self, random):
        self.random = random

    def chunks(self, reply):
        streams = [list(self.choice(choice)) for choice in reply["choices"]]
        for part in self.mixed(streams):
            yield {"id": reply["id"], "created": reply["created"], "choices": [part]}
        yield {"choices": [], "usage": reply["usage"], "citations": reply["citations"]}

    def choice(self, choice):
        message = choice["message"]
        fields = [list(self.field(key, message[key])) for key in message if key != "role"]
        for delta in self.mixed(fields):
            padding = self.random.choice([{}, {"role": "assistant"}, {"content": None}])
            yield {"index": choice["index"], "delta": padding | delta, "finish_reason": None}
        yield {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}

    def field(self, key, value):
        if key == "tool_calls":
            yield from ({key: [piece]} for piece in self.calls(value))
        elif key == "reasoning_details":
            yield from ({key: [piece]} for piece in self.mixed(map(self.detail, value)))
        elif key == "annotations":
            yield from ({key: items} for items in self.cut(value))
        elif key == "audio":
            for sound in self.cut(base64.b64decode(value["data"])):
                yield {key: {"id": value["id"], "data": base64.b64encode(sound).decode()}}
            yield from ({key: {"transcript": words}} for words in self.cut(value["transcript"]))
        else:
            as_parts = key == "content" and self.random.random() < 0.3
            for words in self.cut_text(value):
                yield {key: [{"type": "text", "text": words}] if as_parts else words}

    def calls(self, calls):
        indexes = self.random.choice(["own", "zero", "none"])
        repeats_id = self.random.random() < 0.5
        names = self.random.choice(["once", "repeated", "cut"])
        streams = []
        for position, call in enumerate(calls):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            index = {"own": {"index": position}, "zero": {"index": 0}, "none": {}}[indexes]
            functions = [{"name": part} for part in (self.cut(name) if names == "cut" else [name])]
            again = {"name": name} if names == "repeated" else {}
            functions += [again | {"arguments": part} for part in self.cut_text(arguments)]
            first, *rest = [index | {"function": function} for function in functions]
            later = {"id": call["id"] if repeats_id else self.random.choice([None, ""])}
            streams.append([call | first, *(piece | later for piece in rest)])
        if indexes == "own":
            return self.mixed(streams)
        openings = [stream.pop(0) for stream in streams] if repeats_id else []
        return openings + (self.mixed(streams) if repeats_id else [p for s in streams for p in s])

    def detail(self, detail):
        head = {"type": detail["type"], "index": detail["index"]}
        pieces = [head | {"text": words, "signature": ""} for words in self.cut(detail["text"])]
        return [*pieces, head | {"signature": detail["signature"]}]

    def cut(self, whole):
        cuts = sorted({self.random.randint(1, len(whole)) for _ in range(3)} | {0, len(whole)})
        return [whole[start:end] for start, end in itertools.pairwise(cuts)]

    def cut_text(self, words):
        """Split between UTF-16 code units, which may be inside an emoji."""
        data = words.encode("utf-16-le")
        units = [data[at : at + 2] for at in range(0, len(data), 2)]
        return [b"".join(part).decode("utf-16-le", "surrogatepass") for part in self.cut(units)]

    def mixed(self, streams):
        streams = list(streams)
        order = [position for position, stream in enumerate(streams) for _ in stream]
        self.random.shuffle(order)
        return [streams[position].pop(0) for position in order]


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.lists(MESSAGES, min_size=1, max_size=3), st.integers())
def test_any_cut_of_a_reply_gives_the_whole_reply(messages, seed):
    choices = [
        {"index": index, "message": message, "logprobs": None, "finish_reason": "stop"}
        for index, message in enumerate(messages)
    ]
    reply = {"id": "1", "created": 1, "choices": choices, "usage": USAGE, "citations": ["a"]}
    attempt = chat(n=len(choices), tools=TOOLS)
    assembler, chunks = (
        StreamAssembler(attempt),
        list(RandomChunker(random.Random(seed)).chunks(reply)),
    )
    try:
        pieces = [assembler.add(parse_chunk(json.dumps(each).encode())) for each in chunks]
    except AssemblyError:
        assert any("vendor_notes" in message for message in messages)
        return
    whole = validate(attempt, copy.deepcopy(reply))
    assert whole.response["choices"] == choices
    assert assembler.answer(saw_done=True) == whole
    assert "".join(piece.text for piece in pieces) == messages[0]["content"]


def call(name=None, arguments="", **keys):
    return chunk(tool_calls=[keys | {"function": {"name": name, "arguments": arguments}}])


def whole_reply(**message):
    message = {"role": "assistant"} | message
    return {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": USAGE}


async def calls_of(server, pieces):
    server.streams([*pieces, chunk("tool_calls"), *END])
    async with engine_on(server) as engine:
        calls = (await answer(engine, chat()))["choices"][0]["message"]["tool_calls"]
    return [(each["id"], each["function"]["arguments"]) for each in calls]


async def test_two_calls_with_one_index_are_told_apart_by_their_ids(server):
    pieces = [call("stock", f'{{"sku":{n}}}', id=f"c{n}", index=0) for n in (1, 2)]
    assert await calls_of(server, pieces) == [("c1", '{"sku":1}'), ("c2", '{"sku":2}')]


async def test_two_calls_with_one_id_are_told_apart_by_their_indexes(server):
    pieces = [call("stock", {"sku": n}, id="c", index=n) for n in (1, 0)]
    assert await calls_of(server, pieces) == [("c", '{"sku":0}'), ("c", '{"sku":1}')]


async def test_a_repeated_id_continues_its_call(server):
    pieces = [call("stock", '{"sku"', id="c1"), call(None, ":1}", id="c1")]
    assert await calls_of(server, pieces) == [("c1", '{"sku":1}')]


@pytest.mark.parametrize(
    "pieces",
    [
        [chunk(content="Old", thinking="Let"), chunk(thinking=" me")],
        [call("stock", '{"sku":1}', index=0), call("stock", '{"sku":2}', index=0)],
        [call("stock", '{"sku"', id="a", index=0), call(None, ":1}", id="b", index=0)],
        [call("stock", '{"sku"', id="a"), call("stock", '{"sku":1}', id="a")],
        [event({"choices": [{"index": 0, "message": {"content": "Hi"}}]})],
        [call("stock", "{}", id="a"), call(None, '{"sku":1}')],
        [call("stock", '{"sku"', id="a", index=0), call("stock", ":1}", id="a", index=1)],
    ],
    ids=[
        *("unknown field", "calls with no ids", "a new id each time", "cumulative", "no delta"),
        *("empty arguments first", "a new index each time"),
    ],
)
async def test_what_cannot_be_joined_is_asked_for_whole(server, pieces):
    reply = whole_reply(content="New", thinking="Let me")
    server.streams([*pieces, chunk("stop"), *END])
    streamed = server.routes["/v1/chat/completions"]
    server.replies(reply)
    whole = server.routes["/v1/chat/completions"]
    server.routes["/v1/chat/completions"] = lambda request: (
        streamed if server.bodies[-1]["stream"] else whole
    )(request)
    async with engine_on(server) as engine:
        *_, restart, delta, last = await events_of(engine, chat())
    assert (restart, delta) == (Restart(), Delta("New", None))
    assert last.response["choices"] == reply["choices"]


async def test_a_closing_chunk_replaces_neither_the_finish_reason_nor_the_usage(server):
    counts = [{"prompt_tokens": 5}, {"prompt_tokens": 0, "completion_tokens": 1, "total_tokens": 6}]
    pieces = [chunk("length", content=[{"text": "Hi"}]), chunk("stop")]
    server.streams([*pieces, *(event({"choices": [], "usage": each}) for each in counts), END[-1]])
    async with engine_on(server) as engine:
        response = await answer(engine, chat())
    assert (text(response), response["choices"][0]["finish_reason"]) == ("Hi", "length")
    assert response["usage"] == {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 6}


def test_a_choice_with_an_error_is_no_answer():
    reply = whole_reply(content="Half")
    reply["choices"][0]["error"] = {"message": "The provider went away."}
    with pytest.raises(TransientError, match="aborted the answer"):
        validate(chat(), reply)


async def test_audio_is_asked_for_whole(server):
    server.streams(HELLO + END)
    async with engine_on(server) as engine:
        await answer(engine, chat(modalities=["text", "audio"], audio={"format": "wav"}))
    assert [body["stream"] for body in server.bodies] == [False]


@pytest.mark.parametrize("is_streamed", [True, False])
async def test_content_in_parts_becomes_text_and_loses_nothing(server, is_streamed):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    parts = [thought, {"type": "text", "text": "Hé"}, image, {"type": "text", "text": "llo"}]
    if is_streamed:
        server.streams([*(chunk(content=[part]) for part in parts), chunk("stop"), *END])
    else:
        server.replies(whole_reply(content=parts))
    async with engine_on(server) as engine:
        message = (await answer(engine, chat()))["choices"][0]["message"]
    assert (message["content"], message["reasoning"]) == ("Héllo", "Hm")
    assert message["content_parts"] == [image]


@pytest.mark.parametrize("is_streamed", [True, False])
async def test_too_few_choices_are_no_answer(server, is_streamed):
    server.streams(HELLO + END) if is_streamed else server.replies(whole_reply(content="Hi"))
    async with engine_on(server) as engine:
        with pytest.raises(TransientError, match="Expected 3 choices, but the server returned 1"):
            await answer(engine, chat(n=3))


async def test_choices_and_embeddings_are_put_in_the_order_of_their_indexes(server):
    choices = [{"index": n, "text": str(n), "finish_reason": "stop"} for n in (1, 0)]
    server.replies({"choices": choices}, path="/v1/completions")
    data = [{"object": "embedding", "index": n, "embedding": [n + 0.5]} for n in (1, 0)]
    server.replies({"object": "list", "data": data, "usage": USAGE}, path="/v1/embeddings")
    async with engine_on(server) as engine:
        assert text(await answer(engine, completion(["a", "b"]))) == "0"
        rows = (await answer(engine, embedding(["a", "b"])))["data"]
    assert [row["embedding"] for row in rows] == [[0.5], [1.5]]


async def test_an_embedding_of_other_dimensions_than_asked_is_no_answer(server):
    server.replies({"data": [{"index": 0, "embedding": [0.5] * 3}]}, path="/v1/embeddings")
    async with engine_on(server) as engine:
        with pytest.raises(BadRequestError, match="ignores `dimensions`"):
            await answer(engine, embedding(dimensions=2))


async def test_a_server_that_is_vllm_is_not_sent_what_it_would_ignore(server):
    server.lists("theirs", owned_by="vllm")
    async with engine_on(server) as engine:
        with pytest.raises(BadRequestError, match="Use `tools`"):
            await answer(engine, chat(functions=[{"name": "stock"}]))
