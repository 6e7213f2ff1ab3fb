"""Time the dashboard, the API and the commands on a long and on a wide synthetic history."""

import contextlib
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from processes import HOST, LOCALSGD, Processes, free_ports
from tables import duration, print_header, print_row

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import chromium
from support.fake_run import FakeRun

CASES = [(4, 100), (4, 100_000), (1000, 300)]
PATHS = ["/status", "/curves?client=site-0&client=site-1", "/timeline", "/rounds", "/metrics"]


def median_seconds(action: Callable[[], object], repeats: int = 3) -> str:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return duration(statistics.median(times))


def seconds_until(browser: Browser, url: str) -> list[float]:
    """By the page's own clock, with an empty cache: until its figures show, and its last chart."""
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(url, wait_until="commit")
        shown = "selector => document.querySelector(selector) && performance.now() / 1000"
        selectors = ["#tiles dd", "#local_steps .scatterlayer path"]
        return [page.wait_for_function(shown, arg=each).json_value() for each in selectors]


def time_case(browser: Browser, clients: int, rounds: int) -> dict[str, str]:
    with Processes() as processes:
        run = FakeRun(processes.folder, [f"site-{index}" for index in range(clients)])
        with contextlib.closing(run.history):
            run.train(rounds)
            run.save()
        (port,) = free_ports(1)
        url = f"http://{HOST}:{port}"
        processes.start("dashboard", LOCALSGD, "dashboard", "--dir=.", f"--http={HOST}:{port}")
        processes.wait_for_port(port)
        loads = zip(*(seconds_until(browser, url) for _ in range(3)), strict=True)
        figures, charts = (duration(statistics.median(each)) for each in loads)
        times = {"Dashboard: figures": figures, "Dashboard: all charts": charts}
        for path in PATHS:
            times[f"`GET {path.partition('?')[0]}`"] = median_seconds(
                lambda path=path: urllib.request.urlopen(url + path).read()
            )
        for title, *command in [
            ("status URL", "status", url),
            ("status --dir", "status", "--dir=."),
            ("history", "history", "--dir=.", "--out=rounds.csv"),
        ]:
            times[f"`localsgd {title}`"] = median_seconds(
                lambda command=command: processes.run("command", LOCALSGD, *command)
            )
        return times


def main() -> None:
    executable = chromium.EXECUTABLE or sys.exit("this needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=chromium.FLAGS)
        columns = [time_case(browser, *case) for case in CASES]
    print_header("", *(f"{clients:,} clients, {rounds:,} rounds" for clients, rounds in CASES))
    for title in columns[0]:
        print_row(title, *(column[title] for column in columns))


if __name__ == "__main__":
    main()
