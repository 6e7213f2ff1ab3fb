"""One round from a client's side: take the global model, let the user's loop step, and answer."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.exchange import Exchange, Order
from localsgd_client.connection.link import Link, Patience
from localsgd_client.model.weights import Weights
from localsgd_client.training.local_state import LocalState
from localsgd_client.training.metrics import Evaluate, MetricLog, evaluate_model, mean_of
from localsgd_client.training.optimizers import check_optimizers, innermost, plain_rate
from localsgd_client.training.ranks import Ranks
from localsgd_client.training.saved_state import SavedState
from localsgd_client.training.steps import Steps
from localsgd_common.errors import ModelError, SettingsError
from localsgd_common.model.layout import allocate
from localsgd_protos import training_pb2 as pb

logger = logging.getLogger("localsgd.client")

# How many steps the ranks of a site take between asking whether their round still matters.
RANKS_CHECK_EVERY = 16


@dataclass(frozen=True)
class Site:
    """What the user brings."""

    model: nn.Module
    optimizers: tuple[Optimizer, ...]
    examples: int
    evaluate: Evaluate | None
    evaluation_examples: int
    private: tuple[str, ...]
    state_dir: Path | None


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Let SIGTERM leave the run on its way out, unless the program has a handler of its own."""

    def leave(number: int, frame: object) -> None:
        sys.exit(128 + number)

    def swap(old: object, new: Any) -> None:
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGTERM) is old:
            signal.signal(signal.SIGTERM, new)

    swap(signal.SIG_DFL, leave)
    try:
        yield
    finally:
        swap(leave, signal.SIG_DFL)


class Participant:
    """Each rank of a site has one. Only the first rank's has a link and an exchange."""

    def __init__(self, site: Site, ranks: Ranks) -> None:
        self.site = site
        self.log = MetricLog()
        self.plan = pb.Plan()
        self.finished = False
        self.link: Link | None = None
        self._ranks = ranks
        self._exchange: Exchange | None = None
        self._saved: SavedState | None = None
        self._began = 0.0
        self._sums_gradients = False
        self._log_is_spoiled = False
        self._evaluating = False
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(_unwinding_on_sigterm())
        self._cleanup.callback(ranks.close)

    def join(self, endpoint: Endpoint, patience: Patience) -> None:
        """Return once the model holds the global weights."""
        site, ranks = self.site, self._ranks
        welcome = ranks.first(lambda: self._connect(endpoint, patience))
        found = ranks.each(lambda: self._prepare(welcome))
        for layout, examples in found[1:]:
            if layout != found[0][0]:
                raise ModelError("the ranks of this site hold different models or frozen weights")
            if examples != found[0][1]:
                raise SettingsError("`examples` is the whole site's, so every rank gives the same")
        size = self._weights.layout.nbytes
        if self.link:
            self._exchange = Exchange(self.link, welcome, self._weights)
        self._data = self._exchange.replica.data if self._exchange else allocate(size)
        if state := ranks.first(lambda: self._read_state(welcome.run_id, endpoint.name)):
            ranks.each(lambda: self._local.restore(state))
        if exchange := self._exchange:
            join = pb.Join(layout=self._weights.layout.message, examples=site.examples)
            device = self._weights.parameters()[0].device
            join.device = str(device) if ranks.size == 1 else f"{ranks.size} × {device.type}"
            join.plain_rate = plain_rate(self._local.optimizers[0]) if self._steps.plain else 0.0
            join.evaluates = site.evaluate is not None
            exchange.link.join(join, exchange.replica)
        self._await_round()

    def keep_final_weights(self) -> None:
        """Undo whatever a loop did to the model after the run had finished."""
        if self.finished:
            with contextlib.suppress(ModelError):  # The user has made another model of it.
                self._weights.load(self._data)

    def close(self) -> None:
        self._cleanup.close()

    def _connect(self, endpoint: Endpoint, patience: Patience) -> pb.Welcome:
        # A DataLoader's workers never use the connection. gRPC's handlers would print a line at
        # each fork, and are known to crash or hang the child (grpc/grpc#32992, #22624).
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        self.link = Link(endpoint, patience)
        self._cleanup.callback(self.link.close)
        welcome = self.link.receive()
        assert isinstance(welcome, pb.Welcome)
        return welcome

    def _prepare(self, welcome: pb.Welcome) -> tuple[pb.Layout, int]:
        site, optimizers = self.site, [innermost(each) for each in self.site.optimizers]
        self._weights = Weights(site.model, [*welcome.private, *site.private], welcome.frozen_stay)
        corrected = welcome.correction != "none"
        check_optimizers(optimizers, self._weights, corrected)
        self._local = LocalState(optimizers, self._weights.private)
        self._steps = Steps(optimizers, self._weights, self._after_step)
        self._cleanup.callback(self._steps.remove)
        self._cleanup.callback(self.keep_final_weights)
        return self._weights.layout.message, site.examples

    def _read_state(self, run_id: str, name: str) -> dict[str, object] | None:
        if self.site.state_dir is None or self._exchange is None:
            return None
        self._local.require_saveable()
        self._saved = SavedState(self.site.state_dir, run_id, name)
        if (state := self._saved.load()) is None:
            return None
        self._exchange.restore(state.pop("exchange"))
        return state

    # Each round

    def _after_step(self) -> None:
        if self._evaluating:
            raise SettingsError(
                "`evaluate` stepped the run's optimizer; let it tune a copy instead"
            )
        if self._log_is_spoiled:  # The loop has since logged the loss that diverged.
            self._log_is_spoiled = False
            self.log.take()
        if self.finished:
            if self._steps.calls == 1:
                logger.warning("training has finished; steps are undone until the run is closed")
            self.keep_final_weights()
        elif self._round_is_done():
            self._answer()
            self._await_round()
        elif self._is_interrupted():
            self.log.take()
            self._await_round()

    def _round_is_done(self) -> bool:
        plan, steps = self.plan, self._steps
        if plan.seconds:
            due = self._ranks.agree(time.monotonic() - self._began >= plan.seconds)
            return due and steps.settle() > 0
        return steps.at_most >= plan.local_steps and steps.settle() >= plan.local_steps

    def _is_interrupted(self) -> bool:
        if self._ranks.size > 1 and self._steps.calls % RANKS_CHECK_EVERY:
            return False
        return self._ranks.agree(self.link is not None and self.link.interrupted)

    def _answer(self) -> None:
        logged = self._ranks.each(self._capture)
        if exchange := self._exchange:
            report, steps = exchange.report, self._steps
            report.steps, report.step_sum = steps.settle(), steps.step_sum
            report.plain_sgd = steps.plain
            report.metrics.extend(mean_of(logged))
            report.compute_seconds = time.monotonic() - self._began
            exchange.send_update(steps.mean_gradient() if self._sums_gradients else None)

    def _capture(self) -> dict[str, float]:
        if self._exchange:
            self._weights.capture()
        return self.log.take()

    def _await_round(self) -> None:
        """Block until there are steps to take, or the run has finished."""
        exchange = self._exchange
        while True:
            order = self._ranks.first(lambda: exchange.next_order() if exchange else Order(None))
            if order.plan is None:
                self.finished = True
                return
            self._begin(order.plan, order)
            if order.plan.task == pb.Plan.TRAIN:
                return
            if exchange:
                exchange.link.answer(exchange.report, None)

    def _begin(self, plan: pb.Plan, order: Order) -> None:
        self.plan = plan
        if self._ranks.size > 1:
            self._ranks.broadcast(self._data[: self._weights.layout.nbytes])
        self._weights.load(self._data)
        if order.diverged:
            self._local.roll_back()
            self._log_is_spoiled = True
        self._local.mark()
        self._sums_gradients = order.wants_mean_gradient and self._ranks.leads
        self._steps.begin(self._term_vector(order), order.proximal, self._sums_gradients)
        if self.site.state_dir:
            self._ranks.first(self._save)
        if plan.evaluate and self.site.evaluate:
            self._evaluate(self.site.evaluate)
        self._began = time.monotonic()

    def _term_vector(self, order: Order) -> torch.Tensor | None:
        """Return the shift, or under a proximal pull the anchor, into which any shift is folded."""
        layout, shift = self._weights.layout, None
        if order.shifted:
            size, dtype = layout.parameter_count, layout.working_dtype
            exchange = self._exchange
            shift = (
                exchange.take_shift() if exchange else torch.empty(size, dtype=dtype, device="cpu")
            )
            self._ranks.broadcast(shift)
        if not order.proximal:
            return shift
        anchor = layout.parameter_vector(self._data)
        return anchor if shift is None else anchor.sub(shift, alpha=1 / order.proximal)

    def _evaluate(self, evaluate: Evaluate) -> None:
        self._evaluating = True
        try:
            own = evaluate_model(self.site.model, evaluate)
        finally:
            self._evaluating = False
        # An `evaluate` that called `model.train()` has moved the BatchNorm statistics.
        self._weights.load(self._data)
        found = self._ranks.each(lambda: own)
        if exchange := self._exchange:
            exchange.report.evaluation.extend(mean_of(found))
            exchange.report.evaluation_examples = self.site.evaluation_examples

    def _save(self) -> None:
        if self._saved and self._exchange:
            self._saved.save(self._local.state() | {"exchange": self._exchange.state()})
