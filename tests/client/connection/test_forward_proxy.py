"""Sites behind a forward proxy. The host `coordinator.test` exists only for that proxy."""

import logging
import os
import traceback
import urllib.request

import pytest

from harness import ServerThread, free_port, wait_for
from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.link import Patience, read_config
from localsgd_client.connection.proxy import find_proxy
from localsgd_client.nocode.agreement import Negotiation
from localsgd_common.errors import AccessError, NetworkError, SettingsError
from support.certificates import issue
from support.forward_proxy import ForwardProxy
from support.sites import Site, final_model

PASSWORD = "s3cr@t/w:rd"


@pytest.fixture(autouse=True)
def no_proxy_settings(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(urllib.request, "getproxies", urllib.request.getproxies_environment)
    monkeypatch.setattr(urllib.request, "proxy_bypass", urllib.request.proxy_bypass_environment)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("proxied") / "run"
    with ServerThread(directory, insecure=False, target="died", config={"lr": 0.5}) as server:
        server.endpoint = Endpoint.parse(server.invite("alice", far_address(server)))
        yield server


def far_address(server):
    return server.address.replace("127.0.0.1", "coordinator.test")


def anew(endpoint):
    """An endpoint reads the proxy settings once."""
    return Endpoint(endpoint.name, endpoint.address, endpoint.invite)


def ask_config(endpoint):
    return read_config(anew(endpoint), Patience(0))


def ask_target(endpoint):
    return Negotiation(anew(endpoint), 0).target()


@pytest.mark.parametrize(
    ("variables", "address", "expected"),
    [
        ({}, "a.test:1", None),
        ({"HTTPS_PROXY": "http://p.test:3128/"}, "a.test:1", "p.test:3128"),
        ({"https_proxy": "p.test:1", "HTTPS_PROXY": "q.test:1"}, "a.test:1", "p.test:1"),
        ({"ALL_PROXY": "HTTP://p.test"}, "a.test:1", "p.test:80"),
        ({"all_proxy": "socks5://q.test:1", "HTTPS_PROXY": "[::1]:2"}, "a.test:1", "[::1]:2"),
        ({"HTTP_PROXY": "p.test:1"}, "a.test:1", None),
        ({"HTTPS_PROXY": "p.test:1"}, "localhost:1", None),
        ({"HTTPS_PROXY": "p.test:1", "NO_PROXY": "b.test, .A.test"}, "x.a.test:1", None),
        ({"HTTPS_PROXY": "p.test:1", "no_proxy": "a.test:1"}, "a.test:1", None),
        ({"HTTPS_PROXY": "p.test:1", "NO_PROXY": "a.test"}, "aa.test:1", "p.test:1"),
        ({"HTTPS_PROXY": "socks5://p.test:1", "NO_PROXY": "*"}, "a.test:1", None),
        ({"HTTPS_PROXY": "p.test:1", "NO_PROXY": "a.test,192.0.2.0/25"}, "192.0.2.9:1", None),
        ({"HTTPS_PROXY": "p.test:1", "NO_PROXY": "192.0.2.0/25"}, "192.0.2.200:1", "p.test:1"),
        ({"HTTPS_PROXY": "p.test:1", "NO_PROXY": "2001:db8::1"}, "[2001:db8::1]:1", None),
    ],
)
def test_which_proxy_is_chosen(monkeypatch, variables, address, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    proxy = find_proxy(address)
    assert (proxy and proxy.address) == expected


def test_the_systems_settings_count_as_the_standard_library_reports_them(monkeypatch, server):
    with ForwardProxy() as proxy:
        monkeypatch.setattr(urllib.request, "getproxies", lambda: {"https": proxy.address})
        assert ask_config(server.endpoint) == {"lr": 0.5}
    monkeypatch.setattr(urllib.request, "proxy_bypass", lambda host: True)
    assert find_proxy(server.endpoint.address) is None


@pytest.mark.parametrize("insecure", [False, True])
def test_a_site_trains_through_a_proxy_and_outlasts_a_restart_behind_it(
    tmp_path, monkeypatch, caplog, insecure
):
    caplog.set_level(logging.INFO)
    settings = {"clients": 1, "rounds": 3, "local_steps": 2, "insecure": insecure}
    with (
        ServerThread(tmp_path / "run", **settings) as server,
        ForwardProxy(f"ann:{PASSWORD}") as proxy,
    ):
        monkeypatch.setenv("HTTPS_PROXY", f"ann:{PASSWORD}@{proxy.address}")
        alice = Site(server, "alice", hold_at=1, address=far_address(server)).held()
        server.stop()
        wait_for(lambda: (far_address(server), 503) in proxy.asked)
        server.start()
        final_model(server, [alice.release()])
    assert alice.steps == {0: 2, 1: 2, 2: 2}
    assert f"through the proxy at {proxy.address}" in caplog.text
    assert PASSWORD not in caplog.text


def test_the_config_and_a_no_code_site_use_it_with_an_encoded_login(monkeypatch, server):
    with ForwardProxy("ward\\ånn:p@ss %") as proxy:
        monkeypatch.setenv("ALL_PROXY", f"http://ward%5C%C3%A5nn:p%40ss%20%25@{proxy.address}/")
        assert ask_config(server.endpoint) == {"lr": 0.5}
        assert ask_target(server.endpoint) == "died"
    assert proxy.asked == [(far_address(server), 200)] * 2


@pytest.mark.parametrize("ask", [ask_config, ask_target])
@pytest.mark.parametrize(
    ("url", "behaviour", "kind", "message"),
    [
        ("{at}", {"login": "ann:x"}, AccessError, r"wants a login \(HTTP 407\)"),
        ("ann:{password}@{at}", {"login": "ann:x"}, AccessError, "does not accept the login"),
        ("ann:{password}@{at}", {"status": 403}, NetworkError, r"refuses to connect.*HTTP 403"),
        ("ann:{password}@{at}", {"status": 502}, NetworkError, "cannot reach.*the proxy.*502"),
        ("socks5://ann:{password}@{at}", {}, SettingsError, "socks5://, which gRPC cannot use"),
        ("https://ann:{password}@{at}", {}, SettingsError, "https://, which gRPC cannot use"),
        ("http://ann:{password}@{at}x", {}, SettingsError, "HTTPS_PROXY.* no valid host and port"),
        ("http://ann:s3cr", {}, SettingsError, "no valid host and port"),
    ],
)
def test_each_failure_is_named_and_the_password_is_not(
    monkeypatch, capfd, server, ask, url, behaviour, kind, message
):
    with ForwardProxy(**behaviour) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", url.format(at=proxy.address, password=PASSWORD))
        with pytest.raises(kind, match=message) as caught:
            ask(server.endpoint)
    assert len(proxy.asked) == bool(behaviour)  # More tries at a login could lock the account.
    assert "s3cr" not in "".join([*traceback.format_exception(caught.value), *capfd.readouterr()])


def test_a_proxy_that_is_down_is_named(monkeypatch, server):
    monkeypatch.setenv("HTTPS_PROXY", address := f"127.0.0.1:{free_port()}")
    with pytest.raises(NetworkError, match=f"through the proxy at {address} .*refused"):
        ask_config(server.endpoint)


def test_tls_inspection_is_told_from_an_invite_to_another_run(tmp_path, monkeypatch, server):
    _, *identity = issue(tmp_path, "coordinator.test")
    with ForwardProxy("ann:x", inspects=identity) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"ann:x@{proxy.address}")
        for ask in (ask_config, ask_target):
            with pytest.raises(AccessError, match=r"from 'CN=Hospital'.*inspects TLS") as caught:
                ask(server.endpoint)
            assert "another run" not in str(caught.value)

        proxy.inspects = None
        with ServerThread(tmp_path / "other", insecure=False) as other:
            stranger = Endpoint.parse(other.invite("alice", far_address(server)))
        with pytest.raises(AccessError, match=r"the invite is for another run$"):
            ask_config(stranger)
        with pytest.raises(AccessError, match="uses TLS"):
            ask_config(Endpoint("alice", far_address(server), None))
