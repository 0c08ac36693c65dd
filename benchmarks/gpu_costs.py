"""What a model of Llama 3.1 8B's shape costs on this GPU, in bfloat16 and with random weights.

The first two tables time the model alone, the way that a serving engine runs it: with fused
attention, and each decode step as one CUDA graph. They give the simulated accelerator its costs.
The last times the `transformers` engine. It needs 55 GB of GPU memory and 17 GB of disk.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from tokenizers import Tokenizer, models
from torch.nn.functional import scaled_dot_product_attention
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from benchmarks.report import machine, spread
from queue_service.engines import create_engine
from queue_service.engines.protocol import Attempt
from queue_service.protocol.bodies import COMPLETIONS
from queue_service.settings import ModelSettings

LLAMA_8B = LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131_072,
)
SEQUENCES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
PROMPT_TOKENS, ANSWER_TOKENS = 256, 32


def seconds_of(work: Callable[[], Any]) -> list[float]:
    """Twenty timings, after three to warm up."""
    times = []
    for _ in range(23):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return times[3:]


def time_prefill(model: Any, tokens: int) -> list[float]:
    ids = torch.randint(LLAMA_8B.vocab_size, (1, tokens))
    return seconds_of(lambda: model(ids, use_cache=False, logits_to_keep=1))


def time_decode(model: Any, sequences: int, context: int) -> list[float]:
    heads, width = LLAMA_8B.num_key_value_heads, LLAMA_8B.head_dim
    shape = (2, sequences, heads, context, width)
    caches = [torch.randn(shape, dtype=torch.bfloat16) for _ in model.model.layers]

    def attend(layer: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
        keys, values = caches[layer.layer_idx]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        # Query heads that share a key head go in as its rows, so that the cache is read once.
        rows = query.reshape(sequences, heads, -1, width)
        output = scaled_dot_product_attention(rows, keys, values)
        return output.reshape(sequences, 1, -1, width), None

    def step() -> None:
        model(ids, position_ids=positions, use_cache=False).logits.argmax(-1)

    AttentionInterface.register("full_cache", attend)
    model.set_attn_implementation("full_cache")
    ids = torch.randint(LLAMA_8B.vocab_size, (sequences, 1))
    positions = torch.full_like(ids, context - 1)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    times = seconds_of(graph.replay)
    model.set_attn_implementation("sdpa")
    caches.clear()
    return times


def time_model(model: Any) -> None:
    for tokens in (512, 2048, 8192):
        rates = [tokens / seconds for seconds in time_prefill(model, tokens)]
        print(f"a prompt of {tokens}: {spread(rates, ',.0f')} tokens a second")
    for context in (512, 1024):
        medians = []
        for sequences in SEQUENCES:
            times = [1000 * seconds for seconds in time_decode(model, sequences, context)]
            medians.append(statistics.median(times))
            print(f"a step of {sequences} sequences of {context}: {spread(times, '.2f')} ms")
        each, base = statistics.linear_regression(SEQUENCES, medians)
        print(f"the best line: {base:.2f} ms, and {1000 * each:.1f} µs for each sequence")


async def time_engine(folder: str, slots: int) -> None:
    async def run(number: int, temperature: float) -> None:
        body = {"model": "llama", "prompt": [number] * PROMPT_TOKENS, "max_tokens": ANSWER_TOKENS}
        body |= {"temperature": temperature, "ignore_eos": True}
        async for _ in engine.run(Attempt(str(number), "default", COMPLETIONS, body)):
            pass

    args = {"slots": slots, "cache_tokens": 512 * slots}
    settings = {"name": "llama", "weights": folder, "accelerator": {"count": 1}}
    settings |= {"engine": {"type": "transformers", "args": args}}
    engine = create_engine(ModelSettings.model_validate(settings))
    await engine.start()
    await run(0, 0)
    for temperature in (0, 1):
        began = time.perf_counter()
        await asyncio.gather(*(run(number, temperature) for number in range(slots)))
        rate = slots * ANSWER_TOKENS / (time.perf_counter() - began)
        print(f"the engine, {slots} slots, temperature {temperature}: {rate:,.0f} tokens a second")
    await engine.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, nargs="*", default=[1, 16, 64])
    slot_counts = parser.parse_args().slots
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {machine()}")
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda"), torch.inference_mode():
            model = AutoModelForCausalLM.from_config(LLAMA_8B, dtype=torch.bfloat16).eval()
            time_model(model)
        model.save_pretrained(folder)
        del model
        words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(LLAMA_8B.vocab_size)}, "w0"))
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        for slots in slot_counts:
            asyncio.run(time_engine(folder, slots))


if __name__ == "__main__":
    main()
