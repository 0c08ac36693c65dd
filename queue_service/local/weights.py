"""Download the models' weights before their replicas start, so that the user sees the progress."""

import sys
from pathlib import Path

from queue_service.local import say
from queue_service.local.children import PYTHON, Children, Command
from queue_service.settings import ModelSettings, Settings, load_settings


async def provide_weights(children: Children, settings: Settings, settings_file: Path) -> None:
    # In a child, since the hub's client has threads that Ctrl-C can't stop.
    if _with_weights(settings):
        command = Command([*PYTHON, "-m", __name__, settings_file], shows_stderr=True)
        await children.run("weights", command, "Not all the weights are here.")


def _with_weights(settings: Settings) -> list[ModelSettings]:
    return [model for model in settings.models if model.engine.type in ("vllm", "transformers")]


def _main(settings_file: Path) -> int:
    from queue_service.engines import weights

    status = 0
    for model in _with_weights(load_settings(settings_file)):
        if not Path(model.weights or "").is_dir() and weights.cached_revision(model) is None:
            say(f"Downloading the weights {model.weights}")
        try:
            weights.download(model)
        except weights.WeightsError as error:
            print(error)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1])))
