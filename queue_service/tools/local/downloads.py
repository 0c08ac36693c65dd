"""Download programs and weights. A failed download is reported once, and doesn't stop the rest."""

import asyncio
import sys
from collections.abc import Awaitable
from pathlib import Path

from queue_service.engines import downloads, weights
from queue_service.engines.vllm import loading
from queue_service.settings import ModelSettings, Settings, load_settings
from queue_service.tools.local import StackError, say
from queue_service.tools.local.children import PYTHON, Children, Command
from queue_service.tools.local.folder import DataFolder
from queue_service.tools.local.kafka import provide_kafka
from queue_service.tools.local.postgres_programs import provide_postgres


async def download_programs(children: Children, folder: DataFolder) -> list[str]:
    """Get Kafka and Postgres, and return the names of those that are still missing."""

    async def is_missing(download: Awaitable[object]) -> bool:
        try:
            await download
        except StackError as error:
            say(str(error))
            return True
        return False

    programs = {"Kafka": provide_kafka(children), "Postgres": provide_postgres(children, folder)}
    outcomes = await asyncio.gather(*map(is_missing, programs.values()))
    return [name for name, failed in zip(programs, outcomes, strict=True) if failed]


async def download_weights(
    children: Children, settings: Settings, settings_file: Path, retry_seconds: int = 3600
) -> list[str]:
    """Download the weights, and return the names of the models whose download failed.

    `retry_seconds` is the total time that each model waits for a hub that returns 429.
    """
    missing: list[str] = []
    for index, model in enumerate(settings.models):
        if model.reads_weights and model.name not in missing:
            # Run in a child process, so that Ctrl-C kills the download and its subprocesses.
            arguments = [
                *PYTHON,
                "-m",
                __name__,
                str(settings_file),
                str(index),
                str(retry_seconds),
            ]
            if not await children.succeeds("weights", Command(arguments, shows_stderr=True)):
                say("\n".join(children.output("weights")))
                missing.append(model.name)
    return missing


async def _provide(model: ModelSettings, retry_seconds: int) -> None:
    engine = model.engine
    if engine.type != "vllm":
        found = await downloads.provide(weights.spec_for(model), retry_seconds, say)
        weights.require_format(model, found)
    elif spec := loading.spec_for(model, engine):
        await downloads.provide(spec, retry_seconds, say)


def _main(settings_file: Path, index: int, retry_seconds: int) -> int:
    try:
        asyncio.run(_provide(load_settings(settings_file).models[index], retry_seconds))
    except weights.WeightsError as error:
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
