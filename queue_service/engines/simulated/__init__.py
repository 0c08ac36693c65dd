"""The `simulated` engine, and the answers that it gives."""

from queue_service.engines.simulated.engine import SimulatedEngine
from queue_service.engines.simulated.model import expected_text

__all__ = ["SimulatedEngine", "expected_text"]
