"""vLLM's processes: how they fail to start, die, and are ended."""

import asyncio
import subprocess
import sys

import pytest

from queue_service.engines.protocol import BadRequestError, EngineDeadError
from tests.real_vllm import official
from tests.support.attempts import (
    answer,
    chat,
    completion,
    endless,
    is_alive,
    running,
    started,
    text,
    until_load,
)
from tests.support.service import eventually

pytestmark = official.on_one_loop

REPLICA = """
import asyncio, sys
from queue_service.engines import ModelSettings, create_engine
asyncio.run(create_engine(ModelSettings.model_validate_json(sys.argv[1])).start())
print("started", flush=True)
sys.stdin.read()
"""
CHAT_ML = {
    **{role: f"<|im_start|>{role}\n{{instruction}}<|im_end|>\n" for role in ("system", "user")},
    "assistant": "<|im_start|>assistant\n{instruction}<|im_end|>\n",
    "trailing_assistant": "<|im_start|>assistant\n",
    "default_system_message": "Be brief.",
}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"no_such_flag": 1}, "unrecognized arguments: --no-such-flag"),
        ({"max_model_len": 10**6}, "max_model_len .*is greater than"),
        ({"num_gpu_blocks_override": 8}, "KV cache"),
    ],
    ids=["the parser", "the config", "the core"],
)
async def test_a_failed_start_gives_its_cause(settings, args, cause):
    with pytest.raises(EngineDeadError, match=cause):
        async with started(settings(args=args)):
            pass


async def test_a_killed_core_is_a_death_to_all_and_leaves_nothing(settings, capfd):
    async with started(settings(prompt_format=CHAT_ML)) as engine:
        await check_the_prompt_format(engine)
        with pytest.raises(BadRequestError):
            await answer(engine, chat("private", structured_outputs={"regex": "private("}))
        process_tree = official.process_tree()
        attempts = [chat("private", max_tokens=1900, ignore_eos=True) for _ in range(3)]
        held = [asyncio.create_task(answer(engine, attempt)) for attempt in attempts]
        await until_load(engine, running=2, waiting=1)
        official.named("EngineCore")[0].kill()
        errors = await asyncio.gather(*held, return_exceptions=True)
        assert {type(error) for error in errors} == {EngineDeadError}
        with pytest.raises(EngineDeadError):
            await engine.load()
    assert not any(is_alive(process.pid) for process in process_tree)
    log = capfd.readouterr().err
    assert "EngineDeadError" in log
    assert "private" not in log


async def check_the_prompt_format(engine):
    """Called from another test, to avoid starting vLLM again."""
    ours = await answer(engine, chat("{{ 7*7 }}", temperature=0, max_tokens=5))
    prompt = CHAT_ML["system"].format(instruction="Be brief.")
    prompt += CHAT_ML["user"].format(instruction="{{ 7*7 }}") + CHAT_ML["trailing_assistant"]
    spelt = await answer(engine, completion(prompt, temperature=0, max_tokens=5))
    assert (text(ours), ours["usage"]["total_tokens"]) == (
        text(spelt),
        spelt["usage"]["total_tokens"],
    )


async def test_no_process_outlives_a_killed_replica(settings):
    words = [sys.executable, "-c", REPLICA, settings().model_dump_json()]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as replica:
        try:
            assert replica.stdout.readline() == b"started\n"
            process_tree = official.process_tree(replica.pid)
            assert official.named("EngineCore", replica.pid)
        finally:
            replica.kill()
    eventually(lambda: not any(is_alive(process.pid) for process in process_tree))


async def test_a_killed_worker_of_several_is_a_death_and_leaves_nothing(settings):
    official.needs_no_device()
    # The model's nine heads can't be split in two.
    async with started(settings(accelerator={"count": 3})) as engine:
        assert "Paris" in text(await answer(engine, chat("The capital of France?", temperature=0)))
        process_tree, workers = official.process_tree(), official.named("Worker")
        assert len(workers) == 3
        async with running(engine, endless()) as events:
            workers[-1].kill()
            with pytest.raises(EngineDeadError):
                async for _ in events:
                    pass
    assert not any(is_alive(process.pid) for process in process_tree)
