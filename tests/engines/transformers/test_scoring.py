"""Reranking on the transformers engine, against the library's plain use of the same models."""

import asyncio
import json
import shutil

import pytest
import pytest_asyncio
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from queue_service.engines.protocol import BadRequestError
from tests.support.attempts import (
    EMBEDDING_WEIGHTS,
    RERANKING_WEIGHTS,
    answer,
    chat,
    downloaded,
    embedding,
    model,
    ranking,
    scored,
    started,
)

pytestmark = [pytest.mark.server, pytest.mark.asyncio(loop_scope="module")]

QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Bread needs flour.", "Berlin has 3.5 million inhabitants, and many 猫.", "Paris"]


def on(weights):
    return started(model("transformers", weights=str(weights)))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine():
    async with on(RERANKING_WEIGHTS) as engine:
        yield engine


@pytest.fixture(scope="module")
def plainly():
    """The logits of pairs and their tokens, computed one at a time."""
    folder = downloaded(RERANKING_WEIGHTS)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    classifier = AutoModelForSequenceClassification.from_pretrained(folder)

    def compute(pairs, side="right", **options):
        tokenizer.truncation_side = side
        inputs = [tokenizer([q], [d], return_tensors="pt", **options) for q, d in pairs]
        with torch.inference_mode():
            logits = [classifier(**each).logits.item() for each in inputs]
        return pytest.approx(logits, abs=1e-3), sum(each.input_ids.numel() for each in inputs)

    return compute


async def scores_of(engine, *texts, **parameters):
    response = await answer(engine, scored(*texts, **parameters))
    return [row["score"] for row in response["data"]], response["usage"]["prompt_tokens"]


async def test_scores_are_the_models_own_whatever_shares_the_batch(engine, plainly):
    documents = [*DOCUMENTS, ""]
    together, apart = await asyncio.gather(
        scores_of(engine, QUERY, documents), scores_of(engine, documents, [QUERY] * 4)
    )
    assert together == plainly((QUERY, document) for document in documents)
    assert apart == plainly((document, QUERY) for document in documents)


async def test_the_passage_that_answers_is_ranked_first(engine):
    [best] = (await answer(engine, ranking(QUERY, DOCUMENTS, top_n=1)))["results"]
    assert (best["index"], best["document"]["text"]) == (1, DOCUMENTS[1])


@pytest.mark.parametrize(("limit", "side"), [(12, "right"), (13, "left"), (20, "right")])
async def test_a_pair_is_truncated_as_its_tokenizer_would(engine, plainly, limit, side):
    documents = [*DOCUMENTS, "The capital is large. " * 2000]
    options = {"truncate_prompt_tokens": limit, "truncation_side": side}
    expected = plainly([(QUERY, d) for d in documents], side, truncation=True, max_length=limit)
    assert await scores_of(engine, QUERY, documents, **options) == expected


async def test_each_side_can_be_limited_and_the_context_filled(engine, plainly):
    limits = {"max_tokens_per_query": 3, "max_tokens_per_doc": 2}
    assert await scores_of(engine, QUERY, DOCUMENTS[1], **limits) == plainly(
        [("How many people", "Berlin has")]
    )
    assert (await scores_of(engine, QUERY, "word " * 10**6, truncate_prompt_tokens=-1))[1] == 512


@pytest.mark.parametrize(
    ("bad", "code", "words"),
    [
        (chat(), "unsupported_endpoint", "only scores"),
        (embedding(), "unsupported_endpoint", "only scores"),
        (ranking("a", ["b", "word " * 509]), "context_length_exceeded", "index 1 .* 512 tokens"),
        (ranking("a", "b", truncate_prompt_tokens=4), "invalid_request", "no room"),
        (ranking("a", "b", instruction="c"), "unsupported_parameter", "`instruction`"),
    ],
)
async def test_a_bad_attempt_fails_by_name_and_alone(engine, bad, code, words):
    with pytest.raises(BadRequestError, match=words) as caught:
        await answer(engine, bad)
    assert caught.value.code == code
    assert (await answer(engine, ranking("a", "b")))["results"]


async def test_a_model_that_names_no_activation_gets_a_sigmoid(tmp_path):
    folder = shutil.copytree(downloaded(RERANKING_WEIGHTS), tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    del config["sbert_ce_default_activation_function"]
    (folder / "config.json").write_text(json.dumps(config))
    async with on(folder) as engine:
        scores, _ = await scores_of(engine, QUERY, DOCUMENTS)
        logits, _ = await scores_of(engine, QUERY, DOCUMENTS, use_activation=False)
    assert scores == pytest.approx(torch.tensor(logits).sigmoid().tolist())


async def test_an_embedding_model_scores_by_the_cosine():
    async with on(EMBEDDING_WEIGHTS) as engine:
        embedded = await answer(engine, embedding([QUERY, *DOCUMENTS]))
        scores, tokens = await scores_of(engine, QUERY, DOCUMENTS)
        cut, _ = await scores_of(engine, "Berlin has", DOCUMENTS[1], max_tokens_per_doc=2)
    query, *documents = torch.tensor([row["embedding"] for row in embedded["data"]])
    assert scores == pytest.approx([float(query @ each) for each in documents], abs=1e-5)
    assert (tokens, cut) == (embedded["usage"]["prompt_tokens"], [pytest.approx(1, abs=1e-5)])
