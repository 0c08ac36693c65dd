"""The `simulated` engine, and `expected_text`, which predicts its answers."""

from queue_service.engines.simulated.engine import SimulatedEngine
from queue_service.engines.simulated.model import expected_text

__all__ = ["SimulatedEngine", "expected_text"]
