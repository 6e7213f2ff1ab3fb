"""`localsgd client` and `localsgd predict` as processes, over TLS."""

import csv
import io
import json
import signal
import subprocess

import numpy as np
import pytest

from harness import COMMAND, PATIENCE, ServerThread, cli, free_port, in_thread, results, wait_for
from localsgd_common.nocode.schema import Summary
from localsgd_server.nocode import fit


def site_file(path, *, european=False):
    doses = np.random.default_rng(european).normal(5, 2, 120).round(2)
    rows = [f"{dose},{'Zürich' if dose > 4 else 'Genève'},{dose > 5}" for dose in doses]
    text = "\n".join(["dose,town,better", *rows])
    if european:
        text = "Trial;;\n\n" + text.upper().replace(",", ";").replace(".", ",")
    path.write_text(text, encoding="cp1252" if european else "utf-8")
    return path


def test_from_files_to_predictions(tmp_path, monkeypatch):
    received = {}
    check = fit.check_alone

    def record(name, summary, settings):
        received[name] = summary
        return check(name, summary, settings)

    monkeypatch.setattr(fit, "check_alone", record)
    plain, european = site_file(tmp_path / "a.csv"), site_file(tmp_path / "b.csv", european=True)
    (wrong := tmp_path / "wrong.csv").write_text("Ann Lee,Bern,yes\n" * 9)
    with ServerThread(tmp_path / "run", insecure=False, target="better", rounds=5) as server:
        alice, bob = server.invite("alice"), server.invite("bob")
        dry = cli("client", alice, "--data", plain, "--dry-run", "--json")
        assert (dry.returncode, received) == (0, {})

        refused = cli("client", bob, "--data", wrong)
        assert refused.returncode == 1
        assert "error: bob: " in refused.stderr
        assert "no target column `better`" in refused.stderr
        assert "bob has no column `better`" in server.status()["reason"]
        assert received["bob"] == Summary()  # Its first row, taken for a header, stayed with it.

        arguments = [
            [alice, "--data", plain],
            [bob, "--data", european, "--encoding", "cp1252", "--state-dir", "state"],
        ]
        done = results(in_thread(cli, "client", *given, cwd=tmp_path) for given in arguments)
        assert [site.returncode for site in done] == [0, 0], done
        server.wait()
        assert server.status()["metrics"]["auc"] > 0.9
    assert json.loads(dry.stdout) == received["alice"].model_dump(mode="json", exclude_none=True)
    assert "federated       alone" in done[0].stdout
    assert (tmp_path / "alice.safetensors").exists()
    (compared,) = json.loads(cli("compare", tmp_path / "run", "--json").stdout)["runs"]
    assert compared["settings"]["task"] == "classification"

    (new := tmp_path / "new.csv").write_text("town,dose\nBasel,9\nGenève,1\n", encoding="utf-8")
    predicted = cli("predict", tmp_path / "state" / "bob.safetensors", new)
    rows = list(csv.DictReader(io.StringIO(predicted.stdout)))
    assert [row["prediction"] for row in rows] == ["True", "False"]


@pytest.mark.parametrize(("number", "clients"), [(signal.SIGTERM, 1), (signal.SIGINT, 2)])
def test_a_signal_stops_a_site_that_trains_or_waits(tmp_path, number, clients):
    with ServerThread(tmp_path / "run", target="better", clients=clients, rounds=10**6) as server:
        data = site_file(tmp_path / "a.csv")
        command = [*COMMAND, "client", server.address, "--name=a", "--insecure", "--data", data]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as site:
            try:
                wait_for(lambda: server.status()["round"] or "1 of 2" in server.status()["reason"])
                site.send_signal(number)
                assert "Traceback" not in site.communicate(timeout=PATIENCE)[1]
            finally:
                site.kill()
        assert site.returncode == 128 + number
        wait_for(lambda: server.events("left") or "0 of 2" in server.status()["reason"])


def test_a_coordinator_that_is_absent_or_of_the_wrong_kind(tmp_path):
    options = ["--name=a", "--insecure", "--data", site_file(tmp_path / "a.csv")]
    absent = cli("client", f"127.0.0.1:{free_port()}", *options, "--connect-timeout=0")
    assert absent.returncode == 1
    assert "error: cannot reach the coordinator" in absent.stderr
    with ServerThread(tmp_path / "run") as server:
        assert (
            "start the coordinator with --target" in cli("client", server.address, *options).stderr
        )
