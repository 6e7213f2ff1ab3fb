"""`localsgd invite`."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from pathlib import Path

from localsgd_common.errors import AccessError, SettingsError, StorageError


def invite(
    name: str,
    *,
    dir: Path = Path("run"),
    address: str | None = None,
    out: Path | None = None,
    authority: str | None = None,
    expires: str | None = None,
    replace: bool = False,
) -> None:
    """Admit a client, before or during a run, and write the one file that it needs.

    Parameters
    ----------
    name
        The client's name.
    dir
        The folder of the run or the hub.
    address
        HOST:PORT at which this client reaches the coordinator. Default: this machine's name,
        and the port on which the coordinator last listened, or 50051.
    out
        The file to write. Default: NAME.invite.
    authority
        For a coordinator or proxy with a certificate of your own: the PEM file of the authority
        that signed it, or `public` for one that browsers trust.
    expires
        When it stops working: in so many days or hours, such as 90d or 12h, or at the end of a
        day, such as 2027-06-30. Default: never.
    replace
        Revoke the invite that this name already has, or overwrite its invite to another run.
    """
    from localsgd_common.invite import check_name
    from localsgd_server.federation.invites import create_invite

    check_name(name)
    out = out or Path(f"{name}.invite")
    if out.exists():
        _require_expendable(out, name, dir, replace)
    deadline = _deadline(expires) if expires is not None else None
    is_new = not dir.exists()
    made = create_invite(
        dir,
        name,
        address,
        authority="public" if authority == "public" else Path(authority) if authority else None,
        replace=replace,
        out=out,
        expires=deadline.timestamp() if deadline else None,
    )
    print(f"Wrote {out}, with which {name} joins at {made.address}. Send it privately.")
    if deadline:
        print(f"It works until {deadline:%Y-%m-%d %H:%M %Z}.")
    if is_new:  # Or `--dir` is mistyped, and the invite will fit no run.
        print(f"It is for a new run or hub, which `localsgd server --dir {dir}` or `hub` starts.")
    if address is None:
        print("If that machine knows this one by another address, edit `address` in the file.")


def _deadline(text: str) -> datetime:
    now = datetime.now().astimezone()
    try:
        if span := re.fullmatch(r"(\d+(?:\.\d+)?) ?([dh])", text.strip().lower()):
            deadline = now + timedelta(hours=float(span[1]) * (24 if span[2] == "d" else 1))
        else:
            deadline = datetime.combine(date.fromisoformat(text.strip()), time.max).astimezone()
    except (ValueError, OverflowError):
        raise SettingsError(f"`expires` cannot be {text!r}: give 90d, 12h or YYYY-MM-DD") from None
    if deadline <= now:
        raise SettingsError(f"`expires` is {text}, which has passed")
    return deadline


def _require_expendable(out: Path, name: str, directory: Path, replace: bool) -> None:
    """The file may be the only copy of a secret."""
    from localsgd_common.invite import Invite
    from localsgd_server.federation.invites import was_made_by

    old = None
    with suppress(AccessError):
        old = Invite.load(out) if out.is_file() else None
    if old is None or old.name != name:
        raise StorageError(f"{out} exists and is not an invite for {name}; choose another `--out`")
    if not (replace or was_made_by(directory, old)):
        raise StorageError(
            f"{out} is an invite to another run than {directory}; "
            "choose another `--out`, or overwrite it with `--replace`"
        )
