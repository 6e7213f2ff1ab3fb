"""`localsgd revoke`."""

from pathlib import Path


def revoke(name: str, *, dir: Path = Path("run")) -> None:
    """Remove a client, before or during a run. If it is connected, it is cut off.

    Parameters
    ----------
    name
        The name on its invite.
    dir
        The folder of the run or the hub.
    """
    from localsgd_server.federation.invites import revoke_invite

    revoke_invite(dir, name)
    print(f"Revoked the invite of {name}.")
