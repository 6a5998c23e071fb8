"""Finds the embedded engine of a data folder, or starts one as a child process."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from jetstream_ingest.errors import ConfigError, Unavailable, printable

PRIVATE = ".engine"
"""Holds the socket. Only the folder's owner may enter it."""
SOCKET = "socket"
ALREADY_RUNNING = 75
_START_SECONDS = 300  # an engine reads the list of its parts before it answers
_MAX_SOCKET_PATH = 100


class Engine:
    def __init__(self, folder: Path, memory_mb: int) -> None:
        self._folder, self._memory_mb = folder.resolve(), memory_mb
        if "?" in str(self._folder) or "&" in str(self._folder):
            raise ConfigError(
                f"clickhouse: the embedded engine cannot open {self._folder}: choose a path with no ? or &"
            )
        if not find_spec("chdb"):
            raise ConfigError(
                "clickhouse: a folder needs the embedded engine. Install chdb-core, or give a URL or none"
            )
        self._private = self._folder / PRIVATE
        self._child: subprocess.Popen[bytes] | None = None
        self._starting = asyncio.Lock()
        self._shortcut: tempfile.TemporaryDirectory[str] | None = None
        self.socket = self._private / SOCKET
        if len(os.fsencode(self.socket)) > _MAX_SOCKET_PATH:
            self._shortcut = tempfile.TemporaryDirectory(dir="/tmp")  # TMPDIR may itself be too long
            link = Path(self._shortcut.name, "engine")
            link.symlink_to(self._private)
            self.socket = link / SOCKET

    async def ensure_running(self) -> None:
        try:
            async with self._starting, asyncio.timeout(_START_SECONDS):
                self._reap()
                while not await self._answers():
                    self._child = self._child or self._spawn()
                    await asyncio.sleep(0.05)
                    if (code := self._reap()) not in (None, ALREADY_RUNNING):
                        last_words = (self._private / "log").read_text(errors="replace").strip().rpartition("\n")[2]
                        raise Unavailable(
                            f"The embedded engine in {self._folder} ended with {code}: {printable(last_words)}"
                        )
        except TimeoutError:
            raise Unavailable(f"The embedded engine does not answer: see {self._private / 'log'}") from None
        except OSError as error:
            raise Unavailable(
                f"Cannot use the ClickHouse folder {self._folder} ({error.strerror}): check its space and its owner"
            ) from None

    async def _answers(self) -> bool:
        with suppress(FileNotFoundError, ConnectionError):
            _, writer = await asyncio.open_unix_connection(str(self.socket))
            writer.close()
            return True
        return False

    def _spawn(self) -> subprocess.Popen[bytes]:
        self._private.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self._private / "log").open("wb") as log:
            return subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.server", str(self._folder), str(self._memory_mb)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={"AWS_EC2_METADATA_DISABLED": "true", **os.environ},
                start_new_session=True,  # out of reach of Ctrl-C, which must let the parent drain
            )

    def _reap(self) -> int | None:
        """The child's exit code, once it has ended."""
        if not self._child or self._child.poll() is None:
            return None
        child, self._child = self._child, None
        if child.stdin:
            child.stdin.close()
        return child.returncode

    async def close(self) -> None:
        """End our child, after a moment for the statements of other commands that found it running."""
        if child := self._child:
            child.send_signal(signal.SIGUSR1)
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(child.wait, 3)
            child.kill()
            child.wait()
            self._reap()
        if self._shortcut:
            self._shortcut.cleanup()
