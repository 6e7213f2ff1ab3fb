"""Where a client connects, as whom, and what it means when it is turned away."""

import os
import re
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import grpc

from localsgd_common.address import is_loopback, join_address, split_address
from localsgd_common.errors import AccessError, Error, SettingsError
from localsgd_common.invite import NAME_KEY, SECRET_KEY, SECRET_SCHEME, Invite, check_name

_PROBE_SECONDS = 2.0
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)

# gRPC reports every failure to connect as UNAVAILABLE, and the cause only as text.
_WRONG_AUTHORITY = re.compile(r"CERTIFICATE_VERIFY_FAILED")
_WRONG_HOST = re.compile(r"not in peer certificate|Hostname Verification", re.I)
_NOT_TLS = re.compile(r"WRONG_VERSION_NUMBER")
_HUNG_UP = re.compile(r"failed to connect.*(closed|reset|end of tcp|broken pipe|http1)", re.I)


@dataclass(frozen=True)
class Endpoint:
    """A coordinator's address and this client's identity. Without an invite, it is plaintext."""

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
        name = (NAME_KEY, self.name.encode())
        if self.invite is None:
            return (name,)
        return (name, (SECRET_KEY, SECRET_SCHEME + self.invite.secret))

    def open_channel(self, options: Sequence[tuple[str, int | str]]) -> grpc.Channel:
        # A DataLoader's workers never use the connection. gRPC's handlers would print a line at
        # each fork, and are known to crash or hang the child (grpc/grpc#32992, #22624).
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        options = list(options)
        if is_loopback(split_address(self.address)[0]):
            options.append(("grpc.enable_http_proxy", 0))  # A proxy's loopback is not ours.
        target = f"dns:///{self.address}"  # Or a host called `unix` would be taken for a scheme.
        if self.invite is None:
            return grpc.insecure_channel(target, options)
        if self.invite.certificate_name:
            options.append(("grpc.ssl_target_name_override", self.invite.certificate_name))
        authority = self.invite.authority.encode() if self.invite.authority else None
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(authority), options)

    def diagnose(self, error: grpc.RpcError) -> Error | None:
        """Return the cause of a failure that will not pass, or None if retrying is right."""
        details = error.details() or ""
        if error.code() in _REFUSALS:
            return AccessError(f"{self.address} refused {self.name}: {details}")
        if error.code() != grpc.StatusCode.UNAVAILABLE:
            return None
        if self.invite is None:
            # A TLS port just hangs up on plaintext, as does a proxy whose coordinator is down.
            if _HUNG_UP.search(details) and _speaks_tls(self.address):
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
            return AccessError(
                f"the certificate of {self.address} has expired"
                if "has expired" in details
                else f"the certificate of {self.address} is not from the authority that this "
                "invite trusts: the invite is for another run, or this is not its coordinator"
            )
        return None


def _speaks_tls(address: str) -> bool:
    """Start a handshake that trusts nobody, and see whether a certificate comes back."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    host, port = split_address(address)
    try:
        with socket.create_connection((host, port), _PROBE_SECONDS) as connection:
            context.wrap_socket(connection, server_hostname=host).close()
    except OSError as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    return True
