"""A coordinator and three clients, each on a host of its own."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, closing

from harness import COMMAND, PATIENCE, wait_for
from localsgd_server.federation.invites import create_invite
from localsgd_server.storage.history import History
from support import invited_sites as sites
from support.network import private_network

STOP = """
import httpx, pathlib
token = pathlib.Path("access/token").read_text().strip()
httpx.post("http://127.0.0.1:8000/stop", headers={"Authorization": f"Bearer {token}"})
"""


def test_a_run_finishes_through_delay_and_partitions(tmp_path):
    def start(host, *command):
        command = [*network.on(host), *map(str, command)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    def counted():
        return [tuple(client.name for client in record.clients) for record in history.rounds()]

    with private_network(tmp_path) as network, ExitStack() as stack:
        network.add_host("coordinator", delay_ms=100)
        history = stack.enter_context(closing(History(tmp_path, create=True)))
        flags = f"--dir . --clients 3 --rounds 1000 --local-steps {sites.STEPS}"
        server = start("coordinator", *COMMAND, "server", *flags.split())
        clients = []
        for name in sites.NAMES:
            network.add_host(name)
            invite = tmp_path / f"{name}.invite"
            create_invite(tmp_path, name, f"{network.address['coordinator']}:50051", out=invite)
            clients.append(start(name, sys.executable, sites.__file__, invite))

        wait_for(lambda: history.last_round() >= 3, "the first rounds")
        with network.cut_off("coordinator"):
            time.sleep(3)  # Short enough for TCP to mend by itself.
        wait_for(lambda: history.last_round() >= 8, "rounds after the short partition")
        assert set(counted()) == {sites.NAMES}

        # This one lasts until the coordinator has given carol up, and gone on without her.
        with network.cut_off("carol"):
            wait_for(lambda: ("alice", "bob") in counted(), "a round without carol")
        wait_for(lambda: counted()[-1] == sites.NAMES, "carol's return")
        start("coordinator", sys.executable, "-c", STOP)
        outputs = [client.communicate(timeout=PATIENCE)[0] for client in clients]
        assert [process.wait(PATIENCE) for process in (server, *clients)] == [0] * 4

        assert (tmp_path / "model.safetensors").exists()
        assert counted()[-1] == sites.NAMES
        assert min(record.seconds for record in history.rounds()) > 0.1  # The delay was real.
        for output in outputs:
            sites.assert_matches_local_gd(json.loads(output), counted())
