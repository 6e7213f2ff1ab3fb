"""A run through nginx, set up from deploy/nginx.conf, but quick to drop a silent stream."""

import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

from harness import ROOT, ServerThread, free_port, in_thread, results, wait_for
from localsgd_client.connection.endpoint import Endpoint
from localsgd_common.errors import AccessError
from localsgd_server.federation.invites import create_invite, revoke_invite
from support.certificates import issue
from support.door import knock
from support.invited_sites import NAMES, STEPS, assert_matches_local_gd, train

pytestmark = pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")


@contextmanager
def nginx(folder, server):
    authority, certificate, key = issue(folder)
    port = free_port()
    site = (ROOT / "deploy" / "nginx.conf").read_text()
    for example, ours in {
        "443": f"127.0.0.1:{port}",
        "127.0.0.1:50051": server.address,
        "/etc/localsgd/proxy.pem": certificate,
        "/etc/localsgd/proxy.key": key,
        "/etc/localsgd/authority.pem": server.directory / "access" / "authority.pem",
        "1h;": "1s;",
    }.items():
        site = site.replace(example, str(ours))
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path temp;" for kind in kinds)
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {}\n"
        f"http {{ access_log access.log; {paths}\n{site}}}"
    )
    with subprocess.Popen(
        ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    ) as process:
        try:
            wait_for(lambda: (folder / "pid").exists() or process.poll(), "nginx")
            assert process.poll() is None
            yield f"localhost:{port}", authority
        finally:
            process.kill()


def test_a_run_outlasts_a_proxys_idle_timeout_and_a_restart_behind_it(tmp_path):
    steps = []

    def long_steps(run):
        steps.append(run.round)
        if len(steps) == 3:
            time.sleep(3.5)
        if len(steps) == 7:
            server.stop()
            time.sleep(0.5)
            server.start()

    settings = {"clients": 3, "rounds": 6, "local_steps": STEPS, "grace": 60}
    with (
        ServerThread(tmp_path / "run", insecure=False, **settings) as server,
        nginx(tmp_path / "nginx", server) as (address, authority),
    ):
        invites = {name: tmp_path / f"{name}.invite" for name in (*NAMES, "revoked")}
        for name, file in invites.items():
            create_invite(server.directory, name, address, authority=authority, out=file)
        revoke_invite(server.directory, "revoked")
        with pytest.raises(AccessError, match="has been revoked"):
            train(invites["revoked"])
        assert "uses TLS" in str(knock(Endpoint.parse(address, "alice", insecure=True)))

        clients = [in_thread(train, invites["alice"], long_steps)]
        clients += [in_thread(train, invites[name]) for name in NAMES[1:]]
        for weights in results(clients):
            assert_matches_local_gd(weights, [NAMES] * 6)

    assert len(steps) == 6 * STEPS  # No step was taken twice.
    streams = (tmp_path / "nginx" / "access.log").read_text().count("Session")
    assert streams >= 4 * len(NAMES)  # nginx did drop them, again and again.
