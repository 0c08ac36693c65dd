"""Schemas, tool calls, penalties and logprobs, on random weights that would never comply alone."""

import asyncio
import json
import re
from typing import Annotated, Literal

import pytest
import pytest_asyncio
import torch
from pydantic import BaseModel, Field
from transformers import AutoModelForCausalLM, AutoTokenizer

from queue_service.engines.protocol import BadRequestError
from queue_service.engines.transformers.decoding import Decoder
from queue_service.engines.transformers.tool_calls import CallReader, with_tools
from tests.support.attempts import answer, chat, completion, endless, model, running, started, text

pytestmark = [pytest.mark.server, pytest.mark.asyncio(loop_scope="module")]


class Topic(BaseModel):
    name: Annotated[str, Field(max_length=6)]
    stars: Annotated[int, Field(ge=1, le=5)] | None


class Review(BaseModel, extra="forbid"):
    sentiment: Literal["good", "bäd 猫"]
    topics: Annotated[list[Topic], Field(min_length=1, max_length=2)]


def to_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


REVIEW = to_schema(Review.model_json_schema())
TOOLS = [tool("rate", parameters=Review.model_json_schema()), tool("skip")]
GREEDY = {"temperature": 0, "ignore_eos": True}


def on(weights, **args):
    return started(model({"type": "transformers", "args": args}, weights=str(weights)))


def calls(response):
    listed = response["choices"][0]["message"].get("tool_calls", [])
    return [(call["function"]["name"], call["function"]["arguments"]) for call in listed]


def finish(response):
    return response["choices"][0]["finish_reason"]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(tiny_weights):
    async with on(tiny_weights) as engine:
        yield engine


@pytest.fixture(scope="module")
def tokenizer(tiny_weights):
    return AutoTokenizer.from_pretrained(tiny_weights)


async def test_each_request_of_a_batch_keeps_to_its_own_format(engine):
    plain = text(await answer(engine, chat(max_tokens=20, **GREEDY)))
    attempts = [
        chat(max_tokens=20, **GREEDY),
        chat(structured_outputs={"choice": ["yes", 'a "no"']}, ignore_eos=True),
        chat(structured_outputs={"regex": r"\d{3}/[a-c]{2}"}),
        chat(structured_outputs={"grammar": 'root ::= "x" ("y" | "z")'}),
        completion(structured_outputs={"json": json.dumps(Review.model_json_schema())}),
        *(chat(response_format=REVIEW, seed=seed) for seed in range(6)),
    ]
    first, *responses = await asyncio.gather(*(answer(engine, each) for each in attempts))
    choice, code, word, *reviews = map(text, responses)
    assert text(first) == plain
    assert set(map(finish, responses)) == {"stop"}
    assert choice in ("yes", 'a "no"') and word in ("xy", "xz")
    assert re.fullmatch(r"\d{3}/[a-c]{2}", code)
    assert len({Review.model_validate_json(review).model_dump_json() for review in reviews}) > 3
    topics = [topic for review in reviews for topic in json.loads(review)["topics"]]
    assert all(topic.keys() == {"name", "stars"} for topic in topics)


@pytest.mark.long
async def test_a_sequence_that_is_recomputed_keeps_its_place_in_the_grammar(engine, tiny_weights):
    def attempts():
        form = {"structured_outputs": {"regex": r"\d{90}x\d{40}"}, "frequency_penalty": 0.5}
        return [completion([100 + n] * 100, temperature=0, **form) for n in range(4)]

    expected = await asyncio.gather(*(answer(engine, each) for each in attempts()))
    async with on(tiny_weights, cache_tokens=512) as cramped:
        responses = await asyncio.gather(*(answer(cramped, each) for each in attempts()))
    assert list(map(text, responses)) == list(map(text, expected))


async def test_required_calls_have_a_known_name_and_valid_arguments(engine):
    attempts = [chat(tools=TOOLS, tool_choice="required", seed=seed) for seed in range(6)]
    responses = await asyncio.gather(*(answer(engine, each) for each in attempts))
    assert {(text(r), finish(r)) for r in responses} == {(None, "tool_calls")}
    made = [call for response in responses for call in calls(response)]
    assert len(made) > len(responses)
    assert {arguments for name, arguments in made if name != "rate"} == {"{}"}
    assert [Review.model_validate_json(arguments) for name, arguments in made if name == "rate"]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"tool_choice": tool("rate")}, {"rate"}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"rate", "skip"}),
    ],
)
async def test_a_request_can_ask_for_exactly_one_call(engine, options, names):
    attempts = [chat(tools=TOOLS, seed=seed, **options) for seed in range(8)]
    responses = await asyncio.gather(*(answer(engine, each) for each in attempts))
    assert {name for [(name, _)] in map(calls, responses)} == names


async def test_a_model_that_may_choose_writes_text_or_calls(engine, tokenizer):
    def favouring(words, **options):
        bias = dict.fromkeys(map(str, tokenizer.encode(words)), 100)
        return chat(tools=TOOLS[1:], logit_bias=bias, parallel_tool_calls=False, **options)

    words = await answer(engine, favouring("<", max_tokens=3))
    assert (text(words), calls(words)) == ("<<<", [])
    called = await answer(engine, favouring("<", response_format=REVIEW))
    assert (text(called), calls(called)) == (None, [("skip", "{}")])
    typed = await answer(engine, favouring("{", response_format=REVIEW))
    assert Review.model_validate_json(text(typed)) and not calls(typed)


async def test_a_call_that_is_cut_short_says_so(engine):
    whole = await answer(engine, chat(tools=TOOLS, tool_choice=tool("rate"), seed=1))
    limit = whole["usage"]["completion_tokens"] - 20
    cut = await answer(
        engine, chat(tools=TOOLS, tool_choice=tool("rate"), seed=1, max_tokens=limit)
    )
    [(_, arguments)], [(_, start)] = calls(whole), calls(cut)
    assert finish(cut) == "length" and arguments.startswith(start) and start != arguments


@pytest.mark.parametrize("size", [1, 5, 1000])
async def test_text_before_calls_is_text_however_it_arrives(size):
    arguments = '{"note": "}\\n</tool_call><tool_call>", "x": 1.10}'
    call = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
    output, reader = f"a <tool> b{call}\n{call}", CallReader(after_text=True)
    shown = [reader.add(output[at : at + size]) for at in range(0, len(output), size)]
    assert "".join(shown) + reader.flush() == "a <tool> b"
    assert list(reader.calls()) == [("f", arguments)] * 2


async def test_earlier_calls_and_their_results_reach_any_chat_template():
    made = {"id": "1", "type": "function", "function": {"name": "skip", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": None, "tool_calls": [made, made]},
        *({"role": "tool", "tool_call_id": "1", "content": result} for result in ("one", "two")),
    ]
    system, _, assistant, results = written = with_tools(messages, [{"name": "skip"}])
    assert [each["role"] for each in written] == ["system", "user", "assistant", "user"]
    assert re.match(r'(?s)Be brief\..*"name": "skip"', system["content"])
    assert assistant["content"].count('{"name": "skip", "arguments": {}}') == 2
    assert re.search("(?s)one.*two", results["content"])


async def test_a_repetition_penalty_is_that_of_plain_generate(engine, tiny_weights, tokenizer):
    prompt = list(range(100, 20_000, 100))
    expected = {}
    for penalty in (1.0, 0.2):
        output = AutoModelForCausalLM.from_pretrained(tiny_weights).generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=12, repetition_penalty=penalty
        )
        expected[penalty] = tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)
    response = await answer(
        engine, completion(prompt, max_tokens=12, repetition_penalty=0.2, **GREEDY)
    )
    assert text(response) == expected[0.2] != expected[1.0]


async def test_presence_counts_once_and_frequency_each_time():
    def chosen(**penalties):
        decoder, logits = Decoder(GREEDY | penalties, [1], []), torch.tensor([2.5, 1.0, 0.0])
        return [decoder.choose(logits, position) for position in range(5)]

    assert chosen(presence_penalty=2) == [0, 1, 0, 0, 0]
    assert chosen(frequency_penalty=1) == [0, 0, 1, 0, 1]


async def test_logprobs_are_the_models_own(engine, tiny_weights, tokenizer):
    prompt, forced = [100, 200, 300], tokenizer.encode("a")[0]
    options = {"max_tokens": 2, "logprobs": 3, "logit_bias": {str(forced): 100}, "temperature": 0.5}
    listed = (await answer(engine, completion(prompt, **options)))["choices"][0]["logprobs"]
    logits = AutoModelForCausalLM.from_pretrained(tiny_weights)(torch.tensor([[*prompt, forced]]))
    expected = logits.logits[0, -2:].log_softmax(-1)
    assert (listed["tokens"], listed["text_offset"]) == (["a", "a"], [0, 1])
    assert listed["token_logprobs"] == pytest.approx(expected[:, forced].tolist(), abs=1e-3)
    top = list(listed["top_logprobs"][1].values())[:3]
    assert top == pytest.approx(expected[1].topk(3).values.tolist(), abs=1e-3)


async def test_the_bytes_of_a_chats_logprobs_spell_its_answer(engine):
    request = chat(structured_outputs={"choice": ["猫🐈"]}, logprobs=True, top_logprobs=2)
    content = (await answer(engine, request))["choices"][0]["logprobs"]["content"]
    assert bytes(byte for each in content for byte in each["bytes"]).decode() == "猫🐈"
    assert {len(each["top_logprobs"]) for each in content} == {2}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"response_format": to_schema({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": to_schema({"$ref": "http://127.0.0.1:9/x"})}, "127.0.0.1:9"),
        ({"response_format": to_schema({"enum": []})}, "(?i)unsatisfiable"),
        ({"structured_outputs": {"regex": "(a"}}, "unclosed group"),
        ({"tools": [tool("f", parameters=[1])]}, "can't be enforced"),
        (
            {"tools": [tool("f", parameters={"properties": 1, "required": [2]})]},
            "can't be enforced",
        ),
        ({"logit_bias": {"49152": 1}}, "49152 is outside the vocabulary"),
    ],
)
async def test_what_cannot_be_enforced_fails_by_name_and_alone(engine, options, words):
    async with running(engine, endless()) as neighbour:
        with pytest.raises(BadRequestError, match=words):
            await answer(engine, chat(**options))
        assert (await anext(neighbour)).token_ids
