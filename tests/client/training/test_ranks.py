"""How the ranks of a site reach each other."""

import pytest
from torch import distributed

import localsgd
from localsgd_client.training.ranks import GroupRanks


def test_ranks_that_gloo_cannot_connect_are_told_what_to_set(monkeypatch):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    try:
        with pytest.raises(localsgd.RunFailedError, match="set GLOO_SOCKET_IFNAME"):
            GroupRanks([0])
    finally:
        distributed.destroy_process_group()
