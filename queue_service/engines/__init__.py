"""The engines that run attempts. Each is imported only when a model asks for it."""

from queue_service.engines.protocol import Engine
from queue_service.engines.stop_sequences import StoppingEngine
from queue_service.settings.models import ModelSettings

__all__ = ["Engine", "create_engine"]


def create_engine(model: ModelSettings) -> Engine:
    """An engine for one replica of `model`. All slow work waits for its `start`."""
    engine = _create(model)
    return StoppingEngine(engine, model.stop) if model.stop else engine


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
