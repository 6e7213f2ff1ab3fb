"""What each release wrote must open whole in this one. The keys in the fixtures guard nothing."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import localsgd
from harness import ROOT, ServerThread
from localsgd_server.storage.models import export_model
from localsgd_server.storage.stored_status import read_status
from support.stored_run import SITES, STORED_ROUNDS, train_all, write_run


@pytest.fixture(params=sorted((ROOT / "tests" / "fixtures").iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_the_run_folder_gives_its_status_and_its_model(stored, tmp_path):
    status = read_status(stored / "run")
    assert (status.state, status.round) == ("finished", STORED_ROUNDS)
    assert export_model(stored / "run", tmp_path / "out").round == STORED_ROUNDS
    exported = load_file(tmp_path / "out")
    assert sorted(exported) == ["frozen", "shared"]
    torch.testing.assert_close(exported, load_file(stored / "run/model.safetensors"))


def test_the_run_goes_on_with_its_invites_and_client_state_as_if_never_stopped(stored, tmp_path):
    rounds = 2 * STORED_ROUNDS
    with ServerThread(stored / "run", rounds=rounds, insecure=False) as server:
        for path in (stored / f"{name}.invite" for name in SITES):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"address": server.address}))
        resumed = train_all(stored)
        assert [record.round for record in server.rounds()] == list(range(1, rounds + 1))
    torch.testing.assert_close(resumed, write_run(tmp_path / "fresh", rounds), rtol=0, atol=1e-12)


def test_the_no_code_model_predicts(stored):
    model = localsgd.load_model(stored / "no-code.safetensors")
    result = model.predict({"size": [5, 95], "colour": ["red", "green"]})
    assert list(result.prediction) == ["low", "high"]
