"""Run the engine contract on each engine."""

import json
import socket

import pytest
import pytest_asyncio

from queue_service.engines import create_engine
from queue_service.engines.protocol import BadRequestError, EngineDeadError
from queue_service.engines.simulated.server import serve
from queue_service.settings.engines import SimulatedArgs
from tests.support.attempts import (
    CHAT_WEIGHTS,
    CONTEXT,
    EMBEDDING_WEIGHTS,
    SLOTS,
    answer,
    chat,
    model,
    started,
)
from tests.support.engine_contract import EngineContract

pytestmark = [pytest.mark.server, pytest.mark.asyncio(loop_scope="module")]
module_fixture = pytest_asyncio.fixture(scope="module", loop_scope="module")

SIMULATED = {
    "slots": SLOTS,
    "context_tokens": CONTEXT,
    "token_seconds": 0.02,
    "delta_seconds": 0,
    "min_output_tokens": 20,
    "max_output_tokens": 30,
}


@pytest.fixture(scope="module", params=["simulated", "openai", "vllm", "transformers"])
def kind(request):
    return request.param


@module_fixture
async def settings(kind, stand_in_vllm):
    """A function from a real model's weights to the settings for this kind of engine."""
    async with serve(SimulatedArgs(**SIMULATED)) as url:
        options = {
            "simulated": {"args": SIMULATED},
            "openai": {"base_url": url},
            "vllm": {"command": [*stand_in_vllm, "--simulated", json.dumps(SIMULATED)]},
            "transformers": {"args": {"slots": SLOTS, "cache_tokens": CONTEXT}},
        }[kind]
        yield lambda weights: model(
            {"type": kind, **options}, weights=None if kind == "openai" else weights
        )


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
    """How much an embedding's values may vary with the batch."""
    return 1e-5


class TestContract(EngineContract):
    pass


# Real vLLM differs in these two, so they are not part of the contract.
async def test_a_limit_beyond_the_room_that_the_prompt_leaves_is_refused(engine):
    with pytest.raises(BadRequestError, match=rf"\d+ tokens.* {CONTEXT} tokens") as caught:
        await answer(engine, chat("word", max_tokens=CONTEXT))
    assert caught.value.code == "context_length_exceeded"


async def test_a_failed_start_gives_its_cause_and_can_be_stopped(kind, stand_in_vllm, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        options, weights, cause = {
            "simulated": ({"args": {"faults": {"start_error": "No luck"}}}, None, "No luck"),
            "openai": (
                {"base_url": f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"},
                None,
                "Can't connect to http://127.0.0.1",
            ),
            "vllm": ({"command": stand_in_vllm}, "s3://too-large", "ValueError: No available"),
            "transformers": ({}, str(tmp_path), "Can't load"),
        }[kind]
        engine = create_engine(model({"type": kind, **options}, weights=weights))
        with pytest.raises(EngineDeadError, match=cause):
            await engine.start()
    await engine.stop()
    with pytest.raises(EngineDeadError):
        await engine.load()
