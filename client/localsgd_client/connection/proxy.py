"""The forward proxy, if any, through which this machine must reach an address.

gRPC by itself reads only lowercase variables, ignores the system's settings, goes round a proxy
whose URL it does not understand, and logs that URL with its password.
"""

import base64
import ipaddress
import re
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from localsgd_common.address import is_loopback, join_address, split_address
from localsgd_common.errors import SettingsError

# The login runs to the last `@`, so a password may hold `@` or `/` without being encoded.
_URL = re.compile(r"(?:(?P<scheme>[a-z][a-z\d+.-]*)://)?(?:(?P<login>.*)@)?(?P<place>[^/]*)", re.I)


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy that opens tunnels with CONNECT."""

    address: str
    headers: dict[str, str] = field(repr=False)
    """What each CONNECT carries. It holds the password, so it must stay out of logs."""

    @property
    def channel_options(self) -> list[tuple[str, int | str]]:
        # gRPC cannot parse every password out of a URL, so the login goes as a ready header.
        headers = [f"{name}:{value}" for name, value in self.headers.items()]
        return [
            ("grpc.http_proxy", f"http://{self.address}"),
            *(("grpc.http_connect_headers", header) for header in headers),
        ]


def find_proxy(address: str) -> Proxy | None:
    """Return the proxy that the environment or the system names for HTTPS to `address`."""
    host, _ = split_address(address)
    if is_loopback(host):  # A proxy's loopback is not ours.
        return None
    settings = urllib.request.getproxies()
    kind = "https" if "https" in settings else "all"
    if kind not in settings or urllib.request.proxy_bypass(address):
        return None
    if _is_in_networks(host, settings.get("no", "")):
        return None
    return _parse(settings[kind], f"{kind.upper()}_PROXY", host)


def _is_in_networks(host: str, exceptions: str) -> bool:
    """Whether NO_PROXY holds the host in a form that urllib misses, such as 10.0.0.0/8."""
    for entry in exceptions.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False


def _parse(url: str, variable: str, host: str) -> Proxy:
    """No message repeats the URL, since any part of a malformed one may be the password."""
    parts = _URL.match(url.strip())
    assert parts  # Every part is optional.
    subject = f"the proxy in {variable}, or in the system's settings,"
    remedy = f"set HTTPS_PROXY to http://HOST:PORT, or add {host} to NO_PROXY"
    if (scheme := (parts["scheme"] or "http").lower()) != "http":
        raise SettingsError(
            f"{subject} is of the kind {scheme}://, which gRPC cannot use; {remedy}"
        )
    place = parts["place"] if re.search(r":\d+$", parts["place"]) else parts["place"] + ":80"
    try:
        address = join_address(*split_address(place))
    except SettingsError:
        raise SettingsError(f"{subject} has no valid host and port; {remedy}") from None
    if not parts["login"]:
        return Proxy(address, {})
    user, _, password = parts["login"].partition(":")
    login = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
    return Proxy(address, {"Proxy-Authorization": f"Basic {login}"})
