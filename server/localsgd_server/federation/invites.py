"""Making and revoking invites, as the commands do with or without a running coordinator."""

import difflib
import secrets
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from localsgd_common.errors import AccessError, StorageError
from localsgd_common.invite import Invite, check_destination, check_name
from localsgd_common.status import Event, EventKind
from localsgd_server.federation.access_folder import FOLDER_NAME, AccessFolder
from localsgd_server.federation.authority import CERTIFICATE_NAME, as_pem, read_certificates
from localsgd_server.storage.history import History


def create_invite(
    directory: Path,
    name: str,
    address: str | None = None,
    *,
    authority: Path | Literal["public"] | None = None,
    replace: bool = True,
    out: Path | None = None,
    expires: float | None = None,
) -> Invite:
    """Admit `name` to the run in `directory`, in place of any earlier invite of that name.

    `authority` is whom to trust when clients meet another certificate than the run's own.
    If `out` is given and cannot be written, nothing changes. `expires` is in seconds since 1970.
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
        replaced = name in folder.invited()
        folder.revoke(name)
        if replaced and not replace:
            raise AccessError(f"{name} already has an invite; `--replace` revokes it for a new one")
        folder.add(name, invite.secret, expires)
        if out is not None:
            invite.save(out)
    if replaced:
        _revoked(directory, name, "its invite was replaced")
    _record(directory, "invited", name, f"invited to {invite.address}")
    return invite


def take_over_invites(directory: Path, source: Path) -> None:
    """Let the sites of the run in `source` into `directory`. Doing it again changes nothing."""
    if not (source / FOLDER_NAME).is_dir():
        raise AccessError(f"{source} holds no invites")
    with closing(AccessFolder(source)) as theirs, closing(AccessFolder(directory)) as ours:
        if not ours.has_invited():
            ours.take_over(theirs)
        elif ours.authority() != theirs.authority():
            raise AccessError(f"{directory} has invites of its own, which would stop working")
        theirs.name_heir(directory)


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
    _revoked(directory, name, "its invite was revoked")


def _revoked(directory: Path, name: str, message: str) -> None:
    """The same invite may work at a hub that took it over, and must end there too."""
    with closing(AccessFolder(directory)) as folder:
        if heir := folder.heir():
            with closing(AccessFolder(heir)) as hub, hub.change():
                hub.revoke(name)
    _record(directory, "revoked", name, message)


def _record(directory: Path, kind: EventKind, name: str, message: str) -> None:
    """The change stands even if there is no history yet: `invites.db` has its time too."""
    with suppress(StorageError, sqlite3.Error), closing(History(directory)) as history:
        history.add_event(Event(time=time.time(), kind=kind, client=name, message=message))
