"""Cutting a WebSocket's bytes into messages, against what `websockets` writes."""

import tracemalloc
import zlib
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import ProtocolError
from websockets.extensions.permessage_deflate import PerMessageDeflate
from websockets.frames import Frame, Opcode

from jetstream_ingest.feed.wire import BATCH_BYTES, Wire

LIMIT = 70_000
PING = Frame(Opcode.PING, b"still there?").serialize(mask=False)
SIZES = st.sampled_from([0, 1, 125, 126, 127, 600, 65_535, 65_536, LIMIT, LIMIT + 1, 3 * LIMIT])
TEXTS = st.builds(lambda pattern, size: (pattern * size)[:size], st.binary(min_size=1, max_size=40), SIZES)
CUTS = st.lists(st.integers(0, 40) | st.integers(0, 3 * LIMIT), max_size=3)
MESSAGES = st.tuples(TEXTS, CUTS, st.sampled_from([Opcode.TEXT, Opcode.BINARY]), st.booleans())


def cut(data, places):
    return [data[start:end] for start, end in pairwise([0, *sorted(places), None])]


def frame(first, payload):
    return bytes([first, 127]) + len(payload).to_bytes(8) + payload


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(MESSAGES, max_size=5), st.booleans(), st.integers(9, 15), st.sampled_from([1, 2, 3, 100, 1 << 18]))
def test_any_messages_come_out_whole_or_past_the_limit_however_they_are_split(messages, forgetful, bits, packet):
    deflate, stream, pings = PerMessageDeflate(forgetful, forgetful, bits, bits), b"", 0
    for text, places, opcode, deflated in messages:
        pieces = cut(text, places)
        for n, piece in enumerate(pieces, 1):
            one = Frame(opcode if n == 1 else Opcode.CONT, piece, fin=n == len(pieces))
            stream += one.serialize(mask=False, extensions=[deflate] if deflated else []) + PING * (n % 2)
            pings += n % 2
    wire, found = Wire(LIMIT), []
    for data in cut(stream, range(packet, min(len(stream), 2000 * packet), packet)):
        wire.feed(data)
        found += wire.take()
    assert [message[: LIMIT + 1] for message in found] == [text[: LIMIT + 1] for text, *_ in messages]
    assert wire.control == PING * pings


def test_a_message_may_end_its_deflate_stream():
    wire = Wire(LIMIT)
    for text in (b"one", b"x" * 2 * LIMIT, b"three"):
        wire.feed(frame(0xC1, zlib.compress(text, wbits=-15) + b"\0"))
    assert wire.messages == [b"one", b"x" * (LIMIT + 1), b"three"]


def test_a_message_that_unpacks_to_a_hundred_megabytes_is_never_held():
    packer, wire = zlib.compressobj(wbits=-15), Wire(LIMIT)
    bomb, after = (
        frame(0xC1, (packer.compress(text) + packer.flush(zlib.Z_SYNC_FLUSH))[:-4])
        for text in (bytes(10**8) + b"the end", b"the end")
    )
    tracemalloc.start()
    wire.feed(bomb + after)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert wire.messages == [bytes(LIMIT + 1), b"the end"]
    assert peak < 10**7


def test_one_read_that_unpacks_to_many_batches_comes_out_a_batch_at_a_time():
    texts, wire, batches = [b"%d" % n + bytes(60_000) for n in range(100)], Wire(LIMIT), []
    wire.feed(b"".join(frame(0xC1, zlib.compress(text, wbits=-15) + b"\0") for text in texts))
    while batch := wire.take():
        batches.append(batch)
        wire.feed(b"")
    assert [text for batch in batches for text in batch] == texts
    assert max(sum(map(len, batch)) for batch in batches) < BATCH_BYTES + LIMIT


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\x81\x81maskx", "masked"),
        (frame(0x89, bytes(126)), "too long"),
        (frame(0x83, b""), "unknown kind"),
        (frame(0xA1, b""), "unknown kind"),
        (frame(0x80, b"no start"), "out of turn"),
        (frame(0x01, b"no end") + frame(0x81, b"next"), "out of turn"),
        (frame(0xC1, b"\xff\xff"), "does not unpack"),
        (frame(0xC1, zlib.compress(b"half", wbits=-15) * 2), "after its final"),
    ],
)
def test_what_breaks_the_protocol_is_an_error_and_no_message(data, words):
    wire = Wire(LIMIT)
    with pytest.raises(ProtocolError, match=words):
        wire.feed(frame(0x81, b"before") + data)
    assert wire.messages == [b"before"]
