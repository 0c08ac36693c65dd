"""Run all of `doctor`'s checks concurrently."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from pydantic import SecretStr

from queue_service.settings import Settings
from queue_service.tools.doctor.cluster import check_cluster
from queue_service.tools.doctor.engine_server import check_server
from queue_service.tools.doctor.files import check_files
from queue_service.tools.doctor.findings import Finding, collect
from queue_service.tools.doctor.kafka import check_kafka
from queue_service.tools.doctor.postgres import check_postgres
from queue_service.tools.doctor.ray_driver import NodeReader
from queue_service.tools.doctor.settings import check_settings

_SECONDS = 30
_CLUSTER_SECONDS = 60
# Masking a shorter secret, such as "postgres", would garble the report and so reveal the secret.
_SHORTEST_MASKED = 10


async def check_all(
    settings: Settings, read_nodes: NodeReader, dev_ray_env: Mapping[str, str] | None = None
) -> list[Finding]:
    """Return every finding, with secrets masked.

    `dev_ray_env` is given for a `dev` stack, which has one broker and no API keys on purpose.
    """
    is_dev = dev_ray_env is not None
    checks = [
        collect("settings", check_settings(settings, is_dev=is_dev), _SECONDS),
        collect("kafka", check_kafka(settings, is_dev=is_dev), _SECONDS),
        collect("postgres", check_postgres(settings), _SECONDS),
        collect("files", check_files(settings.files), _SECONDS),
        collect("ray", check_cluster(settings, read_nodes, dev_ray_env), _CLUSTER_SECONDS),
        *(collect("engine.server", check_server(model), _SECONDS) for model in settings.models),
    ]
    secrets = {each for each in _secrets(settings.model_dump()) if len(each) >= _SHORTEST_MASKED}
    return [_masked(each, secrets) for found in await asyncio.gather(*checks) for each in found]


def _secrets(value: Any) -> Iterator[str]:
    if isinstance(value, SecretStr):
        yield (text := value.get_secret_value())
        if text.startswith("postgresql://") and "@" in text:
            password = text.partition("//")[2].partition("@")[0].partition(":")[2]
            yield from (password, unquote(password))
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _secrets(each)


def _masked(finding: Finding, secrets: set[str]) -> Finding:
    """Mask secrets, which a server's error message may repeat."""
    message = finding.message
    for secret in sorted(secrets, key=len, reverse=True):
        message = message.replace(secret, "[secret]")
    return replace(finding, message=message)
