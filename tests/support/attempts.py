"""Build attempts, run them on an engine, and validate every answer against OpenAI's types."""

import asyncio
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import orjson
import psutil
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from queue_service.engines import create_engine, downloads
from queue_service.engines.protocol import Answer, Attempt, Checkpoint, Delta
from queue_service.engines.weights import WeightsSpec
from queue_service.protocol.bodies import (
    BODIES,
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    POOLING,
    RERANK,
    SCORE,
)
from queue_service.settings import ModelSettings
from tests.support import ROOT

CHAT_WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_WEIGHTS = "sentence-transformers/all-MiniLM-L6-v2"
RERANKING_WEIGHTS = "cross-encoder/ms-marco-MiniLM-L6-v2"
NAME = "ours"
SLOTS, CONTEXT = 2, 2048
"""The size of an engine under the shared contract tests."""
STAND_IN = (sys.executable, str(ROOT / "tests/support/stand_in_vllm.py"))
"""A `command` for the vllm engine that serves the simulated engine."""

TYPES = {CHAT: ChatCompletion, COMPLETIONS: Completion, EMBEDDINGS: CreateEmbeddingResponse}


def model(engine, **settings):
    return ModelSettings.model_validate({"name": NAME, "engine": engine, **settings})


def downloaded(name):
    """Download the weights and return their folder. Uses a thread, as a loop may be running."""
    with ThreadPoolExecutor() as pool:
        return Path(
            pool.submit(asyncio.run, downloads.provide(WeightsSpec(name), 60)).result().folder
        )


@asynccontextmanager
async def started(settings):
    engine = create_engine(settings)
    try:
        await engine.start()
        yield engine
    finally:
        await engine.stop()


def attempt(url, body, tenant="default"):
    body = {"model": NAME} | body
    BODIES[url].model_validate(body)
    return Attempt(uuid.uuid4().hex, tenant, url, body)


def chat(prompt="Hi", tenant="default", **parameters):
    return attempt(CHAT, {"messages": [{"role": "user", "content": prompt}]} | parameters, tenant)


def completion(prompt="Once", **parameters):
    return attempt(COMPLETIONS, {"prompt": prompt} | parameters)


def embedding(inputs="Hi", **parameters):
    return attempt(EMBEDDINGS, {"input": inputs} | parameters)


def ranking(query, documents, tenant="default", **parameters):
    return attempt(RERANK, {"query": query, "documents": documents} | parameters, tenant)


def scored(queries, documents, **parameters):
    return attempt(SCORE, {"queries": queries, "documents": documents} | parameters)


def endless(**parameters):
    """An attempt that outlasts any test."""
    return chat("Tell a story.", max_tokens=1900, ignore_eos=True, **parameters)


async def events_of(engine, attempt):
    return [event async for event in engine.run(attempt)]


async def answer(engine, attempt):
    return checked(attempt, await events_of(engine, attempt))


async def resumed(engine, attempt, checkpoint):
    """Resume from the checkpoint, without a restart. Return the response and new checkpoints."""
    attempt = replace(attempt, id=uuid.uuid4().hex, checkpoint=checkpoint)
    events = [Delta(checkpoint.text, checkpoint.token_ids), *await events_of(engine, attempt)]
    return checked(attempt, events), checkpoints(events)[1:]


def checkpoints(events):
    """Return every checkpoint that a replica could have saved during a run."""
    found = [Checkpoint("", ())]
    for delta in events[:-1]:
        if delta.token_ids is None:
            break
        found.append(Checkpoint(found[-1].text + delta.text, found[-1].token_ids + delta.token_ids))
    return [checkpoint for checkpoint in found if checkpoint.token_ids]


def outcome(response):
    """Return the parts of a response that must not depend on interruptions."""
    counts = [response["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")]
    return text(response), response["choices"][0]["finish_reason"], response["object"], counts


def checked(attempt, events):
    """Return the response, after the checks that apply to every run on every engine."""
    *deltas, last = events
    assert isinstance(last, Answer)
    assert all(isinstance(delta, Delta) for delta in deltas)
    response = last.response
    assert orjson.loads(orjson.dumps(response)) == response
    assert response["model"] == NAME
    if attempt.url in TYPES and attempt.body.get("encoding_format") != "base64":
        TYPES[attempt.url].model_validate(response)
    if attempt.url not in POOLING:
        assert "".join(delta.text for delta in deltas) == (text(response) or "")
    return response


def text(response, index=0):
    choice = response["choices"][index]
    return choice["message"]["content"] if "message" in choice else choice["text"]


@asynccontextmanager
async def running(engine, attempt):
    """Run an attempt until its first output, and cancel it on exit."""
    events = engine.run(attempt)
    try:
        assert isinstance(await anext(events), Delta)
        yield events
    finally:
        await events.aclose()


async def until(condition):
    """Wait until the async `condition` returns true, for at most 30 s."""
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.01)


async def until_load(engine, running, waiting):
    async def reached():
        load = await engine.load()
        return (load.running, load.waiting) == (running, waiting)

    await until(reached)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
