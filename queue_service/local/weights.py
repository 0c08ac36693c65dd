"""Download the models' weights before their replicas start, so that the user sees the progress."""

import asyncio
import sys
from pathlib import Path

from queue_service.engines import downloads, weights
from queue_service.engines.vllm import loading
from queue_service.local import say
from queue_service.local.children import PYTHON, Children, Command
from queue_service.settings import ModelSettings, Settings, load_settings

_PATIENCE_SECONDS = 3600


async def provide_weights(children: Children, settings: Settings, settings_file: Path) -> None:
    # In a child, whose whole family ends on Ctrl-C.
    if _with_weights(settings):
        command = Command([*PYTHON, "-m", __name__, settings_file], shows_stderr=True)
        await children.run("weights", command, "Not all the weights are here.")


def _with_weights(settings: Settings) -> list[ModelSettings]:
    return [model for model in settings.models if model.engine.type in ("vllm", "transformers")]


async def _provide(model: ModelSettings) -> None:
    engine = model.engine
    if engine.type != "vllm":
        found = await downloads.provide(weights.wanted_by(model), _PATIENCE_SECONDS, say)
        weights.require_format(model, found)
    elif wanted := loading.wanted_by(model, engine):
        await downloads.provide(wanted, _PATIENCE_SECONDS, say)


def _main(settings_file: Path) -> int:
    status = 0
    for model in _with_weights(load_settings(settings_file)):
        try:
            asyncio.run(_provide(model))
        except weights.WeightsError as error:
            print(error)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1])))
