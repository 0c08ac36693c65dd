"""A shuffled batch with long system prompts on SmolLM2, in its own order and ranked by prefix.

The prompts together are several times the engine's prefix cache. Each run has prompts of its own,
so that none finds another's in the cache, and is timed from the batch's creation to its end.
"""

import argparse
import json
import random
import time
from typing import Any

import httpx

from benchmarks.dev_stack import dev_with
from benchmarks.report import machine, spread

WORDS = "the a of to in is you that it for on are with as his they at be this from or had by"
PROMPTS, LINES_EACH, PROMPT_WORDS, MAX_TOKENS = 8, 6, 780, 4

_CPU = {"slots": 2, "cache_tokens": 3072, "prefix_cache": True}
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = {"name": "chat", "weights": _SMOL, "engine": {"type": "transformers", "args": _CPU}}


def shuffled_file(seed: int) -> bytes:
    chance, lines = random.Random(seed), []
    for prompt in range(PROMPTS):
        rules = {
            "role": "system",
            "content": " ".join(chance.choices(WORDS.split(), k=PROMPT_WORDS)),
        }
        for number in range(LINES_EACH):
            question = {"role": "user", "content": f"Question {number} on text {prompt}?"}
            limits = {"max_tokens": MAX_TOKENS, "ignore_eos": True}
            lines.append(json.dumps({"messages": [rules, question]} | limits))
    chance.shuffle(lines)
    return "\n".join(lines).encode()


def run(http: httpx.Client, content: bytes, order: str) -> tuple[float, dict[str, Any]]:
    file = http.post("/v1/files", files={"file": content}, data={"purpose": "batch"})
    asked = {"input_file_id": file.raise_for_status().json()["id"], "order": order}
    began = time.monotonic()
    batch = http.post("/v1/batches", json=asked | {"endpoint": "/v1/chat/completions"}).json()
    while batch["status"] in ("validating", "in_progress", "finalizing"):
        time.sleep(0.1)
        batch = http.get(f"/v1/batches/{batch['id']}").json()
    if batch["status"] != "completed" or batch["request_counts"]["failed"]:
        raise SystemExit(f"The batch did not go well: {batch}")
    return time.monotonic() - began, batch["usage"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    seconds: dict[str, list[float]] = {"file": [], "prefix": []}
    hits: dict[str, list[float]] = {"file": [], "prefix": []}
    print(machine())
    with (
        dev_with({"models": [MODEL]}) as facts,
        httpx.Client(base_url=facts["url"], timeout=120, trust_env=False) as http,
    ):
        run(http, b'{"prompt": "Warm up", "max_tokens": 1}', "file")
        for seed, order in enumerate([*seconds] * options.repeats):
            took, usage = run(http, shuffled_file(seed), order)
            seconds[order].append(took)
            hits[order].append(
                usage["input_tokens_details"]["cached_tokens"] / usage["input_tokens"]
            )
    lines = PROMPTS * LINES_EACH
    print(f"{lines:,} lines of {usage['input_tokens'] // lines:,} tokens, {PROMPTS} prompts")
    for order, times in seconds.items():
        rate = spread(hits[order], ".1%") if any(hits[order]) else "none reported"
        print(f"{order} order: {spread(times, '.1f')} s, prompt tokens from the cache: {rate}")
    ratios = [plain / ranked for plain, ranked in zip(*seconds.values(), strict=True)]
    print(f"file order takes {spread(ratios, '.2f')} times as long")


if __name__ == "__main__":
    main()
