"""The gRPC port to which sites connect: its certificate, its limits, and room for the invited.

gRPC can cap its connections, but then turns away whoever comes next, invited or not, and it has no
call that closes one. So the cap only protects the process's other files, and a task keeps room
under it: it finds the port's sockets among the open files, and shuts down strangers' ones.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from localsgd_common import wire
from localsgd_common.address import join_address, split_address
from localsgd_common.errors import NetworkError, SettingsError
from localsgd_common.settings import Settings
from localsgd_server.crowding import connection_limits, most_crowded
from localsgd_server.federation.access_folder import DEFAULT_PORT, AccessFolder
from localsgd_server.federation.admission import Admission, Note, Remote
from localsgd_server.federation.authority import BroughtCertificate, read_key_and_chain
from localsgd_server.supervision import supervise

logger = logging.getLogger("localsgd.server")

SWEEP_SECONDS = 0.1
_OPEN_FILES = "/dev/fd"
_OPTIONS = [
    *wire.CHANNEL_OPTIONS,
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_connection_idle_ms", 30_000),  # Idle means without a call, which no site is.
    # Or a second server would bind a busy port without a word, and take half the sites.
    ("grpc.so_reuseport", 0),
]


class SitePort:
    """A gRPC server that only invited sites can use. Add services to `server`, then `start`."""

    def __init__(self, directory: Path, settings: Settings, note: Note) -> None:
        if (settings.tls_certificate is None) != (settings.tls_key is None):
            raise SettingsError("`tls_certificate` and `tls_key` must be given together")
        if settings.tls_certificate and settings.insecure:
            raise SettingsError("`insecure` turns TLS off, so `tls_certificate` cannot be used")
        # gRPC would log a line for each failed handshake, which anyone can cause.
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        self._settings = settings
        self.access = AccessFolder(directory)
        self._limit = connection_limits().sites
        self._sweeping: asyncio.Task[None] | None = None
        self._strangers: dict[Remote, int] = {}
        """The file descriptor of each connection without an admitted call, oldest first."""
        self._has_warned = False
        self.http_token = self.access.token()
        self.admission = Admission(self.access, settings.insecure, note)
        options = [*_OPTIONS, ("grpc.max_allowed_incoming_connections", self._limit)]
        self.server = grpc.aio.server(interceptors=[self.admission], options=options)
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), self.server)

    async def start(self) -> str:
        """Start `server`, and return its address. Stopping it is left to the caller."""
        host, port = self._bind()
        await self.server.start()
        self.admission.announce()
        if os.name == "posix":
            sweep = supervise("keeping room for invited sites", lambda: self._keep_room(port))
            self._sweeping = asyncio.create_task(sweep)
        return join_address(host, port)

    def close(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()
        self.admission.flush()
        self.access.close()

    def _bind(self) -> tuple[str, int]:
        everywhere = "0.0.0.0"  # To gRPC this includes IPv6, where the machine has it.
        host, port = "127.0.0.1" if self._settings.insecure else everywhere, DEFAULT_PORT
        if self._settings.listen:
            host, port = split_address(self._settings.listen)
        address = join_address(host, port)
        try:
            # gRPC would only log why it cannot bind.
            family, _, _, _, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            socket.create_server(where, family=family).close()
            if self._settings.insecure:
                port = self.server.add_insecure_port(address)
            else:
                port = self.server.add_secure_port(address, self._credentials())
        except (OSError, RuntimeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (")[0]
            raise NetworkError(f"cannot listen on {address}: {cause}; set `listen`") from None
        self.access.remember_address(join_address(host, port))
        return host, port

    def _credentials(self) -> grpc.ServerCredentials:
        own = read_key_and_chain(self.access.identity_file, self.access.identity_file)
        key, chain = self._settings.tls_key, self._settings.tls_certificate
        if key and chain:
            return BroughtCertificate(key, chain, own).credentials()
        return grpc.ssl_server_credentials([own])

    async def _keep_room(self, port: int) -> None:
        """Let strangers have at most half of the connections that invited sites leave free."""
        swept: list[str] = []
        while True:
            files, closed = os.listdir(_OPEN_FILES), False  # noqa: PTH208
            if len(files) <= self._limit // 2:
                self._strangers.clear()
            elif files != swept:
                swept, closed = files, self._sweep(_connections(files, port))
            await asyncio.sleep(SWEEP_SECONDS / 5 if closed else SWEEP_SECONDS)

    def _sweep(self, connections: dict[Remote, int]) -> bool:
        """Close the strangers for whom there is no room, and return whether there were any."""
        invited = self.admission.open_calls
        self._strangers = {
            remote: connections[remote]
            for remote in (*self._strangers, *connections)
            if remote in connections and remote not in invited
        }
        free = self._limit - (len(connections) - len(self._strangers))
        excess = len(self._strangers) - (free + 1) // 2
        closing = most_crowded({remote: remote[0] for remote in self._strangers}, excess)
        for remote in closing:
            with suppress(OSError), _borrow(self._strangers.pop(remote)) as connection:
                if _remote_of(connection) == remote:  # The number may have been used again.
                    connection.shutdown(socket.SHUT_RDWR)
        if (closing or not free) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the port for sites is crowded, so connections without an invite are closed early; "
                "it holds %d connections, and a higher `ulimit -n` allows more",
                self._limit,
            )
        return bool(closing)


def _connections(files: list[str], port: int) -> dict[Remote, int]:
    """Return the file descriptor of each connection to `port`."""
    found = {}
    for descriptor in map(int, files):
        with suppress(OSError), _borrow(descriptor) as connection:
            is_internet = connection.family in (socket.AF_INET, socket.AF_INET6)
            if is_internet and connection.getsockname()[1] == port:
                found[_remote_of(connection)] = descriptor
    return found


def _remote_of(connection: socket.socket) -> Remote:
    """Return the far end as gRPC writes it, with an IPv4 address not wrapped in IPv6."""
    host, port = connection.getpeername()[:2]
    return host.removeprefix("::ffff:").partition("%")[0], port


@contextmanager
def _borrow(descriptor: int) -> Iterator[socket.socket]:
    """Look at a socket that gRPC owns, and leave it open. Any other file raises `OSError`."""
    borrowed = socket.socket(fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()
