"""Tell the user how the models are doing, from the API's view of the fleet."""

import asyncio
from collections.abc import Collection
from typing import Any

from queue_service import wording
from queue_service.local import say
from queue_service.local.services import Api

WATCH_SECONDS = 5
READY, STARTING = "is ready", "is starting"


class ModelWatch:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._states: dict[str, str] = {}

    @property
    def troubles(self) -> list[str]:
        return [_sentence(*entry) for entry in self._states.items() if entry[1] != READY]

    @property
    def any_ready(self) -> bool:
        return READY in self._states.values()

    async def look(self, pids: Collection[int] | None = None) -> bool:
        """Show what has changed. True if each model is ready, or has said why it is not.

        Replicas of a killed run stay in the fleet until their lease ends: `pids` leaves them out.
        """
        if (response := await self._api.get("/v1/fleet")) is None:
            return False
        states = {model["name"]: state_of(model, pids) for model in response.json()["models"]}
        for name, state in states.items():
            # A failed replica is `starting` again at each retry, which is no news.
            if self._states.get(name) != state and (state != STARTING or name not in self._states):
                self._states[name] = state
                say(_sentence(name, state))
        return STARTING not in self._states.values()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            await self.look()


def state_of(model: dict[str, Any], pids: Collection[int] | None) -> str:
    replicas = [replica for replica in model["replicas"] if pids is None or replica["pid"] in pids]
    if sum(replica["state"] == "ready" for replica in replicas) >= model["desired_replicas"]:
        return READY
    if errors := [replica["error"] for replica in replicas if replica["error"]]:
        return f"can't start: {errors[0]}"
    return f"is blocked: {model['blocked_reason']}" if model["blocked_reason"] else STARTING


def _sentence(name: str, state: str) -> str:
    return wording.printable(f"The model {name!r} {state}")
