"""Inference engines. A replica creates one with `create_engine` and runs attempts on it.

The engines are `vllm/`, `openai.py`, `transformers/` and `simulated/`. The first two share the
client in `http/`. CONTRIBUTING.md says how to add one.
"""

from typing import assert_never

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
    if settings.type == "transformers":
        from queue_service.engines.transformers.engine import TransformersEngine

        return TransformersEngine(model, settings.args)
    assert_never(settings)
