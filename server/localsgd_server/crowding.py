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
    """Return how many connections each port may hold. The run's storage gets the other files."""
    files = 4 * MAX_CLIENTS
    if sys.platform != "win32":  # Windows has no such limit on sockets.
        import resource

        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if allowed != resource.RLIM_INFINITY:
            files = min(files, allowed)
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
