"""ClickHouse's own HTTP handler on loopback, with a user who has exactly the grants in docs/operations.md.

    python -m tests.support.clickhouse_server              prints the flags that connect to it, and serves until Ctrl-C
    python -m tests.support.clickhouse_server COMMAND...   runs a command, such as pytest, against it

It is `clickhouse local` from chDB's C library, told to listen. `make libchdb` fetches the library.
"""

import contextlib
import ctypes
import multiprocessing
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path

from tests.support.harness import wait_for

ROOT = Path(__file__).parents[2]
USER = "jetstream_ingest"
_CONFIG = """<clickhouse>
  <users_config>{folder}/users.xml</users_config>
  <max_server_memory_usage>4294967296</max_server_memory_usage>
  <access_control_improvements>
    <select_from_system_db_requires_grant>true</select_from_system_db_requires_grant>
    <table_engines_require_grant>true</table_engines_require_grant>
  </access_control_improvements>
</clickhouse>"""
# The process itself logs in as `default`, with no password. That user can do nothing else, so a forgotten login fails.
_USERS = """<clickhouse>
  <profiles><default/></profiles>
  <users>
    <default><password/><grants><query>GRANT SYSTEM LISTEN ON *.*</query></grants></default>
    <admin><password>{password}</password></admin>
    <{user}><password>{password}</password><grants>{grants}</grants></{user}>
  </users>
</clickhouse>"""


def documented_grants():
    """Those of the section's first SQL block. What it allows in `bluesky` holds in the tests' databases too."""
    section = (ROOT / "docs/operations.md").read_text().partition("## ClickHouse grants")[2]
    block = re.search(r"```sql\n(.*?)```", section, re.DOTALL)[1]
    grants = re.findall(rf"^(GRANT [^;]*?)\s+TO {USER};", block, re.MULTILINE)
    return grants + [grant.replace("bluesky.*", "test_*.*") for grant in grants if "bluesky.*" in grant]


def _clickhouse_local(library, folder, port):
    def end_with_parent():
        multiprocessing.parent_process().join()
        os._exit(0)

    os.setsid()  # out of reach of Ctrl-C, so that the tests can still tidy up
    threading.Thread(target=end_with_parent, daemon=True).start()
    os.chdir(folder)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    listen = "SYSTEM START LISTEN HTTP; SELECT sleep(1) FROM numbers(1e9) SETTINGS max_block_size = 1 FORMAT Null"
    options = {"path": folder / "data", "config-file": folder / "config.xml", "query": listen}
    options |= {"listen_host": "127.0.0.1", "http_port": port}
    argv = [b"clickhouse", *(f"--{name}={value}".encode() for name, value in options.items())]
    chdb = ctypes.CDLL(str(library), mode=os.RTLD_NOW | getattr(os, "RTLD_DEEPBIND", 0))
    chdb.chdb_query_cmdline.restype, chdb.chdb_result_error.restype = ctypes.c_void_p, ctypes.c_char_p
    result = chdb.chdb_query_cmdline(len(argv), (ctypes.c_char_p * len(argv))(*argv))
    sys.exit(f"ClickHouse ended: {chdb.chdb_result_error(ctypes.c_void_p(result))}")


@contextlib.contextmanager
def serve():
    """Yields the URL, and the file with the password of both `USER` and `admin`, who may do anything."""
    library = next(ROOT.glob(".cache/libchdb/node_modules/@chdb/*/libchdb.*"), None)
    if not library:
        sys.exit("chDB's C library is missing: run `make libchdb`")
    with tempfile.TemporaryDirectory(prefix="clickhouse-") as name, socket.create_server(("127.0.0.1", 0)) as probe:
        folder, port, password = Path(name), probe.getsockname()[1], secrets.token_hex(16)
        probe.close()
        grants = "".join(f"<query>{grant}</query>" for grant in documented_grants())
        (folder / "password").write_text(password)
        (folder / "config.xml").write_text(_CONFIG.format(folder=folder))
        (folder / "users.xml").write_text(_USERS.format(user=USER, password=password, grants=grants))
        process = multiprocessing.get_context("spawn").Process(target=_clickhouse_local, args=(library, folder, port))
        url = f"http://127.0.0.1:{port}"

        def answers():
            assert process.is_alive(), "ClickHouse did not start"
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/ping", timeout=5).read()

        process.start()
        try:
            wait_for(answers, "ClickHouse")
            yield url, folder / "password"
        finally:
            process.kill()
            process.join()


def main(command):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), serve() as (url, password_file):
        if command:
            server = {"JETSTREAM_TEST_CLICKHOUSE": url, "JETSTREAM_TEST_PASSWORD_FILE": str(password_file)}
            return subprocess.call(command, env=os.environ | server)
        print(f"--clickhouse {url} --clickhouse-user {USER} --clickhouse-password-file {password_file}", flush=True)
        signal.pause()
    return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
