"""The transformers engine on an NVIDIA GPU. The weights are random, so nothing is downloaded."""

import asyncio
import logging
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from queue_service.engines import create_engine
from queue_service.engines.protocol import EngineDeadError
from tests.support.attempts import (
    answer,
    checkpoints,
    completion,
    events_of,
    model,
    outcome,
    resumed,
    running,
    started,
    text,
    until,
    until_load,
)

pytestmark = [
    pytest.mark.server,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]

MIB = 1 << 20
# cuBLAS keeps a workspace for each thread that has used it.
WORKSPACES = 200 * MIB


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def weights(request, tmp_path_factory):
    """A Llama of 500 million parameters, with one token for each byte, and an end token."""
    folder = tmp_path_factory.mktemp(request.param)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=257,
        eos_token_id=256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=2,
    )
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=request.param).save_pretrained(folder)
    torch.cuda.empty_cache()
    return str(folder)


@pytest.fixture(autouse=True)
def no_logs():
    """pytest keeps each log record, and a logged error's traceback keeps the model."""
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def on_gpu(weights, **args):
    return model({"type": "transformers", "args": args}, weights=weights, accelerator={"count": 1})


def greedy(prompt="Once upon a time", tokens=8):
    return completion(prompt, max_tokens=tokens, temperature=0, ignore_eos=True)


@contextmanager
def gpu_with_room_for(size):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


async def test_a_model_without_an_accelerator_leaves_the_gpu_to_others(weights):
    before = torch.cuda.memory_allocated()
    async with started(model("transformers", weights=weights)) as engine:
        await answer(engine, greedy(tokens=1))
        assert torch.cuda.memory_allocated() <= before


async def test_a_full_batch_gives_each_request_its_own_answer(weights):
    prompts = [f"{number} " * (number + 1) for number in range(40)]
    async with started(on_gpu(weights, slots=32)) as engine:
        alone = [text(await answer(engine, greedy(prompt, 4))) for prompt in prompts]
        together = await asyncio.gather(*(answer(engine, greedy(p, 4)) for p in prompts))
    same = sum(text(response) == first for response, first in zip(together, alone, strict=True))
    # In bfloat16 a near tie between two tokens can go either way.
    assert same >= (40 if "float32" in weights else 30)
    assert len(set(alone)) > 10


async def test_a_cancelled_request_leaves_the_batch_and_its_neighbour_resumes(weights):
    async with started(on_gpu(weights)) as engine:
        async with running(engine, greedy("Go on", 2000)):
            events = await events_of(engine, request := greedy(tokens=12))
        await until_load(engine, 0, 0)
        cuts = checkpoints(events)
        runs = await asyncio.gather(*(resumed(engine, request, cut) for cut in cuts))
    same = sum(outcome(response) == outcome(events[-1].response) for response, _ in runs)
    assert same >= (len(cuts) if "float32" in weights else 1)


async def test_a_batch_mixes_schemas_penalties_and_logprobs(weights):
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 2, "maxItems": 2}
    options = {"structured_outputs": {"json": schema}, "logprobs": 2, "logit_bias": {"7": 1}}
    options |= {"presence_penalty": 1, "repetition_penalty": 1.2, "top_p": 0.99, "temperature": 2}
    attempts = [completion(seed=seed % 12, **options) for seed in range(24)]
    async with started(on_gpu(weights, slots=32)) as engine:
        responses = await asyncio.gather(*(answer(engine, each) for each in attempts))
    assert all(re.fullmatch(r'\["[ab]", "[ab]"\]', text(response)) for response in responses)
    assert len(set(map(text, responses))) > 1
    assert all("".join(r["choices"][0]["logprobs"]["tokens"]) == text(r) for r in responses)


async def test_a_stopped_engine_frees_its_memory(weights):
    before = torch.cuda.memory_reserved()
    async with started(on_gpu(weights)) as engine:
        await answer(engine, greedy())
        assert torch.cuda.memory_reserved() > before + 900 * MIB
    assert torch.cuda.memory_reserved() < before + WORKSPACES


@pytest.mark.parametrize(("room", "cache_tokens"), [(600, 8192), (3000, 1 << 20)])
async def test_weights_or_a_cache_that_do_not_fit_fail_the_start(weights, room, cache_tokens):
    before = torch.cuda.memory_reserved()
    engine = create_engine(on_gpu(weights, cache_tokens=cache_tokens))
    with gpu_with_room_for(room * MIB), pytest.raises(EngineDeadError, match=r"(?i)memory"):
        await engine.start()
    await engine.stop()
    assert torch.cuda.memory_reserved() < before + WORKSPACES


async def test_an_engine_that_runs_out_of_memory_is_replaced_in_the_same_room(weights):
    before = torch.cuda.memory_reserved()
    async with started(on_gpu(weights)) as engine:
        expected = text(await answer(engine, greedy()))
        room = torch.cuda.memory_reserved() - before + WORKSPACES
        with gpu_with_room_for(0), pytest.raises(EngineDeadError, match="out of memory"):
            await answer(engine, greedy("long " * 400))
    with gpu_with_room_for(before + room - torch.cuda.memory_reserved()):
        async with started(on_gpu(weights)) as engine:
            assert text(await answer(engine, greedy())) == expected


def in_a_process(weights, then):
    program = f"""
import asyncio, torch
from tests.engines.transformers.test_cuda import answer, create_engine, greedy, on_gpu
async def main():
    engine = create_engine(on_gpu({weights!r}))
    await engine.start()
    await answer(engine, greedy())
    {then}
asyncio.run(main())
"""
    return subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


async def test_a_killed_engine_frees_its_memory(weights):
    async def is_free():
        return torch.cuda.mem_get_info()[0] >= before - MIB

    before = torch.cuda.mem_get_info()[0]
    with in_a_process(weights, "print('ready', flush=True); await asyncio.sleep(60)") as process:
        assert "ready\n" in iter(process.stdout.readline, "")
        assert torch.cuda.mem_get_info()[0] < before - 900 * MIB
        process.kill()
    await until(is_free)


def test_a_cuda_error_that_outlasts_the_engine_asks_for_a_new_process(weights):
    bad_index = "torch.zeros(1, device='cuda')[torch.tensor([9], device='cuda')]"
    run = "await asyncio.gather(answer(engine, greedy()), return_exceptions=True)"
    output, _ = in_a_process(weights, f"{bad_index}; {run}; await engine.stop()").communicate()
    assert "EngineStuckError: The GPU" in output
