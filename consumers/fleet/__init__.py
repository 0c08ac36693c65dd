"""Keeps Ray's named actors equal to the plan. They are detached, and outlive this process."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

import ray
import structlog
from ray.exceptions import RayError

from queue_service.consumers.actor import Actor
from queue_service.consumers.plan import Post, Role, plan
from queue_service.settings import Settings

_ROLES = tuple(f"{role}-" for role in get_args(Role))
_ANSWER_SECONDS = 3
_ENGINE_STOP_SECONDS = 15
_SILENT_LEASES = 3
# One that has not answered yet may be starting, or waiting for a node. Replacing it loses nothing.
_UNHEARD_LEASES = 12

log = structlog.get_logger()


@dataclass(slots=True)
class _Watch:
    """An actor, and the calls to it that are under way."""

    actor: Any
    silent_until: float
    ping: Any = None
    stop: Any = None
    stop_sent_at: float = 0


class Fleet:
    """Its methods block on Ray, so they run in a thread, one at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._posts = {post.name: post for post in plan(settings)}
        self._watches: dict[str, _Watch] = {}

    def reconcile(self, *, wanted: bool = True) -> bool:
        """Take one step towards the plan, or towards no actors. Return whether any remain."""
        posts = self._posts if wanted else {}
        self._find_actors()
        for name in posts.keys() - self._watches.keys():
            self._start(posts[name])
        for name, watch in list(self._watches.items()):
            if name in posts and watch.stop is None:
                self._check(name, watch)
            else:
                self._retire(name, watch)
        return bool(self._watches)

    def _find_actors(self) -> None:
        names = {name for name in ray.util.list_named_actors() if name.startswith(_ROLES)}
        for name in self._watches.keys() - names:
            del self._watches[name]
        for name in names - self._watches.keys():
            with suppress(ValueError):  # It has ended since the listing.
                self._watches[name] = _Watch(ray.get_actor(name), self._after(_UNHEARD_LEASES))

    def _start(self, post: Post) -> None:
        log.info("starting an actor", actor=post.name)
        options = {"lifetime": "detached", "get_if_exists": True, "max_restarts": -1}
        # Ray's head would keep a record of each ping.
        options["enable_task_events"] = False
        actor_class: Any = ray.remote(Actor)
        placed = actor_class.options(name=post.name, **options, **post.resources)
        actor = placed.remote(self._settings, post)
        self._watches[post.name] = _Watch(actor, self._after(_UNHEARD_LEASES))

    def _check(self, name: str, watch: _Watch) -> None:
        """Ray restarts an actor that dies. One that hangs is killed here, and then started anew."""
        if watch.ping is None or _is_over(watch.ping):
            works = watch.ping and _answer(watch.ping)
            if works is False:
                log.warning("an actor that was stopped is wanted again", actor=name)
                self._kill(name)
                return
            if works:
                watch.silent_until = self._after(_SILENT_LEASES)
            watch.ping = watch.actor.ping.remote()
        if time.monotonic() > watch.silent_until:
            log.warning("an actor hangs or has no node, and is replaced", actor=name)
            self._kill(name)

    def _retire(self, name: str, watch: _Watch) -> None:
        if watch.stop is None:
            log.info("draining an actor", actor=name)
            watch.ping, watch.stop = watch.actor.ping.remote(), watch.actor.stop.remote()
            watch.stop_sent_at = time.monotonic()
        # Calls are answered in order, so one that misses the ping has not begun, or has no node.
        to_stop = self._settings.workers.drain + _ENGINE_STOP_SECONDS
        patience = to_stop if _is_over(watch.ping) else _ANSWER_SECONDS
        if _is_over(watch.stop) or time.monotonic() > watch.stop_sent_at + patience:
            self._kill(name)

    def _kill(self, name: str) -> None:
        ray.kill(self._watches.pop(name).actor)

    def _after(self, leases: int) -> float:
        return time.monotonic() + leases * self._settings.workers.lease


def _is_over(call: Any) -> bool:
    return bool(ray.wait([call], timeout=0)[0])


def _answer(ping: Any) -> bool | None:
    """None where the actor has died or can't be reached."""
    try:
        return bool(ray.get(ping))
    except RayError:
        return None
