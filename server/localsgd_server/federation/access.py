"""Who may join a run: making and revoking invites, and checking each call against them."""

import difflib
import secrets
import socket
import sqlite3
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

import grpc

from localsgd_common.address import join_address, split_address
from localsgd_common.errors import AccessError, NetworkError, SettingsError, StorageError
from localsgd_common.invite import (
    NAME_KEY,
    SECRET_KEY,
    SECRET_SCHEME,
    Invite,
    check_destination,
    check_name,
)
from localsgd_common.limits import CLIENT_NAME, CLIENT_NAME_RULE
from localsgd_common.settings import Settings
from localsgd_common.status import Event, EventKind
from localsgd_server.federation.access_folder import DEFAULT_PORT, FOLDER_NAME, AccessFolder
from localsgd_server.federation.authority import (
    CERTIFICATE_NAME,
    BroughtCertificate,
    as_pem,
    read_certificates,
    read_key_and_chain,
)
from localsgd_server.storage.history import History

Note = Callable[[EventKind, str | None, str], None]

REFUSALS_RECORDED_PER_MINUTE = 10


def create_invite(
    directory: Path,
    name: str,
    address: str | None = None,
    *,
    authority: Path | Literal["public"] | None = None,
    replace: bool = True,
    out: Path | None = None,
) -> Invite:
    """Admit `name` to the run in `directory`, in place of any earlier invite of that name.

    `authority` is whom to trust when clients meet another certificate than the run's own.
    If `out` is given and cannot be written, nothing changes.
    """
    check_name(name)
    if address is not None:
        check_destination(address)
    trusted = as_pem(read_certificates(authority)).decode() if isinstance(authority, Path) else None
    with closing(AccessFolder(directory)) as folder, folder.change():
        invite = Invite(
            name=name,
            address=address or folder.likely_address(),
            secret=secrets.token_urlsafe(32),
            authority=trusted if authority else folder.authority(),
            certificate_name=None if authority else CERTIFICATE_NAME,
        )
        replaced = folder.revoke(name)
        if replaced and not replace:
            raise AccessError(f"{name} already has an invite; `--replace` revokes it for a new one")
        folder.add(name, invite.secret)
        if out is not None:
            invite.save(out)
    if replaced:
        _record(directory, "revoked", name, "its invite was replaced")
    _record(directory, "invited", name, f"invited to {invite.address}")
    return invite


def was_made_by(directory: Path, invite: Invite) -> bool:
    """Whether the run in `directory` made `invite`, even if it has revoked it since."""
    if not (directory / FOLDER_NAME).is_dir():
        return False
    with closing(AccessFolder(directory)) as folder:
        return folder.holder(invite.secret) is not None


def revoke_invite(directory: Path, name: str) -> None:
    """Shut `name` out. A running coordinator ends its stream within about a second."""
    check_name(name)
    if not (directory / FOLDER_NAME).is_dir():
        raise AccessError(f"{directory} holds no invites")
    with closing(AccessFolder(directory)) as folder, folder.change():
        if not folder.revoke(name):
            nearest = difflib.get_close_matches(name, folder.invited(), 1)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            raise AccessError(f"{name} has no valid invite in {directory}/{hint}")
    _record(directory, "revoked", name, "its invite was revoked")


def _record(directory: Path, kind: EventKind, name: str, message: str) -> None:
    """The change stands even if there is no history yet: `invites.db` has its time too."""
    with suppress(StorageError, sqlite3.Error), closing(History(directory)) as history:
        history.add_event(Event(time=time.time(), kind=kind, client=name, message=message))


class Access:
    """The coordinator's door: its port, its certificate and the check on every call."""

    def __init__(self, directory: Path, settings: Settings, note: Note) -> None:
        if (settings.tls_certificate is None) != (settings.tls_key is None):
            raise SettingsError("`tls_certificate` and `tls_key` must be given together")
        if settings.tls_certificate and settings.insecure:
            raise SettingsError("`insecure` turns TLS off, so `tls_certificate` cannot be used")
        self._settings = settings
        self._folder = AccessFolder(directory)
        self._refusals = _Refusals(note)
        self.http_token = self._folder.token()
        self.token_file = self._folder.token_file

    def close(self) -> None:
        self._refusals.flush()
        self._folder.close()

    def bind(self, server: grpc.aio.Server) -> str:
        """Add the port for clients to `server`, and return its address."""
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
                port = server.add_insecure_port(address)
            else:
                port = server.add_secure_port(address, self._credentials())
        except (OSError, RuntimeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (")[0]
            raise NetworkError(f"cannot listen on {address}: {cause}; set `listen`") from None
        self._folder.remember_address(join_address(host, port))
        return join_address(host, port)

    async def identify(self, context: grpc.aio.ServicerContext[Any, Any]) -> str:
        """Return the caller's name, or end its call. Nothing that it sent has been read yet."""
        name, secret = _claim(context.invocation_metadata())
        if (reason := self._objection(name, secret)) is not None:
            # A stranger's claim is no ground for putting an event under a client's name.
            holder = self._folder.holder(secret) if secret else None
            caller = f"{name or 'a caller'} at {_peer_host(context)}"
            self._refusals.add(holder.name if holder else None, f"refused {caller}: {reason}")
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)
        return name

    def accepts(self, metadata: Iterable[Any]) -> bool:
        """Whether `identify` would let in a call with this metadata."""
        return self._objection(*_claim(metadata)) is None

    def admitted(self, name: str, context: grpc.aio.ServicerContext[Any, Any]) -> bool:
        """Whether the invite with which a stream was opened still holds."""
        return self._objection(name, _claim(context.invocation_metadata())[1]) is None

    def _objection(self, name: str, secret: str | None) -> str | None:
        if self._settings.insecure:
            if secret is not None:  # It came through a TLS proxy, and believes that it is checked.
                return "the coordinator runs with `insecure`, and so takes no invites"
            return None if name else f"a client needs a name of {CLIENT_NAME_RULE}"
        if secret is None:
            return "this run needs an invite, which `localsgd invite` makes"
        holder = self._folder.holder(secret)
        if holder is None:
            return "the invite is not one of this run's"
        if holder.revoked:
            return "the invite has been revoked"
        return None if holder.name == name else "the invite is for another name"

    def _credentials(self) -> grpc.ServerCredentials:
        own = read_key_and_chain(self._folder.identity_file, self._folder.identity_file)
        key, chain = self._settings.tls_key, self._settings.tls_certificate
        if key and chain:
            return BroughtCertificate(key, chain, own).credentials()
        return grpc.ssl_server_credentials([own])


def _claim(pairs: Iterable[Any] | None) -> tuple[str, str | None]:
    """Return the name, empty unless it is well formed, and the secret that a call carries."""
    metadata = dict(pairs or ())
    name = metadata.get(NAME_KEY, b"").decode(errors="replace")
    secret = metadata.get(SECRET_KEY)
    secret = secret and secret.removeprefix(SECRET_SCHEME)
    return name if CLIENT_NAME.fullmatch(name) else "", secret


def _peer_host(context: grpc.aio.ServicerContext[Any, Any]) -> str:
    """gRPC writes a peer as `ipv6:%5B::1%5D:54321`."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0]


class _Refusals:
    """Records refusals without letting a stranger fill the history."""

    def __init__(self, note: Note) -> None:
        self._note = note
        self._minute_ends = 0.0
        self._recorded: set[str] = set()
        self._left_out = 0

    def add(self, client: str | None, message: str) -> None:
        if time.monotonic() > self._minute_ends:
            self.flush()
        if message in self._recorded or len(self._recorded) >= REFUSALS_RECORDED_PER_MINUTE:
            self._left_out += 1
        else:
            self._recorded.add(message)
            self._note("refused", client, message)

    def flush(self) -> None:
        if self._left_out:
            self._note("refused", None, f"refused {self._left_out} more calls within one minute")
        self._minute_ends = time.monotonic() + 60
        self._recorded.clear()
        self._left_out = 0
