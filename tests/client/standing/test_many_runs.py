"""One command serves run after run. What must carry over does, and nothing else."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import localsgd
from localsgd.commands.client import client
from support.trainer_sites import BOTH, UnderLightning

BINARY = "{type = 'category', codes = {no = 0, yes = 1}}"
NUMBER = "{type = 'number', range = [-9, 9999]}"


def headed(run, slope=1.0, **options):
    """Train a shared body and a private head, and return the model."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Linear(3, 1))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.linspace(-1, 1, 8)[:, None]

    def loss(model):
        return (model(x) - slope * x).square().mean()

    options |= {"private": ["1.*"], "evaluate": lambda model: {"loss": loss(model).item()}}
    with run.join("alice", model, optimizer, **options) as joined:
        for _ in joined.batches([0]):
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()
    run.wait()
    return model


@pytest.mark.parametrize(
    ("folder", "settings"), [(None, {"compression": "int8"}), ("own", {"algorithm": "scaffold"})]
)
def test_an_earlier_model_has_its_private_layers(server, under_agent, tmp_path, folder, settings):
    options = {"state_dir": folder and tmp_path / folder}
    under_agent(first := server(**settings))
    trained = headed(first, **options)
    under_agent(second := server(rounds=1))
    headed(second, slope=-2, **options)
    under_agent(check := server(rounds=0, init=first.directory / "model.safetensors"))
    scored = headed(check, **options)
    torch.testing.assert_close(scored.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert check.status()["metrics"] == first.status()["metrics"]
    # The first run's layers have not reached the second, and do not score a model of no run's.
    under_agent(again := server(rounds=1))
    headed(again, slope=-2, **options)
    torch.testing.assert_close(again.model(), second.model(), rtol=0, atol=0)
    save_file({name: 2 * each for name, each in first.model().items()}, tmp_path / "other")
    under_agent(unknown := server(rounds=0, init=tmp_path / "other"))
    with pytest.raises(localsgd.ModelError, match="not been trained with that model"):
        headed(unknown, **options)


@pytest.mark.parametrize(
    ("kept", "second"),
    [(lambda: 0, torch.optim.SGD), (np.ones(1), torch.optim.SGD), (0, torch.optim.Adam)],
    ids=["unwritable", "unreadable", "another optimizer"],
)
def test_state_that_a_script_never_asked_for_cannot_stop_it(server, under_agent, kept, second):
    under_agent(run := server())
    for kind in torch.optim.SGD, second:
        model = torch.nn.Linear(1, 1)
        optimizer = kind(model.parameters(), lr=0.1)
        if kind is torch.optim.SGD:
            optimizer.state[model.bias]["own"] = kept
        with run.join("alice", model, optimizer) as joined:
            first_round = joined.round
            for batch in joined.batches(torch.ones(1, 1)):
                model(batch).backward()
                optimizer.step()
                if (first_round, joined.round) == (0, 1):
                    joined.leave()
    assert (first_round, joined.finished) == (1, True)


@pytest.mark.parametrize("kind", BOTH)
def test_a_trainer_resumes_from_no_other_runs_checkpoint(server, under_agent, tmp_path, kind):
    def train(resume):
        under_agent(run := server(rounds=2))
        script = kind(tmp_path, run)
        if kind is UnderLightning:
            script.train(resume=resume and tmp_path / "last.ckpt")
            script.trainer.save_checkpoint(tmp_path / "last.ckpt")
        else:
            script.train(resume=resume, save_strategy="steps", save_steps=4)
        return script.weights, script.batches

    assert train(None) == train(True)


def test_a_budget_outlasts_a_scripts_own_folders(server, under_agent, tmp_path, monkeypatch):
    def train(home):
        monkeypatch.setenv("XDG_STATE_HOME", str(home))
        under_agent(run := server(), localsgd.Policy(max_epsilon=1))
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        options = {"examples": 200, "privacy": localsgd.Privacy(1), "state_dir": home / "own"}
        with run.join("alice", model, optimizer, **options) as joined:
            for batch in joined.batches(torch.utils.data.DataLoader(torch.ones(200, 2), 20)):
                optimizer.zero_grad()
                model(batch).mean().backward()
                optimizer.step()

    train(tmp_path / "first")
    with pytest.raises(localsgd.PrivacyError, match="spent"):
        train(tmp_path / "second")


@pytest.fixture
def no_code(server, under_agent, tmp_path, monkeypatch):
    """Return a function that shows what `localsgd client` would send to a run."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("localsgd.terminal.configure_logging", lambda _: None)
    dice = np.random.default_rng(0)
    rows = [f"{7000 + row},{dice.normal():.2f},{row % 2},{row % 3 % 2}" for row in range(80)]
    (data := tmp_path / "patients.csv").write_text("\n".join(["mrn,dose,tod,hiv", *rows]))

    def ask(settings, **flags):
        under_agent(run := server(**settings))
        client(run.address, data=data, name="alice", insecure=True, dry_run=True, **flags)

    return ask


@pytest.mark.parametrize(
    ("target", "entries", "words"),
    [
        ("hiv", None, "--ignore keeps"),
        ("hiv", f"hiv = {BINARY}", "--ignore keeps"),
        ("mrn", None, "looks like an identifier"),
        ("tod", f"tod = {BINARY}\nmrn = {NUMBER}", "like an identifier"),
    ],
)
def test_a_run_cannot_name_a_column_that_stays(no_code, tmp_path, target, entries, words):
    settings = {"target": target}
    if entries:
        text = f"version = 1\ntarget = '{target}'\n[columns]\ndose = {NUMBER}\n{entries}"
        (file := tmp_path / "study.toml").write_text(text)
        settings = {"dictionary": file}
    with pytest.raises(localsgd.DataError, match=words):
        no_code(settings, ignore=["hiv"])
    no_code(settings, include=["mrn"])


def test_a_sites_name_for_one_outcome_serves_no_other(no_code):
    no_code({"target": "died"}, target="tod")
    for other, words in ("sepsis", "so far stood for `died`"), ("hiv", "another column"):
        with pytest.raises(localsgd.DataError, match=words):
            no_code({"target": other}, target="tod")
    no_code({"target": "Died"}, target="tod")
