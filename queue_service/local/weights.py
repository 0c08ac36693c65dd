"""Download the models' weights before their replicas start, so that the user sees the progress."""

import asyncio
import sys
from pathlib import Path

from queue_service.engines import downloads, weights
from queue_service.engines.vllm import loading
from queue_service.local import say
from queue_service.local.children import PYTHON, Children, Command
from queue_service.settings import ModelSettings, Settings, load_settings


async def provide_weights(
    children: Children, settings: Settings, settings_file: Path, patience: int = 3600
) -> None:
    """`patience` is how many seconds a model waits in all for a hub that answers 429."""
    # In a child, whose whole family ends on Ctrl-C.
    if _with_weights(settings):
        words = [__name__, str(settings_file), str(patience)]
        command = Command([*PYTHON, "-m", *words], shows_stderr=True)
        await children.run("weights", command, "Not all the weights are here.")


def _with_weights(settings: Settings) -> list[ModelSettings]:
    return [model for model in settings.models if model.engine.type in ("vllm", "transformers")]


async def _provide(model: ModelSettings, patience: int) -> None:
    engine = model.engine
    if engine.type != "vllm":
        found = await downloads.provide(weights.wanted_by(model), patience, say)
        weights.require_format(model, found)
    elif wanted := loading.wanted_by(model, engine):
        await downloads.provide(wanted, patience, say)


def _main(settings_file: Path, patience: int) -> int:
    status = 0
    for model in _with_weights(load_settings(settings_file)):
        try:
            asyncio.run(_provide(model, patience))
        except weights.WeightsError as error:
            print(error)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1]), int(sys.argv[2])))
