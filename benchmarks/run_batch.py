"""Tokens a second of one vLLM, through the service and under `vllm run-batch`.

Both sides get the same flags and requests, and are timed from the first request to the last answer,
without loading the model. It runs the `vllm` on PATH, on this machine's accelerators.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from benchmarks.dev_stack import dev_with
from benchmarks.report import machine, spread
from queue_service import Client
from queue_service.engines.vllm import command, loading
from queue_service.protocol.bodies import CHAT
from queue_service.settings import ModelSettings
from queue_service.settings.engines import VllmSettings
from queue_service.tools.local.configuration import DEFAULT_MODEL

_WORDS = "river bread chess bee train glass comet map violin desert clock ship"
_PROMPT_WORDS = 100
_SHORTEST = 16
_SERVERS_FLAGS = ("--uds=", "--disable-uvicorn-access-log")
# Left to itself, vLLM gives `run-batch` smaller batches than `serve`.
_BATCH = {"max_num_seqs": 256, "max_num_batched_tokens": 8192}
_PROGRESS = "Running batch"

Line = dict[str, Any]


def through_service(entry: dict[str, Any], lines: list[Line]) -> tuple[int, float]:
    """The tokens made, and the seconds taken."""
    with dev_with({"models": [entry]}) as facts, Client(facts["url"]) as client:
        _wait_for_replica(client)
        started, tokens = time.perf_counter(), 0
        requests = [{"url": line["url"], "body": line["body"]} for line in lines]
        for status in client.map(requests, window=len(requests), progress=False):
            if status.usage is None:
                raise SystemExit(f"A request ended as {status.status}: {status.error}")
            tokens += status.usage["completion_tokens"]
        return tokens, time.perf_counter() - started


def _wait_for_replica(client: Client) -> None:
    while True:
        [model] = client.fleet()["models"]
        states = {replica["state"] for replica in model["replicas"]}
        if "ready" in states:
            return
        if "starting" not in states:
            raise SystemExit(f"The model did not start: {json.dumps(model)}")
        time.sleep(1)


def under_run_batch(entry: dict[str, Any], lines: list[Line]) -> tuple[int, float]:
    """Its progress bar is drawn as the first request is read, and after the last answer."""
    model = ModelSettings.model_validate(entry)
    assert isinstance(model.engine, VllmSettings)
    serve = command.command_line(model, model.engine, loading.source(model, model.engine, None), "")
    at = serve.index("serve")
    flags = [word for word in serve[at + 1 :] if not word.startswith(_SERVERS_FLAGS)]
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        asked.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        words = [*serve[:at], "run-batch", "-i", str(asked), "-o", str(answered), "--model", *flags]
        environment = command.environment(model, model.engine)
        with subprocess.Popen(
            words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as vllm:
            log = [(time.perf_counter(), line) for line in vllm.stdout or ()]
        drawn = [moment for moment, line in log if _PROGRESS in line]
        if vllm.returncode or len(drawn) < 2:
            raise SystemExit("".join(line for _, line in log[-40:]) + "vllm run-batch failed.")
        outputs = [json.loads(line) for line in answered.read_text().splitlines()]
    if errors := [output["error"] for output in outputs if output["error"]]:
        raise SystemExit(f"vllm run-batch failed {len(errors)} requests: {errors[0]}")
    usages = [output["response"]["body"]["usage"] for output in outputs]
    return sum(usage["completion_tokens"] for usage in usages), drawn[-1] - drawn[0]


def _lines(count: int, longest: int, seed: int) -> list[Line]:
    """Answers of log-uniform, fixed lengths, so that both sides make the same number of tokens."""
    draw, lines = random.Random(seed), []
    for number in range(count):
        prompt = " ".join(draw.choices(_WORDS.split(), k=_PROMPT_WORDS))
        length = round(_SHORTEST * (longest / _SHORTEST) ** draw.random())
        body = {"model": DEFAULT_MODEL["name"], "messages": [{"role": "user", "content": prompt}]}
        body |= {"temperature": 0, "max_tokens": length, "ignore_eos": True}
        lines.append({"custom_id": str(number), "method": "POST", "url": CHAT, "body": body})
    return lines


def _from_yaml(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"not YAML: {error}") from None


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default=DEFAULT_MODEL["weights"])
    parser.add_argument(
        "--accelerator",
        type=_from_yaml,
        default={"count": 1},
        help="as in the settings, on one host: '{type: TPU-V6E, count: 4}'",
    )
    parser.add_argument(
        "--args", type=_from_yaml, default={}, help="vLLM's: '{max_model_len: 8192}'"
    )
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--longest", type=int, default=1024, help="tokens of the longest answer")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--check", action="store_true", help="only check these options")
    options = parser.parse_args()
    if not isinstance(options.args, dict):
        parser.error("--args takes a mapping")
    options.args = _BATCH | {str(k).replace("-", "_"): v for k, v in options.args.items()}
    if min(options.requests, options.repeats) < 1 or options.longest < _SHORTEST:
        parser.error(f"--requests and --repeats must be above 0, and --longest {_SHORTEST} or more")
    return options


def main() -> None:
    options = _parse()
    entry = DEFAULT_MODEL | {"weights": options.weights, "accelerator": options.accelerator}
    entry["engine"] = {"type": "vllm", "args": options.args}
    try:
        if command.spans_hosts(ModelSettings.model_validate(entry)):
            raise ValueError("This runs on one host.")
    except ValueError as error:
        raise SystemExit(str(error)) from None
    if options.check:
        return
    sides = {"Through the service": through_service, "`vllm run-batch`": under_run_batch}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for repeat in range(options.repeats):
        lines = _lines(options.requests, options.longest, repeat)
        wanted = sum(line["body"]["max_tokens"] for line in lines)
        for name in reversed(sides) if repeat % 2 else sides:
            tokens, seconds = sides[name](entry, lines)
            if tokens != wanted:
                raise SystemExit(f"{name} made {tokens:,} tokens, and not {wanted:,}.")
            rates[name].append(tokens / seconds)
    print(f"{options.weights}, accelerator {options.accelerator}, {options.args}. {machine()}\n")
    print("| | Tokens a second |\n| --- | --- |")
    for name, found in rates.items():
        print(f"| {name} | {spread(found, ',.1f')} |")
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    print(f"| The ratio, within each repeat | {spread(ratios, '.1%')} |")


if __name__ == "__main__":
    main()
