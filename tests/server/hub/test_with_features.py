"""Runs that build on each other, together with the other features."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import localsgd
from harness import PATIENCE, in_thread, wait_for
from localsgd.commands.client import client
from localsgd_client.connection.endpoint import Endpoint
from localsgd_protos import training_pb2 as pb
from support.hubs import HubThread, Standing
from support.private_sites import PrivateSite
from support.raw_client import RawClient


def test_a_model_claims_no_epsilon_that_its_first_weights_lack(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))  # With no other test's ledger.

    def claimed(name, epsilon, **settings):
        hub.submit(name, sites=["alice"], rounds=1, local_steps=2, **settings)
        hub.wait(name, "running")
        PrivateSite(epsilon=epsilon).train(hub.address)
        assert hub.wait(name).state == "finished"
        with safe_open(hub.directory / "runs" / name / "model.safetensors", "pt") as file:
            privacy = json.loads(file.metadata().get("localsgd.privacy", "{}"))
        return privacy and privacy["alice"]["epsilon"]

    with HubThread(tmp_path / "hub", insecure=True) as hub:
        assert claimed("private", 1) == pytest.approx(1, abs=0.1)
        assert claimed("more", 2, init_from="private") == pytest.approx(2, abs=0.1)
        assert not claimed("open", None, init_from="more")
        assert not claimed("laundered", 3, init_from="open")


def test_sites_are_compared_though_the_columns_come_with_the_model(tmp_path, monkeypatch):
    def site(name):
        client(hub.address, data=tmp_path / f"{name}.csv", name=name, insecure=True, holdout=0)

    monkeypatch.chdir(tmp_path)
    for seed, (name, unit) in enumerate({"grams": 1, "milligrams": 1000}.items()):
        doses = np.random.default_rng(seed).uniform(1, 10, 200).round(2)
        rows = [f"{dose * unit},{'yes' if dose > 5 else 'no'}" for dose in doses]
        (tmp_path / f"{name}.csv").write_text("\n".join(["dose,died", *rows]))
    with HubThread(tmp_path / "hub", insecure=True) as hub:
        hub.submit("first", sites=["grams"], target="died", rounds=1, local_steps=1)
        hub.submit("more", sites=["grams", "milligrams"], init_from="first", rounds=1)
        hub.wait("first", "running")
        site("grams")
        hub.wait("more", "running")
        waiting = in_thread(site, "grams")
        wait_for(lambda: "1 of 2" in hub.run("more").reason)
        with pytest.raises(localsgd.DataError, match="the same codes and units"):
            site("milligrams")
        localsgd.cancel(hub.directory, "more")
        assert "cancelled" in str(waiting.exception(PATIENCE))


def test_a_budget_that_is_spent_before_round_1_does_not_hold_up_the_queue(tmp_path, stack):
    hub = stack.enter_context(HubThread(tmp_path / "hub", insecure=True))
    save_file({"w": torch.zeros(8)}, tmp_path / "init")
    hub.submit("run", sites=["alice"], init=tmp_path / "init")
    agent = stack.enter_context(closing(Standing(Endpoint("alice", hub.address, None))))
    offer = agent.offer("run")
    alice = RawClient(hub, "alice").join(spent=pb.Spent(epsilon=1, delta=1e-5, exhausted=True))
    alice.expect("start")
    alice.drop()
    agent.say(offer, "EXITED")
    assert "it cannot go on without alice" in hub.wait("run").reason
