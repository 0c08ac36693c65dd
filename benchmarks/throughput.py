"""Tokens a second through the whole service, beside a bare asyncio client on the same engine.

The bare client has the engine in its own process and gives it every prompt at once, so no slot is
ever idle: it is the ceiling. Both sides are timed from the first submit to the last answer in the
caller's hands, and must give the same texts.
"""

import argparse
import asyncio
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from benchmarks.report import machine, spread
from queue_service import Client
from queue_service.bodies import CHAT
from queue_service.engines import create_engine
from queue_service.engines.protocol import Answer, Attempt
from queue_service.local.stack import running_stack
from queue_service.settings import ModelSettings


@dataclass(frozen=True)
class Run:
    seconds: float
    responses: list[dict[str, Any]]

    @property
    def texts(self) -> list[str]:
        return [response["choices"][0]["message"]["content"] for response in self.responses]

    @property
    def rate(self) -> float:
        return sum(int(r["usage"]["completion_tokens"]) for r in self.responses) / self.seconds


async def run_bare(model: ModelSettings, prompts: list[str]) -> Run:
    engine = create_engine(model)
    await engine.start()

    async def ask(index: int, prompt: str) -> dict[str, Any]:
        body = {"model": model.name, "messages": [{"role": "user", "content": prompt}]}
        events = engine.run(Attempt(str(index), "default", CHAT, body))
        [answer] = [event async for event in events if isinstance(event, Answer)]
        return answer.response

    started = time.perf_counter()
    responses = await asyncio.gather(*(ask(*item) for item in enumerate(prompts)))
    seconds = time.perf_counter() - started
    await engine.stop()
    return Run(seconds, responses)


def run_queued(client: Client, prompts: list[str]) -> Run:
    started = time.perf_counter()
    responses = [status.response or {} for status in client.map(prompts, progress=False)]
    return Run(time.perf_counter() - started, responses)


def compare(url: str, model: ModelSettings, requests: int, repeats: int) -> list[tuple[Run, Run]]:
    pairs = []
    with Client(url) as client:
        run_queued(client, [f"Warm-up {i}" for i in range(100)])
        for repeat in range(repeats):
            prompts = [f"{repeat}.{i} " + "Why is the sky blue? " * 48 for i in range(requests)]
            bare, queued = asyncio.run(run_bare(model, prompts)), run_queued(client, prompts)
            if bare.texts != queued.texts:
                raise SystemExit("The two sides gave different answers.")
            print(f"repeat {repeat + 1}: bare {bare.seconds:.2f} s, queued {queued.seconds:.2f} s")
            pairs.append((bare, queued))
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--slots", type=int, default=64)
    parser.add_argument("--token-seconds", type=float, default=0.01)
    options = parser.parse_args()
    args = {"slots": options.slots, "token_seconds": options.token_seconds}
    model = {"name": "chat", "engine": {"type": "simulated", "args": args}}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "settings.yaml")
        config.write_text(yaml.safe_dump({"models": [model]}))
        with running_stack(config, Path(folder, "data"), None) as url:
            pairs = compare(
                url, ModelSettings.model_validate(model), options.requests, options.repeats
            )
    print(machine())
    print("bare, tokens a second:  ", spread([bare.rate for bare, _ in pairs], ",.0f"))
    print("queued, tokens a second:", spread([queued.rate for _, queued in pairs], ",.0f"))
    print("queued over bare:       ", spread([q.rate / b.rate for b, q in pairs], ".1%"))


if __name__ == "__main__":
    main()
