"""The feed behind a proxy. Every proxy here is on this machine, and only it ever sees the host's name."""

import asyncio
import base64
import os
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.support.harness import cli
from tests.support.model import commit
from tests.support.scripted_feed import Host, Reader, send

pytestmark = pytest.mark.usefixtures("warnings")


@pytest.fixture
def use_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return lambda url: monkeypatch.setenv("HTTPS_PROXY", url)


async def tunnel(host, requests, status):
    """A proxy that answers CONNECT with this status, and on 200 leads to `host`."""

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def handle(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 %d Words\r\n\r\n" % status)
        if status == 200:
            answers, questions = await asyncio.open_connection("127.0.0.1", int(host.url.rpartition(":")[2]))
            await asyncio.gather(copy(reader, questions), copy(answers, writer))
        writer.close()

    return await asyncio.start_server(handle, "127.0.0.1", 0)


@pytest.mark.parametrize(
    ("status", "words"), [(200, ""), (407, "The proxy 127.0.0.1:"), (502, "cannot be reached through the proxy")]
)
async def test_a_proxy_with_no_scheme_works_and_its_password_shows_nowhere(status, words, use_proxy, warnings):
    requests = []
    async with Host(send(commit(1))) as host, await tunnel(host, requests, status) as proxy:
        use_proxy(f"me:hunter2@127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        reader = Reader(host)
        await reader.until(lambda: reader.frames or warnings())
    assert base64.b64encode(b"me:hunter2") in requests[0]
    assert (words in reader.problem, bool(reader.frames)) == (True, status == 200)
    assert "hunter2" not in reader.problem + warnings()


async def test_a_dead_proxy_is_named_and_jetstream_is_not_blamed(use_proxy, warnings):
    use_proxy("http://me:hunter2@127.0.0.1:1")
    reader = Reader(SimpleNamespace(url="ws://127.0.0.1:2"))
    await reader.until(warnings)
    assert reader.problem.startswith("The proxy 127.0.0.1:1 failed")
    assert "Jetstream" not in reader.problem
    assert "hunter2" not in reader.problem


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("socks5://me:hunter2@127.0.0.1:1", "python-socks"),
        ("ftp://me:hunter2@127.0.0.1:1", "not a usable URL"),
        ("me:hunter2/x@127.0.0.1:1", "percent-encoded"),
        ("http://me:hunter2", "not a usable URL"),
        ("http://hunter2@127.0.0.1:1", "not a usable URL"),
    ],
)
@pytest.mark.parametrize("command", ["run", "config"])
def test_a_proxy_that_cannot_work_is_refused_at_once_without_its_password(command, url, words, use_proxy, tmp_path):
    use_proxy(url)
    flags = ["--jetstream", "ws://127.0.0.1:2", "--archive", tmp_path, "--clickhouse", "none"]
    error = cli(command, *flags, expect=78).err
    assert (words in error, "hunter2" in error) == (True, False)


def test_the_buckets_client_does_not_repeat_a_malformed_proxy_either(use_proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://me:hunter2/x@127.0.0.1:1")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", "http://127.0.0.1:2")
    result = cli("status", "--archive", "gs://bucket/p", "--clickhouse", "none", expect=1)
    assert ("is malformed" in result.out, "hunter2" in result.out + result.err) == (True, False)
