"""What a hub costs between runs, and what it holds after many.

python benchmarks/hub.py start     # real agents and scripts: from ready to the first step
python benchmarks/hub.py many      # 200 runs: the hub's memory, files and threads
"""

import argparse
import shutil
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import localsgd
from localsgd_server.federation.invites import create_invite
from processes import HOST, LOCALSGD, Processes, free_ports, memory_mb
from tables import print_header, print_row

NAMES = ("alice", "bob", "carol")
WIDTH = 500  # A model of 1 MB.


def train(invite: Path) -> tuple[float, float]:
    """Take part in one run. Return when the script was ready, and when its first step began."""
    model = torch.nn.Linear(WIDTH, WIDTH)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    ready = time.time()
    with localsgd.join(
        invite, model, optimizer, examples=1, evaluate=lambda model: {"loss": model.bias.norm()}
    ) as run:
        began = time.time()
        for batch in run.batches([torch.ones(WIDTH)]):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    return ready, began


def start_hub(processes: Processes, runs: int) -> tuple[Path, list[Path], str]:
    hub, (port, http) = processes.folder / "hub", free_ports(2)
    invites = [processes.folder / f"{name}.invite" for name in NAMES]
    for name, invite in zip(NAMES, invites, strict=True):
        create_invite(hub, name, f"{HOST}:{port}", out=invite)
    processes.start(
        "hub", LOCALSGD, "hub", "--listen", f"{HOST}:{port}", "--http", f"{HOST}:{http}"
    )
    processes.wait_for_port(port)
    settings = {"rounds": 3, "local_steps": 2, "algorithm": "auto", "evaluate_every": 1}
    localsgd.submit(hub, "sweep", sweep={"seed": range(runs)}, **settings)
    return hub, invites, f"http://{HOST}:{http}"


def start(runs: int) -> None:
    with Processes() as processes:
        processes.env["XDG_STATE_HOME"] = str(processes.folder / "state")
        hub, invites, _ = start_hub(processes, runs)
        for name, invite in zip(NAMES, invites, strict=True):
            processes.start(name, LOCALSGD, "site", invite, "--", sys.executable, __file__, invite)
        processes.wait_until(lambda: localsgd.runs(hub)[-1].is_over)
        times = [invite.with_suffix(".times") for invite in invites]
        processes.wait_until(lambda: all(t.read_text().count("\n") == runs for t in times))
        by_site = [[line.split() for line in t.read_text().splitlines()] for t in times]
    waits = [
        max(float(began) for _, began in run) - max(float(ready) for ready, _ in run)
        for run in zip(*by_site, strict=True)
    ]
    print(f"From the last script's `join` to the last site's first step, over {runs} runs:")
    print(f"first {waits[0]:.2f} s, median {statistics.median(waits):.2f}, worst {max(waits):.2f}")


def many(runs: int) -> None:
    print_header("After run", "Hub MB", "Open files", "Threads")
    with Processes(timeout=3600) as processes, ThreadPoolExecutor(len(NAMES)) as pool:
        hub, invites, url = start_hub(processes, runs + 1)
        pid = processes.children["hub"].pid
        for done in range(runs + 1):
            name = f"sweep-{done + 1}"
            processes.wait_until(lambda name=name: localsgd.runs(hub, name)[0].reason, poll=0.02)
            if done in (1, 10) or (done and done % 50 == 0):
                files, threads = (
                    len([*Path(f"/proc/{pid}/{d}").iterdir()]) for d in ("fd", "task")
                )
                print_row(done, round(memory_mb(pid)[0]), files, threads)
            list(pool.map(train, invites))
        print(f"\nThe dashboard opens in {open_dashboard(url, runs + 1):.2f} s.")


def open_dashboard(url: str, runs: int) -> float:
    """Return the seconds that a browser with an empty cache takes to list the runs."""
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page, began = browser.new_page(), time.perf_counter()
        page.goto(url)
        page.locator("#shown", has_text=f"of {runs} runs").wait_for()
        return time.perf_counter() - began


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].endswith(".invite"):
        line = "{} {}\n".format(*train(Path(sys.argv[1])))
        with Path(sys.argv[1]).with_suffix(".times").open("a") as file:
            file.write(line)
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("what", choices=["start", "many"])
        parser.add_argument("--runs", type=int)
        given = parser.parse_args()
        start(given.runs or 6) if given.what == "start" else many(given.runs or 200)
