"""The invite: one file that tells a client where to go, whom to trust and who it is."""

import hashlib
import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from localsgd_common.address import is_wildcard, split_address
from localsgd_common.errors import AccessError, SettingsError, StorageError
from localsgd_common.files import write_private
from localsgd_common.limits import CLIENT_NAME, CLIENT_NAME_RULE

FORMAT_VERSION = 1
MAX_INVITE_BYTES = 1 << 20

# Call metadata. A `-bin` key may hold a name in any script. The secret goes where proxies
# expect a credential, and so keep it out of their logs.
NAME_KEY = "localsgd-name-bin"
SECRET_KEY = "authorization"
SECRET_SCHEME = "Bearer "
RUN_KEY = "localsgd-run"
"""The id of the only run that the call may reach. Without it, a call reaches the open one."""


class Invite(BaseModel):
    """What one client needs to join one run."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, hide_input_in_errors=True)

    name: str
    address: str
    secret: str = Field(repr=False, pattern=r"^[A-Za-z0-9_-]{43}$")
    authority: str | None = Field(repr=False)
    """The PEM certificates to trust, and no others. None trusts the public authorities."""
    certificate_name: str | None
    """The name that the coordinator's certificate must carry. None means the address's host."""

    def save(self, path: Path) -> None:
        """Write the invite so that only its owner can read it."""
        content = {"localsgd_invite": FORMAT_VERSION, **self.model_dump(), "check": self._check()}
        try:
            write_private(path, json.dumps(content, indent=2).encode() + b"\n")
        except OSError as error:
            raise StorageError(f"cannot write the invite {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read an invite. No message repeats the secret, or anything that might be it."""
        damaged = f"{path} is damaged or is not an invite"
        try:
            with path.open("rb") as file:
                content = json.loads(file.read(MAX_INVITE_BYTES))
        except OSError as error:
            raise AccessError(f"cannot read the invite {path}: {error.strerror}") from None
        except (ValueError, RecursionError):
            raise AccessError(f"{damaged}: it is not valid JSON") from None
        version = content.pop("localsgd_invite", None) if isinstance(content, dict) else None
        if not isinstance(version, int) or version < 1:
            raise AccessError(f"{damaged}: it has no format version")
        if version > FORMAT_VERSION:
            raise AccessError(f"the invite {path} was written by a newer localsgd; upgrade it")
        check = content.pop("check", None)
        try:
            invite = cls.model_validate(content)
        except ValidationError:
            raise AccessError(f"{damaged}: a field is missing, unknown or malformed") from None
        if check != invite._check():
            raise AccessError(f"{damaged}: something other than its address has been changed")
        try:
            check_name(invite.name)
            check_destination(invite.address)
        except SettingsError as error:
            raise AccessError(f"the invite {path} cannot be used: {error}") from None
        return invite

    def _check(self) -> str:
        """Tells damage from refusal. A site may reach the run another way, and edit the address."""
        fields = [self.name, self.secret, self.authority, self.certificate_name]
        return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:16]


def check_name(name: str) -> None:
    if not CLIENT_NAME.fullmatch(name):
        raise SettingsError(
            f"{name[:100]!r}, of {len(name):,} characters, cannot name a client: "
            f"use {CLIENT_NAME_RULE}"
        )


def check_destination(address: str) -> None:
    """Refuse an address that is good for listening on, but not for an invite."""
    host, port = split_address(address)
    if is_wildcard(host) or port == 0:
        raise SettingsError(
            f"clients cannot dial {address}; give the host and port at which they reach the run"
        )
