"""The proxy that the environment names for a host. Its URL can hold a password, so no message repeats it."""

from importlib.util import find_spec
from typing import NamedTuple

from websockets.exceptions import InvalidProxy
from websockets.proxy import get_proxy, parse_proxy
from websockets.uri import parse_uri

from jetstream_ingest.errors import ConfigError

_WHERE = "The proxy in HTTPS_PROXY, HTTP_PROXY or a like variable"


class Proxy(NamedTuple):
    url: str
    address: str
    """Its host and port, which are safe to show."""


def proxy_for(host: str) -> Proxy | None:
    if not (url := get_proxy(parse_uri(host))):
        return None
    url = url if "://" in url else f"http://{url}"  # as curl reads it
    try:
        parsed = parse_proxy(url)
    except (InvalidProxy, ValueError):
        raise ConfigError(
            f"{_WHERE} is not a usable URL. Write it as http://host:port or http://user:password@host:port, "
            "with any / ? # or @ in the password percent-encoded"
        ) from None
    if parsed.scheme.startswith("socks") and not find_spec("python_socks"):
        raise ConfigError(
            f"{_WHERE} is a SOCKS proxy. Run `pip install 'python-socks[asyncio]'`, "
            "name an http:// proxy, or list the Jetstream hosts in NO_PROXY"
        )
    return Proxy(url, f"{parsed.host}:{parsed.port}")
