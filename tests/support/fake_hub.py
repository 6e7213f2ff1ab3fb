"""A scripted hub behind the real HTTP front. Its runs are `FakeRun`s."""

import time

from localsgd_common.errors import SettingsError
from localsgd_common.hub import QueuedRun, StandingSite
from support.fake_run import FakeRun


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
        run.save()
        run.history.close()
        self.open, status = None, run.current
        self.set(
            run.directory.name, state=state, reason=reason, ended_at=time.time(),
            round=status.round, metric=status.metric, metrics=status.metrics,
        )  # fmt: skip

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
