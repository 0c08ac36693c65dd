"""`queue-service status`: the state of the service, with its problems first."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from queue_service.base import wording
from queue_service.cli.options import ApiKey, Json, Url
from queue_service.cli.pauses import print_pauses
from queue_service.cli.printing import print_json, print_table
from queue_service.protocol.pauses import Pause
from queue_service.sdk.client import Client

Report = dict[str, Any]

_MOST_CHARACTERS = 1000
_MOST_LISTED = 5
_HEADINGS = ("model", "condition", "queued", "running", "ready", "in/s", "out/s", "oldest", "ETA")
_HEALTHY = ("idle", "working")
_TRANSITIONAL = ("starting", "scaling_up", "paused")


def status(url: Url = None, api_key: ApiKey = None, as_json: Json = False) -> None:
    """Show each model's backlog and replicas, and any problems.

    This needs an admin key.
    """
    # No retries: during an outage, the user wants to see the error rather than wait.
    with Client(url, api_key, retry_for=0) as client:
        fleet = client.fleet()
    if as_json:
        print_json(fleet)
    else:
        _print_fleet(fleet)


def _print_fleet(fleet: Report) -> None:
    for problem in fleet["problems"]:
        _print_line(f"! {problem}", "bold red")
    if fleet["problems"]:
        print()
    print_table(_HEADINGS, map(_row, fleet["models"]))
    for model in fleet["models"]:
        _print_model(model)
    if fleet["pauses"]:
        print()
        print_pauses(map(Pause.model_validate, fleet["pauses"]))
    print()
    _print_line(", ".join(_connections(fleet)) + ".")
    _print_line(", ".join(_outstanding(fleet)) + ".")


def _print_line(line: str, style: str = "", indent: int = 0) -> None:
    """Print as a single line, so that an error's text can't imitate this command's output."""
    shown = wording.one_line(" ".join(line.split()).encode(errors="replace"), _MOST_CHARACTERS)
    if sys.stdout.isatty():
        Console().print(Padding.indent(Text(shown, style), indent))
    else:
        print(" " * indent + shown)


def _row(model: Report) -> tuple[str, ...]:
    ready = sum(replica["state"] == "ready" for replica in model["replicas"])
    rates = model["rates"]
    return (
        model["name"],
        model["condition"],
        f"{model['queued']:,}",
        f"{model['running']:,}",
        f"{ready}/{model['desired_replicas']}",
        *(wording.rate(rates[kind]) if rates else "-" for kind in ("arriving", "ending")),
        _time(model["oldest_wait_seconds"]),
        _time(model["eta_seconds"]),
    )


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else wording.duration(seconds)


def _print_model(model: Report) -> None:
    """A model with nothing queued and nothing wrong has only its row."""
    condition, problems = model["condition"], list(_problems(model))
    if condition in _HEALTHY and not (model["queued"] or problems):
        return
    print()
    style = "" if condition in _HEALTHY else "yellow" if condition in _TRANSITIONAL else "red"
    _print_line(f"{model['name']}: {model['explanation']}", style)
    for problem in problems:
        _print_line(problem, "red", indent=2)
    for detail in _details(model):
        _print_line(detail, indent=2)


def _problems(model: Report) -> Iterator[str]:
    """The model's errors that its explanation does not already mention."""
    told = [model["explanation"]]
    causes = [("The new version can't start", model["rollout_error"])]
    causes += [(f"{_pool_name(pool)} is short", pool["blocked_reason"]) for pool in model["pools"]]
    causes += [(f"{r['name']} is {r['state']}", r["error"]) for r in model["replicas"]]
    for subject, cause in causes:
        if cause and len(told) <= _MOST_LISTED and not any(cause in line for line in told):
            told.append(cause)
            yield f"{subject}: {cause}"


def _details(model: Report) -> Iterator[str]:
    for pool in model["pools"]:
        size = f"{pool['ready']} of {pool['desired']} ready ({pool['min']} to {pool['max']})"
        yield f"{_pool_name(pool)}: {size}. {pool['reason']}"
    if any(r["state"] != "ready" or r["outdated"] for r in model["replicas"]):
        yield f"Replicas: {_replicas(model['replicas'])}."
    if tenants := model["tenants"]:
        rest = model["queued"] - sum(tenant["queued"] for tenant in tenants[:_MOST_LISTED])
        parts = [*map(_tenant, tenants[:_MOST_LISTED]), *([f"others {rest:,}"] if rest else [])]
        yield f"Queued by tenant: {', '.join(parts)}."
    if model["rates"] and model["rates"]["tokens"]:
        yield f"Tokens a second: {wording.rate(model['rates']['tokens'])}."


def _pool_name(pool: Report) -> str:
    return f"Pool {pool['accelerator']}" if pool["accelerator"] else "Pool"


def _replicas(replicas: list[Report]) -> str:
    longest = max(replica["waiting_seconds"] or 0 for replica in replicas)
    words = {"waiting": f"waiting for a node (up to {wording.duration(longest)})"}
    counts = Counter((replica["state"], replica["outdated"]) for replica in replicas)
    return ", ".join(
        f"{count} {words.get(state, state)}{' on earlier settings' * is_outdated}"
        for (state, is_outdated), count in counts.items()
    )


def _tenant(tenant: Report) -> str:
    paused = f" ({tenant['paused']:,} paused)" if tenant["paused"] else ""
    return f"{tenant['tenant']} {tenant['queued']:,}{paused}"


def _connections(fleet: Report) -> Iterator[str]:
    yield "Workers up" if fleet["workers_up"] else "Workers DOWN"
    yield "Kafka up" if fleet["kafka_up"] else "Kafka DOWN"
    behind = sorted((t for t in fleet["intake"] if t["lag"]), key=lambda t: -t["lag"])
    where = ", ".join(f"{topic['topic']} {topic['lag']:,}" for topic in behind[:_MOST_LISTED])
    yield f"intake lag {_count(fleet['intake_lag'])}" + (f" ({where})" if where else "")


def _outstanding(fleet: Report) -> Iterator[str]:
    owed = {deliveries["kind"]: deliveries["owed"] for deliveries in fleet["deliveries"]}
    yield f"Open batches {fleet['open_batches']:,}"
    yield f"webhooks to send {owed['webhook']:,}"
    yield f"results to publish {owed['topic']:,}"
    yield f"dead letters {_count(fleet['dead_letters'])}"


def _count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"
