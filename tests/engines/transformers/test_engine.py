import asyncio
import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import pytest_asyncio
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from queue_service.engines.protocol import (
    BadRequestError,
    Checkpoint,
    EngineDeadError,
    Restart,
)
from queue_service.engines.transformers.loading import load_model
from queue_service.engines.transformers.sampling import SamplingParams
from queue_service.protocol.bodies import CHAT
from queue_service.settings.engines import TransformersArgs
from tests.support.attempts import (
    EMBEDDING_WEIGHTS,
    answer,
    attempt,
    chat,
    checkpoints,
    completion,
    downloaded,
    embedding,
    endless,
    events_of,
    model,
    outcome,
    ranking,
    resumed,
    running,
    started,
    text,
    until,
)

pytestmark = [pytest.mark.server, pytest.mark.asyncio(loop_scope="module")]
module_fixture = pytest_asyncio.fixture(scope="module", loop_scope="module")

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def on(weights, **args):
    return started(model({"type": "transformers", "args": args}, weights=str(weights)))


@module_fixture
async def engine(tiny_weights):
    async with on(tiny_weights) as engine:
        yield engine


@module_fixture
async def embedder():
    async with on(EMBEDDING_WEIGHTS) as engine:
        yield engine


@pytest.fixture
def embedding_folder(tmp_path):
    """A copy of the embedding model whose settings a test may change."""
    source = downloaded(EMBEDDING_WEIGHTS)
    return shutil.copytree(source, tmp_path / "copy")


async def test_greedy_text_is_that_of_plain_generate_whatever_shares_the_batch(
    engine, tiny_weights
):
    tokenizer = AutoTokenizer.from_pretrained(tiny_weights)
    prompt = "The naïve 猫 " * 60
    inputs = tokenizer(prompt, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(tiny_weights).generate(
        **inputs, do_sample=False, max_new_tokens=60
    )
    expected = tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    greedy = [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-30}]
    async with running(engine, endless(temperature=2)):
        attempts = [completion(prompt, max_tokens=60, **options) for options in greedy]
        responses = await asyncio.gather(*(answer(engine, attempt) for attempt in attempts))
    assert {text(response) for response in responses} == {expected}


@pytest.mark.parametrize(
    ("parameters", "shares"),
    [
        ({}, [0.1, 0.6, 0.3]),
        ({"top_k": -1, "temperature": 0.5}, [1 / 46, 36 / 46, 9 / 46]),
        ({"top_k": 2}, [0, 2 / 3, 1 / 3]),
        ({"top_k": 2**31 - 1, "top_p": 0.7}, [0, 2 / 3, 1 / 3]),
        ({"min_p": 0.4}, [0, 2 / 3, 1 / 3]),
    ],
)
async def test_tokens_are_drawn_with_their_probabilities(parameters, shares):
    sampling, logits = (
        SamplingParams.from_body({"seed": 1} | parameters),
        torch.tensor([0.1, 0.6, 0.3]).log(),
    )
    drawn = Counter(sampling.sample(logits, position) for position in range(3000))
    assert [drawn[token] / 3000 for token in range(3)] == pytest.approx(shares, abs=0.025)


async def test_a_model_without_an_accelerator_asks_for_no_gpu(tiny_weights, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    loaded = load_model(AutoModelForCausalLM, tiny_weights, TransformersArgs(), has_gpu=False)
    assert (loaded.device.type, loaded.dtype) == ("cpu", torch.float32)


async def test_an_engine_with_an_accelerator_that_torch_does_not_see_runs_and_stops(tiny_weights):
    settings = model("transformers", weights=tiny_weights, accelerator={"count": 1})
    async with started(settings) as engine:
        assert (await answer(engine, chat(max_tokens=1)))["usage"]["completion_tokens"] == 1


async def test_a_stop_token_ends_the_answer(engine):
    events = [event async for event in engine.run(chat(max_tokens=5, temperature=0))]
    tokens = [token for delta in events[:-1] for token in delta.token_ids]
    response = await answer(engine, chat(temperature=0, stop_token_ids=[tokens[2]]))
    assert response["usage"]["completion_tokens"] == 3
    assert response["choices"][0]["finish_reason"] == "stop"


async def test_with_no_limit_the_answer_runs_to_the_end_of_the_context(tiny_weights):
    async with on(tiny_weights, cache_tokens=512) as engine:
        response = await answer(engine, completion([7] * 480, ignore_eos=True))
    assert response["usage"]["total_tokens"] == 512
    assert response["choices"][0]["finish_reason"] == "length"


async def test_every_checkpoint_gives_the_uninterrupted_answer(engine):
    options = {"temperature": 0, "max_tokens": 30}
    plain = await events_of(engine, chat(**options))
    words, tokens = text(plain[-1].response), checkpoints(plain)[-1].token_ids
    endings = [{}, {"stop": [words[-20:-5], words[5:9] + "no"]}, {"stop_token_ids": [tokens[20]]}]
    for request in (chat(**options, **ending) for ending in endings):
        events = await events_of(engine, request)
        ids = checkpoints(events)[-1].token_ids
        # Text may lag its tokens by any length.
        cuts = checkpoints(events) + [Checkpoint("", ids[: n + 1]) for n in range(len(ids))]
        runs = await asyncio.gather(*(resumed(engine, request, cut) for cut in cuts))
        assert all(outcome(response) == outcome(events[-1].response) for response, _ in runs)


@pytest.mark.parametrize(
    "wrong", [Checkpoint("Other", (49,)), Checkpoint("", (1 << 24,)), Checkpoint("", (49,) * 4)]
)
async def test_a_checkpoint_that_does_not_fit_starts_over(engine, wrong):
    assert (await events_of(engine, replace(chat(max_tokens=3), checkpoint=wrong)))[0] == Restart()


async def test_neutral_values_pass(engine):
    neutral = {"n": 1, "presence_penalty": 0, "frequency_penalty": 0.0, "logit_bias": {}}
    neutral |= {"user": "u", "store": True, "logprobs": False, "tools": None, "stream": True}
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}]
    response = await answer(
        engine, attempt(CHAT, {"messages": messages, "max_tokens": 1} | neutral)
    )
    assert response["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("bad", "code", "words"),
    [
        (chat(n=2), "unsupported_parameter", "`n`"),
        (completion(logprobs=0, echo=True), "unsupported_parameter", "`logprobs`"),
        (chat([IMAGE]), "unsupported_parameter", "other than text"),
        (chat(chat_template_kwargs={"tokenize": True}), "unsupported_parameter", "tokenize"),
        (chat(messages=[{"role": "tool", "content": "4"}]), "invalid_request", "no tools"),
        (completion([[1], [49152]]), "invalid_request", "49152 is outside the vocabulary"),
        (embedding(), "unsupported_endpoint", "no embeddings"),
        (ranking("a", "b"), "unsupported_endpoint", "or scores"),
    ],
)
async def test_a_bad_attempt_fails_by_name_and_alone(engine, bad, code, words):
    async with running(engine, endless()) as neighbour:
        with pytest.raises(BadRequestError, match=words) as caught:
            await answer(engine, bad)
        assert (await anext(neighbour)).token_ids
    assert caught.value.code == code


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.long
async def test_attempts_that_overfill_the_cache_all_get_their_own_answers(
    engine, tiny_weights, prefix_cache
):
    def attempts():
        options = {"max_tokens": 140, "temperature": 0, "ignore_eos": True}
        return [completion([9] * 70 + [100 + number] * 30, **options) for number in range(8)]

    expected = await asyncio.gather(*(answer(engine, a) for a in attempts()))
    async with on(tiny_weights, cache_tokens=512, prefix_cache=prefix_cache) as cramped:
        responses = await asyncio.gather(*(answer(cramped, a) for a in attempts()))
    assert list(map(text, responses)) == list(map(text, expected))


async def test_like_texts_have_like_embeddings(embedder):
    response = await answer(embedder, embedding(["A cat sleeps.", "A kitten naps.", "Tax law"]))
    cat, kitten, tax = (torch.tensor(row["embedding"]) for row in response["data"])
    assert cat @ kitten > 0.5 > 0.2 > cat @ tax


async def test_the_pooling_follows_the_models_files(embedding_folder):
    modules = embedding_folder / "modules.json"
    modules.write_text(json.dumps(json.loads(modules.read_text())[:2]))
    pooling = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (embedding_folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    inputs = AutoTokenizer.from_pretrained(embedding_folder)("A cat", return_tensors="pt")
    (states,) = AutoModel.from_pretrained(embedding_folder)(**inputs).last_hidden_state
    async with on(embedding_folder) as engine:
        response = await answer(engine, embedding("A cat"))
    expected = states[0].tolist() + states.mean(0).tolist()
    assert response["data"][0]["embedding"] == pytest.approx(expected, abs=1e-4)


async def test_a_module_that_would_be_skipped_fails_the_start(embedding_folder):
    modules = embedding_folder / "modules.json"
    dense = {"type": "sentence_transformers.models.Dense", "path": "3_Dense"}
    modules.write_text(json.dumps([*json.loads(modules.read_text()), dense]))
    with pytest.raises(EngineDeadError, match="Dense"):
        async with on(embedding_folder):
            pass


async def test_a_small_embedding_overtakes_a_large_one(embedder):
    async def has_begun():
        return embedder._runner._batcher._has_work.is_set()

    large = asyncio.create_task(answer(embedder, embedding(["word " * 200] * 2048)))
    await until(has_begun)
    await answer(embedder, embedding())
    assert large.cancel()


async def test_embeddings_that_share_a_batch_keep_to_their_attempts(embedder):
    texts = [f"Text {'and more ' * number}" for number in range(40)]
    together = await answer(embedder, embedding(texts))
    apart = await asyncio.gather(*(answer(embedder, embedding(text)) for text in texts))
    for row, response in zip(together["data"], apart, strict=True):
        assert row["embedding"] == pytest.approx(response["data"][0]["embedding"], abs=1e-5)


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (chat(), "unsupported_endpoint"),
        (embedding(dimensions=8), "unsupported_parameter"),
        (embedding([999_999]), "invalid_request"),
    ],
)
async def test_a_bad_attempt_leaves_the_embedding_model_working(embedder, bad, code):
    with pytest.raises(BadRequestError) as caught:
        await answer(embedder, bad)
    assert caught.value.code == code
    assert len((await answer(embedder, embedding(dimensions=384)))["data"][0]["embedding"]) == 384
