"""How the daemon is doing: what is failing and how far each stage has come. Retrying is decided here too."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from jetstream_ingest import metrics
from jetstream_ingest.backoff import backoff
from jetstream_ingest.clock import SECOND, now_us
from jetstream_ingest.errors import Unavailable
from jetstream_ingest.logs import log
from jetstream_ingest.settings import Settings

_T = TypeVar("_T")
_FAILING_AFTER = 3  # attempts; one dropped request is no outage


class Vitals:
    def __init__(self, settings: Settings) -> None:
        self.role = "starting"
        """starting, standby, leader or draining."""
        self.stages = ["feed"] + ["archive"] * settings.has_archive + ["bronze", "gold"] * settings.has_warehouse
        self.reached_us: dict[str, int] = {}
        """For each stage, the feed time up to which it has done its work. Empty on a standby."""
        self.problems: dict[str, str] = {}
        """By task, what went wrong in its last attempt."""
        self._failures: dict[str, int] = {}
        for stage in self.stages:
            metrics.lag.labels(stage).set_function(partial(self.lag_seconds, stage))
        metrics.leader.set_function(lambda: self.role == "leader")

    def lag_seconds(self, stage: str) -> float:
        """Measured against the clock, so it keeps growing while a stage is stuck."""
        return max(0.0, (now_us() - self.reached_us[stage]) / SECOND) if stage in self.reached_us else 0.0

    def reach(self, stage: str, time_us: int) -> None:
        self.reached_us[stage] = max(self.reached_us.get(stage, 0), time_us)

    def fall_back(self, time_us: int, *stages: str) -> None:
        for stage in stages:
            self.reached_us[stage] = min(self.reached_us[stage], time_us)

    def failing(self, *tasks: str) -> bool:
        return any(self._failures.get(task, 0) >= _FAILING_AFTER for task in tasks)

    def clear(self, *tasks: str) -> None:
        for task in tasks or list(self.problems):
            self.problems.pop(task, None)
            self._failures.pop(task, None)

    async def persist(self, task: str, action: Callable[[], Awaitable[_T]]) -> _T:
        """Try until it works. Only `Unavailable` means later; any other error is let through, and ends the daemon."""
        while True:
            try:
                result = await action()
            except Unavailable as error:
                await self.wait_after(task, error)
            else:
                self.recovered(task)
                return result

    async def wait_after(self, task: str, error: Unavailable) -> None:
        self.problems[task] = str(error)
        self._failures[task] = self._failures.get(task, 0) + 1
        wait = backoff(self._failures[task] - 1, cap=8)
        log.warning(f"{str(error).rstrip('.')}. No events are lost; trying again in {wait:.1f} s", task=task)
        await asyncio.sleep(wait)

    def recovered(self, task: str) -> None:
        if task in self.problems:
            log.info("Working again", task=task)
            self.clear(task)
