"""Read an event stream as a browser does, across API processes and replicas."""

import contextlib
import json
from typing import NamedTuple

from httpx_sse import EventSource

from tests.support.held_engine import HeldEngine, add_replica
from tests.support.service import Service


class Sent(NamedTuple):
    event: str
    data: dict
    id: str


@contextlib.contextmanager
def watch(http, target, after=None):
    """`target` is a request's id or a URL."""
    url = target if "/" in target else f"/v1/requests/{target}/events"
    with http.stream("GET", url, headers={"Last-Event-ID": after} if after else {}) as reply:
        frames = EventSource(reply.raise_for_status()).iter_sse()
        yield (Sent(f.event, json.loads(f.data), f.id) for f in frames if f.data)


def read_all(http, target, after=None):
    with watch(http, target, after) as events:
        return list(events)


def read_until(events, text, seen):
    """Read events into `seen` until their text equals `text`."""
    while text_of(seen) != text:
        seen.append(next(events))
    return seen


def text_of(events):
    text = ""
    for sent in events:
        if sent.event == "reset":
            text = ""
        elif sent.event == "delta":
            text += sent.data["text"]
    return text


def kinds(events):
    """The events without `status`, and with consecutive deltas merged."""
    names = [sent.event for sent in events if sent.event != "status"]
    return [name for name, last in zip(names, [None, *names], strict=False) if name != last]


def another_api(service, **changes):
    settings = service.settings.model_copy(update=changes)
    return contextlib.closing(
        Service(settings, without=("intake", "delivery", "upkeep", "replicas"))
    )


def lose_replica(service, **engine):
    """Simulate a kill: nothing more is saved, and the next replica finds the claims orphaned."""
    model = service.settings.models[0].name
    service.sql("DELETE FROM ledger.replicas WHERE name = 'held'")
    service.sql("UPDATE ledger.queue SET claim = NULL, replica = NULL WHERE model = $1", model)
    service.stop("held")
    return add_replica(service, HeldEngine(**engine))
