"""Download what a start needs. No download stops another, and each tells of its failure once."""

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
    children: Children, settings: Settings, settings_file: Path, patience: int = 3600
) -> list[str]:
    """Get the weights, and return the names of the models that still lack theirs.

    `patience` is how many seconds a model waits in all for a hub that answers 429.
    """
    missing: list[str] = []
    for place, model in enumerate(settings.models):
        if model.engine.type in ("vllm", "transformers") and model.name not in missing:
            # In a child, whose whole family ends on Ctrl-C.
            words = [*PYTHON, "-m", __name__, str(settings_file), str(place), str(patience)]
            if not await children.succeeds("weights", Command(words, shows_stderr=True)):
                say("\n".join(children.output("weights")))
                missing.append(model.name)
    return missing


async def _provide(model: ModelSettings, patience: int) -> None:
    engine = model.engine
    if engine.type != "vllm":
        found = await downloads.provide(weights.wanted_by(model), patience, say)
        weights.require_format(model, found)
    elif wanted := loading.wanted_by(model, engine):
        await downloads.provide(wanted, patience, say)


def _main(settings_file: Path, place: int, patience: int) -> int:
    try:
        asyncio.run(_provide(load_settings(settings_file).models[place], patience))
    except weights.WeightsError as error:
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
