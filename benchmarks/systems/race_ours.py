"""A site of the race that joins localsgd: `client INDEX INVITE`."""

import sys

import localsgd
from systems.race_task import Site


def client(index: str, invite: str) -> None:
    site = Site(int(index))
    options = {"examples": len(site.rows), "on_model": None if site.index else site.keep}
    with localsgd.join(invite, site.model, site.optimizer, **options) as run:
        while not run.finished:
            site.step()


if __name__ == "__main__":
    client(*sys.argv[2:])
