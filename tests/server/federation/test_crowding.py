"""Connections that are silent, slow or without an invite, against a coordinator on loopback."""

import socket
import ssl
import sys
import threading
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

import harness
from harness import ServerProcess, ServerThread, in_thread, wait_for
from localsgd_common.address import split_address
from localsgd_server import crowding
from localsgd_server.web import connections
from support.invited_sites import STEPS, assert_matches_local_gd, counted, slowly, train

GET = b"GET %s HTTP/1.1\r\nHost: localhost\r\n"
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"
MALFORMED = [
    b"\x16\x03\x01 not HTTP\r\n\r\n",
    GET % b"/healthz" + b"Connection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    GET % b"/healthz" + b"Transfer-Encoding: chunked\r\n\r\nnot a chunk\r\n",
    GET % b"/static/%00" + b"\r\n",
]


def connect(stack, address, sent=b""):
    connection = stack.enter_context(socket.create_connection(split_address(address), 30))
    with suppress(ConnectionError):
        connection.sendall(sent)
    return connection


def read_to_the_end(connection):
    received = 0
    with suppress(ConnectionError):
        while data := connection.recv(1 << 20):
            received += len(data)
    return received


def token(server):
    return (server.directory / "access" / "token").read_text().strip()


def test_the_largest_group_loses_its_oldest_connections_first():
    groups = {"site": "a", 1: "flood", 2: "flood", 3: "flood", "other site": "b"}
    assert crowding.most_crowded(groups, 2) == [1, 2]
    assert crowding.most_crowded(groups, 3) == [1, 2, "site"]
    assert crowding.most_crowded(groups, -1) == []


def test_slow_requests_and_stalled_readers_are_closed(tmp_path, stack, monkeypatch, caplog):
    for name in ("REQUEST_SECONDS", "STALLED_READER_SECONDS"):
        monkeypatch.setattr(connections, name, 0.5)
    monkeypatch.setattr(connections, "CHECK_SECONDS", 0.05)
    server = stack.enter_context(ServerThread(tmp_path / "run"))
    address = server.settings["http"]
    watching = connect(stack, address, GET % b"/events" + b"\r\n")
    change = f"PATCH /settings HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token(server)}"
    beginnings = [GET % b"/" + b"X: ", change.encode() + b"\r\nContent-Length: 99999\r\n\r\n"]
    script = GET % b"/static/plotly.min.js" + b"\r\n"
    silent, stalled = connect(stack, address), connect(stack, address, script * 20)

    def is_cut(connection):
        try:
            connection.send(b"x")
        except ConnectionError:
            return True

    for trickling in [stalled, *(connect(stack, address, sent) for sent in beginnings)]:
        wait_for(lambda c=trickling: is_cut(c), "a slow connection to be closed", 30)
    assert read_to_the_end(silent) == 0
    frames = b""
    while frames.count(b"event: clock") < 4:  # A reader that keeps up may stay for ever.
        frames += (data := watching.recv(1 << 16))
        assert data
    assert [record for record in caplog.records if record.levelname != "INFO"] == []


def test_endless_readers_give_way_to_newcomers_but_the_operator_does_not(
    tmp_path, stack, monkeypatch
):
    monkeypatch.setattr(connections, "connection_limits", lambda: crowding.ConnectionLimits(99, 4))
    server = stack.enter_context(ServerThread(tmp_path / "run"))
    signed = f"Authorization: Bearer {token(server)}\r\n".encode()
    readers = []
    for headers in [signed] + [b""] * 8:
        readers.append(
            connect(stack, server.settings["http"], GET % b"/events" + headers + b"\r\n")
        )
        assert readers[-1].recv(1)
    for reader in readers[1:6]:
        read_to_the_end(reader)
    assert server.status()["state"] == "waiting"
    frames = b""
    while frames.count(b"event: clock") < 3:
        frames += (data := readers[0].recv(1 << 16))
        assert data


@pytest.mark.skipif(sys.platform != "linux", reason="it uses prlimit")
def test_a_crowd_on_both_ports_keeps_out_no_site_and_fills_no_log(tmp_path, stack, monkeypatch):
    crowding.connection_limits()  # This process needs more files than the coordinator gets.
    monkeypatch.setattr(harness, "COMMAND", ["prlimit", "--nofile=1024", *harness.COMMAND])
    settings = {"insecure": False, "rounds": 10**6, "local_steps": STEPS, "spool_mb": 0}
    server = stack.enter_context(ServerProcess(tmp_path / "run", clients=1, stay=True, **settings))
    process, http = psutil.Process(server.process.pid), server.settings["http"]
    alice = in_thread(train, server.invite("alice"), slowly)
    wait_for(lambda: server.status()["round"], "the first round")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    tls.set_alpn_protocols(["h2"])
    files, enough = [], threading.Event()

    def crowd(stack, size):
        for number in range(size):
            connect(stack, http, MALFORMED[number // 10 % 4] if number % 10 == 0 else b"")
            connection = connect(stack, server.address, b"junk\r\n" * (number % 10 == 0))
            if number % 10 == 1:
                with suppress(OSError):
                    stack.enter_context(tls.wrap_socket(connection)).sendall(HTTP2_PREFACE)
            files.append(process.num_fds())

    def keep_coming():
        with ExitStack() as stack:
            for _ in range(100):
                if not enough.wait(0.05):
                    crowd(stack, 20)

    crowd(stack, 1100)
    more = in_thread(keep_coming)
    bob = in_thread(train, server.invite("bob"), slowly)
    # Connections time out after 20 s, which must not be what lets him in.
    wait_for(lambda: ("alice", "bob") in counted(server), "bob's first round", 15)
    headers = {"Authorization": f"Bearer {token(server)}"}
    httpx.get(f"{server.url}/model", headers=headers, timeout=30).raise_for_status()
    httpx.post(f"{server.url}/stop", headers=headers, timeout=30).raise_for_status()
    enough.set()
    more.result(60)
    for site in (alice, bob):
        assert_matches_local_gd(site.result(60), counted(server))
    assert 300 < max(files) < 900
    assert server.events("lost") == server.events("storage") == []
    assert server.output().count("crowded") == 1
    assert "Traceback" not in server.output()
    assert len(server.output().splitlines()) < 40
