"""A feed that replays frames, by the product's own `simulate`."""

import contextlib
import subprocess
import tempfile

from tests.support.harness import COMMAND


@contextlib.contextmanager
def replaying(frames):
    """Yields the daemon's flags for that feed."""
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        file.write(b"".join(frame + b"\n" for frame in frames))
        file.flush()
        command = [*COMMAND, "simulate", file.name, "--listen", "127.0.0.1:0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as feed:
            try:
                url = feed.stdout.readline().strip()
                assert url.startswith("ws://127.0.0.1:"), "the feed did not start"
                yield ["--jetstream", url]
            finally:
                feed.kill()
