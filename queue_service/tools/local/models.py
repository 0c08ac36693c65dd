"""Tell the user how the models are doing, from the API's view of the fleet."""

import asyncio
import time
from collections.abc import Collection
from typing import Any

from queue_service.base import wording
from queue_service.settings import Settings
from queue_service.tools.local import say
from queue_service.tools.local.services import Api

WATCH_SECONDS = 5
# A replica that Ray can't place says nothing, so only time tells. A missing GPU is the usual cause.
ACCELERATOR_SECONDS, PLACING_SECONDS = 30, 180
READY, STARTING = "is ready", "is starting"
NO_WEIGHTS = "can't run without its weights"
IDLE = "is idle, and starts with its next request"


class ModelWatch:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._accelerated = {model.name for model in settings.models if model.accelerator}
        self._kept = {model.name for model in settings.models if model.replicas.min}
        self._may_idle = {m.name for m in settings.models if m.replicas.max} - self._kept
        self._owed = {model.name for model in settings.models if model.replicas.initial}
        self._wanted_since: dict[str, tuple[int, float]] = {}
        self.any_ready = False
        self.without_weights: set[str] = set()
        """The models whose download has failed, which the user has been told of."""
        self._states: dict[str, str] = {}

    @property
    def has_trouble(self) -> bool:
        return any(state not in (READY, IDLE) for state in self._states.values())

    async def look(self, pids: Collection[int] | None = None) -> bool:
        """Show what has changed. True if each model is ready, or has said why it is not.

        Replicas of a killed run stay in the fleet until their lease ends: `pids` leaves them out.
        """
        if (response := await self._api.get("/v1/fleet")) is None:
            return False
        for model in response.json()["models"]:
            name = model["name"]
            replicas = [each for each in model["replicas"] if pids is None or each["pid"] in pids]
            state = self._state(model, replicas)
            self.any_ready |= state == IDLE or any(each["state"] == "ready" for each in replicas)
            # A failed replica is `starting` again at each retry, which is no news.
            if self._states.get(name) != state and (state != STARTING or name not in self._states):
                self._states[name] = state
                say(_sentence(name, state))
        return STARTING not in self._states.values()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            await self.look()

    def _state(self, model: dict[str, Any], replicas: list[dict[str, Any]]) -> str:
        states, desired = [replica["state"] for replica in replicas], model["desired_replicas"]
        waited = self._seconds_at(model["name"], desired)
        if not desired and model["name"] in self._may_idle and not model["blocked_reason"]:
            # Before the first plan, a model with an `initial` count looks the same.
            return STARTING if model["name"] in self._owed and waited < PLACING_SECONDS else IDLE
        self._owed.discard(model["name"])
        if desired and states.count("ready") >= desired:
            self.without_weights.discard(model["name"])
            return READY
        if errors := [replica["error"] for replica in replicas if replica["error"]]:
            is_told = model["name"] in self.without_weights and "weights" in errors[0]
            return NO_WEIGHTS if is_told else f"can't run: {errors[0]}"
        patience = ACCELERATOR_SECONDS if model["name"] in self._accelerated else PLACING_SECONDS
        # The plan of a killed run lacks a model that has been added since.
        is_wanted = desired or (model["name"] in self._kept and not model["blocked_reason"])
        if is_wanted and ("starting" in states or waited < patience):
            return STARTING
        reason = model["blocked_reason"] or "The machine has no room for the rest."
        return f"has {states.count('ready')} of {desired} replicas. {reason}"

    def _seconds_at(self, name: str, desired: int) -> float:
        """For how long the model has wanted this many replicas."""
        if name not in self._wanted_since or self._wanted_since[name][0] != desired:
            self._wanted_since[name] = desired, time.monotonic()
        return time.monotonic() - self._wanted_since[name][1]


def _sentence(name: str, state: str) -> str:
    return wording.printable(f"The model {name!r} {state}")
