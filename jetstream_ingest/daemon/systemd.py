"""systemd's notify protocol: one datagram a message."""

import asyncio
import os
import socket
from contextlib import suppress


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            channel.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


async def feed_watchdog() -> None:
    """Runs on the event loop, so that a blocked loop starves the watchdog."""
    interval = int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6 / 3
    while interval:
        notify("WATCHDOG=1")
        await asyncio.sleep(interval)
