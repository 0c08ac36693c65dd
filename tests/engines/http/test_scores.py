"""Reranking and scoring on servers whose replies differ from vLLM's."""

import pytest

from queue_service.consumers.replica.watchdog import Watchdog
from queue_service.engines.protocol import BadRequestError, TransientError
from tests.support.attempts import NAME, answer, ranking, scored
from tests.support.scripted_server import engine_on


def ranks(server, *results):
    listed = [{"index": index, "relevance_score": score} for index, score in results]
    server.replies({"results": listed, "usage": {"prompt_tokens": 7}}, path="/v1/rerank")


async def test_results_are_sorted_cut_and_given_their_documents(server):
    ranks(server, (0, -1), (1, 0.5), (2, 0))
    async with engine_on(server) as engine:
        response = await answer(engine, ranking("q", ["a", "b", "c"], top_n=2))
    found = [(r["index"], r["document"]["text"], r["relevance_score"]) for r in response["results"]]
    assert (found, response["usage"]) == ([(1, "b", 0.5), (2, "c", 0)], {"prompt_tokens": 7})
    assert server.bodies == [
        {"model": "theirs", "query": "q", "documents": ["a", "b", "c"], "top_n": 2}
    ]


@pytest.mark.parametrize(
    "results", [[], [(0, 1)], [(0, 1), (0, 1)], [(0, 1), (2, 1)], [(0, 1), (1, None)]]
)
async def test_a_ranking_that_is_not_whole_is_retried(server, results):
    ranks(server, *results)
    async with engine_on(server) as engine:
        with pytest.raises(TransientError):
            await answer(engine, ranking("q", ["a", "b"]))


async def test_the_watchdog_tests_a_server_that_only_reranks(server):
    ranks(server, (0, 1))
    async with engine_on(server) as engine:
        assert await Watchdog(NAME, 30).is_healthy(engine)
        server.replies({}, 500, path="/v1/rerank")
        assert not await Watchdog(NAME, 30).is_healthy(engine)


async def test_tenants_share_no_cached_prefix_or_media_on_vllm(server):
    server.lists("theirs", owned_by="vllm")
    ranks(server, (0, 1))
    image = {"content": [{"type": "image_url", "image_url": {"url": "data:,"}, "uuid": "same"}]}
    async with engine_on(server) as engine:
        for tenant in "ab":
            await answer(engine, ranking(image, [image], tenant=tenant))
    assert len({body["cache_salt"] for body in server.bodies}) == 2
    sent = [each for body in server.bodies for each in (body["query"], *body["documents"])]
    assert len({each["content"][0]["uuid"] for each in sent} - {"same"}) == 2


async def test_llama_cpp_scores_through_one_ranking_for_each_query(server):
    server.lists("theirs", owned_by="llamacpp")
    ranks(server, (1, 2.5), (0, -1))
    async with engine_on(server) as engine:
        response = await answer(engine, scored(["p", "q", "p", "q"], ["a", "b", "c", "d"]))
        with pytest.raises(BadRequestError, match="`max_tokens_per_doc`"):
            await answer(engine, scored("p", "a", max_tokens_per_doc=5))
    assert [row["score"] for row in response["data"]] == [-1, -1, 2.5, 2.5]
    assert response["usage"]["prompt_tokens"] == 14
    assert [(b["query"], b["documents"]) for b in server.bodies] == [
        ("p", ["a", "c"]),
        ("q", ["b", "d"]),
    ]
