"""A WebSocket that is read in batches. `websockets` opens it, answers its pings and closes it."""

import asyncio
from contextlib import suppress
from typing import Any

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ProtocolError
from websockets.frames import CloseCode
from websockets.protocol import State

from jetstream_ingest.batch import FRAME_OVERHEAD, MAX_FRAME_BYTES
from jetstream_ingest.feed.wire import Wire

BATCH_SECONDS = 0.1
BATCH_BYTES = 1 << 20  # validating this much holds the event loop for a few milliseconds


class Connection(ClientConnection):
    """Stops reading the socket while a full batch waits."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._wire = Wire(self.protocol.max_message_size or MAX_FRAME_BYTES)
        self._held = 0
        self._any, self._enough = asyncio.Event(), asyncio.Event()

    async def batch(self, idle_seconds: float) -> list[bytes]:
        """Wait for a message, then for the rest of its batch. Empty if none came."""
        with suppress(TimeoutError):
            async with asyncio.timeout(idle_seconds):
                await self._any.wait()
            async with asyncio.timeout(BATCH_SECONDS):
                await self._enough.wait()
        messages, self._wire.messages, self._held = self._wire.messages, [], 0
        if self.state is not State.CLOSED:
            self._any.clear()
            self._enough.clear()
            self.transport.resume_reading()
        elif not messages:
            raise self.protocol.close_exc
        return messages

    def data_received(self, data: bytes) -> None:
        while data and self.state is State.CONNECTING:  # frames may follow the HTTP reply in one packet
            line, newline, data = data.partition(b"\n")
            super().data_received(line + newline)
        if not data or self.state is not State.OPEN:
            return
        wire, before = self._wire, len(self._wire.messages)
        try:
            wire.feed(data)
        except ProtocolError as error:
            self.protocol.fail(CloseCode.PROTOCOL_ERROR, str(error))
        if wire.control:
            super().data_received(wire.control)
            wire.control = b""
        if new := wire.messages[before:]:
            self._held += sum(map(len, new)) + len(new) * FRAME_OVERHEAD
            self._any.set()
        if self.protocol.state is not State.OPEN:
            self.transport.abort()
        elif self._held >= BATCH_BYTES:
            self._enough.set()
            self.transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._any.set()
        self._enough.set()
