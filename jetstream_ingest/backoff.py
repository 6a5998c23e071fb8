"""How long to wait before trying again."""

import random


def backoff(failures: int, *, cap: float, jitter: float | None = None) -> float:
    """Seconds to wait: a quarter, doubled by each failure up to `cap`, and up to half less so replicas spread out."""
    jitter = random.random() if jitter is None else jitter
    return min(cap, 0.25 * 2.0 ** min(failures, 16)) * (1 - jitter / 2)
