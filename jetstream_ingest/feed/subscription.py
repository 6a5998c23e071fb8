"""One WebSocket subscription to one host: the URL, the filters and the compression."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from time import time
from urllib.parse import urlencode

import orjson
import zstandard
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from jetstream_ingest import __version__
from jetstream_ingest.errors import ConfigError, Unavailable, printable
from jetstream_ingest.feed.connection import Connection
from jetstream_ingest.settings import Settings

_MAX_QUERY_CHARS = 2000  # proxies in front of the hosts answer 414 to long URLs
_MAX_RETRY_AFTER = 600.0


class Refused(Unavailable):
    """The host answered the upgrade with an HTTP error."""

    def __init__(self, error: InvalidStatus) -> None:
        self.status = error.response.status_code
        self.retry_after = _retry_after(error.response.headers.get_all("Retry-After"))
        words = printable(bytes(error.response.body[:300]).decode(errors="replace").strip())
        super().__init__(f"refused the subscription ({self.status}): {words}")


def _retry_after(values: Sequence[str]) -> float:
    try:
        seconds = float(values[0]) if values[0].isdecimal() else parsedate_to_datetime(values[0]).timestamp() - time()
    except (IndexError, ValueError, OverflowError):
        return 0
    return min(seconds, _MAX_RETRY_AFTER)


@asynccontextmanager
async def subscribe(
    settings: Settings, host: str, cursor_us: int, *, filtered: bool = True
) -> AsyncIterator[Connection]:
    """The limit on frames is ours to keep: the host's `maxMessageSizeBytes` would drop them without a trace."""
    options = {"wantedCollections": settings.collections, "wantedDids": settings.dids} if filtered else {}
    deflate = settings.compression == "deflate" and not settings.zstd_dictionary
    by_message = len(urlencode(options, doseq=True)) > _MAX_QUERY_CHARS
    query: dict[str, object] = {"requireHello": "true"} if by_message else dict(options)
    if cursor_us:
        query["cursor"] = cursor_us
    if settings.zstd_dictionary:
        query["compress"] = "true"
    url = f"{host.rstrip('/').removesuffix('/subscribe')}/subscribe?{urlencode(query, doseq=True)}".removesuffix("?")
    try:
        socket = await connect(
            url,
            compression="deflate" if deflate else None,
            create_connection=Connection,
            max_size=settings.max_frame_bytes,
            ping_interval=None,  # the idle timer covers a dead socket, and a pong cannot pass a paused reader
            user_agent_header=f"jetstream-ingest/{__version__}",
        )
    except InvalidStatus as error:
        raise Refused(error) from None
    except (OSError, EOFError, ValueError, WebSocketException) as error:
        raise Unavailable(f"cannot be reached ({printable(str(error)) or type(error).__name__})") from None
    assert isinstance(socket, Connection)
    try:
        if by_message:
            with suppress(ConnectionClosed):  # the first read will say so
                await socket.send(orjson.dumps({"type": "options_update", "payload": options}), text=True)
        yield socket
    finally:
        # A closing handshake would have to wait behind all the frames still in flight.
        socket.transport.abort()


class Zstd:
    """Unpacks the frames of a subscription with `compress=true`."""

    def __init__(self, dictionary: Path, limit: int) -> None:
        self._dictionary = zstandard.ZstdCompressionDict(dictionary.read_bytes())
        self._decompressor = zstandard.ZstdDecompressor(dict_data=self._dictionary)
        self._limit = limit

    def unpack(self, frame: bytes) -> bytes:
        """The frame's text, cut soon after the limit. What is not zstd stays as it is, for validation to judge."""
        text = bytearray()
        try:
            if zstandard.get_frame_parameters(frame).dict_id not in (0, self._dictionary.dict_id()):
                raise ConfigError("zstd_dictionary: the host uses another dictionary. Get its current one, or unset it")
            for piece in self._decompressor.read_to_iter(frame):
                text += piece
                if len(text) > self._limit:
                    return bytes(text)
        except zstandard.ZstdError:
            return frame
        return bytes(text) if text and len(frame) <= self._limit else frame  # a frame that was cut must stay oversize
