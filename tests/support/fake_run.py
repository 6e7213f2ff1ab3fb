"""A scripted run behind the real HTTP front, for what a real run cannot do on cue."""

import asyncio
import math
import threading
import time
from contextlib import contextmanager

from localsgd_common.errors import SettingsError
from localsgd_common.settings import Settings
from localsgd_common.status import (
    ClientRound,
    ClientStatus,
    Evaluation,
    Event,
    RoundRecord,
    Status,
)
from localsgd_server.storage.history import History
from localsgd_server.web.serve import serve_http

TOKEN = "the-token"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}


def loss_of(round, index=0):
    return (1 + index % 4 / 4) * (0.1 + 2 / math.sqrt(round))


class FakeRun:
    """Unless `compute_seconds` is changed, client i computes for i + 1 tenths of a second."""

    def __init__(self, directory, names=("alice", "bob", "carol"), metric="loss"):
        self.directory = directory
        self.history = History(directory, create=True)
        self.names, self.metric = list(names), metric
        self.compute_seconds = [(index + 1) / 10 for index in range(len(names))]
        self.model = b"weights" * 300_000
        self.status_calls = 0
        self.changes = []
        clients = [
            ClientStatus(
                name=name, state="training", device="cpu", examples=100, last_round=0,
                bytes_up=1000, bytes_down=2000,
            )
            for name in names
        ]  # fmt: skip
        self.current = Status(
            state="waiting", reason="waiting for 1 more client", round=0, rounds=1_000_000,
            local_steps=20, algorithm="local-sgd", metrics={}, clients=clients,
        )  # fmt: skip

    def set(self, **fields):
        self.current = self.current.model_copy(update=fields)

    def record(self, round, **fields):
        seconds = self.compute_seconds
        slowest = max(seconds)
        clients = [
            ClientRound(
                name=name, weight=1 / len(self.names), steps=20, compute_seconds=seconds[index],
                transfer_seconds=0.05, wait_seconds=slowest - seconds[index], bytes_up=10,
                bytes_down=20, update_norm=1, alignment=0.5,
                metrics={self.metric: loss_of(round, index)},
            )
            for index, name in enumerate(self.names)
        ]  # fmt: skip
        return RoundRecord(
            round=round, finished_at=1.8e9 + round, seconds=slowest + 0.05, local_steps=20,
            correction="none", outer_momentum=0, clients=clients, missing=[], rejected={},
            metrics={self.metric: loss_of(round)}, update_norm=1, drift=1 / round,
            heterogeneity=0.25, heterogeneity_biased=True, sites=len(self.names),
        ).model_copy(update=fields)  # fmt: skip

    def train(self, rounds, **fields):
        self.history.database.execute("BEGIN")
        for round in range(self.current.round + 1, self.current.round + rounds + 1):
            self.history.add_round(record := self.record(round, **fields))
            if round % 10 == 0:
                scores = {"accuracy": 1 - 1 / round}
                clients = dict.fromkeys(self.names, scores)
                self.history.add_evaluation(
                    Evaluation(round=round, metrics=scores, clients=clients, worst={})
                )
        self.history.database.execute("COMMIT")
        counted = {client.name for client in record.clients}
        for client in self.current.clients:
            if client.name in counted:
                client.last_round = record.round
        self.set(
            state="training", reason="", round=record.round, metrics=record.metrics,
            round_seconds=record.seconds, estimated_finish=time.time() + 90,
        )  # fmt: skip

    def note(self, kind, client, message):
        self.history.add_event(Event(time=time.time(), kind=kind, client=client, message=message))

    def save(self):
        self.history.put_document("status", self.current.model_dump_json())

    def status(self):
        self.status_calls += 1
        return self.current

    def pause(self):
        self.set(state="paused", reason="paused by the operator")

    def resume(self):
        self.set(state="training", reason="")

    def stop(self):
        self.set(state="finished", reason="stopped by the operator")

    def change(self, changes):
        if changes.get("rounds", math.inf) < self.current.round:
            raise SettingsError(f"{self.current.round} rounds are done; `rounds` cannot be less")
        self.changes.append(dict(changes))
        if changes.get("local_steps") == "auto":
            changes = changes | {"local_steps": self.current.local_steps, "round_length": "auto"}
        elif "local_steps" in changes:
            changes = changes | {"round_length": "steps"}
        self.set(**changes | {"config": self.current.config | changes.get("config", {})})

    async def export(self, path):
        path.write_bytes(self.model)


@contextmanager
def serving(run, http="127.0.0.1:0", serve=serve_http, **settings):
    """Serve `run` from a loop on another thread, and yield the URL."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    server = serve(run, Settings(http=http, **settings), TOKEN)
    try:
        url = asyncio.run_coroutine_threadsafe(server.__aenter__(), loop).result()
        try:
            yield url
        finally:
            asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
