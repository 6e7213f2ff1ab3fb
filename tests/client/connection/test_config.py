"""Reading the run's `config` table before joining."""

import pytest

from harness import ServerThread, free_port
from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.link import Patience, read_config
from localsgd_common.errors import NetworkError
from support.sites import Site, final_model


def test_reading_the_config_neither_joins_nor_disturbs_a_site_of_that_name(tmp_path):
    config = {"lr": 3e-4, "width": 16}
    with ServerThread(
        tmp_path / "run", clients=1, rounds=3, local_steps=2, config=config
    ) as server:
        endpoint = Endpoint.parse(server.address, "alice", insecure=True)
        assert read_config(endpoint, Patience(60, 60)) == config
        assert server.status()["clients"] == []
        alice = Site(server, "alice", hold_at=1).held()
        assert read_config(endpoint, Patience(60, 60)) == config
        final_model(server, [alice.release()])
        assert alice.steps == {0: 2, 1: 2, 2: 2}
        assert len(server.events("joined")) == 1
        assert server.events("refused") == []


def test_reading_the_config_gives_up_as_joining_does():
    endpoint = Endpoint.parse(f"127.0.0.1:{free_port()}", "alice", insecure=True)
    with pytest.raises(NetworkError, match=r"cannot reach the coordinator.*`connect_timeout`"):
        read_config(endpoint, Patience(0, 0))
