"""The tests that every engine must pass."""

import asyncio
import base64
import math
import re
import struct
from dataclasses import replace

import pytest

from queue_service.engines import create_engine
from queue_service.engines.protocol import BadRequestError, Checkpoint, EngineDeadError, Restart
from tests.support.attempts import (
    CHAT_WEIGHTS,
    CONTEXT,
    SLOTS,
    answer,
    chat,
    checked,
    checkpoints,
    completion,
    embedding,
    endless,
    events_of,
    outcome,
    ranking,
    resumed,
    running,
    scored,
    started,
    text,
    until,
    until_load,
)


class EngineContract:
    """Subclass this where the fixtures `settings`, `engine`, `embedder` and `rounding` exist."""

    async def test_a_chat_runs_to_its_end(self, engine):
        response = await answer(engine, chat("What is the capital of France?", temperature=0))
        usage = response["usage"]
        assert text(response)
        assert response["choices"][0]["finish_reason"] == "stop"
        assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]

    @pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
    async def test_a_limit_cuts_the_answer(self, engine, limit):
        response = await answer(engine, chat(ignore_eos=True, **{limit: 3}))
        assert response["usage"]["completion_tokens"] == 3
        assert response["choices"][0]["finish_reason"] == "length"

    async def test_a_completion_with_no_limit_goes_past_sixteen_tokens(self, engine):
        counting = completion("1, 2, 3, 4, 5,", temperature=0, stop="13")
        response = await answer(engine, counting)
        assert response["usage"]["completion_tokens"] > 16
        assert response["choices"][0]["finish_reason"] == "stop"

    async def test_each_prompt_of_a_completion_gets_its_choice(self, engine):
        prompts = ["Once upon", "The capital of France"]
        both = await answer(engine, completion(prompts, max_tokens=3, temperature=0))
        second = await answer(engine, completion(prompts[1], max_tokens=3, temperature=0))
        assert [choice["index"] for choice in both["choices"]] == [0, 1]
        assert text(both, 1) == text(second) != text(both, 0)

    async def test_a_prompt_may_be_token_ids(self, engine):
        response = await answer(engine, completion([504, 3575, 282], max_tokens=2))
        assert response["usage"]["prompt_tokens"] == 3

    async def test_a_top_p_of_zero_takes_the_likeliest_token(self, engine):
        options = {"prompt": "Tell a story.", "max_tokens": 8}
        greedy = text(await answer(engine, chat(temperature=0, **options)))
        assert text(await answer(engine, chat(top_p=0, temperature=2, **options))) == greedy

    async def test_an_echo_may_be_all_of_the_answer(self, engine):
        response = await answer(engine, completion("Once upon a time", max_tokens=0, echo=True))
        assert (text(response), response["usage"]["completion_tokens"]) == ("Once upon a time", 0)

    async def test_a_truncated_prompt_keeps_its_end(self, engine):
        prompts = [start + " one two" * 8 for start in ("Cats", "Dogs")]
        options = {"truncate_prompt_tokens": 8, "max_tokens": 2, "temperature": 0}
        first, second = [await answer(engine, completion(prompt, **options)) for prompt in prompts]
        assert outcome(first) == outcome(second)
        assert first["usage"]["prompt_tokens"] == 8

    async def test_a_prompt_may_be_truncated_to_what_leaves_the_answer_room(self, engine):
        options = {"truncate_prompt_tokens": -1, "max_tokens": CONTEXT - 8, "temperature": 0}
        response = await answer(engine, completion(" one two" * CONTEXT, stop=" ", **options))
        assert response["usage"]["prompt_tokens"] == 8

    async def test_a_truncated_input_keeps_its_start(self, embedder):
        inputs = ["one two " * 9 + end * CONTEXT for end in ("cats ", "dogs ")]
        response = await answer(embedder, embedding(inputs, truncate_prompt_tokens=8))
        first, second = (row["embedding"] for row in response["data"])
        assert first == pytest.approx(second, abs=1e-3)
        assert response["usage"]["prompt_tokens"] == 16

    async def test_a_stop_string_ends_the_answer_and_is_left_out(self, engine):
        options = {"prompt": "Why is the sky blue?", "max_tokens": 8, "temperature": 0}
        whole = text(await answer(engine, chat(**options)))
        stop = whole[9:17]
        response = await answer(engine, chat(stop=["never", stop], **options))
        assert text(response) == whole[: whole.index(stop)]
        assert response["choices"][0]["finish_reason"] == "stop"
        assert response["usage"]["completion_tokens"] < 8

    async def test_a_chat_resumes_to_its_end(self, engine):
        whole = await check_last_checkpoints(
            engine, chat("The capital of France?", temperature=0), 3
        )
        assert whole["choices"][0]["finish_reason"] == "stop"

    async def test_a_completion_resumes_through_split_characters_to_its_limit(self, engine):
        attempt = completion("猫🦉 猫🦉 猫🦉 猫🦉", temperature=0, max_tokens=7)
        whole = await check_last_checkpoints(engine, attempt, 6)
        assert whole["choices"][0]["finish_reason"] == "length"

    async def test_a_stop_string_is_found_across_a_checkpoint(self, engine):
        options = {"prompt": "Why is the sky blue?", "max_tokens": 10, "temperature": 0}
        stop = text(await answer(engine, chat(**options)))[22:33]
        whole = await check_last_checkpoints(engine, chat(stop=stop, **options), 4)
        assert whole["choices"][0]["finish_reason"] == "stop"

    async def test_an_answer_that_resuming_would_change_starts_over(self, engine):
        attempt = chat(seed=1, max_tokens=3)
        first, *events = await events_of(
            engine, replace(attempt, checkpoint=Checkpoint("A", (49,)))
        )
        assert first == Restart()
        assert outcome(checked(attempt, events)) == outcome(await answer(engine, attempt))

    async def test_progress_changes_only_with_work(self, engine):
        async def is_still():
            before = (await engine.load()).progress
            await asyncio.sleep(0.2)
            return (await engine.load()).progress == before

        await until(is_still)
        idle = (await engine.load()).progress
        await answer(engine, chat(max_tokens=2))
        assert (await engine.load()).progress not in (None, idle)

    async def test_a_later_short_attempt_overtakes_a_long_one(self, engine):
        async with running(engine, endless()):
            await answer(engine, chat(max_tokens=2))
            await until_load(engine, running=1, waiting=0)

    async def test_closing_an_attempt_gives_its_slot_to_one_that_waits(self, engine):
        async with running(engine, endless()) as first, running(engine, endless()):
            waiter = asyncio.create_task(answer(engine, chat(max_tokens=2)))
            await until_load(engine, running=SLOTS, waiting=1)
            await first.aclose()
            assert (await waiter)["usage"]["completion_tokens"] == 2
        await until_load(engine, running=0, waiting=0)

    async def test_cancelling_frees_running_and_waiting_attempts(self, engine):
        tasks = [asyncio.create_task(answer(engine, endless())) for _ in range(SLOTS + 2)]
        await until_load(engine, running=SLOTS, waiting=2)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await until_load(engine, running=0, waiting=0)
        assert all(task.cancelled() for task in tasks)

    @pytest.mark.parametrize(
        "too_long",
        [
            chat("word " * 3000),
            completion("word " * 3000),
            chat("word " * 2_000_000),
            chat("word", max_tokens=CONTEXT + 1),
        ],
        ids=["chat", "completion", "10 MB", "max_tokens"],
    )
    async def test_a_prompt_beyond_the_context_fails_alone_and_names_lengths(
        self, engine, too_long
    ):
        neighbour = asyncio.create_task(answer(engine, chat(max_tokens=2, ignore_eos=True)))
        with pytest.raises(BadRequestError, match=rf"\b{CONTEXT}\b") as caught:
            await answer(engine, too_long)
        assert max(map(int, re.findall(r"\d+", str(caught.value)))) > CONTEXT
        assert caught.value.code == "context_length_exceeded"
        assert (await neighbour)["usage"]["completion_tokens"] == 2

    async def test_a_nul_reaches_the_model(self, engine):
        plain = await answer(engine, chat("abcd", max_tokens=1))
        with_nul = await answer(engine, chat("ab\0cd", max_tokens=1))
        assert with_nul["usage"]["prompt_tokens"] > plain["usage"]["prompt_tokens"]

    async def test_embeddings_are_unit_vectors_in_the_order_of_the_inputs(self, embedder, rounding):
        both = await answer(embedder, embedding(["A much longer text, to force padding.", "A cat"]))
        alone = await answer(embedder, embedding("A cat"))
        first, second = (row["embedding"] for row in both["data"])
        assert math.hypot(*first) == pytest.approx(1, abs=1e-4)
        assert second == pytest.approx(alone["data"][0]["embedding"], abs=rounding)
        assert first != second
        assert both["usage"]["prompt_tokens"] > alone["usage"]["prompt_tokens"]

    async def test_base64_holds_the_same_embedding(self, embedder):
        floats = (await answer(embedder, embedding()))["data"][0]["embedding"]
        packed = (await answer(embedder, embedding(encoding_format="base64")))["data"][0][
            "embedding"
        ]
        unpacked = struct.unpack(f"<{len(floats)}f", base64.b64decode(packed))
        assert list(unpacked) == pytest.approx(floats, abs=1e-6)

    async def test_an_input_beyond_the_context_is_refused(self, embedder):
        with pytest.raises(BadRequestError) as caught:
            await answer(embedder, embedding(["short", "word " * 3000]))
        assert caught.value.code == "context_length_exceeded"

    async def test_a_ranking_has_the_scores_of_its_pairs_best_first(self, embedder, rounding):
        query, documents = "a red cat", ["Tax law", "The red cat sleeps", "A car"]
        scores = await answer(embedder, scored(query, documents))
        paired = await answer(embedder, scored([query, "Tax law"], [documents[1], documents[0]]))
        top = await answer(embedder, ranking(query, documents, top_n=2))
        bare = await answer(embedder, ranking(query, documents, return_documents=False))
        tax, cat, _ = (row["score"] for row in scores["data"])
        assert paired["data"][0]["score"] == pytest.approx(cat, abs=rounding)
        assert paired["data"][1]["score"] > tax
        assert [result["document"]["text"] for result in top["results"]] == documents[1:]
        assert top["results"][0]["relevance_score"] == pytest.approx(cat, abs=rounding)
        assert [list(result) for result in bare["results"]] == [["index", "relevance_score"]] * 3
        assert top["usage"]["prompt_tokens"] == scores["usage"]["total_tokens"] > 0

    async def test_a_document_beyond_the_context_is_refused_unless_truncated(self, embedder):
        documents = ["short", "word " * 1700]
        with pytest.raises(BadRequestError) as caught:
            await answer(embedder, ranking("a", documents))
        assert caught.value.code == "context_length_exceeded"
        for cut in ({"truncate_prompt_tokens": 16}, {"max_tokens_per_doc": 8}):
            assert (await answer(embedder, ranking("a", documents, **cut)))["usage"][
                "total_tokens"
            ] < 30

    async def test_stopping_ends_what_runs_and_what_waits(self, settings):
        async with started(settings(CHAT_WEIGHTS)) as engine, running(engine, endless()) as unread:
            tasks = [asyncio.create_task(answer(engine, endless())) for _ in range(SLOTS)]
            await until_load(engine, running=SLOTS, waiting=1)
            await engine.stop()
            with pytest.raises(EngineDeadError):
                async for _ in unread:
                    pass
            errors = await asyncio.gather(*tasks, return_exceptions=True)
        assert {type(error) for error in errors} == {EngineDeadError}
        with pytest.raises(EngineDeadError):
            await engine.load()
        with pytest.raises(EngineDeadError):
            await answer(engine, chat())

    async def test_a_cancelled_start_can_be_stopped(self, settings):
        engine = create_engine(settings(CHAT_WEIGHTS))
        starting = asyncio.create_task(engine.start())
        await asyncio.sleep(0)
        starting.cancel()
        await asyncio.wait([starting])
        await engine.stop()
        with pytest.raises(EngineDeadError):
            await engine.load()


async def check_last_checkpoints(engine, attempt, count):
    """Check that resuming from each of the last checkpoints gives the uninterrupted answer."""
    cuts = []
    async with asyncio.timeout(30):
        # A delayed reader gets a short answer in one delta, which has no checkpoint.
        while not cuts:
            events = await events_of(engine, attempt)
            cuts = [cut for cut in checkpoints(events) if cut.text or "stop" not in attempt.body]
    whole = checked(attempt, events)
    runs = await asyncio.gather(*(resumed(engine, attempt, cut) for cut in cuts[-count:]))
    assert [outcome(response) for response, _ in runs] == [outcome(whole)] * len(runs)
    return whole
