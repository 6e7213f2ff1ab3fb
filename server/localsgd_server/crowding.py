"""How the process's open files are shared out, and whose connection goes when a port is full."""

import sys
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from localsgd_common.limits import MAX_CLIENTS

Connection = TypeVar("Connection")


class ConnectionLimits(NamedTuple):
    sites: int
    http: int


def connection_limits() -> ConnectionLimits:
    """Raise the limit on open files, and return each port's share. Storage gets the rest."""
    files = 4 * MAX_CLIENTS
    if sys.platform != "win32":  # Windows has no such limit on sockets.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if hard != resource.RLIM_INFINITY:
            files = min(files, hard)
        if soft != resource.RLIM_INFINITY and soft < files:
            try:
                resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
            except (ValueError, OSError):  # macOS may allow less than its hard limit says.
                files = soft
    # A download over HTTP holds up to two files beside its socket.
    return ConnectionLimits(sites=files * 11 // 16, http=files // 16)


def most_crowded(groups: Mapping[Connection, Hashable], count: int) -> list[Connection]:
    """Choose `count` connections to close, each the oldest of the group that is then largest.

    `groups` gives each connection's group, such as its address, oldest connection first.
    """
    sizes = Counter(groups.values())
    size_at_its_turn = {}
    for connection, group in groups.items():
        size_at_its_turn[connection] = sizes[group]
        sizes[group] -= 1
    return sorted(groups, key=lambda connection: -size_at_its_turn[connection])[: max(count, 0)]
