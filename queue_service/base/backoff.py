"""How long to wait before trying again."""

import random


def backoff(failures: int, first: float, cap: float) -> float:
    """Doubles with each failure, less up to a quarter, so that retries don't march in step."""
    return min(first * 2.0 ** min(failures - 1, 32), cap) * random.uniform(0.75, 1)
