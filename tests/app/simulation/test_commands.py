"""`localsgd simulate` and `localsgd talk`."""

import csv
import sys

import numpy as np
import pytest

from localsgd.cli import main

SCRIPT = """
import localsgd, torch
x = torch.linspace(-1, 1, 40)[:, None]
problem = localsgd.Problem(
    model=lambda: torch.nn.Linear(1, 1),
    loss=torch.nn.functional.mse_loss,
    optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
    clients=[(part, 3 * part) for part in x.chunk(4)],
    evaluate=lambda model: {"error": abs(model.weight.item() - 3)},
)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run the command line in this process, in an empty folder. Return its error, if any."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    random = np.random.default_rng(0)
    rows = [
        f"site {i % 3},{x:.3f},{'yes' if x > 0 else 'no'}"
        for i, x in enumerate(random.normal(size=300))
    ]
    (tmp_path / "sites.csv").write_text("\n".join(["site,x,y", *rows]))
    (tmp_path / "own.py").write_text(SCRIPT)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["localsgd", *line.split()])
        try:
            main()
        except SystemExit as end:
            return end.code or None
        return None

    return run


def table(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_default_sweep_writes_tables_and_a_plot(command, tmp_path, capsys):
    assert command("simulate --rounds 6 --local-steps 5,auto --round-cost 2") is None
    summary = {row["run"]: row for row in table(tmp_path / "simulation" / "summary.csv")}
    assert list(summary) == [f"{a}, H = {h}" for a in ("local-sgd", "auto") for h in (5, "auto")]
    plain, auto = summary["local-sgd, H = 5"], summary["auto, H = 5"]
    assert plain["time"] == "42" and float(auto["accuracy"]) > float(plain["accuracy"])
    assert len(table(tmp_path / "simulation" / "rounds.csv")) == 24
    assert (tmp_path / "simulation" / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "auto, H = auto" in capsys.readouterr().out


def test_a_column_makes_the_clients(command, tmp_path):
    line = "simulate sites.csv --target y --by site --algorithm scaffold --local-steps 5"
    assert command(f"{line} --rounds 5 --clients-per-round 3") is None
    assert float(table(tmp_path / "simulation" / "summary.csv")[0]["accuracy"]) > 0.9
    assert "more than `clients`" in command(f"{line} --clients-per-round 4")


def test_a_script_brings_its_own_model(command, tmp_path):
    assert command("simulate own.py --algorithm scaffnew --local-steps 10 --stop-at 0.01") is None
    (row,) = table(tmp_path / "simulation" / "summary.csv")
    assert float(row["error"]) <= 0.01 and int(row["rounds"]) < 40


def test_runs_that_diverge_are_no_success(command, tmp_path):
    (tmp_path / "own.py").write_text(SCRIPT.replace("0.1)", "1e9)"))
    assert "every run diverged" in command("simulate own.py --algorithm scaffold --local-steps 9")
    (row,) = table(tmp_path / "simulation" / "summary.csv")
    assert (row["failure"], row["left out"]) == ("diverged", "12")


def test_epochs_compression_and_the_built_in_models_settings_are_flags(command, tmp_path):
    flags = "--local-epochs 2 --compression int8 --batch-size 8 --algorithm auto --rounds 4"
    assert command(f"simulate sites.csv --target y --by site {flags}") is None
    (row,) = table(tmp_path / "simulation" / "summary.csv")
    assert row["run"] == "auto, E = 2" and float(row["accuracy"]) > 0.9


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("simulate --algorithm auto,scafold", "cannot be 'scafold'"),
        ("simulate sites.csv", "--target"),
        ("simulate sites.csv --target y --by sight", "no column `sight`"),
        ("simulate sites.csv --target y --clients 500", "cannot be cut"),
        ("simulate own.py --learning-rate 1", "--learning-rate is for data files"),
        ("simulate own.py --grace 9", "does not model `grace`"),
        ("simulate absent.py", "no file"),
        ("simulate own.py --out sites.csv", "cannot write"),
        ("talk sites.csv", "not a LIBSVM file"),
    ],
)
def test_a_mistake_gets_one_message(command, line, cause):
    assert cause in command(line)


def test_the_talk_runs_on_any_two_class_libsvm_file(command, tmp_path):
    random = np.random.default_rng(0)
    rows = [f"{1 + (a + b > c)} 1:{a:.3f} 2:{b:.3f}" for a, b, c in random.normal(size=(60, 3))]
    (tmp_path / "data.svm").write_text("\n".join(sorted(rows)))
    assert command("talk data.svm --steps 64 --clients 3") is None
    gaps = {row["run"]: float(row["last gap"]) for row in table(tmp_path / "talk" / "local-gd.csv")}
    assert gaps["H = 1"] < 1e-8 < gaps["H = 2"] < gaps["H = 32"]
    assert len(list((tmp_path / "talk").glob("*.png"))) == 4
