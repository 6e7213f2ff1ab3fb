"""No-code runs under secure aggregation, a site's policy and a privacy budget."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import localsgd
from harness import ServerThread, in_thread, results
from localsgd.commands.client import client
from localsgd_client.nocode.budget import ledger_of
from localsgd_client.privacy.protection import Protection
from localsgd_common.errors import AccessError, DataError, PrivacyError, SettingsError
from localsgd_common.nocode.schema import Summary
from localsgd_server.nocode import fit

DICTIONARY = """
version = 1
target = "died"
[columns]
died = { type = "category", codes = ["no", "yes"] }
dose = { type = "number", range = [0, 10] }
"""
QUICK = {"rounds": 3, "local_steps": 5, "dictionary": "study.toml"}


@pytest.fixture(autouse=True)
def received(tmp_path, monkeypatch):
    """Write three sites of 300 people with two rows each. Return the summaries that arrive."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "study.toml").write_text(DICTIONARY)
    (tmp_path / "policy.toml").write_text("secure_aggregation = true")
    for seed, site in enumerate("abc"):
        doses = np.random.default_rng(seed).uniform(0, 10, 600).round(2)
        rows = [f"P-{i // 2:04},{d},{'yes' if d > 5 else 'no'}" for i, d in enumerate(doses)]
        (tmp_path / f"{site}.csv").write_text("\n".join(["who,dose,died", *rows]))
    summaries, check = {}, fit.check_alone

    def record(name, summary, settings):
        summaries[name] = summary
        return check(name, summary, settings)

    monkeypatch.setattr(fit, "check_alone", record)
    return summaries


def run(folder, sites, **settings):
    with ServerThread(folder, clients=len(sites), **settings) as server:
        results([in_thread(site, server, name, **own) for name, own in sites.items()])
        server.wait()
    return server


def site(server, name, data=None, **options):
    data = data or server.directory.parent / f"{name}.csv"
    if "epsilon" in options and data.is_file():
        options = {"person": ("who",)} | options
    client(server.address, data=data, name=name, insecure=True, **options)


def test_secure_sums_and_budgets_mix_and_show_only_weights(tmp_path, received, monkeypatch):
    units, clear = [], Protection.clear_to_join
    monkeypatch.setattr(
        Protection, "clear_to_join", lambda p, j: (units.append(p.people.count), clear(p, j))
    )
    sites = {
        "a": {"epsilon": 2.0, "holdout": 0},
        "b": {"policy": tmp_path / "policy.toml"},
        "c": {},
    }
    server = run(tmp_path / "run", sites, secure_aggregation=True, **QUICK)
    assert received["b"] == received["c"] == Summary(rows=480)
    assert received["a"] == Summary(rows=received["a"].rows, epsilon=2)
    assert units == [300]
    ledger = json.loads((tmp_path / "state/localsgd/privacy/a.json").read_text())
    assert [count["shown"] for count in ledger["counts"].values()] == [received["a"].rows]
    assert sum(entry["steps"] for entry in ledger["entries"].values()) == 15
    last = server.evaluations()[-1]
    assert last.metrics["accuracy"] is None  # Two sites' scores are too few for a sum.
    assert not any(last.clients.values())
    predicted = localsgd.load_model(server.directory).predict({"dose": [1, 9]}).prediction
    assert list(predicted) == ["no", "yes"]
    spent = localsgd.load_model(server.directory).privacy["a"]
    for name in ("a.safetensors", "a.global.safetensors"):
        assert localsgd.load_model(name).privacy == {"a": pytest.approx(spent)}
    assert localsgd.load_model("b.safetensors").privacy is None


@pytest.mark.parametrize("init", ["first/model.safetensors", "b.global.safetensors"])
def test_no_file_states_an_epsilon_that_the_first_weights_lack(tmp_path, init):
    run(tmp_path / "first", {"a": {"epsilon": 1.0}, "b": {}}, **QUICK)
    sites = {"a": {"epsilon": 2.0}, "b": {"epsilon": 2.0}}
    run(tmp_path / "second", sites, init=shutil.copy(init, "init.safetensors"), **QUICK)
    central = localsgd.load_model(tmp_path / "second").privacy or {}
    assert not central.get("b")
    for name in ("b.safetensors", "b.global.safetensors"):
        assert localsgd.load_model(name).privacy is None
    if init.startswith("first"):  # Only the coordinator's file names every site.
        assert localsgd.load_model("a.safetensors").privacy == {"a": pytest.approx(central["a"])}


def test_a_policy_is_checked_before_anything_is_said(tmp_path, received):
    with ServerThread(tmp_path / "run", target="died") as server:
        with pytest.raises(AccessError, match="demands secure aggregation"):
            site(server, "a", policy=tmp_path / "policy.toml")
        with pytest.raises(SettingsError, match=r"localsgd dictionary SAMPLE"):
            site(server, "a", epsilon=1.0)
    assert not received


def test_a_secure_run_on_tables_needs_a_dictionary(tmp_path):
    with pytest.raises(SettingsError, match="localsgd dictionary SAMPLE"):
        run(tmp_path / "run", {name: {} for name in "abc"}, secure_aggregation=True, target="died")


def test_a_second_run_on_a_copy_under_another_name_finds_the_budget_spent(tmp_path):
    run(tmp_path / "first", {"a": {"epsilon": 1.0}}, **QUICK)
    shutil.copy("a.csv", "z.csv")
    with (
        ServerThread(tmp_path / "second", clients=1, **QUICK) as server,
        pytest.raises(PrivacyError, match="`a` has spent"),
    ):
        site(server, "z", epsilon=1.0)
    (tmp_path / "z.csv").write_text("edited")
    assert ledger_of(tmp_path / "z.csv", None, "y", None)[0] == "a"
    assert ledger_of(tmp_path / "a.csv", "cohort", "a", None)[0] == "a"


def test_other_people_can_get_a_new_ledger_after_being_refused_under_the_old_one(tmp_path):
    run(tmp_path / "first", {"a": {"epsilon": 1.0}}, **QUICK)
    other = {"epsilon": 1.0, "data": tmp_path / "b.csv"}
    with pytest.raises(PrivacyError, match="--ledger"):
        run(tmp_path / "second", {"a": other}, **QUICK)
    server = run(tmp_path / "third", {"a": other | {"ledger": "cohort"}}, **QUICK)
    assert len(server.rounds()) == 3


def test_a_budget_never_rests_on_a_guess_at_who_is_who(tmp_path):
    options = {"dictionary": tmp_path / "study.toml", "epsilon": 1.0, "dry_run": True}
    with pytest.raises(SettingsError, match=r"--person .* seems to be `who`"):
        client(data=tmp_path / "a.csv", **options)
    # Ids that head runs of blanks are filled down only while no id is written twice.
    (tmp_path / "b.csv").write_text(
        "who,dose,died\n" + "".join(f"P{i},1,no\n,2,no\n" for i in range(99))
    )
    with pytest.raises(DataError, match="99 rows have no `who`"):
        client(data=tmp_path / "b.csv", person=("who",), **options)


def test_a_late_budget_may_not_spoil_a_model_that_steps_without_noise(tmp_path):
    run(tmp_path / "run", {"a": {}}, **QUICK)
    with (
        ServerThread(tmp_path / "run", clients=1, **QUICK | {"rounds": 5}) as server,
        pytest.raises(DataError, match="among the first"),
    ):
        site(server, "b", epsilon=1.0)


def test_dry_runs_under_a_budget_do_not_depend_on_the_data(tmp_path, capsys):
    (tmp_path / "b.csv").write_text("who,dose,died\n" + "".join(f"{i},1,no\n" for i in range(99)))
    shown = []
    for name in "ab":
        options = {"dictionary": tmp_path / "study.toml", "epsilon": 1.0, "json": True}
        client(data=tmp_path / f"{name}.csv", dry_run=True, person=("who",), **options)
        shown.append(json.loads(capsys.readouterr().out))
    assert shown[0] == shown[1]
    assert not list((tmp_path / "state").rglob("*.json"))


def test_images_send_only_their_form_and_classes(tmp_path, received):
    for name, shade, index in np.ndindex(3, 2, 10):
        (folder := tmp_path / "abc"[name] / ("dark", "light")[shade]).mkdir(0o700, True, True)
        Image.new("L", (8, 8), 20 * name + 150 * shade + index).save(folder / f"{index}.png")
    sites = {name: {"data": tmp_path / name, "holdout": 0} for name in "abc"}
    sites["c"]["epsilon"] = 8.0
    run(tmp_path / "run", sites, secure_aggregation=True, model="cnn", rounds=2, local_steps=2)
    assert received["a"] == received["b"]
    assert received["a"].target.values == ("dark", "light")
    assert received["c"].model_copy(update={"rows": 20, "epsilon": None}) == received["a"]
