"""How long to wait before trying again."""

import random


def backoff(failures: int, *, cap: float) -> float:
    """Seconds to wait: a quarter, doubled by each failure up to `cap`, and up to half less so replicas spread out."""
    return min(cap, 0.25 * 2.0 ** min(failures, 16)) * random.uniform(0.5, 1)
