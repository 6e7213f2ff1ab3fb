"""`localsgd peers`."""

from pathlib import Path

from localsgd_common.errors import SettingsError


def peers(invite: Path, *, state_dir: Path | None = None, forget: str | None = None) -> None:
    """Show the keys that this site trusts in secure sums, and the fingerprint of them all.

    Run it at a site. Sites that know the same peers by the same keys have the same fingerprint.

    Parameters
    ----------
    invite
        This site's invite.
    state_dir
        The folder that `localsgd site` was given, or else the site's script, if any.
    forget
        A peer that has lost its key. The next key that it shows is accepted.
    """
    from localsgd_client.connection.endpoint import Endpoint
    from localsgd_client.secure.keyring import FolderStore, Keyring, fingerprint

    endpoint = Endpoint.parse(invite)
    keyring = Keyring(FolderStore(state_dir), endpoint.name, endpoint.federation or "")
    known = keyring.members().keys() - {endpoint.name}
    if not known:
        raise SettingsError(
            f"{endpoint.name} has met no peers in a secure sum yet; if it has, give the "
            "`--state-dir` that it runs with"
        )
    if forget is not None:
        if forget not in known:
            raise SettingsError(f"{forget!r} is not among the peers: {', '.join(sorted(known))}")
        keyring.forget(forget)
        print(f"Forgot {forget}. Once it is back in the run, compare the fingerprint again.")
        return
    members = keyring.members()
    for name in sorted(members):
        print(f"{fingerprint({name: members[name]})}  {name}")
    print(f"Fingerprint of all {len(members)}: {fingerprint(members)}")
