"""Two ways to wait."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


async def first_of(*coroutines: Coroutine[Any, Any, Any]) -> Any:
    """Run them together until one returns or raises, and cancel the rest. So no task can die unnoticed."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return max(done, key=lambda task: task.exception() is not None).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.05)
