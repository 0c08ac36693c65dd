"""Report each model's status to the user, from the API's view of the fleet."""

import asyncio
import time
from collections.abc import Collection
from typing import Any

from queue_service.base import wording
from queue_service.settings import Settings
from queue_service.tools.local import say
from queue_service.tools.local.services import Api

WATCH_SECONDS, HEALTHY_WATCH_SECONDS = 5, 10
# Ray reports no error for a replica that it can't place (usually for lack of a GPU), so time out.
ACCELERATOR_SECONDS, PLACING_SECONDS = 30, 180
READY, STARTING = "is ready", "is starting"
NO_WEIGHTS = "can't run without its weights"
IDLE = "is idle, and starts with its next request"


class ModelMonitor:
    """Polls the fleet, and prints a line whenever a model's status changes."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self.apply(settings)
        self._awaits_initial = {model.name for model in settings.models if model.replicas.initial}
        self._wanted_since: dict[str, tuple[int, float]] = {}
        self.any_ready = False
        self.without_weights: set[str] = set()
        """The models whose failed download has already been reported."""
        self._states: dict[str, str] = {}

    def apply(self, settings: Settings) -> None:
        self._names = set(settings.model_names)
        self._accelerated = {model.name for model in settings.models if model.accelerator}
        self._has_minimum = {model.name for model in settings.models if model.replicas.min}
        self._may_idle = {m.name for m in settings.models if m.replicas.max} - self._has_minimum

    @property
    def has_problem(self) -> bool:
        return any(state not in (READY, IDLE) for state in self._states.values())

    async def poll(self, pids: Collection[int] | None = None) -> bool:
        """Print what has changed. Returns True once no model is still starting.

        A killed run's replicas stay in the fleet until their leases expire. `pids` excludes them.
        """
        if (response := await self._api.get("/v1/fleet")) is None:
            return False
        # A model that has left the settings is worth a line only if requests still wait for it.
        listed = response.json()["models"]
        models = [each for each in listed if each["name"] in self._names or each["queued"]]
        for removed in self._states.keys() - {model["name"] for model in models}:
            del self._states[removed]
        for model in models:
            name = model["name"]
            replicas = [each for each in model["replicas"] if pids is None or each["pid"] in pids]
            state = self._state(model, replicas)
            self.any_ready |= state == IDLE or any(each["state"] == "ready" for each in replicas)
            # A failed replica is `starting` again at each retry, which isn't worth reporting.
            if self._states.get(name) != state and (state != STARTING or name not in self._states):
                self._states[name] = state
                say(_message(name, state))
        return STARTING not in self._states.values()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS if self.has_problem else HEALTHY_WATCH_SECONDS)
            await self.poll()

    def _state(self, model: dict[str, Any], replicas: list[dict[str, Any]]) -> str:
        states, desired = [replica["state"] for replica in replicas], model["desired_replicas"]
        waited = self._seconds_at(model["name"], desired)
        if not desired and model["name"] in self._may_idle and not model["blocked_reason"]:
            # Before the first plan, a model with an `initial` count looks the same.
            return (
                STARTING
                if model["name"] in self._awaits_initial and waited < PLACING_SECONDS
                else IDLE
            )
        self._awaits_initial.discard(model["name"])
        if model["rollout_error"] and "ready" in states:
            return f"keeps its old version, as the new one can't start: {model['rollout_error']}"
        if desired and states.count("ready") >= desired:
            self.without_weights.discard(model["name"])
            return READY
        if errors := [replica["error"] for replica in replicas if replica["error"]]:
            is_reported = model["name"] in self.without_weights and "weights" in errors[0]
            return NO_WEIGHTS if is_reported else f"can't run: {errors[0]}"
        timeout = ACCELERATOR_SECONDS if model["name"] in self._accelerated else PLACING_SECONDS
        # The plan of a killed run lacks a model that has been added since.
        is_wanted = desired or (model["name"] in self._has_minimum and not model["blocked_reason"])
        if is_wanted and ("starting" in states or waited < timeout):
            return STARTING
        reason = model["blocked_reason"] or "The machine has no room for the rest."
        return f"has {states.count('ready')} of {desired} replicas. {reason}"

    def _seconds_at(self, name: str, desired: int) -> float:
        """How long the model's desired replica count has had this value."""
        if name not in self._wanted_since or self._wanted_since[name][0] != desired:
            self._wanted_since[name] = desired, time.monotonic()
        return time.monotonic() - self._wanted_since[name][1]


def _message(name: str, state: str) -> str:
    return wording.printable(f"The model {name!r} {state}")
