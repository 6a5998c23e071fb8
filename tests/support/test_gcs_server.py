import socket
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from urllib.parse import urlsplit

import pytest
from google.api_core.exceptions import BadRequest, Forbidden, NotFound, PreconditionFailed
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from google.cloud.storage.retry import DEFAULT_RETRY

from tests.support.gcs_server import GcsServer

QUICK_RETRY = DEFAULT_RETRY.with_delay(initial=0.01, maximum=0.01)
LARGE = 9 << 20  # Over 8 MiB, the client switches to a resumable upload.


@pytest.fixture
def gcs():
    with GcsServer() as server:
        yield server


@pytest.fixture
def bucket(gcs, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.url)
    return storage.Client(project="test", credentials=AnonymousCredentials()).bucket("bucket")


@pytest.mark.parametrize("size", [100, LARGE])
def test_uploads_are_create_only_and_read_back(gcs, bucket, size):
    data = Random(1).randbytes(size) + b"\r\n"
    bucket.blob("a/b.gz").upload_from_string(data, "application/gzip", if_generation_match=0)
    with pytest.raises(PreconditionFailed):
        bucket.blob("a/b.gz").upload_from_string(data[::-1], if_generation_match=0)
    assert bucket.blob("a/b.gz").download_as_bytes() == gcs.objects["a/b.gz"] == data
    assert bucket.blob("a/b.gz").download_as_bytes(start=5, end=9) == data[5:10]
    assert gcs.content_types == {"a/b.gz": ("application/gzip", None)}


def test_streamed_uploads_appear_only_when_complete(gcs, bucket):
    with bucket.blob("a").open("wb", chunk_size=1 << 18) as file:
        file.write(bytes(1 << 19))
        assert not gcs.objects
    with bucket.blob("a").open("rb", chunk_size=1 << 18) as file:
        assert file.read() == bytes(1 << 19)


def test_a_wrong_checksum_stores_nothing(gcs, bucket):
    blob = bucket.blob("a")
    blob.crc32c = "AAAAAA=="
    with pytest.raises(BadRequest):
        blob.upload_from_string(b"data", checksum=None)
    assert not gcs.objects


def test_a_stale_generation_can_neither_read_nor_delete(gcs, bucket):
    gcs.put("lease", b"one")
    stale = bucket.blob("lease")
    stale.download_as_bytes()
    bucket.blob("lease").upload_from_string(b"two", if_generation_match=stale.generation)
    for action in (bucket.blob("lease").download_as_bytes, bucket.blob("lease").delete):
        with pytest.raises(PreconditionFailed):
            action(if_generation_match=stale.generation)
    bucket.blob("lease").delete(if_generation_match=bucket.get_blob("lease").generation)
    assert list(bucket.list_blobs()) == []


def test_listing_pages_and_honours_its_bounds(gcs, bucket):
    names = [f"p/{number:04}" for number in range(2500)]
    gcs.put_many(["q", "p/rejected/1", "p/rejected/2", *names])
    listing = bucket.list_blobs(prefix="p/", delimiter="/")
    assert [blob.name for blob in listing] == names
    assert (listing.prefixes, listing.page_number) == ({"p/rejected/"}, 3)
    assert [blob.name for blob in bucket.list_blobs(start_offset=names[5], end_offset=names[8])] == names[5:8]
    assert [blob.name for blob in bucket.list_blobs(max_results=2)] == names[:2]
    with pytest.raises(NotFound):
        list(bucket.client.list_blobs("other"))


def test_failures_hit_only_matching_requests_and_end(gcs, bucket):
    gcs.fail(503, times=2, match="flaky")
    gcs.fail(403, match="denied")
    bucket.blob("flaky").upload_from_string(b"x", retry=QUICK_RETRY)
    with pytest.raises(Forbidden):
        bucket.blob("denied").upload_from_string(b"x")
    gcs.heal()
    bucket.blob("denied").upload_from_string(b"x")
    assert (gcs.created, gcs.fired) == (["flaky", "denied"], {"fail": 3})


def test_a_lost_reply_makes_the_retry_collide_with_its_own_object(gcs, bucket):
    gcs.lose_reply()
    with pytest.raises(PreconditionFailed):
        bucket.blob("a").upload_from_string(b"x", if_generation_match=0, retry=QUICK_RETRY)
    assert (gcs.objects, gcs.fired) == ({"a": b"x"}, {"lose_reply": 1})


def test_a_resumable_upload_survives_a_lost_reply(gcs, bucket):
    gcs.lose_reply()
    bucket.blob("a").upload_from_string(bytes(LARGE), if_generation_match=0, retry=QUICK_RETRY)
    assert (gcs.created, gcs.fired) == (["a"], {"lose_reply": 1})


def test_a_held_upload_takes_effect_only_when_healed(gcs, bucket):
    gcs.hold("slow")
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(bucket.blob("slow").upload_from_string, b"x")
        while not gcs.fired["hold"] and not upload.done():
            time.sleep(0.01)
        bucket.blob("quick").upload_from_string(b"x")
        gcs.heal()
        upload.result()
    assert gcs.created == ["quick", "slow"]


def test_a_client_that_dies_mid_upload_leaves_nothing(gcs, capfd):
    with socket.create_connection(("127.0.0.1", urlsplit(gcs.url).port)) as client:
        client.sendall(b"POST /upload/storage/v1/b/bucket/o?uploadType=multipart HTTP/1.1\r\n")
        client.sendall(b"Content-Length: 99\r\n\r\npart")
        client.shutdown(socket.SHUT_WR)
        assert client.recv(1) == b""
    assert not gcs.objects
    assert not capfd.readouterr().err
