"""Stepped sites with the product's own `Exchange` and `Masker`, and a world of secure runs."""

import math
import queue
import threading
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from localsgd_client.connection import exchange
from localsgd_client.connection.link import Link
from localsgd_client.policy import Policy
from localsgd_client.secure.keyring import Keyring
from localsgd_common.model import framing
from localsgd_common.model.layout import Layout
from localsgd_protos import training_pb2 as pb
from localsgd_server.run.phases import Phase
from localsgd_server.run.waiting import reason_of
from localsgd_server.storage.rollback import roll_back
from support.eavesdropper import Eavesdropper
from support.stepped import LAYOUT, RATE, VALUES, SteppedSite
from support.stepped_world import World

EXAMPLES = {"alice": 3, "bob": 1, "carol": 4, "dave": 9, "erin": 5, "frank": 2, "grace": 6}
FEDERATION = "hospitals"


class _SteppedLink(Link):
    """A link without its thread. It raises `queue.Empty` where the real one would wait."""

    def __init__(self, site):
        self.endpoint = SimpleNamespace(name=site.name, federation=FEDERATION, turn=None, pin=id)
        self._site, self._protocol, self._lock = site, site.protocol, threading.Lock()
        self._send = site._queue

    def receive(self):
        if (news := self._protocol.take()) is None:
            raise queue.Empty
        self.last = news
        return news

    def reply(self, step, report, outgoing):
        site = self._site
        site._world.eavesdropper.on_reply(site.name, step, report.sum, site.answer)
        super().reply(step, report, outgoing)


@dataclass
class MadeAnswer:
    name: str
    start: pb.Start
    score: float | None = None
    loss: float | None = None
    weights: torch.Tensor | None = None
    change: torch.Tensor | None = None
    is_sound: bool = False


class SecureSite(SteppedSite):
    """`store` is a dict, which stands for the site's state folder."""

    def __init__(self, name, world, store, policy=None):
        super().__init__(name, world)
        self.answer, self._has_joined, self._link = None, False, _SteppedLink(self)
        with mock.patch.object(exchange, "Link", lambda *_: self._link):
            self._exchange = exchange.Exchange(self._link.endpoint, None, policy or Policy(), store)

    def _garbled(self, frame, kind, direction):
        if direction == "up":
            self._world.eavesdropper.on_frame(self.name, frame)
        return super()._garbled(frame, kind, direction)

    def _train(self):
        if not self._has_joined:
            return self._join()
        if self._start:
            return super()._train()
        with suppress(queue.Empty):
            self._order = self._exchange.next_order()
            if self._order.plan is None:
                self.ending = self._link.last
            else:
                self._start = self._link.last
                self._world.on_take(self._start, self._model)
                self.weights.copy_(self._model.view(torch.float32)[:VALUES])
        return None

    def _join(self):
        weights = SimpleNamespace(
            layout=Layout(LAYOUT),
            parts=self._read,
            capture=lambda: None,
            parameter_vector=self.weights.clone,
        )
        self._model = self._exchange.prepare(self._exchange.welcome(), weights)
        join = pb.Join(layout=LAYOUT, examples=EXAMPLES[self.name], evaluates=True, plain_rate=RATE)
        self._exchange.join(join)
        self._has_joined = True

    def _answer(self, start):
        world, report, order = self._world, self._exchange.report, self._order
        answer = self.answer = MadeAnswer(self.name, start)
        world.updates.append(answer)
        if start.plan.evaluate:
            answer.score = world.loss() * (1 + world.random.random() / 8)
            report.evaluation.add(name="loss", value=answer.score)
        if start.plan.task != pb.Plan.TRAIN:
            return self._exchange.send_report()
        scale, self.next_scale, before = self.next_scale, 1.0, self.weights.clone()
        dice = torch.Generator().manual_seed(len(world.updates))
        gradient = torch.randn(VALUES, generator=dice)
        self.weights -= RATE * scale * gradient
        if order.shifted:
            self.weights -= RATE * self._exchange.take_shift()
        answer.weights, answer.change = self.weights.clone(), self.weights - before
        answer.loss, answer.is_sound = world.loss() * (1 + world.random.random() / 8), scale == 1
        report.steps, report.step_sum, report.plain_sgd = 1, RATE, True
        report.metrics.add(name="loss", value=answer.loss)
        return self._exchange.send_update(gradient if order.wants_mean_gradient else None)


class Fault(NamedTuple):
    phase: Phase
    """It strikes `after_moves` after the coordinator is next in this phase."""
    after_moves: int
    kind: str
    site: str
    seconds: float = 0.0


class SecureWorld(World):
    """Its operator also forgets lost keys, and gives up a sum whose shares are lost."""

    def __init__(self, directory, count, settings, seed, patch):
        names = list(EXAMPLES)[:count]
        fixed = {"secure_aggregation": True, "evaluate_every": 1, "grace": 1, "round_timeout": 3}
        super().__init__(directory, names, {"clients": count} | fixed | settings, seed, patch)
        patch.setattr(framing, "CHUNK_BYTES", 1024)
        self.eavesdropper, self.stores = Eavesdropper(), {name: {} for name in names}
        self.policies, self.struck = {}, set()
        self.shares_lost_at = self.forget_at = math.inf

    @property
    def machine(self):
        return self.coordinator and self.coordinator.run.machine

    def new_site(self, name):
        return SecureSite(name, self, self.stores[name], self.policies.get(name))

    def wait_for(self, fault):
        deadline = self.now + 25
        while self.now < deadline and not self.everyone_has_finished():
            if self.machine and self.machine.phase is fault.phase:
                break
            self.move()
        super().wait_for(fault)
        self.struck.add((fault.kind, self.machine and self.machine.phase))

    def operate(self):
        super().operate()
        machine = self.machine
        if machine and machine.phase not in (Phase.GATHERING, Phase.FIRST_UPLOAD):
            assert not machine.stalled or any(
                words in reason_of(machine) for words in [*self.names, "more clients"]
            )
        if self.now >= self.forget_at:
            self.forget_at = self.now + 5
            self.forget_lost_keys()
        is_stuck = machine and machine.stalled and "localsgd rollback" in reason_of(machine)
        if is_stuck and self.now > self.shares_lost_at + 30:
            committed = self.coordinator.run.committed
            self.kill_coordinator(None, self.now)
            roll_back(self.directory, committed)
            self.shares_lost_at = self.now

    def forget_lost_keys(self):
        keyrings = [Keyring(store, name, FEDERATION) for name, store in self.stores.items()]
        for keyring in keyrings:
            for peer in keyrings:
                if keyring.members().get(peer.name, peer.identity) != peer.identity:
                    keyring.forget(peer.name)

    # What must hold

    def check_round(self, saved, state):
        record, before = state["record"], self.last_of_round[saved.round - 1]
        names = [client.name for client in record.clients]
        attempt = next(
            each for each in reversed(self.eavesdropper.attempts.values()) if each.shares
        )
        counted = attempt.unmaskable()
        assert [answer.name for answer in counted] == names
        assert set(names) >= set(self.settings.get("required", ()))
        assert all(each.is_sound and each.start.version == before.version for each in counted)
        assert not state["attendance"].absent.keys() & names
        weights = torch.tensor([EXAMPLES[name] for name in names], dtype=torch.float64)
        weights /= weights.sum()
        mean = weights @ torch.stack([answer.weights for answer in counted]).double()
        assert (saved.weights - mean).abs().max() < 1e-6
        loss = sum(w * each.loss for w, each in zip(weights.tolist(), counted, strict=True))
        assert math.isclose(record.metrics["loss"], loss)

    def check_the_end(self):
        super().check_the_end()
        self.eavesdropper.check(self.updates, self.directory)
        means = {
            summed[0].start.version: sum(EXAMPLES[each.name] * each.score for each in summed)
            / sum(EXAMPLES[each.name] for each in summed)
            for summed, has_scores in self.eavesdropper.sums()
            if has_scores and summed[0].score
        }
        for evaluation in self.coordinator.folder.history.evaluations():
            if (loss := evaluation.metrics["loss"]) is not None:
                assert math.isclose(loss, means[self.last_of_round[evaluation.round].version])

    # More faults

    def lose_shares(self, site, until):
        store = self.stores[site.name]
        self.stores[site.name] = {k: v for k, v in store.items() if not k.endswith(".pledge")}
        self.kill_site(site, until)
        self.shares_lost_at = self.now

    def lose_key(self, site, until):
        self.stores[site.name], self.forget_at = {}, until + 5
        self.lose_shares(site, until)

    def kill_everyone(self, _, until):
        self.kill_coordinator(None, until)
        for site in list(self.sites.values()):
            self.kill_site(site, until)

    def restart_with_other_settings(self, _, until):
        self.kill_coordinator(None, until)
        self.settings["local_steps"] = self.random.randint(1, 9)
