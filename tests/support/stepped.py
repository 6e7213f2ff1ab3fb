"""A coordinator and its sites without sockets, threads or real time, which move one step at a time.

The coordinator is the product's own, from the gRPC handler down to the run folder. A site is the
product's protocol, replica and chain of stages, under a made-up trainer. Each part lists the
`moves` that it could make now, and the caller picks one, so any interleaving can be repeated.
"""

import asyncio
import itertools
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch

from localsgd_client.connection.outgoing import Outgoing
from localsgd_client.connection.protocol import DamagedChunkError, SiteProtocol, StreamPhase
from localsgd_client.connection.replica import Replica
from localsgd_common import wire
from localsgd_common.model.layout import Layout, bytes_of
from localsgd_common.update.chain import Chain
from localsgd_common.update.codecs import make_framings
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.learner import CustomParts
from localsgd_server.run.coordinator import Coordinator
from localsgd_server.run.driver import RunDriver
from localsgd_server.run.status import LiveRun
from localsgd_server.storage.folder import RunFolder
from localsgd_server.transport.service import TrainingService
from support.raw_client import spec

VALUES, RATE = 768, 0.01
LAYOUT = pb.Layout(tensors=[spec(shape=[VALUES])])


class Call:
    """One gRPC stream. To the coordinator it is the call's context."""

    def __init__(self, name):
        self.name = name
        self.revoked = False
        self.up = deque()
        """Frames that the site has sent, and that have not arrived."""
        self.arrived = asyncio.Queue()
        self.down = asyncio.Queue(2)  # A full one holds the writer up, as flow control does.
        self.read, self.write = self.arrived.get, self.down.put
        self.handler = None

    def invocation_metadata(self):
        return ()

    async def abort(self, code, details):
        """The site learns only that the stream has ended."""


class _Loop(asyncio.SelectorEventLoop):
    """Keeps the work that is meant for threads, so that it can end at any moment or never."""

    def __init__(self):
        super().__init__()
        self.jobs, self.tasks = deque(), []

    def run_in_executor(self, _, function, *arguments):
        self.jobs.append((future := self.create_future(), partial(function, *arguments)))
        return future

    def create_task(self, coroutine, **options):
        self.tasks.append(task := super().create_task(coroutine, **options))
        return task

    def turn(self):
        self.call_soon(self.stop)
        self.run_forever()

    def finish_job(self):
        future, job = self.jobs.popleft()
        if not future.cancelled():
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)


class SteppedCoordinator:
    """One process of `localsgd server --stay`."""

    def __init__(self, directory, settings):
        self.folder = RunFolder(directory, settings)
        will_train = self.folder.take_up()
        self.run = Coordinator(self.folder, CustomParts())
        driver = RunDriver(LiveRun(self.run))
        driver.announce(will_train)
        service = TrainingService(self.run.sessions, self)
        service.add_to(self)
        self._loop = _Loop()
        for chore in [driver.train, *driver.chores().values(), service.expel_revoked]:
            self._loop.create_task(chore())

    def add_generic_rpc_handlers(self, services):
        method = SimpleNamespace(method=f"/{wire.SERVICE}/{wire.METHOD}")
        self._handle = services[0].service(method).stream_stream

    async def identify(self, call):
        return call.name

    def objection(self, _, call):
        return "the invite has been revoked" if call.revoked else None

    def accept(self, call):
        call.handler = self._loop.create_task(self._handle(None, call))

    def hang_up(self, call, after=0.0):
        """Notice, `after` some seconds, that the site's end of the call has gone."""
        if call.handler.get_loop() is self._loop:
            self._loop.call_later(after, call.handler.cancel)

    def moves(self):
        return [self._loop.finish_job] if self._loop.jobs else []

    def turn(self):
        """Run the event loop once, and raise what any task has raised."""
        self._loop.turn()
        for task in [task for task in self._loop.tasks if task.done()]:
            self._loop.tasks.remove(task)
            if not task.cancelled():
                task.result()

    def kill(self):
        """The folder closes first, so that nothing that unwinds can write to it."""
        self.folder.close()
        self.run.sessions.close()
        while pending := [task for task in self._loop.tasks if not task.done()]:
            for task in pending:
                task.cancel()
            self._loop.turn()
        for task in self._loop.tasks:
            with suppress(asyncio.CancelledError):
                task.exception()
        self._loop.close()


@dataclass
class MadeUpdate:
    """What a site sent. Its report carries the place of this in `updates`, as a metric."""

    name: str
    start: pb.Start
    report: pb.Report
    weights: torch.Tensor
    shift: torch.Tensor | None
    is_sound: bool
    rejection: str | None = None
    control: torch.Tensor | None = None
    """What the site's control variate becomes if this counts."""


class SteppedSite:
    """One process of a site. It finds the coordinator in `world`, and reports to that."""

    _instances = itertools.count(1)

    def __init__(self, name, world):
        self.name, self._world = name, world
        self.protocol = SiteProtocol(name, next(self._instances))
        self.weights = torch.ones(VALUES)
        self.call = self.ending = None
        self.stuck_until = self.offline_until = 0.0
        self.held_until = {"up": 0.0, "down": 0.0}
        self.next_scale = 1.0
        """The length of its next update, against the usual one."""
        self.garbles = set()
        """The directions in which its next chunk is damaged."""
        self._outbox, self._start = deque(), None

    def moves(self):
        now, call, protocol = time.monotonic(), self.call, self.protocol
        can_dial = self._world.coordinator and now >= self.offline_until
        has_work = not self.ending and (self._start or protocol.has_news)
        has_mail = call and (call.down.qsize() or call.handler.done())
        possible = {
            self._dial: can_dial and protocol.stream is StreamPhase.DOWN,
            self._send: call and self._outbox and len(call.up) < 2,
            self._deliver: call and call.up and now >= self.held_until["up"],
            self._receive: has_mail and now >= self.held_until["down"],
            self._train: has_work and now >= self.stuck_until,
        }
        return [move for move, is_possible in possible.items() if is_possible]

    def cut(self, unnoticed_for=0.0):
        """Lose the stream, and whatever is on its way."""
        if self.call:
            if self._world.coordinator:
                self._world.coordinator.hang_up(self.call, unnoticed_for)
            self.protocol.lose()
        self.call = None
        self._outbox.clear()

    def leave(self):
        self._queue(self.protocol.leave())
        while self.call and self._outbox:
            self._send()
        while self.call and self.call.up:
            self._deliver()
        self.cut(unnoticed_for=1.0)

    # The transport

    def _queue(self, frames):
        self._outbox.append(iter(frames))

    def _dial(self):
        self.call = Call(self.name)
        self._outbox.clear()
        self._world.coordinator.accept(self.call)
        self._queue(self.protocol.connect())

    def _send(self):
        if frame := next(self._outbox[0], None):
            self.call.up.append(self._garbled(frame, pb.ClientMessage, "up"))
        else:
            self._outbox.popleft()

    def _deliver(self):
        self.call.arrived.put_nowait(self.call.up.popleft())

    def _receive(self):
        if self.call.down.empty():
            return self.cut()
        frame = self._garbled(self.call.down.get_nowait(), pb.ServerMessage, "down")
        try:
            return self._queue(self.protocol.receive(frame))
        except DamagedChunkError:
            return self.cut()

    def _garbled(self, frame, kind, direction):
        if direction not in self.garbles or not wire.unpack(kind, frame)[1]:
            return frame
        self.garbles.remove(direction)
        return frame[:10] + bytes([frame[10] ^ 64]) + frame[11:]

    # The trainer

    def _train(self):
        if start := self._start:
            self._start = None
            # A real loop may take the round's last step before it sees that it was interrupted.
            if not self.protocol.interrupted or self._world.random.random() < 0.5:
                self._answer(start)
            return
        match news := self.protocol.take():
            case pb.Welcome():
                coding = news.compression, news.top_k, news.sections, news.narrow_sections
                self._replica = Replica(make_framings(Layout(LAYOUT), *coding))
                self._chain = Chain(self._replica.framings)
                join = pb.Join(layout=LAYOUT, examples=1, evaluates=True, plain_rate=RATE)
                self._queue(self.protocol.join(join, self._replica))
            case pb.Start():
                self._start, self._report = news, pb.Report(ticket=news.ticket)
                if news.plan.task != pb.Plan.SEND_WEIGHTS:
                    self._load(news)
            case pb.Rejected():
                self._chain.reject()
                self._world.on_rejection(news)
            case pb.End():
                self.ending = news

    def _load(self, start):
        self._world.on_take(start, self._replica.data)
        model = self._replica.framings.layout.parameter_vector(self._replica.data)
        self._term = self._chain.begin(
            start, self._replica.data, self._report, lambda: model - self.weights
        )
        self.weights.copy_(model)

    def _answer(self, start):
        plan, report, updates, outgoing = start.plan, self._report, self._world.updates, None
        report.upload_id = self._world.random.getrandbits(62) + 1
        if plan.evaluate:
            report.evaluation.add(name="loss", value=self._world.loss())
            report.evaluation.add(name="first_weight", value=self.weights[0])
        if plan.task == pb.Plan.SEND_WEIGHTS:
            framing = self._replica.framings.initial
            outgoing = Outgoing(framing, lambda chunk: self._read(chunk.start, chunk.stop))
        elif plan.task == pb.Plan.TRAIN:
            scale, self.next_scale = self.next_scale, 1.0
            gradient = torch.randn(VALUES, generator=torch.Generator().manual_seed(len(updates)))
            self.weights -= RATE * scale * gradient
            if self._term.shift is not None:
                self.weights -= RATE * self._term.shift
            report.steps, report.step_sum, report.plain_sgd = 1, RATE, True
            report.metrics.add(name="loss", value=self._world.loss())
            report.metrics.add(name="update", value=len(updates))
            weights, shift = self.weights.clone(), self._term.shift
            updates.append(MadeUpdate(self.name, start, report, weights, shift, scale == 1))
            mean_gradient = gradient if self._term.wants_mean_gradient else None
            outgoing = Outgoing.of(self._chain.send(self._read, mean_gradient))
            updates[-1].control = self._chain.state().get("pending_control")
        self._queue(self.protocol.answer(report, outgoing))

    def _read(self, start, stop):
        return [bytes_of(self.weights)[start:stop]]
