"""A scripted hub behind the real HTTP front. Its runs are `FakeRun`s."""

import json
import statistics
import time
from contextlib import closing

from localsgd_common.errors import SettingsError
from localsgd_common.hub import QueuedRun, StandingSite
from localsgd_common.status import Evaluation
from localsgd_server.storage.queue import Queue
from support.fake_run import FakeRun

SITES = ("alice", "bob", "carol")


class FakeHub:
    def __init__(self, directory):
        self.directory = directory
        self.entries = {}
        self.open = None
        self.standing = [StandingSite(name=name, activity="idle") for name in ("bob", "alice")]

    def add(self, name, **fields):
        entry = QueuedRun(
            name=name, state="queued", run_id=f"id-{name}", position=len(self.entries),
            settings={}, sites=[], submitted_at=time.time(), rounds=30,
        )  # fmt: skip
        self.entries[name] = entry.model_copy(update=fields)
        return self.entries[name]

    def set(self, name, **fields):
        self.entries[name] = self.entries[name].model_copy(update=fields)

    def begin(self, name, **options):
        (folder := self.directory / "runs" / name).mkdir(parents=True)
        run = FakeRun(folder, **options)
        run.set(run_id=f"id-{name}", rounds=self.entries[name].rounds)
        self.set(name, state="running", began_at=time.time())
        self.open = run
        return run

    def end(self, state="finished", reason=""):
        run = self.open
        run.set(state="finished" if state == "finished" else "failed", reason=reason)
        for client in run.current.clients:
            client.state = "finished"
        run.save()
        run.history.close()
        self.open, status = None, run.current
        self.set(
            run.directory.name, state=state, reason=reason, ended_at=time.time(),
            round=status.round, metric=status.metric, metrics=status.metrics,
        )  # fmt: skip

    def play(self, name, scores, settings=None, state="finished", metric="accuracy", **entry):
        """Add a run of 10 rounds for each of `scores`: one value, or one by site."""
        names = entry.pop("names", SITES)
        self.add(name, settings=settings or {}, rounds=10 * len(scores), **entry)
        run = self.begin(name, names=names)
        run.history.put_document("settings", json.dumps(settings or {}))
        run.train(10 * len(scores))
        run.history.database.execute("DELETE FROM evaluations")
        for index, score in enumerate(scores, 1):
            by_site = score if isinstance(score, dict) else dict.fromkeys(names, score)
            mean = None if score is None else round(statistics.mean(by_site.values()), 9)
            clients = {site: {metric: value} for site, value in by_site.items()}
            fields = {"clients": clients, "worst": {}, "sites": len(names)}
            run.history.add_evaluation(
                Evaluation(round=10 * index, metrics={metric: mean}, **fields)
            )
        run.set(metric=metric, metrics={metric: mean})
        if state != "running":
            self.end(state, "" if state == "finished" else "it went wrong")
        return run

    def store(self):
        """Write the queue as a hub that has stopped leaves it."""
        with closing(Queue(self.directory, create=True)) as queue, queue.transaction():
            for run in self.runs():
                queue.put(run)

    def runs(self):
        return list(self.entries.values())

    def sites(self):
        return self.standing

    def submit(self, submission):
        if not submission.name.isalnum() or submission.name in self.entries:
            raise SettingsError("that is no name for a new run")
        return [self.add(submission.name, settings=submission.settings)]

    def cancel(self, name):
        left = [
            run.name for run in self.runs() if name in (run.name, run.sweep) and not run.is_over
        ]
        for each in left:
            self.set(each, state="cancelled", reason="cancelled by the operator")
        return [self.entries[each] for each in left]

    def folder(self, name):
        return self.directory / "runs" / name if self.entries[name].began_at else None

    def live(self):
        return self.open
