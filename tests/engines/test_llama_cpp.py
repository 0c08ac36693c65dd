"""The `openai` engine on llama.cpp's real server."""

import json
import math
from dataclasses import replace

import pytest
import pytest_asyncio

from queue_service.consumers.replica.watchdog import Watchdog
from queue_service.engines.protocol import BadRequestError, Checkpoint, Restart
from tests.support.attempts import (
    CHAT_WEIGHTS,
    CONTEXT,
    EMBEDDING_WEIGHTS,
    NAME,
    SLOTS,
    answer,
    chat,
    checked,
    checkpoints,
    completion,
    embedding,
    endless,
    events_of,
    model,
    outcome,
    ranking,
    running,
    scored,
    started,
    text,
    until,
)
from tests.support.engine_contract import EngineContract
from tests.support.gguf_files import chat_gguf, embedding_gguf, reranking_gguf
from tests.support.model_servers import llama_server

pytestmark = [
    *(pytest.mark.long, pytest.mark.server, pytest.mark.asyncio(loop_scope="module")),
    pytest.mark.timeout(120, func_only=True),  # The first setup downloads and converts.
]
module_fixture = pytest_asyncio.fixture(scope="module", loop_scope="module")

# The model's own template has no tools. This one is the same until a request has some.
TEMPLATE = """\
{%- if tools or messages[0].role != 'system' %}{{ '<|im_start|>system\\n' }}
  {%- if tools %}{{ 'Reply with only a <tool_call>. Tools: ' ~ tools | tojson }}
  {%- else %}{{ 'You are a helpful AI assistant named SmolLM, trained by Hugging Face' }}
  {%- endif %}{{ '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}{{ '<|im_start|>' ~ message.role ~ '\\n' ~ (message.content or '') }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
    {{- call.function.arguments | tojson ~ '}\\n</tool_call>' }}
  {%- endfor %}{{ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1]}},
    "required": ["a"],
    "additionalProperties": False,
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (template := folder / "template.jinja").write_text(TEMPLATE)
    flags = ("--parallel", SLOTS, "--ctx-size", SLOTS * CONTEXT, "--chat-template-file", template)
    with (
        llama_server(folder, chat_gguf(), "--metrics", *flags) as chat_url,
        llama_server(folder, embedding_gguf(), "--embeddings") as embedding_url,
    ):
        urls = {CHAT_WEIGHTS: chat_url, EMBEDDING_WEIGHTS: embedding_url}
        yield lambda weights: model({"type": "openai", "base_url": urls[weights]})


@module_fixture
async def engine(settings):
    async with started(settings(CHAT_WEIGHTS)) as engine:
        yield engine


@module_fixture
async def embedder(settings):
    async with started(settings(EMBEDDING_WEIGHTS)) as engine:
        yield engine


@pytest.fixture
def rounding():
    return 1e-3


class TestContract(EngineContract):
    # llama.cpp can't echo. It can't resume either, since its stream has only the last token id of
    # a split character. The tests below show what happens instead.
    test_an_echo_may_be_all_of_the_answer = None
    test_a_chat_resumes_to_its_end = None
    test_a_completion_resumes_through_split_characters_to_its_limit = None
    test_a_stop_string_is_found_across_a_checkpoint = None
    # It scores only with a cross-encoder.
    test_a_ranking_has_the_scores_of_its_pairs_best_first = None
    test_a_document_beyond_the_context_is_refused_unless_truncated = None


async def test_an_answer_saves_no_checkpoint_and_starts_over_from_another_engines(engine):
    attempt = completion("猫🦉 猫🦉 猫🦉 猫🦉", temperature=0, max_tokens=7)
    events = await events_of(engine, attempt)
    assert checkpoints(events) == []
    first, *again = await events_of(engine, replace(attempt, checkpoint=Checkpoint("A", (49,))))
    assert first == Restart()
    assert outcome(checked(attempt, again)) == outcome(checked(attempt, events))


@pytest.mark.parametrize(
    ("attempt", "code"),
    [
        (completion(echo=True, max_tokens=0), "unsupported_parameter"),
        (chat(min_tokens=2, max_tokens=2), "unsupported_parameter"),
        (chat(truncate_prompt_tokens=8, max_tokens=2), "unsupported_parameter"),
        (chat(tool_choice={"type": "allowed_tools"}), "unsupported_parameter"),
        (chat([IMAGE]), "invalid_request"),
        (chat(tools=[{"type": "magic"}]), "invalid_request"),
        (completion([99_999_999]), "invalid_request"),
        (embedding(), "unsupported_endpoint"),
    ],
)
async def test_what_it_would_ignore_or_always_fail_is_refused(engine, attempt, code):
    with pytest.raises(BadRequestError) as caught:
        await answer(engine, attempt)
    assert caught.value.code == code


async def test_an_embedding_model_refuses_a_chat_and_passes_the_watchdogs_test(embedder):
    with pytest.raises(BadRequestError) as caught:
        await answer(embedder, chat(max_tokens=2))
    assert caught.value.code == "unsupported_endpoint"
    assert await Watchdog(NAME, 30).is_healthy(embedder)


async def test_more_choices_than_slots_differ_and_are_all_counted(engine):
    options = {"max_tokens": 4, "ignore_eos": True, "n": SLOTS + 1, "seed": 1}
    response = await answer(engine, completion([[504, 3575], [504, 3575, 282]], **options))
    assert [choice["index"] for choice in response["choices"]] == list(range(6))
    assert len({text(response, index) for index in range(3)}) == 3
    assert outcome(response)[3] == [5, 24, 29]


async def test_sampling_has_no_cutoff_that_the_caller_did_not_ask_for(engine):
    """With its own defaults, it would choose only among the 40 likeliest tokens."""
    options = {"max_tokens": 1, "temperature": 2, "n": 64, "seed": 1}
    response = await answer(engine, completion("The", **options))
    assert len({choice["text"] for choice in response["choices"]}) > 40


async def test_a_repetition_penalty_acts(engine):
    options = {"prompt": "a a a a a a a a", "max_tokens": 3, "temperature": 0}
    plain = text(await answer(engine, completion(**options)))
    assert text(await answer(engine, completion(repetition_penalty=50, **options))) != plain


async def test_logprobs_have_openais_format_and_number(engine):
    response = await answer(engine, chat(max_tokens=2, temperature=0, logprobs=True))
    tokens = response["choices"][0]["logprobs"]["content"]
    assert "".join(token["token"] for token in tokens) == text(response)
    assert [token["top_logprobs"] for token in tokens] == [[], []]

    response = await answer(engine, completion(max_tokens=2, temperature=0, logprobs=3))
    logprobs = response["choices"][0]["logprobs"]
    assert "".join(logprobs["tokens"]) == text(response)
    assert logprobs["token_logprobs"] == [max(top.values()) for top in logprobs["top_logprobs"]]
    assert list(map(len, logprobs["top_logprobs"])) == [3, 3]


@pytest.mark.parametrize("ask", [chat, completion])
async def test_an_answer_follows_its_schema(engine, ask):
    wanted = {"type": "json_schema", "json_schema": {"name": "one", "schema": SCHEMA}}
    response = await answer(engine, ask(response_format=wanted, temperature=0, max_tokens=40))
    assert json.loads(text(response)) == {"a": 1}


@pytest.mark.parametrize("logprobs", [False, True], ids=["streamed", "with logprobs"])
async def test_the_named_tool_is_called(engine, logprobs):
    first, second = (
        {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
        for name in ("add", "zap")
    )
    choice = {"type": "function", "function": {"name": "zap"}}
    options = {"tools": [first, second], "tool_choice": choice, "parallel_tool_calls": False}
    # The small model needs examples. These call the other tool, which it would imitate.
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    question, example = (
        {"role": "user", "content": "Add."},
        {"role": "assistant", "tool_calls": [call]},
    )
    messages = [question, example, question, example, question]
    attempt = chat(messages=messages, temperature=0, max_tokens=80, logprobs=logprobs, **options)
    response = await answer(engine, attempt)
    (call,) = response["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "zap",
        {"a": 1},
    )
    assert response["choices"][0]["finish_reason"] == "tool_calls"


async def test_progress_shows_before_an_answer_ends(engine):
    async def has_changed():
        return (await engine.load()).progress != before

    async with running(engine, endless()):
        before = (await engine.load()).progress
        await until(has_changed)


async def test_an_answer_is_cut_short_at_the_end_of_the_context(tmp_path):
    with llama_server(tmp_path, chat_gguf(), "--parallel", 1, "--ctx-size", 256) as url:
        async with started(model({"type": "openai", "base_url": url}, weights="any")) as engine:
            for limit in (None, 100):
                attempt = completion([504] * 250, max_tokens=limit, ignore_eos=True)
                _, reason, _, (_, _, total) = outcome(await answer(engine, attempt))
                assert (reason, total) == ("length", 256)


async def test_embeddings_equal_those_of_transformers(embedder):
    attempt = embedding(["A cat sat.", "word " * 40], truncate_prompt_tokens=12)
    async with started(model({"type": "transformers"}, weights=EMBEDDING_WEIGHTS)) as reference:
        expected = await answer(reference, attempt)
    response = await answer(embedder, attempt)
    assert response["usage"] == expected["usage"]
    for row, theirs in zip(response["data"], expected["data"], strict=True):
        assert math.dist(row["embedding"], theirs["embedding"]) < 0.01


async def test_a_cross_encoder_ranks_and_scores(tmp_path):
    query, documents = "How many people live in Berlin?", ["Flour", "Berlin has 3 million people."]
    with llama_server(tmp_path, reranking_gguf(), "--reranking") as url:
        async with started(model({"type": "openai", "base_url": url})) as engine:
            [best] = (await answer(engine, ranking(query, documents, top_n=1)))["results"]
            paired = await answer(engine, scored(["Bread", query], documents))
            with pytest.raises(BadRequestError) as caught:
                await answer(engine, ranking(query, "word " * 3000))
            assert await Watchdog(NAME, 30).is_healthy(engine)
    assert (best["index"], best["document"]["text"]) == (1, documents[1])
    assert paired["data"][1]["score"] == pytest.approx(best["relevance_score"], abs=1e-3)
    assert paired["usage"]["prompt_tokens"] > len(f"Bread {query}".split())
    assert caught.value.code == "context_length_exceeded"
