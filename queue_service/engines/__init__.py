"""Inference engines. A replica creates one with `create_engine` and runs attempts on it.

The engines are `vllm/`, `openai.py`, `transformers/` and `simulated/`. The first two share the
client in `http/`. To add an engine:

- Implement `Engine` from `protocol.py` in a new module here. `parameters.py` reads request bodies,
  `responses.py` builds answers, and `downloads.py` fetches weights.
- Add its settings class to `queue_service/settings/engines.py`, and to the `EngineSettings` union.
- Add a branch to `_create` below. Import the engine there, so that only a model that uses it needs
  its libraries.
- Add it to the fixtures in `tests/engines/test_every_engine.py`, which runs the tests that every
  engine must pass.
- If it loads weights, search for `engine.type` to find the code that downloads and pins them.
"""

from queue_service.engines.protocol import Engine
from queue_service.engines.stop_sequences import StopSequenceEngine
from queue_service.settings.models import ModelSettings

__all__ = ["Engine", "create_engine"]


def create_engine(model: ModelSettings) -> Engine:
    """Create the engine for one replica of `model`. All slow work happens later, in `start`."""
    engine = _create(model)
    return StopSequenceEngine(engine, model.stop) if model.stop else engine


def _create(model: ModelSettings) -> Engine:
    settings = model.engine
    if settings.type == "simulated":
        from queue_service.engines.simulated import SimulatedEngine

        return SimulatedEngine(settings.args, model.revision)
    if settings.type == "openai":
        from queue_service.engines.openai import OpenAIEngine

        return OpenAIEngine(model, settings)
    if settings.type == "vllm":
        from queue_service.engines.vllm.engine import VllmEngine

        return VllmEngine(model, settings)
    from queue_service.engines.transformers.engine import TransformersEngine

    return TransformersEngine(model, settings.args)
