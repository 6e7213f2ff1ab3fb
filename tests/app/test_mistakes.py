"""What a user gets wrong is answered with one message that names the cause."""

import socket

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from safetensors.torch import load_file, save_file

import localsgd
from harness import ServerThread, cli, free_port, in_thread, results, wait_for
from localsgd_common.settings import given_settings, parse_settings


def linear(features=3):
    model = torch.nn.Linear(features, 2)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def stand_still(server, name, features=3):
    model, optimizer = linear(features)
    with server.join(name, model, optimizer) as run:
        while not run.finished:
            optimizer.step()
    return model


def only_message(result):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_flags_override_variables_which_override_the_file(tmp_path, monkeypatch):
    (tmp_path / "run.toml").write_text('rounds = 1\nclients = 5\nlocal_steps = "auto"\n')
    monkeypatch.setenv("LOCALSGD_ROUNDS", "2")
    monkeypatch.setenv("LOCALSGD_CLIENTS", "6")
    monkeypatch.setenv("LOCALSGD_PRIVATE", "head.*, bn.*")
    settings = parse_settings(given_settings(tmp_path / "run.toml", {"rounds": "3"}))
    assert (settings.rounds, settings.clients, settings.local_steps) == (3, 6, "auto")
    assert settings.private == ("head.*", "bn.*")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"local_step": 3}, "did you mean `local_steps`"),
        ({"rounds": 0}, "`rounds` cannot be 0"),
        ({"local_steps": "often"}, "integer.*'auto'"),
        ({"algorithm": "sgd"}, "'local-sgd'"),
        ({"grace": "nan"}, "finite"),
        ({"clients": 2, "min_clients": 3}, "`min_clients`.*more than `clients`"),
    ],
)
def test_wrong_settings_are_named(values, message):
    with pytest.raises(localsgd.SettingsError, match=message):
        parse_settings(values)


def test_the_command_names_a_wrong_key_and_leaves_no_folder(tmp_path):
    (tmp_path / "run.toml").write_text("roudns = 3")
    result = cli("server", tmp_path / "run.toml", "--dir", tmp_path / "run")
    assert only_message(result) == "error: unknown setting `roudns`; did you mean `rounds`?"
    assert not (tmp_path / "run").exists()


def test_a_port_that_another_coordinator_holds_is_refused(tmp_path):
    with ServerThread(tmp_path / "first") as first:
        flags = ["--insecure", "--listen", first.address, "--http", "127.0.0.1:0"]
        result = cli("server", "--dir", tmp_path / "second", *flags)
    assert f"cannot listen on {first.address}: Address already in use" in only_message(result)


def test_a_busy_http_port_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = ServerThread(tmp_path / "run", http=f"127.0.0.1:{taken.getsockname()[1]}")
        with pytest.raises(localsgd.NetworkError, match="cannot serve HTTP"):
            server.start()


def test_an_unreachable_coordinator_is_named():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(localsgd.NetworkError, match=f"{address} .*refused"):
        localsgd.join(address, *linear(), examples=1, name="a", insecure=True, connect_timeout=0.2)


def test_a_mismatched_model_is_refused_and_the_run_goes_on(tmp_path):
    with ServerThread(tmp_path / "run", rounds=2) as server:
        alice = in_thread(stand_still, server, "alice")
        wait_for(lambda: server.status()["clients"])
        with pytest.raises(localsgd.ModelError, match=r"`weight` has shape \(2, 1\), not \(2, 3\)"):
            stand_still(server, "bob", features=1)
        assert server.status()["reason"] == "waiting for clients: 1 of 2 have joined"
        results([alice, in_thread(stand_still, server, "bob")])
        assert server.status()["state"] == "finished"


def test_the_init_file_supplies_the_weights_that_export_gives_back(tmp_path):
    initial = linear()[0].state_dict()
    save_file(initial, tmp_path / "init.safetensors")
    settings = {"clients": 1, "rounds": 2, "init": tmp_path / "init.safetensors"}
    with ServerThread(tmp_path / "run", **settings) as server:
        with pytest.raises(localsgd.ModelError, match=r"init\.safetensors: `weight` has shape"):
            stand_still(server, "alice", features=4)
        model = stand_still(server, "alice")
    assert cli("export", "--dir", server.directory, "--out", tmp_path / "out").returncode == 0
    for weights in (model.state_dict(), load_file(tmp_path / "out")):
        torch.testing.assert_close(dict(weights), dict(initial), rtol=0, atol=0)


def test_the_health_service_answers(tmp_path):
    with ServerThread(tmp_path / "run") as server, grpc.insecure_channel(server.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == health_pb2.HealthCheckResponse.SERVING
