"""Reads frames back from chunks, and from files as people have them, without holding a file in memory."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import BinaryIO

import orjson

from jetstream_ingest.archive.documents import is_document, read_document
from jetstream_ingest.archive.unpacking import Unreadable, gathered, read_blocks
from jetstream_ingest.batch import MAX_FRAME_BYTES

_START_BYTES = 1 << 16  # enough to tell a file's layout by
_MAX_ROW_BYTES = 2 * MAX_FRAME_BYTES + 4  # CSV may double every byte
_HEADER = re.compile(rb'"?[\w ]{1,40}"?\s*')
_CR_ROWS = re.compile(rb'\}\r\{|\r"\{""')


def read_frames(file: BinaryIO, *, chunk: bool = False) -> Iterator[bytes]:
    """JSON lines, one-column CSV or, unless it is a `chunk`, any other layout of JSON. Told by content, not by name.

    Even a `chunk` with no frames has its header, so one that is empty or starts otherwise was cut or overwritten.
    """
    blocks = read_blocks(file)
    if not chunk:
        blocks = gathered(blocks, lambda: _START_BYTES)
        start = next(blocks)
        blocks = chain([start], blocks)
        if is_document(start):
            yield from read_document(blocks)
            return
    lines = _lines(blocks)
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


def _refuse_lookalikes(first_line: bytes) -> None:
    """Some lines of these files are whole events, so the rest would pass for a few bad frames."""
    if first_line[257:263] in (b"ustar\0", b"ustar "):
        raise Unreadable("it is a tar file: unpack it, and load the folder")
    if not first_line.endswith(b"\n") and _CR_ROWS.search(first_line):
        raise Unreadable("its lines end in a carriage return alone: save it with LF or CRLF line endings")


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
