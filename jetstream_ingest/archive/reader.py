"""Reads frames back from chunks, and from files as people have them, without holding a file in memory."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, takewhile
from typing import Any, BinaryIO, cast

import orjson
import zstandard
from isal import igzip_lib, isal_zlib

from jetstream_ingest.batch import MAX_FRAME_BYTES
from jetstream_ingest.errors import IngestError

_BLOCK = 1 << 18
_MAX_ROW_BYTES = 2 * MAX_FRAME_BYTES + 4  # CSV may double every byte
_HEADER = re.compile(rb'"?[\w ]{1,40}"?\s*')
_ARRAY = re.compile(rb"\s*\[\s*(\{.*,\s*)?", re.DOTALL)
_CR_ROWS = re.compile(rb'\}\r\{|\r"\{""')
_IsalError = cast(type[Exception], igzip_lib.IsalError)  # its stub calls the class an instance
_CORRUPTION = (_IsalError, zstandard.ZstdError, UnicodeError)  # not OSError, which may pass
_UNSUPPORTED = {b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"PAR1": "Parquet"}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Unreadable(IngestError):
    """The file is cut, corrupt or of another kind. The frames before the damage were yielded."""


def read_frames(file: BinaryIO, *, chunk: bool = False) -> Iterator[bytes]:
    """Plain, gzip or zstd; UTF-8, UTF-16 or UTF-32; JSON lines or one-column CSV. Told by content, not by name.

    Even a `chunk` with no frames has its header, so one that is empty or starts otherwise was cut or overwritten.
    """
    try:
        lines = _lines(_utf8(_unpacked(file)))
        head = [line.removeprefix(codecs.BOM_UTF8) for line in islice(filter(bytes.strip, lines), 1)]
        if chunk and not (head and head[0].startswith((b'"', b"{", b"data"))):
            raise Unreadable("it does not start as a chunk does" if head else "it is empty")
        if head and not chunk:
            _refuse_lookalikes(head[0])
        if head and _HEADER.fullmatch(head[0]):
            head += islice(lines, 1)
            if head[0].strip(b'"\r\n') == b"data" or head[-1].startswith(b'"{'):
                yield from _csv(chain(head[1:], lines), joined=not chunk)
                return
        rows = chain(head, lines)
        yield from _csv(rows, joined=not chunk) if head and head[0].startswith(b'"{') else _json_lines(rows)
    except _CORRUPTION as error:
        raise Unreadable(f"it is corrupt ({error})") from None


def _refuse_lookalikes(first_line: bytes) -> None:
    """Some lines of these files are whole events, so the rest would pass for a few bad frames."""
    if first_line[257:263] in (b"ustar\0", b"ustar "):
        raise Unreadable("it is a tar file: unpack it, and load the folder")
    if _ARRAY.fullmatch(first_line):
        raise Unreadable("it is a JSON array: give one event a line, as `jq -c '.[]'` prints them")
    if not first_line.endswith(b"\n") and _CR_ROWS.search(first_line):
        raise Unreadable("its lines end in a carriage return alone: save it with LF or CRLF line endings")


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    while len(head) < 8 and (block := next(blocks, None)) is not None:
        head += block
    return head, chain([head], blocks)


def _unpacked(file: BinaryIO) -> Iterator[bytes]:
    start = file.tell() if file.seekable() else None
    head, blocks = _peek(iter(partial(file.read, _BLOCK), b""))
    if head.startswith(b"\x1f\x8b"):
        unpack = partial(_members, start_member=lambda: isal_zlib.decompressobj(31), step=1 << 14)
    elif head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":  # pzstd starts with a skippable frame
        zstd = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        unpack = partial(_members, start_member=zstd.decompressobj, step=1 << 11)
    elif kind := next((kind for magic, kind in _UNSUPPORTED.items() if head.startswith(magic)), None):
        raise Unreadable(f"it is a {kind} file: unpack it to JSON lines first")
    else:
        return blocks
    if start is None:
        return unpack(blocks)
    sound, error = _trial(unpack(blocks))
    file.seek(start)
    blocks = unpack(iter(partial(file.read, _BLOCK), b""))
    return _up_to_damage(blocks, sound, error) if error else blocks


def _trial(blocks: Iterator[bytes]) -> tuple[int, Exception | None]:
    """How many streams are sound, and what is wrong with the next.

    One flipped bit unpacks to events that look right but never happened, and only the checksum at the end tells.
    """
    sound = 0
    try:
        with suppress(Unreadable):  # what comes before a cut is right
            for block in blocks:
                sound += not block
    except _CORRUPTION as error:
        return sound, error
    return sound, None


def _up_to_damage(blocks: Iterator[bytes], sound: int, error: Exception) -> Iterator[bytes]:
    for _ in range(sound):
        yield from takewhile(bool, blocks)
    raise error


def _members(blocks: Iterator[bytes], start_member: Callable[[], Any], step: int) -> Iterator[bytes]:
    """Unpack one stream after another, with an empty block after each. `step` bounds what a call can expand to."""
    member = None
    for block in blocks:
        for offset in range(0, len(block), step):
            data = block[offset : offset + step]
            while data := data if member else data.lstrip(b"\0"):  # tapes and some tools pad the end
                member = member or start_member()
                if unpacked := member.decompress(data):
                    yield unpacked
                if member.eof:
                    yield b""
                data, member = (member.unused_data, None) if member.eof else (b"", member)
    if member:
        raise Unreadable("it is cut short")


def _utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    head, blocks = _peek(blocks)
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if not encoding and len(head) >= 4:  # with no mark, UTF-16 shows in the zero half of each ASCII character
        encoding = {(False, True): "utf-16-le", (True, False): "utf-16-be"}.get(
            (not any(head[:4:2]), not any(head[1:4:2]))
        )
    return (text.encode() for text in codecs.iterdecode(blocks, encoding)) if encoding else blocks


def _lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Lines with their endings. Only a line feed ends one, since a frame may hold a carriage return."""
    rest = bytearray()
    for block in blocks:
        whole, newline, tail = block.rpartition(b"\n")
        if newline:
            yield from io.BytesIO(b"".join((rest, whole, newline)))
            rest.clear()
        rest += tail
        if len(rest) > _MAX_ROW_BYTES:
            raise Unreadable("a line is longer than any frame: give one JSON event a line")
    if rest:
        yield bytes(rest)


def _json_lines(lines: Iterator[bytes]) -> Iterator[bytes]:
    line = b""
    for line in lines:
        if line.strip():
            yield line.rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)
    # A plain file has no end mark, but its last line shows whether it was cut.
    if line.startswith(b"{") and not line.endswith(b"\n"):
        try:
            orjson.loads(line)
        except orjson.JSONDecodeError:
            raise Unreadable("it is cut short") from None


def _csv(lines: Iterator[bytes], *, joined: bool) -> Iterator[bytes]:
    """One column, as bytes. Python's `csv` takes text only, and is several times slower.

    A file that may be several chunks `joined` has a header for each. In one chunk, `data` is a frame like any other.
    """
    for line in lines:
        if not line.startswith(b'"'):
            if line.strip():
                yield line.rstrip(b"\r\n")
            continue
        if line.count(b'"') % 2:
            line = _rest_of_row(line, lines)
        row = line.rstrip(b"\r\n")
        if not row.endswith(b'"'):
            raise Unreadable("a CSV row has more than one column: keep only the column of events")
        if not (joined and row == b'"data"'):
            yield row[1:-1].replace(b'""', b'"')


def _rest_of_row(start: bytes, lines: Iterator[bytes]) -> bytes:
    row = bytearray(start)
    for line in lines:
        row += line
        if line.count(b'"') % 2:
            return bytes(row)
        if len(row) > _MAX_ROW_BYTES:
            break
    raise Unreadable("it is cut short inside a quoted CSV row")
