"""The coordinator's dealings with single sites: their joins, and sending each what it is asked."""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from localsgd_common.errors import AccessError, ModelError, ProtocolError
from localsgd_common.limits import MAX_CLIENTS, MAX_EXAMPLES, MAX_SECURE_SITES
from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import Layout
from localsgd_common.settings.choice import choose_algorithm
from localsgd_common.status import ClientStatus
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.learner import framings_for, has_narrow_sections, sections_of
from localsgd_server.run.answers import Answers, Request
from localsgd_server.run.phases import Phase
from localsgd_server.run.round import RoundMachine
from localsgd_server.storage.folder import RunFolder
from localsgd_server.storage.models import initial_weights
from localsgd_server.storage.recorder import Recorder
from localsgd_server.transport.connection import Connection, Stream


class Sessions:
    """Turns sites' comings and goings into events of the state machine, and then calls `wake`."""

    def __init__(
        self,
        folder: RunFolder,
        machine: RoundMachine,
        recorder: Recorder,
        wake: Callable[[], None],
        study: Mapping[str, Any] | None,
    ) -> None:
        """`study` is what the Welcome of a no-code run says of its target and dictionary."""
        self.connections: dict[str, Connection] = {}
        spool_bytes = folder.settings.spool_mb * 10**6
        self._answers = Answers(machine, recorder, folder.directory, spool_bytes, wake)
        self._replies = Answers(machine, recorder, folder.directory, spool_bytes, wake)
        self.framings: Framings | None = None
        """Those of the run's model. While a new run gathers, they are those of whoever is there."""
        self.last_refusal: tuple[str, str] | None = None
        """A site that was refused for its weight and has not joined since, and the reason."""
        self._folder = folder
        self._study = study or {}
        self._machine = machine
        self._recorder = recorder
        self._wake = wake
        self._has_model = False
        self._initial: Tensor | None = None
        self._plain_rates: dict[str, float] = {}

    @property
    def answers(self) -> Answers:
        """Those to the open request, or to the step of a secure sum that has interrupted it."""
        return self._replies if self._machine.is_summing else self._answers

    def close(self) -> None:
        """Free the spools."""
        self._answers.close()
        self._replies.close()

    def resume(self, framings: Framings, shown: Iterable[ClientStatus]) -> None:
        """Carry on with a stored model, and with the traffic that the last status has `shown`."""
        self.framings, self._has_model = framings, True
        for each in shown:
            self.connection(each.name, each.bytes_up, each.bytes_down)

    def connection(self, name: str, bytes_up: int = 0, bytes_down: int = 0) -> Connection:
        if name not in self.connections:
            self.connections[name] = Connection(name, self._moved, bytes_up, bytes_down)
        return self.connections[name]

    def take_initial(self) -> Tensor | None:
        """Hand over the `init` file's weights, in the layout of the sites that have joined."""
        initial, self._initial = self._initial, None
        return initial

    @property
    def needs_first_upload(self) -> bool:
        return self._initial is None or bool(self.framings and self.framings.layout.frozen_bytes)

    def plain_rates(self, names: Iterable[str]) -> list[float]:
        """Return the learning rate with which each site joined, or 0 unless it has plain SGD."""
        return [self._plain_rates[name] for name in names]

    # Coming and going

    def welcome(self) -> pb.Welcome:
        settings = self._folder.settings
        epochs = 0 if settings.round_seconds else settings.local_epochs
        steps = 0 if settings.round_seconds or epochs else settings.local_steps
        return pb.Welcome(
            run_id=self._folder.run_id,
            private=settings.private,
            compression=settings.compression,
            top_k=settings.top_k,
            sections=sections_of(settings),
            narrow_sections=has_narrow_sections(settings),
            correction=choose_algorithm(settings).correction,
            config=json.dumps(settings.config),
            frozen_stay=settings.frozen == "local",
            rounds=settings.rounds,
            local_steps=0 if steps == "auto" else steps,
            local_epochs=epochs,
            secure_sites=settings.clients if settings.secure_aggregation else 0,
            quorum=settings.least_in_sum if settings.secure_aggregation else settings.quorum,
            round_seconds=settings.round_seconds,
            **self._study,
        )

    def join(self, name: str, stream: Stream, join: pb.Join) -> Connection:
        if not 1 <= join.examples <= MAX_EXAMPLES:
            raise ProtocolError(
                f"`examples` is {join.examples:,}; it must be 1 to {MAX_EXAMPLES:,}"
            )
        settings = self._folder.settings
        most = MAX_SECURE_SITES if settings.secure_aggregation else MAX_CLIENTS
        if name not in self.connections and len(self.connections) >= most:
            raise ProtocolError(f"the run already has {most:,} clients, which is the limit")
        if join.min_sites > settings.clients:
            raise AccessError(f"its policy demands {join.min_sites} sites, which the run lacks")
        self._agree_on_layout(name, join.layout)
        machine = self._machine
        if not machine.ending:
            self._check_weights(name, join.examples)
        connection = self.connection(name)
        connection.attach(stream, join)
        stream.send(pb.ServerMessage(joined=True))
        if machine.ending:
            self._dismiss(connection, machine.ending)
            return connection
        site, request = machine.roster.sites.get(name), self._answers.request
        if site is None or site.presence in ("lost", "left"):
            self._recorder.note("joined", name, f"joined with {join.examples:,} examples")
        if site is None and join.spent.delta and machine.roster.is_unprotected(name):
            self._recorder.note("control", name, "has no ε, as `init` was trained without privacy")
        behind = join.stepping and request is not None and join.ticket != request.ticket
        machine.join(name, time.monotonic(), instance=stream.instance, behind=behind)
        machine.roster.describe(
            name, join.examples, join.device[:64], join.evaluates, join.min_sites
        )
        machine.roster.note_spending(name, join)
        self._plain_rates[name] = join.plain_rate
        if name in machine.request.rejected:
            self._answers.repeat_rejection(connection, join)
        else:
            self.dispatch([name])
        self._wake()
        return connection

    def disconnect(self, name: str, stream: Stream, for_good: str | None = None) -> None:
        """A stream has ended. With a reason `for_good`, no round waits for the site to return."""
        connection, machine = self.connections.get(name), self._machine
        if connection is None or connection.stream is not stream:
            return
        connection.detach()
        if name not in machine.roster.sites:
            return
        if for_good and not machine.ending:
            machine.leave(name)
            is_spent = machine.roster.sites[name].exhausted
            self._recorder.note("left", name, for_good + is_spent * ": its privacy budget is spent")
        else:
            machine.roster.lose(name, time.monotonic())
        self._wake()

    def expel(self, name: str, stream: Stream, why: str) -> None:
        """Shut a site out, with its answer to the open request."""
        if name in self.connections and self.connections[name].stream is stream:
            self.answers.withdraw(name)
            self.disconnect(name, stream, why)

    def expect_no_more(self, name: str) -> None:
        """A site that has lost its connection is known not to be coming back."""
        if (site := self._machine.roster.sites.get(name)) and site.presence == "grace":
            self._machine.leave(name)
            self._wake()

    def note_refusal(self, name: str, reason: str) -> None:
        self._recorder.note("refused", name, reason)

    def _moved(self, name: str) -> None:
        self._machine.roster.moved(name, time.monotonic())

    def _agree_on_layout(self, name: str, message: pb.Layout) -> None:
        if self.framings and message == self.framings.layout.message:
            return
        settings, machine = self._folder.settings, self._machine
        layout = Layout(message, settings.max_model_mb * 1e6)
        others = any(each.stream for each in self.connections.values() if each.name != name)
        if self.framings and (self._has_model or others or machine.phase is not Phase.GATHERING):
            self.framings.layout.require_same(layout)
        elif machine.ending:
            raise ModelError("the run was stopped before it had a model")
        else:
            if settings.init:
                self._initial = initial_weights(settings.init, layout, settings.private)
            self.framings = framings_for(layout, settings)

    def _check_weights(self, name: str, examples: int) -> None:
        """Refuse a site that would all but decide the model alone. No-code sites count truly."""
        settings, machine = self._folder.settings, self._machine
        if self.last_refusal and self.last_refusal[0] == name:
            self.last_refusal = None
        if settings.weighting == "equal" or settings.no_code:
            return
        sites = machine.roster.sites
        if machine.phase is Phase.GATHERING and (
            len(sites) + 1 < machine.needed
            or len({name, *machine.roster.connected()}) < machine.needed
        ):
            return
        if found := machine.roster.too_heavy(name, examples, settings.max_weight):
            heavy, count, share = found
            reason = (
                f"with {count:,} examples, {heavy} would hold {share:.2%} of the weight, and "
                f"`max_weight` is {settings.max_weight:g}; correct its `examples`, or restart the "
                "coordinator with `--max-weight 1`"
            )
            self.last_refusal = heavy, reason
            if heavy != name and (stream := self.connection(heavy).stream):
                self.note_refusal(heavy, reason)
                self.disconnect(heavy, stream, "it was refused")
                stream.end(pb.End(cause=pb.End.ACCESS_REFUSED, reason=reason))
            machine.roster.excuse(heavy, f"it was refused for its {count:,} examples")
            if heavy == name:
                raise AccessError(reason)

    # Requests

    def open(self, request: Request, names: list[str]) -> None:
        """Forget the last request's answers, and send this one."""
        if self._folder.settings.secure_aggregation and not request.take_reply:
            self._answers.close()  # Only the first weights need its spool.
        self.answers.open(request)
        self.dispatch(names)

    def dispatch(self, names: list[str]) -> None:
        """Send the open request to those of these sites that owe an answer."""
        request = self.answers.request
        for connection in map(self.connection, names):
            if not (request and connection.stream and self._machine.owes(connection.name)):
                continue
            if request.take_reply:  # A site answers a step as often as it is asked.
                request.send(connection)
            elif connection.ticket == request.ticket:
                wanted = pb.Wanted()
                if upload := self.answers.uploads.get(connection.name):
                    wanted.upload_id, wanted.upload_chunks = upload.report.upload_id, upload.chunks
                connection.tell(pb.ServerMessage(wanted=wanted))
            else:
                connection.hand_ticket(request.ticket)
                request.send(connection)

    def send_heartbeats(self, waiting: str | None) -> None:
        """Tell each idle stream that the coordinator is there, and why it is `waiting` if it is."""
        message = pb.ServerMessage(waiting=waiting)
        for connection in self.connections.values():
            if connection.stream and connection.stream.outbox.empty():
                connection.tell(message)

    def end(self, ending: pb.End) -> None:
        """End the run, and tell the sites."""
        self._machine.end(ending)
        for connection in self.connections.values():
            self._dismiss(connection, ending)
        self.close()

    def _dismiss(self, connection: Connection, ending: pb.End) -> None:
        """Send the End. A site that lacks the final model gets that first."""
        request = self._answers.request
        if stream := connection.stream:
            has_result = ending.cause == pb.End.FINISHED and request and request.model is not None
            if request and has_result and connection.ticket != request.ticket:
                request.send(connection)
            stream.end(ending)
