"""Who gets in, over real TLS, and what the others are told."""

import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from cryptography import x509
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from localsgd_client.connection.endpoint import Endpoint
from localsgd_common.address import split_address
from localsgd_common.errors import AccessError, NetworkError, SettingsError
from localsgd_common.invite import NAME_KEY
from localsgd_server.federation.admission import REFUSALS_RECORDED_PER_MINUTE
from localsgd_server.federation.invites import create_invite, revoke_invite
from support.certificates import issue
from support.door import door, knock

HEALTH = "/grpc.health.v1.Health"


def refused(outcome, cause):
    assert isinstance(outcome, AccessError)
    assert cause in str(outcome)


def at(invite, address):
    return invite.model_copy(update={"address": address})


def test_an_invite_made_before_the_run_works_by_any_name_and_after_a_restart(tmp_path):
    invite = create_invite(tmp_path / "run", "Zoë", "example.org:1")
    for listen, hosts in [("127.0.0.1", ["127.0.0.1", "localhost"]), ("127.0.0.7", ["127.0.0.7"])]:
        with door(tmp_path / "run", listen=f"{listen}:0") as run:
            for host in hosts:
                assert knock(at(invite, f"{host}:{run.port}")) == "Zoë"


def test_the_wildcard_takes_both_ip_versions(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with door(tmp_path, listen="0.0.0.0:0") as run:
        invite = create_invite(tmp_path, "alice")
        assert invite.address == f"{socket.gethostname()}:{run.port}"
        assert knock(at(invite, f"[::1]:{run.port}")) == "alice"
        assert knock(at(invite, f"127.0.0.1:{run.port}")) == "alice"
    with door(tmp_path, listen="[::1]:0"):
        assert knock(create_invite(tmp_path, "bob")) == "bob"


def test_nobody_can_speak_under_another_name(tmp_path):
    with door(tmp_path) as run:
        alice, bob = create_invite(tmp_path, "alice"), create_invite(tmp_path, "bob")
        refused(knock(bob.model_copy(update={"name": "alice"})), "another name")
        refused(knock(alice.model_copy(update={"secret": "x" * 43})), "not one of this run's")
        refused(knock(alice, [(NAME_KEY, b"alice")]), "needs an invite")
        assert knock(alice) == "alice"
    assert [event[:2] for event in run.events] == [("refused", who) for who in ("bob", None, None)]
    assert bob.secret not in str(run.events)


def test_revoking_and_replacing_take_effect_at_once(tmp_path):
    with door(tmp_path):
        first = create_invite(tmp_path, "alice")
        assert knock(first) == "alice"
        revoke_invite(tmp_path, "alice")
        refused(knock(first), "revoked")
        second, third = create_invite(tmp_path, "alice"), create_invite(tmp_path, "alice")
        refused(knock(first), "revoked")
        refused(knock(second), "revoked")
        assert knock(third) == "alice"


def test_an_invite_for_another_run_never_hands_over_its_secret(tmp_path):
    with door(tmp_path / "impostor") as run:
        refused(knock(create_invite(tmp_path / "real", "alice", run.address)), "authority")
    assert run.events == []


def test_plaintext_needs_insecure_at_both_ends(tmp_path):
    with door(tmp_path) as run:
        refused(knock(Endpoint.parse(run.address, "alice", insecure=True)), "uses TLS")
    with door(tmp_path, insecure=True) as run:
        refused(knock(create_invite(tmp_path, "alice")), "answers in plaintext")
        bob = Endpoint.parse(run.address, "bob", insecure=True)
        assert knock(bob) == "bob"
        refused(knock(bob, [(NAME_KEY, b"\xff\n")]), "needs a name")
        refused(knock(bob, [(NAME_KEY, b"bob"), ("authorization", "Bearer x")]), "no invites")


def test_plaintext_listens_on_loopback_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr("localsgd_server.federation.port.DEFAULT_PORT", 0)
    with door(tmp_path, insecure=True, listen=None) as run:
        assert run.address.startswith("127.0.0.1:")


def test_a_coordinator_that_is_down_or_a_proxy_that_hangs_up_is_worth_retrying(tmp_path):
    def hang_up():
        for _ in range(100):
            try:
                listener.accept()[0].close()
            except OSError:
                return

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        callers = [create_invite(tmp_path, "a", address), Endpoint.parse(address, "a", True)]
        assert [knock(caller) for caller in callers] == [None, None]
        listener.listen()
        threading.Thread(target=hang_up, daemon=True).start()
        assert [knock(caller) for caller in callers] == [None, None]
        listener.shutdown(socket.SHUT_RDWR)


def test_a_flood_of_refusals_is_counted_but_not_stored(tmp_path):
    with door(tmp_path) as run:
        invite = create_invite(tmp_path, "alice")
        for number in range(50):
            refused(knock(invite, [(NAME_KEY, b"n%d" % number)]), "needs an invite")
    assert len(run.events) == REFUSALS_RECORDED_PER_MINUTE + 1
    assert f"{50 - REFUSALS_RECORDED_PER_MINUTE} more" in run.events[-1][2]


def test_a_stranger_is_answered_without_waiting_for_its_request(tmp_path):
    done = threading.Event()

    def withheld():
        done.wait()
        yield b""

    with door(tmp_path):
        invite = create_invite(tmp_path, "alice")
        with Endpoint("alice", invite.address, invite).open_channel([]) as channel:
            codes = [
                channel.stream_unary(method).future(withheld(), 30).code()
                for method in ("/Door/Who", f"{HEALTH}/Check", f"{HEALTH}/Watch")
            ]
            done.set()
            health = HealthStub(channel).Check(HealthCheckRequest(), timeout=30)
    assert [code.name for code in codes] == ["UNAUTHENTICATED", "OK", "UNIMPLEMENTED"]
    assert health.status == health.SERVING


def test_a_busy_port_is_named(tmp_path):
    with (
        door(tmp_path / "a") as run,
        pytest.raises(NetworkError, match=f"{run.address}: Address already in use"),
        door(tmp_path / "b", listen=run.address),
    ):
        pass


def test_invites_made_at_once_in_a_new_folder_share_one_authority(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        invites = list(pool.map(lambda n: create_invite(tmp_path / "run", f"c{n}"), range(16)))
    with door(tmp_path / "run") as run:
        assert [knock(at(i, run.address)) for i in invites] == [f"c{n}" for n in range(16)]


def test_the_folder_is_private_and_holds_no_invite_secret(tmp_path):
    with door(tmp_path):
        secret = create_invite(tmp_path, "alice").secret.encode()
        assert not any(secret in file.read_bytes() for file in (tmp_path / "access").iterdir())
    for name in ("", "token", "coordinator.pem"):
        assert (tmp_path / "access" / name).stat().st_mode & 0o077 == 0


def test_a_run_folder_that_an_invite_makes_is_private(tmp_path):
    create_invite(tmp_path / "run", "alice")
    assert (tmp_path / "run").stat().st_mode & 0o077 == 0


def test_openssl_accepts_the_runs_certificates_and_they_never_expire(tmp_path):
    with door(tmp_path) as run:
        invite = create_invite(tmp_path, "alice")
        context = ssl.create_default_context(cadata=invite.authority)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols(["h2"])
        plain = socket.create_connection(split_address(run.address))
        with context.wrap_socket(plain, server_hostname=invite.certificate_name) as connection:
            assert connection.getpeercert()["notAfter"] == "Dec 31 23:59:59 9999 GMT"
    authority = x509.load_pem_x509_certificate(invite.authority.encode())
    assert authority.not_valid_after_utc.year == 9999


def test_an_operators_certificate_is_served_and_renewed_without_a_restart(tmp_path):
    authority, certificate, key = issue(tmp_path / "pki")
    with door(tmp_path, tls_certificate=certificate, tls_key=key) as run:
        address = f"localhost:{run.port}"
        alice = create_invite(tmp_path, "alice", address, authority=authority)
        assert knock(alice) == "alice"
        assert knock(create_invite(tmp_path, "ordinary")) == "ordinary"
        refused(knock(at(alice, run.address)), "another host name")
        refused(knock(create_invite(tmp_path, "eve", address, authority="public")), "authority")

        new_authority, new_certificate, new_key = issue(tmp_path / "renewed")
        new_certificate.replace(certificate)
        assert knock(alice) == "alice"  # Half renewed: the old pair is still served.
        new_key.replace(key)
        assert knock(create_invite(tmp_path, "bob", address, authority=new_authority)) == "bob"


def test_a_client_names_an_expired_certificate(tmp_path):
    authority, certificate, key = issue(tmp_path, days=-1)
    proxy = grpc.server(ThreadPoolExecutor(1))
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    address = f"localhost:{proxy.add_secure_port('127.0.0.1:0', credentials)}"
    proxy.start()
    outcome = knock(create_invite(tmp_path, "alice", address, authority=authority))
    proxy.stop(0).wait()
    refused(outcome, "has expired")


def test_a_key_beside_the_authority_stays_out_of_the_invite(tmp_path):
    authority, _, key = issue(tmp_path)
    authority.write_bytes(key.read_bytes() + authority.read_bytes())
    assert "PRIVATE" not in create_invite(tmp_path, "alice", authority=authority).authority


def test_an_unusable_certificate_is_refused_at_the_start(tmp_path):
    _, certificate, key = issue(tmp_path / "good")
    _, expired, expired_key = issue(tmp_path / "old", days=-1)
    for settings, cause in [
        ({"tls_certificate": certificate}, "together"),
        ({"tls_certificate": certificate, "tls_key": key, "insecure": True}, "turns TLS off"),
        ({"tls_certificate": certificate, "tls_key": expired_key}, "is not the key"),
        ({"tls_certificate": expired, "tls_key": expired_key}, "expired on"),
        ({"tls_certificate": key, "tls_key": key}, "no PEM certificate"),
        ({"tls_certificate": certificate, "tls_key": certificate}, "no PEM private key"),
        ({"tls_certificate": tmp_path / "none", "tls_key": key}, "No such file"),
    ]:
        with pytest.raises((AccessError, SettingsError), match=cause), door(tmp_path, **settings):
            pass
