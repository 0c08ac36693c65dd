"""Exponential backoff with jitter."""

import random


def backoff(failures: int, first: float, cap: float) -> float:
    """Seconds to wait: doubled for each failure, less up to 25% so that retries spread out."""
    return min(first * 2.0 ** min(failures - 1, 32), cap) * random.uniform(0.75, 1)
