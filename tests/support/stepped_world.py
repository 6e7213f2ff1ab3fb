"""A whole run of stepped parts, with its clock, its operator and the faults that can befall it."""

import math
import os
import random
import time
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from localsgd_client.connection.protocol import StreamPhase
from localsgd_common.errors import RunFailedError
from localsgd_common.model import framing
from localsgd_server.run.roster import Roster
from localsgd_server.run.round import ATTEMPTS_PER_ROUND
from localsgd_server.run.waiting import reason_of
from localsgd_server.storage.checkpoints import Checkpoints
from localsgd_server.storage.rollback import roll_back
from localsgd_server.transport.service import PROBE_SECONDS
from support.stepped import VALUES, SteppedCoordinator, SteppedSite

SECONDS_TO_FINISH = 120
SAVE = Checkpoints.save


class Saved(NamedTuple):
    round: int
    version: int
    published: torch.Tensor

    @property
    def weights(self):
        return self.published.view(torch.float32)[:VALUES]


class World:
    """One run, and an operator who starts whatever has stopped and resumes whatever is paused.

    A subclass says in `check_round` what must hold of each round that is saved.
    """

    def __init__(self, directory, names, settings, seed, patch):
        """Through `patch` it takes over the clock and the checkpoints' writes."""
        self.directory, self.names, self.settings = directory, names, settings
        self.random, self.now = random.Random(seed), 1000.0
        self.coordinator, self.sites = None, {}
        self.updates, self.on_disk, self.last_of_round = [], {}, {}
        self.until = dict.fromkeys([*names, "start", "resume", "blown_up", "full"], 0.0)
        self.bad_answers = 0
        self.well_since = dict.fromkeys(names, 0.0)
        self.haunted_until = dict.fromkeys(names, 0.0)
        """Until then the coordinator may hold a dead stream, and makes a new process wait."""
        patch.setattr(time, "monotonic", lambda: self.now)
        patch.setattr(os, "fsync", lambda _: None)
        patch.setattr(os, "fdatasync", lambda _: None, raising=False)
        patch.setattr(framing, "PIECE_VALUES", 128)
        patch.setattr(Checkpoints, "save", lambda *given: self.save(*given))
        after_each_call(patch, Roster, "mark_late", lambda _, name: self.on_late(name))

    def play(self, faults):
        for fault in faults:
            self.wait_for(fault)
            if fault.site in self.sites:
                getattr(self, fault.kind)(self.sites[fault.site], self.now + fault.seconds)
        deadline = self.now + SECONDS_TO_FINISH
        while not (self.coordinator and self.everyone_has_finished()):
            assert self.now < deadline, reason_of(self.coordinator.run.machine)
            self.move()
        self.check_the_end()

    def wait_for(self, fault):
        for _ in range(fault.after_moves):
            self.move()

    def new_site(self, name):
        return SteppedSite(name, self)

    def move(self):
        self.operate()
        parts = [*self.sites.values(), *filter(None, [self.coordinator])]
        moves = [move for part in parts for move in part.moves()]
        self.now += 0.002 if moves else 0.05
        try:
            if self.coordinator and (not moves or self.random.random() < 0.4):
                self.coordinator.turn()
            elif moves:
                self.random.choice(moves)()
        except RunFailedError as error:
            self.give_up(error)

    def operate(self):
        if self.coordinator is None and self.now >= self.until["start"]:
            self.coordinator = SteppedCoordinator(self.directory, self.settings)
        if self.coordinator and self.coordinator.run.pause and self.now >= self.until["resume"]:
            self.coordinator.run.set_paused(False)
        for name in self.names:
            if name not in self.sites and self.now >= self.until[name]:
                self.sites[name] = self.new_site(name)

    def give_up(self, error):
        """Only answers that were really bad, again and again, may make a run fail."""
        if "were rejected" not in str(error) or self.bad_answers < ATTEMPTS_PER_ROUND:
            raise error
        self.bad_answers -= 1
        for site in list(self.sites.values()):
            self.kill_site(site, self.now)
        self.kill_coordinator(None, self.now)

    def everyone_has_finished(self):
        return len([site for site in self.sites.values() if site.ending]) == len(self.names)

    def save(self, checkpoints, round, state, *kept):
        if self.now < self.until["full"]:
            raise OSError("the disk is full")
        SAVE(checkpoints, round, state, *kept)
        saved = Saved(round, state["version"], state["published"].clone())
        self.on_disk[saved.version] = self.last_of_round[round] = saved
        if round:
            self.check_round(saved, state)

    def loss(self):
        return 1e6 if self.now < self.until["blown_up"] else 1.0

    # What must hold

    def on_take(self, start, model):
        assert start.version in self.on_disk, "a site took a model that was not on disk"
        saved = self.on_disk[start.version]
        assert start.plan.round == saved.round + 1
        assert model.equal(saved.published)

    def on_late(self, name):
        """A deadline would otherwise hide a site and a coordinator that wait for each other."""
        assert self.now < self.well_since[name] + 1, f"{name} was late for no reason"

    def check_the_end(self):
        history, ending = self.coordinator.folder.history, self.coordinator.folder.progress.ending
        assert [record.round for record in history.rounds()] == list(range(1, ending.round + 1))
        assert ending.round == self.settings["rounds"] or ending.reason.startswith("stopped")
        for event in history.events():  # The Join of a killed process may outlive it.
            assert event.kind != "refused" or event.message.startswith("another process")
        final = load_file(self.directory / "model.safetensors")["w"]
        assert final.equal(self.last_of_round[ending.round].weights)
        for site in self.sites.values():
            assert site.weights.equal(final)
            assert site.ending.reason == ending.reason

    # Faults. Each befalls `site`, if any one site, and lasts `until` some time.

    def cut(self, site, until):
        site.cut()
        site.offline_until = until
        self.is_unwell(site, until)

    def cut_unnoticed(self, site, until):
        site.cut(unnoticed_for=until - self.now)
        self.haunted_until[site.name] = max(self.haunted_until[site.name], until)

    def hold_uplink(self, site, until):
        site.held_until["up"] = until
        self.is_unwell(site, until)

    def hold_downlink(self, site, until):
        site.held_until["down"] = until
        self.is_unwell(site, until)

    def stall(self, site, until):
        site.stuck_until = until
        self.is_unwell(site, until)

    def kill_site(self, site, until):
        site.cut(unnoticed_for=(unnoticed := self.random.choice([0, 2 * PROBE_SECONDS])))
        del self.sites[site.name]
        self.until[site.name] = until
        self.is_unwell(site, max(until + unnoticed, self.haunted_until[site.name]))

    def leave(self, site, until):
        site.leave()
        self.kill_site(site, until)

    def revoke(self, site, _):
        if site.call:
            site.call.revoked = True

    def send_nan(self, site, _):
        site.next_scale = math.nan
        self.bad_answers += 1

    def send_wild(self, site, _):
        if site.name == "carol":  # Wild updates in the majority are not out of scale.
            site.next_scale = 1e6
            self.bad_answers += 1

    def garble_up(self, site, _):
        site.garbles.add("up")
        self.bad_answers += 1

    def garble_down(self, site, _):
        site.garbles.add("down")

    def blow_up(self, _, until):
        self.until["blown_up"], self.until["resume"] = until, until

    def kill_coordinator(self, _, until):
        if self.coordinator:
            self.coordinator.kill()
        self.coordinator, self.until["start"] = None, until
        for site in self.sites.values():
            site.cut()

    def fill_disk(self, _, until):
        self.until["full"] = until

    def change_steps(self, *_):
        """After a restart, the open round then has another plan than the sites' answers."""
        if self.coordinator and not self.coordinator.run.training_is_over:
            self.coordinator.run.change({"local_steps": self.random.randint(1, 9)})

    def roll_back(self, _, until):
        if self.on_disk:
            self.kill_coordinator(None, until)
            roll_back(self.directory, self.random.choice(Checkpoints(self.directory).rounds()))
            self.start_finished_sites_again()

    def extend(self, _, until):
        self.kill_coordinator(None, until)
        self.settings["rounds"] += 1
        self.start_finished_sites_again()

    def pause(self, _, until):
        if self.coordinator and not self.coordinator.run.training_is_over:
            self.coordinator.run.set_paused(True)
            self.until["resume"] = until

    def stop(self, *_):
        if self.coordinator and self.on_disk and not self.coordinator.run.training_is_over:
            self.coordinator.run.stop("stopped")

    def is_unwell(self, site, until):
        self.well_since[site.name] = max(self.well_since[site.name], until)

    def start_finished_sites_again(self):
        for site in list(self.sites.values()):
            if site.protocol.stream is StreamPhase.CLOSED:
                self.kill_site(site, self.now)


def after_each_call(patch, owner, method, observe):
    original = getattr(owner, method)

    def observed(self, *arguments):
        original(self, *arguments)
        observe(self, *arguments)

    patch.setattr(owner, method, observed)
