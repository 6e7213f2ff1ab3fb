"""Keeps finished simulations in a file, so that a long benchmark can be stopped and carried on."""

import argparse
import json
import sys
import time
from pathlib import Path

from localsgd.simulation import simulate


def arguments(description: str, *, data: bool, rivals: bool = False) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("data", type=Path, help="the folder with libsvm/, heart/ and text/")
    if rivals:
        parser.add_argument("--only-auto", action="store_true", help="leave out the rivals' runs")
    parser.add_argument("--cache", type=Path, help="a file of finished runs to read and add to")
    parser.add_argument("--seconds", type=float, help="start no run after this long, and exit 3")
    return parser.parse_args()


def _evaluations(points):
    sent = decisions = 0
    for point in points:
        record = point.record
        sent += sum(client.bytes_up + client.bytes_down for client in record.clients)
        decisions += bool(record.decision)
        if point.metrics:
            totals = {"round": record.round, "time": point.time, "bytes": sent}
            yield totals | {"decisions": decisions} | point.metrics


class Runs:
    def __init__(self, options: argparse.Namespace) -> None:
        self._path = options.cache
        self._deadline = time.monotonic() + (options.seconds or float("inf"))
        self._known = {}
        if self._path and self._path.exists():
            self._known = dict(map(json.loads, self._path.read_text().splitlines()))

    def curve(self, name: str, make_problem, **settings) -> list[dict]:
        """Return each evaluation, with the totals up to it. `name` stands for the problem."""
        # The first limit under which a run was made holds, also when it is asked for again.
        named = {key: value for key, value in settings.items() if key != "time_limit"}
        key = f"{name} {json.dumps(named, sort_keys=True)}"
        if key not in self._known:
            if time.monotonic() > self._deadline:
                sys.exit(3)
            result = simulate(make_problem(), **settings)
            if result.failure or result.left_out:
                outcome = result.failure or "finished"
                print(f"{key}: {outcome}; left out: {len(result.left_out)}", file=sys.stderr)
            self._known[key] = list(_evaluations(result.points))
            if self._path:
                with self._path.open("a") as file:
                    print(json.dumps([key, self._known[key]]), file=file)
        return self._known[key]
