"""Gets past a message of any size, where `websockets` alone would hang up on it."""

from websockets.asyncio.client import ClientConnection
from websockets.frames import Opcode
from websockets.protocol import State

PING_BYTES = 125
"""`websockets` counts a ping between two fragments against `max_size`, so this much is kept free."""
_LENGTH_BYTES = {b"\x7e": 2, b"\x7f": 8}


class TrimmingConnection(ClientConnection):
    """Cuts each message down to fit `max_size` as it streams in, by rewriting frame headers (RFC 6455, 5.2).

    Not for use with deflate, where a message depends on all of the one before.
    """

    _partial_header = b""
    _room = 0  # what the current message may still grow by
    _to_keep = _to_drop = 0  # what is left of the current frame

    def data_received(self, data: bytes) -> None:
        while data and self.protocol.state is State.CONNECTING:  # frames may follow the HTTP reply in one packet
            line, newline, data = data.partition(b"\n")
            super().data_received(line + newline)
        if trimmed := self._trim(self._partial_header + data):
            super().data_received(trimmed)

    def _trim(self, data: bytes) -> bytes:
        pieces, at = [], 0
        while True:
            pieces.append(kept := data[at : at + self._to_keep])
            dropped = min(self._to_drop, len(data) - at - len(kept))
            self._to_keep -= len(kept)
            self._to_drop -= dropped
            at += len(kept) + dropped
            end = at + 2 + _LENGTH_BYTES.get(data[at + 1 : at + 2], 0)
            if end > len(data):
                self._partial_header = data[at:]
                return b"".join(pieces)
            pieces.append(self._start_frame(data[at:end]))
            at = end

    def _start_frame(self, header: bytes) -> bytes:
        opcode, length = header[0] & 0x0F, int.from_bytes(header[2:] or header[1:])
        if opcode in (Opcode.TEXT, Opcode.BINARY):
            self._room = (self.protocol.max_message_size or 0) - PING_BYTES
        self._to_keep = length
        if opcode < Opcode.CLOSE:
            self._to_keep = min(length, self._room)
            self._room -= self._to_keep
        self._to_drop = length - self._to_keep
        return header[:1] + b"\x7f" + self._to_keep.to_bytes(8) if self._to_drop else header
