"""A TCP proxy that injects faults, in front of the feed or of ClickHouse."""

import socket
import threading
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

BRONZE_INSERT = b"JSONAsObject"


def clickhouse_error(code, *, after_200=False):
    """A reply for `Proxy.intercept`. Once a server has sent its headers, only the body can tell of an error."""
    body = f"Code: {code}. DB::Exception: Injected failure. (version 25.8.1.1)\n"
    status = "200 OK" if after_200 else f"500 Internal Server Error\r\nX-ClickHouse-Exception-Code: {code}"
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode()


class Proxy:
    """Forwards to a URL's host, or to the engine of a data folder. Faults last until `heal`, and count in `fired`."""

    def __init__(self, target):
        url = urlsplit(str(target))
        self._target = (url.hostname, url.port) if url.scheme else f"{target}/.engine/socket"
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{url.scheme or 'http'}://127.0.0.1:{self._listener.getsockname()[1]}"
        self.fired = Counter()
        self._open, self._flowing, self._watched = set(), threading.Event(), (b"", threading.Event())
        self.heal()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()
        self.cut()
        self.heal()

    def cut(self):
        for client in list(self._open):
            self.fired["cut"] += 1
            _hang_up(client)

    def refuse(self):
        self._refusing = True
        self.cut()

    def stall(self):
        self._flowing.clear()

    def intercept(self, match, reply, among=b""):
        """Answer the requests that hold `match`, and `among` in their head. A reply of None hangs up."""
        self._intercept = (match, reply, among)

    def heal(self):
        self._refusing, self._intercept = False, None
        self._flowing.set()

    def watch(self, match):
        """An event that is set when the next request that holds `match` has been passed on."""
        self._watched = (match, threading.Event())
        return self._watched[1]

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        family = socket.AF_UNIX if isinstance(self._target, str) else socket.AF_INET
        with client, socket.socket(family) as server, suppress(OSError):
            self._open.add(client)
            try:
                if self._refusing:
                    self.fired["refuse"] += 1
                    return
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                server.connect(self._target)
                replies = threading.Thread(target=self._pass_replies, args=(server, client), daemon=True)
                replies.start()
                with suppress(OSError):
                    self._pass_requests(client, server)
                _hang_up(server)
                replies.join()
            finally:
                self._open.discard(client)

    def _pass_requests(self, client, server):
        head = b""
        while data := self._receive(client):
            head = data if data.startswith(b"POST ") else head
            if (intercept := self._intercept) and intercept[0] in data and intercept[2] in head:
                self.fired["intercept"] += 1
                client.sendall(intercept[1] or b"")
                # Closing over unread bytes would reset the connection, reply and all.
                while intercept[1] is not None and client.recv(1 << 16):
                    pass
                return
            server.sendall(data)
            match, seen = self._watched
            if match in data:
                seen.set()

    def _pass_replies(self, server, client):
        with suppress(OSError):
            while data := self._receive(server):
                client.sendall(data)
        _hang_up(client)

    def _receive(self, source):
        data = source.recv(1 << 16)
        if data and not self._flowing.is_set():
            self.fired["stall"] += 1
            self._flowing.wait()
        return data


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
