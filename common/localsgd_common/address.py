"""Network addresses, written as HOST:PORT with an IPv6 host in brackets."""

import ipaddress
import re

from localsgd_common.errors import SettingsError

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[\w:.%-]+)\]|(?P<host>[\w.-]{1,253})):(?P<port>\d+)", re.A)
_LABELS = re.compile(r"(?:[\w-]{1,63}(?:\.|$))+")


def split_address(text: str) -> tuple[str, int]:
    """Return the host, without brackets, and the port."""
    parts = _ADDRESS.fullmatch(text.strip())
    if parts is None:
        raise SettingsError(f"{text[:100]!r} is not HOST:PORT: {_what_is_wrong(text)}")
    host, port = parts["ipv6"] or parts["host"], parts["port"]
    if len(port) > 5 or int(port) > 65535:
        raise SettingsError(f"the port of {text[:100]!r} is above 65535")
    if not (isinstance(_ip(host), ipaddress.IPv6Address) if parts["ipv6"] else _is_name(host)):
        raise SettingsError(f"{host[:100]!r} is not a host name or an IP address")
    return host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Whether `host` can only mean this machine. No name is looked up, since DNS can lie."""
    ip = _ip(host)
    return ip.is_loopback if ip else host.lower() == "localhost"


def is_wildcard(host: str) -> bool:
    """Whether `host` stands for every interface, and so tells nobody where to connect."""
    ip = _ip(host)
    return ip is not None and ip.is_unspecified


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_name(host: str) -> bool:
    if host.replace(".", "").isdigit():
        return _ip(host) is not None
    return _LABELS.fullmatch(host) is not None


def _what_is_wrong(text: str) -> str:
    if "://" in text:
        return "leave out the scheme"
    if text.count(":") > 1 and not text.startswith("["):
        return "an IPv6 host needs brackets, as in [::1]:50051"
    if not re.search(r":\d+\s*$", text):
        return "it must end with a port, as in 127.0.0.1:50051"
    return "it must start with a host name or an IP address, as in 127.0.0.1:50051"
