"""Check Ray from a child process, since a driver's calls can hang and can't be cancelled."""

import asyncio
import os
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

import orjson

from queue_service.settings import Settings
from queue_service.tools.doctor import ray_driver
from queue_service.tools.doctor.findings import Finding, Findings, failed, skipped, warning

_CONNECT_SECONDS = 5
_NODES_SKIPPED = skipped(
    "ray.pools", "Without Ray, the nodes' accelerators and engines are not checked."
)


async def check_cluster(
    settings: Settings, read_nodes: ray_driver.NodeReader, dev_env: Mapping[str, str] | None
) -> Findings:
    """Check Ray's address, then yield the findings that the driver process prints."""
    env = dict(os.environ)
    if dev_env is not None:
        env = {k: v for k, v in env.items() if not k.startswith(("RAY_ADDRESS", "RAY_AUTH_"))}
        env |= dev_env
    address = settings.ray.address
    if address == "auto":
        address = env.get("RAY_ADDRESS") or address
    if problem := await _check_address(address):
        yield problem
        yield _NODES_SKIPPED
        return
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", f"from {ray_driver.__name__} import main; main()"),
        # Ray lets this variable override the address that it is given.
        env=env | {"RAY_ADDRESS": address, "RAY_USAGE_STATS_ENABLED": "0"},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    assert child.stdin is not None
    assert child.stdout is not None
    try:
        child.stdin.write(pickle.dumps((address, settings, read_nodes)))
        child.stdin.close()
        async for line in child.stdout:
            if line.startswith(ray_driver.MARK):
                finding = Finding(**orjson.loads(line.removeprefix(ray_driver.MARK)))
                yield finding
                if (finding.check, finding.status) == ("ray", "failed"):
                    yield _NODES_SKIPPED
        if code := await child.wait():
            message = f"Ray's driver ended with status {code}."
            yield failed("ray", message, "Run `ray status` here, to see Ray's own error.")
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()


async def _check_address(address: str) -> Finding | None:
    """Probe the address first. Ray would start a cluster for some, and retry a dead one."""
    remedy = "Set ray.address to the head's HOST:PORT, or to `auto` on one of its nodes."
    if address == "auto":
        return None
    if address == "local":
        return warning("ray", "With the address `local`, there is no cluster to check.", remedy)
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            return failed("ray", f"ray.address {address!r} is not HOST:PORT.", remedy)
        async with asyncio.timeout(_CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(parts.hostname, parts.port)
    except ValueError:
        return failed("ray", f"ray.address {address!r} is not HOST:PORT.", remedy)
    except OSError:
        return failed("ray", f"Nothing answers at {address}.", f"Start Ray's head. {remedy}")
    writer.close()
    return None
