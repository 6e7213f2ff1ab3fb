"""The invite file, addresses, and the commands that make and revoke invites."""

import json
import random
from pathlib import Path

import pytest

from localsgd.commands.invite import invite as invite_command
from localsgd.commands.revoke import revoke as revoke_command
from localsgd_client.connection.endpoint import Endpoint
from localsgd_common.address import is_loopback, join_address, split_address
from localsgd_common.errors import AccessError, Error, SettingsError, StorageError
from localsgd_common.invite import Invite
from localsgd_server.federation.invites import create_invite
from localsgd_server.storage.history import History
from support.door import door, knock


@pytest.fixture
def file(tmp_path):
    create_invite(tmp_path / "run", "alice", "127.0.0.1:50051", out=tmp_path / "alice.invite")
    return tmp_path / "alice.invite"


@pytest.mark.parametrize("text", ["a.example:1", "[::1]:0", "[fe80::1%eth0]:65535", "my_host:80"])
def test_an_address_survives_splitting_and_joining(text):
    assert join_address(*split_address(text)) == text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("host", "end with a port"),
        ("50051", "end with a port"),
        (":50051", "start with a host"),
        ("https://host:1", "scheme"),
        ("::1:50051", "brackets"),
        ("host:65536", "above 65535"),
        ("[host]:1", "not a host name"),
        ("300.0.0.1:1", "not a host name"),
        ("a..b:1", "not a host name"),
    ],
)
def test_a_bad_address_is_explained(text, cause):
    with pytest.raises(SettingsError, match=cause):
        split_address(text)


def test_only_literal_loopback_is_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "127.9.9.9", "::1", "LOCALHOST"]))
    assert not any(
        map(is_loopback, ["0.0.0.0", "::", "", "localhost.example", "127.0.0.1.example"])
    )


def test_an_invite_is_private_even_over_a_public_file_and_never_prints_its_secret(file):
    invite = Invite.load(file)
    file.chmod(0o644)
    invite.save(file)
    assert file.stat().st_mode & 0o777 == 0o600
    assert invite.secret not in f"{invite} {invite!r} {Endpoint.parse(file)!r}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_address_may_be_edited_in_any_editor(file, encoding):
    expected = Invite.load(file).model_copy(update={"address": "[::1]:443"})
    text = file.read_text().replace("127.0.0.1:50051", "[::1]:443")
    file.write_text(text, encoding, newline="\r\n")
    assert Invite.load(file) == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "bob"}, "other than its address"),
        ({"authority": None}, "other than its address"),
        ({"secret": 1}, "malformed"),
        ({"address": "host"}, "end with a port"),
        ({"address": "0.0.0.0:1"}, "cannot dial"),
        ({"localsgd_invite": 2}, "newer localsgd"),
    ],
)
def test_a_changed_invite_is_explained(file, change, cause):
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(AccessError, match=cause):
        Endpoint.parse(file)


def test_a_wrong_way_to_join_is_explained(file):
    for arguments, cause in [
        ([file.with_name("none.invite")], "No such file"),
        ([file.parent], "directory"),
        ([file.read_text()], "path of an invite file"),
        (["127.0.0.1:50051", "alice"], "needs an invite"),
        (["127.0.0.1:50051", None, True], "needs a `name`"),
        (["127.0.0.1:50051", "../a", True], "cannot name a client"),
        ([file, None, True], "always uses TLS"),
        ([file, "bob"], "is for alice"),
    ]:
        with pytest.raises(Error, match=cause) as caught:
            Endpoint.parse(*arguments)
        assert Invite.load(file).secret not in str(caught.value)


def test_fuzzed_invites_are_refused_cleanly_or_mean_the_same(file):
    rng = random.Random(0)
    original, invite = file.read_bytes(), Invite.load(file)
    values = [
        None,
        True,
        -1,
        1e999,
        "",
        "\ud800",
        "\0",
        "x" * 10**5,
        [],
        {},
        [[]],
        "a:" + "9" * 9999,
    ]
    cases = [b"", b"[" * 10**5, b"9" * 10**5, original * 2000]
    for key in json.loads(original):
        cases += [json.dumps(json.loads(original) | {key: value}).encode() for value in values]
    for _ in range(3000):
        start = rng.randrange(len(original))
        end = start + rng.choice([0, 1, 1, 1, 30, 3000])
        cases.append(original[:start] + rng.randbytes(rng.choice([0, 1, 1, 4])) + original[end:])
    refusals = 0
    for case in cases:
        file.write_bytes(case)
        try:
            loaded = Endpoint.parse(file).invite
        except AccessError as error:
            refusals += 1
            assert invite.secret[:20] not in str(error)
            assert len(str(error)) < 500
        else:
            assert loaded.model_copy(update={"address": invite.address}) == invite
    assert refusals > len(cases) / 2


def test_inviting_twice_or_onto_another_file_loses_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with door(tmp_path / "run"):
        invite_command("alice")
        first = Invite.load(tmp_path / "alice.invite")
        with pytest.raises(AccessError, match="--replace"):
            invite_command("alice")
        with pytest.raises(StorageError, match="not an invite for bob"):
            invite_command("bob", out=tmp_path / "alice.invite")
        with pytest.raises(StorageError, match="another run than rnu"):
            invite_command("alice", dir=Path("rnu"))
        assert not Path("rnu").exists()
        with pytest.raises(SettingsError, match="cannot name a client"):
            invite_command("a" * 300)
        with pytest.raises(StorageError, match="No such file"):
            invite_command("alice", out=tmp_path / "none" / "a.invite", replace=True)
        assert knock(Endpoint.parse("alice.invite")) == "alice"
        assert Invite.load(tmp_path / "alice.invite") == first

        invite_command("alice", replace=True)
        assert knock(Endpoint.parse("alice.invite")) == "alice"
        assert "revoked" in str(knock(first))
    assert first.secret not in capsys.readouterr().out


def test_invites_and_revocations_are_recorded_and_a_typo_is_not_a_revocation(tmp_path):
    with pytest.raises(AccessError, match="holds no invites"):
        revoke_command("alice", dir=tmp_path)
    history = History(tmp_path, create=True)
    create_invite(tmp_path, "alice")
    with pytest.raises(AccessError, match="did you mean alice"):
        revoke_command("alcie", dir=tmp_path)
    revoke_command("alice", dir=tmp_path)
    events = [(event.kind, event.client) for event in history.events()]
    assert events == [("invited", "alice"), ("revoked", "alice")]
