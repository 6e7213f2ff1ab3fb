"""docs/extending.md, followed in a copy of the package. Run as a script, this file tries that."""

import csv
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from harness import ROOT, ServerThread, in_thread, results
from localsgd.cli import main
from localsgd.simulation import simulate
from manual.pages import block, blocks
from support.problems import RATE, SITES, softmax_problem, weights

PAGE = "docs/extending.md"
UNPENALISED = replace(SITES, penalty=0.0)
PROBLEM = softmax_problem(UNPENALISED)
ROUNDS, STEPS, MU = 5, 3, 0.7


@pytest.mark.slow
def test_a_correction_and_a_codec_take_one_file_and_one_line_each(tmp_path):
    shutil.copytree(ROOT / "common", tmp_path / "common")
    for source in blocks(PAGE, "python"):
        (tmp_path / source.split()[1]).write_text(source, encoding="utf-8")
    for diff in blocks(PAGE, "diff"):
        header, *lines = diff.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        path = tmp_path / header.split()[1]
        text = path.read_text(encoding="utf-8")
        assert text.count(old) == 1 and diff.count("\n+") == 1
        path.write_text(text.replace(old, new), encoding="utf-8")
    path = os.pathsep.join(map(str, [tmp_path / "common", ROOT / "tests"]))
    environment = os.environ | {"PYTHONPATH": path}
    subprocess.run([sys.executable, __file__], cwd=tmp_path, env=environment, check=True)


def by_the_equation():
    before = now = UNPENALISED.start
    for _ in range(ROUNDS):
        ends = []
        for site in range(4):
            own = now
            for _ in range(STEPS):
                own = own - RATE * (UNPENALISED.gradient(site, own) + MU * (before - now))
            ends.append(own)
        before, now = now, np.average(ends, axis=0, weights=UNPENALISED.shares)
    return now


def take_part(server, site):
    model, batch = PROBLEM.model(), PROBLEM.clients[site]
    optimizer, options = PROBLEM.optimizer(model), {"state_dir": f"state-{site}"}
    with server.join(f"client-{site}", model, optimizer, examples=len(batch[1]), **options) as run:
        for inputs, targets in run.batches([batch]):
            optimizer.zero_grad()
            PROBLEM.loss(model(inputs), targets).backward()
            optimizer.step()


def try_the_new_parts():
    settings = {"algorithm": "inertia", "proximal": MU, "rounds": ROUNDS, "local_steps": STEPS}
    exact = weights(simulate(PROBLEM, **settings))
    np.testing.assert_allclose(exact, by_the_equation(), rtol=0, atol=1e-12)

    halved = simulate(PROBLEM, **settings | {"algorithm": "halve"})
    damped = simulate(PROBLEM, **settings | {"algorithm": "local-sgd", "outer_lr": 0.5})
    np.testing.assert_allclose(weights(halved), weights(damped), rtol=0, atol=1e-12)

    settings |= {"clients": 4, "compression": "fp16"}
    with ServerThread(Path("run").absolute(), **settings) as server:
        results(in_thread(take_part, server, site) for site in range(4))
        server.wait()
    rounded = weights(simulate(PROBLEM, **settings))
    np.testing.assert_allclose(server.model()["weight"], rounded, rtol=0, atol=1e-9)
    assert 0 < np.abs(rounded - exact).max() < 1e-3

    sys.argv = shlex.split(block(PAGE, "sh", "localsgd simulate"))
    try:
        main()
    except SystemExit as end:
        assert not end.code
    plain, pushed = csv.DictReader(Path("simulation/summary.csv").read_text().splitlines())
    assert float(pushed["accuracy"]) > float(plain["accuracy"])


if __name__ == "__main__":
    try_the_new_parts()
