"""Where a site connects, as whom, and what it means when it is turned away."""

import http.client
import os
import re
import ssl
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import grpc

from localsgd_client.connection.proxy import Proxy, find_proxy
from localsgd_client.oversight.turn import Turn, current_turn
from localsgd_common.address import join_address, split_address
from localsgd_common.errors import (
    AccessError,
    Error,
    NetworkError,
    ProtocolError,
    RunFailedError,
    SettingsError,
)
from localsgd_common.invite import NAME_KEY, RUN_KEY, SECRET_KEY, SECRET_SCHEME, Invite, check_name
from localsgd_common.text import printable

if TYPE_CHECKING:
    from cryptography import x509

_PROBE_SECONDS = 2.0
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)

# gRPC reports every failure to connect as UNAVAILABLE, and the cause only as text.
_WRONG_AUTHORITY = re.compile(r"CERTIFICATE_VERIFY_FAILED")
_WRONG_HOST = re.compile(r"not in peer certificate|Hostname Verification", re.I)
_NOT_TLS = re.compile(r"WRONG_VERSION_NUMBER")
_HUNG_UP = re.compile(r"failed to connect.*(closed|reset|end of tcp|broken pipe|http1)", re.I)
# A 5xx means that the coordinator is down, and a 408 or 429 that the proxy is busy. Those pass.
_PROXY_REFUSAL = re.compile(r"HTTP proxy returned response code (?!408|429)([34]\d\d)")
_RUN_AUTHORITY = "CN=localsgd run "

_pinned: dict["Endpoint", str] = {}
"""The run that this process has seen at each endpoint, until it has taken its part in it."""


class RunOverError(RunFailedError):
    """The run that this process has kept to can no longer be reached."""


@dataclass(frozen=True)
class Endpoint:
    """A coordinator's address and this site's identity. Without an invite, it is plaintext."""

    name: str
    address: str
    invite: Invite | None

    @classmethod
    def parse(
        cls, target: str | os.PathLike[str], name: str | None = None, insecure: bool = False
    ) -> Self:
        """Take an invite file, or HOST:PORT with `name` and `insecure`."""
        text = os.fspath(target)
        if '"secret"' in text:  # Any other message would print it.
            raise SettingsError("give the path of an invite file, not its contents")
        is_file = os.path.isfile(text)  # noqa: PTH113 (Path.is_file raises on an overlong name)
        if insecure and is_file:
            raise SettingsError(f"an invite always uses TLS; leave out `insecure` to use {text}")
        if insecure:
            address = join_address(*split_address(text))
            if name is None:
                raise SettingsError("without an invite, the client needs a `name`")
            check_name(name)
            return cls(name, address, None)
        if not is_file and re.search(r":\d+$", text):
            raise AccessError(
                f"joining {text} needs an invite file, which `localsgd invite` makes. If the "
                "coordinator runs with `insecure`, give `insecure` and a `name` here too"
            )
        invite = Invite.load(Path(text).expanduser())
        if name not in (None, invite.name):
            raise SettingsError(f"the invite {text} is for {invite.name}, not {name}")
        return cls(invite.name, join_address(*split_address(invite.address)), invite)

    @property
    def metadata(self) -> tuple[tuple[str, str | bytes], ...]:
        """What each call carries. It holds the secret, so it must stay out of logs."""
        secret = self.invite and SECRET_SCHEME + self.invite.secret
        given = {NAME_KEY: self.name.encode(), SECRET_KEY: secret, RUN_KEY: self.run_id}
        return tuple((key, value) for key, value in given.items() if value)

    @property
    def turn(self) -> Turn | None:
        """What `localsgd site` has told this process, if it has started it."""
        turn = current_turn()
        if turn and turn.site != self.name:
            raise SettingsError(
                f"`localsgd site` started this command for {turn.site}, and it joins as "
                f"{self.name}; give both the same invite"
            )
        return turn

    @property
    def run_id(self) -> str | None:
        """The only run that this process may reach here, if that is settled."""
        return self.turn.run_id if self.turn else _pinned.get(self)

    def pin(self, run_id: str) -> None:
        """Keep to this run, so that one run's `config` is never used in another."""
        if self.run_id not in (None, run_id):
            self.unpin()
            raise RunOverError("the coordinator's address now serves a different run")
        if not (run_id.isascii() and run_id.isprintable()):
            raise ProtocolError("the coordinator sent a malformed run id")
        _pinned[self] = run_id

    def unpin(self) -> None:
        _pinned.pop(self, None)

    @property
    def federation(self) -> str | None:
        """What tells this federation from others, by nothing that its coordinator can change."""
        return (self.invite.authority or self.address) if self.invite else None

    @cached_property
    def proxy(self) -> Proxy | None:
        return find_proxy(self.address)

    @property
    def route(self) -> str:
        """The address, and the proxy on the way to it, for messages."""
        via = f" through the proxy at {self.proxy.address}" if self.proxy else ""
        return self.address + via

    def open_channel(self, options: Sequence[tuple[str, int | str]]) -> grpc.Channel:
        # A DataLoader's workers never use the connection. gRPC's handlers would print a line at
        # each fork, and are known to crash or hang the child (grpc/grpc#32992, #22624).
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        options = list(options)
        options += self.proxy.channel_options if self.proxy else [("grpc.enable_http_proxy", 0)]
        target = f"dns:///{self.address}"  # Or a host called `unix` would be taken for a scheme.
        if self.invite is None:
            return grpc.insecure_channel(target, options)
        if self.invite.certificate_name:
            options.append(("grpc.ssl_target_name_override", self.invite.certificate_name))
        authority = self.invite.authority.encode() if self.invite.authority else None
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(authority), options)

    def diagnose(self, error: grpc.RpcError) -> Error | None:
        """Return the cause of a failure that will not pass, or None if retrying is right."""
        details = printable(error.details() or "")
        if error.code() == grpc.StatusCode.PERMISSION_DENIED and self in _pinned:
            self.unpin()
            moved = f"{self.address} now serves a different run than this process began with"
            return RunOverError(f"{moved}: {details}")
        if error.code() in _REFUSALS:
            return AccessError(f"{self.address} refused {self.name}: {details}")
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return ProtocolError(f"a message passed a limit: {details}")
        if error.code() != grpc.StatusCode.UNAVAILABLE:
            return None
        if self.proxy and (refusal := _PROXY_REFUSAL.search(details)):
            return self._refused_by(self.proxy, refusal[1])
        if self.invite is None:
            # A TLS port just hangs up on plaintext, as does a proxy whose coordinator is down.
            if _HUNG_UP.search(details) and self._fetch_certificate():
                return AccessError(
                    f"the coordinator at {self.address} uses TLS and refuses plaintext; "
                    "join with an invite from `localsgd invite` in place of `insecure`"
                )
        elif _NOT_TLS.search(details):
            return AccessError(
                f"{self.address} answers in plaintext, and an invite needs TLS: the coordinator "
                "runs with `insecure`, or this is not its port for clients"
            )
        elif _WRONG_HOST.search(details):
            return AccessError(f"the certificate of {self.address} is for another host name")
        elif _WRONG_AUTHORITY.search(details):
            return AccessError(f"the certificate of {self.route} {self._why_untrusted(details)}")
        return None

    def _refused_by(self, proxy: Proxy, status: str) -> Error:
        subject = f"the proxy at {proxy.address}"
        if status != "407":
            return NetworkError(
                f"{subject} refuses to connect to {self.address} (HTTP {status}); ask its "
                "operator to allow that host and port. Many proxies allow only port 443"
            )
        problem = "does not accept the login" if proxy.headers else "wants a login"
        return AccessError(
            f"{subject} {problem} (HTTP 407); set HTTPS_PROXY to "
            f"http://USER:PASSWORD@{proxy.address}. Only Basic logins work, not NTLM or Kerberos"
        )

    def _why_untrusted(self, details: str) -> str:
        if "has expired" in details:
            return "has expired"
        problem = "is not from the authority that this invite trusts"
        certificate = self._fetch_certificate()
        if certificate is None:
            return f"{problem}: the invite is for another run, or a proxy on the way inspects TLS"
        issuer = certificate.issuer.rfc4514_string()
        if issuer.startswith(_RUN_AUTHORITY):
            return f"{problem}: the invite is for another run"
        return (
            f"{problem}, but from {issuer[:200]!r}. If that is a proxy or firewall that inspects "
            f"TLS, ask its operator to exempt {self.address}; if it is the coordinator's reverse "
            "proxy, ask for an invite made with its `--authority`"
        )

    def _fetch_certificate(self) -> "x509.Certificate | None":
        """Return the certificate that the address shows, unchecked. Nothing secret is sent."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        host, port = split_address(self.address)
        name = (self.invite and self.invite.certificate_name) or host
        first_hop = split_address(self.proxy.address if self.proxy else self.address)
        try:
            with closing(http.client.HTTPConnection(*first_hop, _PROBE_SECONDS)) as connection:
                if self.proxy:
                    connection.set_tunnel(host, port, self.proxy.headers)
                connection.connect()
                with context.wrap_socket(connection.sock, server_hostname=name) as tls:
                    from cryptography import x509  # Only a refusal needs its memory.

                    return x509.load_der_x509_certificate(tls.getpeercert(True) or b"")
        except (OSError, ValueError, http.client.HTTPException):
            return None
