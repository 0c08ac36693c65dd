"""The service's own processes, run by the same commands as in production."""

from pathlib import Path

import httpx

from queue_service.tools.local.children import PYTHON, Children, Command
from queue_service.tools.local.ports import HOST
from queue_service.tools.local.ray_head import RayHead
from queue_service.tools.local.supervisor import Component

DRAIN_MARGIN_SECONDS = 10


def service_command(name: str, settings_file: Path, *options: str) -> list[str | Path]:
    return [*PYTHON, "-m", "queue_service", name, "--config", settings_file, *options]


class Api(Component):
    """The `queue-service api` process."""

    name = "api"
    title = "The API"
    stop_seconds = 5

    def __init__(self, children: Children, settings_file: Path, port: int) -> None:
        super().__init__(children)
        self.url = f"http://{HOST}:{port}"
        self.key: str | None = None
        self._arguments = service_command("api", settings_file, f"--host={HOST}", f"--port={port}")

    async def prepare(self) -> Command:
        return Command(self._arguments)

    async def is_ready(self) -> bool:
        return await self.get("/healthz") is not None

    async def get(self, path: str) -> httpx.Response | None:
        """GET a path, and return the response only if it succeeded."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        # Ignore proxy variables, and skip the cost of loading certificates for plain HTTP.
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=5) as client:
            try:
                response = await client.get(self.url + path, headers=headers)
            except httpx.TransportError:
                return None
        return response if response.is_success else None


class Workers(Component):
    """The `queue-service workers` process."""

    name = "workers"
    title = "The workers' process"

    def __init__(self, children: Children, settings_file: Path, ray: RayHead, drain: float) -> None:
        super().__init__(children)
        self.stop_seconds = drain + DRAIN_MARGIN_SECONDS
        self._arguments = service_command("workers", settings_file, "--drain-on-exit")
        self._ray = ray

    async def prepare(self) -> Command:
        # Forward every line of the actors' output to its log, unchanged.
        env = self._ray.env | {"RAY_COLOR_PREFIX": "0", "RAY_DEDUP_LOGS": "0"}
        # Ray puts a driver's working directory on its actors' import path.
        return Command(self._arguments, env=env, cwd=self.folder.subfolder("state"))

    async def is_ready(self) -> bool:
        return True  # It has no port. Its replicas show in the fleet.
