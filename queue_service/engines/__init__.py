"""The engines that run attempts. Each is imported only when a model asks for it."""

from queue_service.engines.protocol import Engine
from queue_service.settings.models import ModelSettings

__all__ = ["Engine", "create_engine"]


def create_engine(model: ModelSettings) -> Engine:
    """An engine for one replica of `model`. All slow work waits for its `start`."""
    settings = model.engine
    if settings.type != "simulated":
        raise ValueError(f"Unknown engine type {settings.type!r}.")
    from queue_service.engines.simulated import SimulatedEngine

    return SimulatedEngine(settings.args)
