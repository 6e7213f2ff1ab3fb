"""Gives each site of the compose deployment its digits and its invite, and queues a first run.

Usage: prepare_sites.py HUB HOST:PORT SITES, where SITES holds one folder for each site.
"""

import sys
from pathlib import Path

import numpy as np

import localsgd
from localsgd.digits import sites
from localsgd_common.invite import Invite
from localsgd_common.settings import given_settings
from localsgd_server.federation.invites import create_invite, was_made_by
from localsgd_server.storage.queue import is_hub

HEADER = ",".join([*(f"pixel_{number}" for number in range(64)), "digit"])


def prepare(hub: Path, address: str, folders: Path) -> None:
    """Leave alone a site that this hub knows, so that a restart does not undo a revocation."""
    for name, digits in sites().items():
        folder = folders / name
        invite = folder / "site.invite"
        if invite.exists() and was_made_by(hub, Invite.load(invite)):
            continue
        for file, rows in (
            ("train.csv", np.c_[digits.train_pixels, digits.train_labels]),
            ("test.csv", np.c_[digits.test_pixels, digits.test_labels]),
        ):
            np.savetxt(folder / file, rows, "%d", ",", header=HEADER, comments="")
        create_invite(hub, name, address, out=invite)
        print(f"{name} has its invite and {len(digits.train_labels)} images")
    if not (is_hub(hub) and localsgd.runs(hub)):
        localsgd.submit(hub, "first", **given_settings(None, {}))


if __name__ == "__main__":
    prepare(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
