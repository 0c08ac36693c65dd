"""What is compared: each measure's trials, and the goals that their figures are held to."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

AGED = "_aged"
"""Ends the name of a trial on the ledger with a long history and backlog."""
AGED_REQUESTS = 1_000_000
LONGEST_DELAYS = {50: 25, 99: 100}
"""The goals for the service's delay: milliseconds, by percentile."""


@dataclass(frozen=True)
class Trial:
    name: str
    command: str
    """A module of this package, and its arguments."""
    requests: int
    is_peer: bool = False
    remark: str = ""

    @property
    def is_aged(self) -> bool:
        return self.name.endswith(AGED)


class Goal(NamedTuple):
    """`ours` over `theirs`, within each repeat, should be `ratio` or better."""

    ours: str
    theirs: str
    ratio: float = 1


@dataclass(frozen=True)
class Measure:
    title: str
    figure: Literal["tokens", "requests", "delays"]
    trials: list[Trial]
    goals: list[Goal]


def _ours(side: str, job: str, requests: int) -> list[Trial]:
    return [Trial(name, f"trial {side} {job}", requests) for name in (side, side + AGED)]


def _peers(job: str, **requests: int) -> list[Trial]:
    return [Trial(side, f"trial {side} {job}", n, is_peer=True) for side, n in requests.items()]


def _as_when_new(*names: str) -> list[Goal]:
    return [Goal(name + AGED, name, 0.9) for name in names]


MEASURES = {
    "real_model": Measure(
        "Tokens a second, real model on the CPU",
        "tokens",
        [
            Trial("direct", "real_model direct", 48),
            Trial("beside", "real_model beside", 48),
            Trial("service", "real_model service", 48),
            Trial("service" + AGED, "real_model service", 48),
        ],
        [
            Goal("service", "direct", 0.97),
            Goal("service", "beside", 0.97),
            *_as_when_new("service"),
        ],
    ),
    "accelerator": Measure(
        "Tokens a second, simulated accelerator",
        "tokens",
        [
            *_ours("service", "tokens", 2500),
            *_peers("tokens", bare=2500, ray_data=2500, ray_serve=2500),
        ],
        [
            Goal("service", "bare", 0.99),
            Goal("service", "ray_data"),
            Goal("service", "ray_serve"),
            *_as_when_new("service"),
        ],
    ),
    "rate": Measure(
        "Requests a second, from submit to stored result",
        "requests",
        [
            *_ours("service", "rate", 30_000),
            Trial("tenfold" + AGED, "trial service rate", 300_000, remark="ten times the requests"),
            *_ours("ledger", "rate", 60_000),
            *_peers("rate", procrastinate_queue=8000, celery_queue=10_000, llm_d_async=20_000),
            *_peers("rate", pgqueuer_queue=60_000, pgqueuer_ceiling=60_000),
        ],
        [
            Goal("service", "procrastinate_queue", 5),
            Goal("service", "celery_queue"),
            Goal("service", "llm_d_async"),
            Goal("ledger", "pgqueuer_queue"),
            Goal("ledger", "pgqueuer_ceiling"),
            *_as_when_new("service", "ledger"),
            Goal("tenfold" + AGED, "service", 0.9),
        ],
    ),
    "delay": Measure(
        "Milliseconds from submit to result, on an idle system",
        "delays",
        [
            *_ours("service", "delay", 200),
            *_peers("delay", procrastinate_queue=200, pgqueuer_queue=200, celery_queue=200),
            *_peers("delay", ray_serve=200, llm_d_async=200),
        ],
        [Goal("service", "ray_serve"), Goal("service", "llm_d_async"), *_as_when_new("service")],
    ),
    "submits": Measure(
        "Accepted submits a second, with no workers running",
        "requests",
        [
            Trial("submits", "submits", 60_000),
            Trial("submits" + AGED, "submits --ways arrays keyed_arrays single producer", 60_000),
        ],
        [
            Goal("arrays", "raw", 0.5),
            Goal("arrays", "raw_keyless", 0.5),
            *_as_when_new("arrays", "keyed_arrays", "single", "producer"),
        ],
    ),
}

COSTS = [
    Trial(load, f"costs {load}", requests)
    for load, requests in {
        "idle": 10,
        "single": 1500,
        "accelerator": 2000,
        "flat_out": 60_000,
    }.items()
]
