"""The requests of a run, and what must come of each: a pure function of the seed."""

import hashlib
import itertools
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.chaos.history import Answer, Submit, digest
from queue_service.engines.simulated.model import expected_text, generate
from queue_service.engines.simulated.vocabulary import count_tokens
from queue_service.settings.engines import SimulatedArgs, SimulatedFaults
from queue_service.settings.sources import DEFAULT_TENANT

TENANTS = (DEFAULT_TENANT, "support")
CHILD_MODEL, INLINE_MODEL = "chat", "inline"
POISONED = Answer("failed", "engine_crashed")

_KILLS, _EXITS = "<kills the engine>", "<ends the process>"
ENGINE = SimulatedArgs(
    token_seconds=0.02,
    delta_seconds=0.25,
    context_tokens=8192,
    cache_tokens=10_000,
    min_output_tokens=8,
    max_output_tokens=48,
    faults=SimulatedFaults(kill_marker=_KILLS, exit_marker=_EXITS),
)

# Shares of calls. With the sizes below, each route brings a sixth or more of the requests.
_ROUTES = {"single": 0.47, "array": 0.09, "kafka": 0.42, "batch": 0.02}
_SIZES = {"array": (2, 14), "batch": (2, 40)}
_SORTS = {"short": 0.986, "long": 0.01, "too long": 0.002, "invalid": 0.002}
_INLINE_SHARE = 0.2
_LONG_LEASES = (3, 4)


class Item(NamedTuple):
    submit: Submit
    envelope: dict[str, Any]


class Call(NamedTuple):
    route: str
    tenant: str
    is_keyed: bool
    items: list[Item]


@dataclass(frozen=True, slots=True)
class Workload:
    seed: int
    lease: float
    has_inline: bool
    poisons: Collection[int] = ()
    """The numbers of the requests that crash an engine."""

    def calls(self, receiver_url: str) -> Iterator[Call]:
        chance, numbers = random.Random(self.seed), itertools.count()
        while True:
            route = _draw(chance, _ROUTES)
            tenant = DEFAULT_TENANT if route == "kafka" else chance.choice(TENANTS)
            call = Call(route, tenant, chance.random() < 0.5 or route == "batch", [])
            for _ in range(chance.randint(*_SIZES.get(route, (1, 1)))):
                item = self._item(chance, next(numbers), call)
                item.envelope["webhook"] = f"{receiver_url}/{tenant}"
                call.items.append(item)
            yield call

    def _item(self, chance: random.Random, number: int, call: Call) -> Item:
        sort = "poison" if number in self.poisons else _draw(chance, _SORTS)
        if sort == "invalid" and call.route == "batch":
            sort = "too long"  # An unknown model would fail the whole batch.
        name, body = f"r{number}", self._body(chance, number, sort)
        prompt = hashlib.sha256(body["prompt"].encode()).hexdigest()[:16]
        expected = _expected(sort, body, call.route)
        submit = Submit(name, call.tenant, expected, prompt, call.route, sort == "long")
        key = {"idempotency_key": f"key-{number}"} if call.is_keyed else {}
        return Item(submit, body | {"custom_id": name} | key)

    def _body(self, chance: random.Random, number: int, sort: str) -> dict[str, Any]:
        model = INLINE_MODEL if chance.random() < _INLINE_SHARE and self.has_inline else CHILD_MODEL
        prompt = f"{self.seed}.{number}: " + "Why is the sky blue? " * chance.randint(1, 12)
        body: dict[str, Any] = {"model": model, "prompt": prompt, "temperature": 0}
        if sort == "invalid":
            body["model"] = "no-such-model"
        elif sort == "too long":
            body["prompt"] += "blue " * ENGINE.context_tokens
        elif sort == "poison":
            body["prompt"] += _KILLS if model == INLINE_MODEL else chance.choice([_KILLS, _EXITS])
        elif sort == "long":
            seconds = chance.uniform(*_LONG_LEASES) * self.lease
            tokens = min(round(seconds / ENGINE.token_seconds), ENGINE.context_tokens - 100)
            body |= {"max_tokens": tokens + 2, "ignore_eos": True}
            if chance.random() < 0.3:
                body["stop"] = expected_text(body, ENGINE)[-13:-2]  # It spans three tokens.
        return body


def _expected(sort: str, body: dict[str, Any], route: str) -> Answer | None:
    if sort == "invalid":
        return Answer("failed", "model_not_found") if route == "kafka" else None
    if sort == "too long":
        return Answer("failed", "context_length_exceeded")
    if sort == "poison":
        return POISONED
    choice, read = generate(body["prompt"], body, ENGINE).choice, count_tokens(body["prompt"])
    usage = (read, choice.tokens, read + choice.tokens)
    return Answer("succeeded", None, digest(choice.text), choice.finish_reason, usage)


def _draw(chance: random.Random, shares: dict[str, float]) -> str:
    return chance.choices(list(shares), list(shares.values()))[0]
