"""A Ray cluster like `dev`'s, on loopback, with this process as its driver."""

import asyncio
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from queue_service.tools.local import supervisor
from queue_service.tools.local.children import Children, Command, children_of
from queue_service.tools.local.folder import DataFolder
from queue_service.tools.local.ray_head import RayHead


class _Head(RayHead):
    def __init__(self, children: Children, cpus: int) -> None:
        super().__init__(children)
        self._cpus = cpus

    async def prepare(self) -> Command:
        command = await super().prepare()
        return replace(command, arguments=[*command.arguments, f"--num-cpus={self._cpus}"])


@contextmanager
def joined(folder: Path, cpus: int, env: Mapping[str, str]) -> Iterator[None]:
    """`env` is for the cluster and the driver alike. Import Ray only inside the block."""
    if "ray" in sys.modules:
        raise SystemExit("Ray was imported before its settings, so it would leave loopback.")
    with children_of(DataFolder(folder / "ray")) as children:
        head = _Head(children, cpus)
        os.environ.update({**env, **head.env})
        try:
            asyncio.run(head.start())
            with _driver(head.address):
                yield
        finally:
            supervisor.stop([head])


@contextmanager
def _driver(address: str) -> Iterator[None]:
    import ray

    with ray.init(address, logging_level=logging.WARNING, log_to_driver=False):
        yield
