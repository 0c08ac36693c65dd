"""Keeps Ray's named actors equal to the plan. They are detached, and outlive this process."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
import structlog
from ray.exceptions import RayError

from queue_service.consumers.actor import Actor
from queue_service.consumers.plan import Post, plan
from queue_service.settings import Settings

_ROLES = ("intake-", "delivery-", "upkeep-", "replica-")
_ANSWER_SECONDS = 3
_ENGINE_STOP_SECONDS = 15
_SILENT_LEASES = 3

log = structlog.get_logger()


@dataclass(slots=True)
class _Call:
    """A call to an actor that has not been answered yet."""

    reply: Any
    timed: bool = True
    sent_at: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.sent_at

    def is_over(self) -> bool:
        return bool(ray.wait([self.reply], timeout=0)[0])


class Fleet:
    """Its methods block on Ray, so they run in a thread, one at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._actors: dict[str, Any] = {}
        self._pings: dict[str, _Call] = {}
        self._stops: dict[str, _Call] = {}

    def reconcile(self, *, wanted: bool = True) -> bool:
        """Take one step towards the plan, or towards no actors. Return whether any remain."""
        posts = {post.name: post for post in plan(self._settings)} if wanted else {}
        self._find_actors()
        for name in posts.keys() - self._actors.keys():
            self._start(posts[name])
        for name in list(self._actors):
            if name in posts and name not in self._stops:
                self._check(name)
            else:
                self._retire(name)
        return bool(self._actors)

    def _find_actors(self) -> None:
        names = {name for name in ray.util.list_named_actors() if name.startswith(_ROLES)}
        for name in self._actors.keys() - names:
            self._forget(name)
        for name in names - self._actors.keys():
            with suppress(ValueError):  # It has ended since the listing.
                self._actors[name] = ray.get_actor(name)

    def _start(self, post: Post) -> None:
        log.info("starting an actor", actor=post.name)
        options = {"lifetime": "detached", "get_if_exists": True, "max_restarts": -1}
        actor_class: Any = ray.remote(Actor)
        self._actors[post.name] = actor_class.options(
            name=post.name, **options, **post.resources
        ).remote(self._settings, post)

    def _check(self, name: str) -> None:
        """Ray restarts an actor that dies. One that hangs is killed here, and so restarted."""
        ping = self._pings.get(name)
        if ping is None or ping.is_over():
            # An actor that has not answered yet may be waiting for a node, for as long as it takes.
            timed = ping is not None and _answered(ping)
            self._pings[name] = _Call(self._actors[name].ping.remote(), timed)
        elif ping.timed and ping.seconds > _SILENT_LEASES * self._settings.workers.lease:
            log.error("an actor does not answer, and is replaced", actor=name)
            self._kill(name)

    def _retire(self, name: str) -> None:
        actor = self._actors[name]
        if name not in self._stops:
            log.info("draining an actor", actor=name)
            self._pings[name] = _Call(actor.ping.remote())
            self._stops[name] = _Call(actor.stop.remote())
        # Calls are answered in order, so one that misses the ping has not begun, or has no node.
        ping, stop = self._pings[name], self._stops[name]
        to_stop = self._settings.workers.drain + _ENGINE_STOP_SECONDS
        if stop.is_over() or stop.seconds > (to_stop if ping.is_over() else _ANSWER_SECONDS):
            self._kill(name)

    def _kill(self, name: str) -> None:
        ray.kill(self._actors[name])
        self._forget(name)

    def _forget(self, name: str) -> None:
        for table in (self._actors, self._pings, self._stops):
            table.pop(name, None)


def _answered(ping: _Call) -> bool:
    try:
        ray.get(ping.reply)
    except RayError:
        return False
    return True
