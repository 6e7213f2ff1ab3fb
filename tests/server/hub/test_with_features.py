"""Runs that build on each other, together with the other features."""

import json

import pytest
from safetensors import safe_open

from support.hubs import HubThread
from support.private_sites import PrivateSite


def test_a_model_claims_no_epsilon_that_its_first_weights_lack(tmp_path):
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
