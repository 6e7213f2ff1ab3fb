"""One round from a client's side: take the global model, let the user's loop step, and answer."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.exchange import Bystander, Exchange, Order
from localsgd_client.connection.link import Patience
from localsgd_client.model.sharded import local
from localsgd_client.model.weights import Weights
from localsgd_client.privacy.unprotected import Unprotected
from localsgd_client.secure.keyring import FolderStore
from localsgd_client.training import forms
from localsgd_client.training.bookmark import Bookmark
from localsgd_client.training.keeper import Keeper
from localsgd_client.training.master_weights import masters_following
from localsgd_client.training.metrics import MetricLog, mean_of
from localsgd_client.training.optimizers import (
    check_optimizers,
    decays_through_gradients,
    idle_places,
    innermost,
    plain_rate,
    trained_parameters,
)
from localsgd_client.training.process import noted_as_training, unwinding_on_sigterm
from localsgd_client.training.protecting import protect
from localsgd_client.training.ranks import Ranks
from localsgd_client.training.saved_state import StateFile
from localsgd_client.training.schedule import Move, Schedule
from localsgd_client.training.sharded_state import collect_state, share_state
from localsgd_client.training.site import Site
from localsgd_client.training.spread import spread_of
from localsgd_client.training.steps import Steps
from localsgd_client.training.viewers import Viewers
from localsgd_common.errors import ModelError, SettingsError
from localsgd_protos import training_pb2 as pb

logger = logging.getLogger("localsgd.client")

Result = TypeVar("Result")
# A pass is taken to be endless once it has this many more steps than the site has examples.
SPARE_STEPS = 10_000


class Participant:
    """Each rank of a site has one, and all make the same calls. Only the first rank's are heard."""

    def __init__(self, site: Site, ranks: Ranks) -> None:
        self.site = site
        self.log = MetricLog()
        self.training = False
        """The site is in the run, and has steps to take."""
        self.finished = False
        self.sees_passes = False
        """A loop has begun that will call `after_pass`."""
        self.in_loop = False
        """Such a loop is under way."""
        self.before_send: Callable[[], None] = lambda: None
        self.is_paced = False
        """A trainer calls `after_step` between its batches, so no round ends inside a step."""
        self.best_round: int | None = None
        self.protection = Unprotected()
        self.exchange = Bystander()
        self.bookmark = Bookmark()
        self._ranks = ranks
        self._order = Order(None)
        self._shift: torch.Tensor | None = None
        self._sums_gradients = False
        self._log_is_spoiled = False
        self._viewers = Viewers(site, ranks, self._load_global_model, lambda: self.training)
        self._pass_began = 0
        self._has_left = False
        self._loop_has_ended = self._has_warned_of_steps = False
        self._while_training = contextlib.ExitStack()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(unwinding_on_sigterm())
        self._cleanup.callback(ranks.close)

    def join(self, endpoint: Endpoint, patience: Patience) -> None:
        """Return once the model holds the global weights."""
        site, ranks = self.site, self._ranks
        self._cleanup.callback(endpoint.unpin)
        if ranks.leads:
            # Under an agent a site has one identity, whatever folder each of its scripts names.
            keys = FolderStore(site.turn.state_dir if site.turn else None, site.state_dir)
            self.exchange = Exchange(endpoint, patience, site.policy, keys)
        self._cleanup.callback(self.exchange.close)
        welcome = self._lead(Exchange.welcome)
        ranks.each(lambda: self._find_weights(welcome))
        self._spread = spread_of(self._weights, ranks)
        found = ranks.each(lambda: self._prepare(welcome, endpoint.name))
        for layout, examples in found[1:]:
            if layout != found[0][0]:
                raise ModelError("the ranks of this site hold different models or frozen weights")
            if examples != found[0][1]:
                raise SettingsError("`examples` is the whole site's, so every rank gives the same")
        self._restore(partial(self.keeper.read, cast(Exchange, self.exchange)))
        self._seeks_layers = ranks.first(lambda: self.keeper.may_find_layers)
        if not (welcome.rounds or self._seeks_layers):
            ranks.each(self.keeper.require_trained_layers)
        file = StateFile(site.state_dir, welcome.run_id, endpoint.name, ".bookmark")
        self.bookmark.restore(ranks.first(lambda: self.bookmark.open(file)))
        join = pb.Join(layout=self._spread.whole.layout.message, examples=site.examples)
        device = self._weights.parameters()[0].device
        join.device = str(device) if ranks.size == 1 else f"{ranks.size} × {device.type}"
        join.plain_rate = plain_rate(self.optimizers[0]) if self.steps.plain else 0.0
        join.evaluates = site.evaluate is not None
        self.protection.clear_to_join(join)
        self.exchange.join(join, len(self._weights.private))
        self.training = True
        self._while_training.enter_context(noted_as_training(site.model, self._report_early_exit))
        self._await_round()
        self._viewers.has_joined = True

    @property
    def weights(self) -> Weights:
        return self._weights

    def after_step(self) -> None:
        """End the round if the steps so far have completed it, or if it no longer matters."""
        if (move := self.schedule.after_step()) is not Move.KEEP_STEPPING:
            self._make(move)

    def after_pass(self) -> None:
        """The loop has come to the end of the site's data."""
        self._pass_began = self.steps.taken
        self._make(self.schedule.after_pass())

    def start_over(self) -> None:
        """Drop the round's first pass, which has served to measure an epoch, and begin again."""
        self._pass_began = self.steps.taken
        self.log.take()
        with masters_following(self.optimizers):
            self._load_last_model()
            self.keeper.undo_private_steps()
        self.schedule.own_passes += 1
        self.schedule.begin(self.schedule.plan, self.schedule.counted_steps)
        self.steps.start_over()
        self.keeper.batch_norms.begin()

    def end_loop(self, again: bool = False) -> None:
        """Undo what the loop did after the run had finished. The model is then the script's."""
        if self.finished and (again or not self._loop_has_ended):
            self._load_final_weights()
            self._loop_has_ended = True

    def load_best(self) -> None:
        if self.training:
            raise SettingsError("`load_best` would change the model in the middle of a round")
        self.end_loop()
        self.keeper.load_best(self.best_round)

    def leave(self) -> None:
        """Close, and undo the steps of the round under way, which will never be averaged."""
        self._has_left |= (was_training := self.training)
        self.close()
        if was_training:
            self.undo_unaveraged_steps()

    def undo_unaveraged_steps(self) -> None:
        """After `leave`, load the last global model. A bare loader may run on to its end."""
        if self._has_left:
            with contextlib.suppress(ModelError), masters_following(self.optimizers):
                self._load_last_model()

    def close(self) -> None:
        with self._cleanup:
            self._stop_training()

    def _stop_training(self) -> None:
        self.training = False
        self._while_training.close()
        self.protection.close()

    def _report_early_exit(self) -> None:
        """A script without `with` has nobody to raise for it."""
        plan = self.schedule.plan
        logger.error("%s", forms.ended_early(plan.round - 1, plan.rounds))

    def _end_unseen_loop(self) -> None:
        """The block has ended, and the script has not looked at `finished` since its last step."""
        if self.finished and not self._loop_has_ended:
            values = map(local, self._weights.parameters())
            pairs = zip(values, self._weights.layout.parameters, strict=True)
            if not all(torch.equal(each.cpu(), slot.view(self._data)) for each, slot in pairs):
                logger.warning(
                    "changes to the model since the run's last step are undone; to keep them, "
                    "make them after the `with` block, or after reading `run.finished`"
                )
            self.end_loop()

    def _lead(self, work: Callable[[Exchange], Result]) -> Result:
        """Do `work` on the first rank, and return its result on all."""
        return self._ranks.first(lambda: work(cast(Exchange, self.exchange)))

    def _restore(self, read: Callable[[], dict[str, Any] | None]) -> None:
        if state := share_state(read, self._spread, self.optimizers):
            self._ranks.each(lambda: self.keeper.restore(state))

    def _find_weights(self, welcome: pb.Welcome) -> None:
        site, optimizers = self.site, [innermost(each) for each in self.site.optimizers]
        self._weights = Weights(site.model, [*welcome.private, *site.private], welcome.frozen_stay)
        check_optimizers(optimizers, self._weights, corrected=welcome.correction != "none")
        self.optimizers = optimizers

    def _prepare(self, welcome: pb.Welcome, name: str) -> tuple[pb.Layout, int]:
        site, optimizers = self.site, self.optimizers
        self.protection = protect(
            site, optimizers, self._weights, self._ranks, welcome.run_id, name
        )
        decays = decays_through_gradients(optimizers)
        self._model = self.exchange.prepare(welcome, self._spread.whole, decays)
        self._data = self._spread.room_for(self._model)
        """The last global model's bytes, as far as this rank holds it."""
        self.keeper = Keeper(site, optimizers, self._weights, welcome.run_id, name)
        self.steps = Steps(optimizers, self._weights, self._after_step)
        self.schedule = Schedule(
            self.steps, self._ranks, self.exchange.is_interrupted, self.bookmark
        )
        self.schedule.least_steps = site.policy.min_local_steps or 1
        self._cleanup.callback(self.steps.remove)
        self._cleanup.callback(self.keeper.batch_norms.release)
        self._cleanup.callback(self._end_unseen_loop)
        return self._spread.whole.layout.message, site.examples

    # Each round

    def _after_step(self) -> None:
        self._viewers.forbid_step()
        if self._log_is_spoiled:  # The loop has since logged the loss that diverged.
            self._log_is_spoiled = False
            self.log.take()
        if self.finished:
            # The rest of an epoch is no mistake, since only the script can end its own loader.
            is_late = not self.in_loop and (self._loop_has_ended or not self.sees_passes)
            if is_late and not self._has_warned_of_steps:
                self._has_warned_of_steps = True
                logger.warning("training has finished; steps are undone until the run is closed")
            if self.in_loop or not self.sees_passes:  # It has gone on after reading `finished`.
                self._loop_has_ended = False
            self._load_final_weights()
            return
        self.protection.after_step()
        if self.schedule.counts_passes:
            self._require_passes()
        if not self.is_paced:
            self.after_step()

    def _require_passes(self) -> None:
        if not self.sees_passes:
            raise forms.passes_unseen()
        if (steps := self.steps.taken - self._pass_began) > self.site.examples + SPARE_STEPS:
            raise forms.endless_pass(steps, self.site.examples)

    def _make(self, move: Move) -> None:
        if move is Move.SEND:
            self.before_send()
            self.keeper.batch_norms.end()
            self.schedule.stop_clock()
            if self.keeper.ahead.set_aside() or not self._send():
                self._await_round()
        elif move is Move.ABANDON:
            self.log.take()
            self.keeper.batch_norms.release()
            self._await_round()

    def _send(self) -> bool:
        """Send the round's update. Return whether the site has gone on with the next round."""
        self._spread.collect_weights()
        logged = self._ranks.each(self._capture)
        report, steps = self.exchange.report, self.steps
        steps.describe(report)
        trained, weights = trained_parameters(self.optimizers), self._weights
        report.idle.extend(idle_places(trained, weights.parameters(), weights.layout, self._data))
        self._spread.pool(report, self.optimizers)
        report.metrics.extend(mean_of(logged))
        report.compute_seconds = self.schedule.took
        self.protection.clear_to_send(report)
        mean = self._spread.collect_vector(steps.mean_gradient()) if self._sums_gradients else None
        plan, ahead = self._order.ahead, self.keeper.ahead
        if plan:
            ahead.prepare(plan, self._data)
        save, counted_steps = None, self.schedule.counted_steps + report.steps
        if self.keeper.has_something_to_write:
            state = self.keeper.sent_state(self.schedule.plan.round, counted_steps)
            state = collect_state(state, self._spread, self.optimizers)
            save = partial(self.keeper.write_sent, state)
        self.exchange.send_update(mean, save)
        if not plan or self.protection.begin_round(plan, counted_steps):
            ahead.drop()
            return False
        self._begin_steps(plan, counted_steps, ahead.begin())
        self.keeper.batch_norms.take_model(plan, diverged=False)
        self.keeper.batch_norms.begin()
        return True

    def _capture(self) -> dict[str, float]:
        self.exchange.capture()
        if self._order.ahead and not self._spread.contributes:  # It steps on from a copy too.
            self._weights.capture()
        return self.log.take()

    def _await_round(self) -> None:
        """Block until there are steps to take, the run has finished, or a callback has left it."""
        while self.training:
            self.protection.flush()  # The steps of an abandoned round live on in the optimizer.
            is_ahead = self.keeper.ahead.is_waiting
            order = self._order = self._lead(partial(Exchange.next_order, is_ahead=is_ahead))
            self.best_round = order.best_round
            if order.plan is None:
                self._stop_training()
                self.finished = True
                if self._ranks.leads:
                    self.keeper.finish(self._spread.whole.layout, self._model)
                return
            self._take_model(order.plan, order)
            if order.plan.task != pb.Plan.TRAIN:
                self.protection.clear_to_send(self.exchange.report)
                self.exchange.send_report()
            elif not order.is_done:
                self._require_budget(order.plan, order.counted_steps)
                return
            elif self.training:
                self.keeper.ahead.merge(self._data)
                if self._send():
                    return

    def _require_budget(self, plan: pb.Plan, counted_steps: int) -> None:
        """Leave the run, and say why, if the site's privacy budget cannot pay for this round."""
        if not self.training or not (error := self.protection.begin_round(plan, counted_steps)):
            return
        self.protection.clear_to_send(self.exchange.report)
        self.exchange.report.spent.exhausted = True
        self.exchange.send_report()
        if not self._viewers.has_joined:
            raise error
        logger.warning("leaving before round %d: %s", plan.round, error)
        self.leave()

    def _take_model(self, plan: pb.Plan, order: Order) -> None:
        """Take the global model, show it to the user's functions, and get ready to step."""
        model_bytes = self._data[: self._weights.layout.nbytes]
        if order.catches_up or self.keeper.goes_back(plan):
            self._restore(partial(self.keeper.read_sent, order))
        if self._seeks_layers:
            self._seeks_layers = False
            self._restore(partial(self.keeper.read_layers, self._spread.whole.layout, self._model))
            if not plan.rounds:
                self._ranks.each(self.keeper.require_trained_layers)
        self._spread.share_model(self._model, self._data)
        with masters_following(self.optimizers, has_stepped=self.steps.taken > 0):
            self._weights.load(self._data)
            self._log_is_spoiled |= self.keeper.take_model(plan, order, model_bytes)
        self._shift = None
        if order.shifted:
            self._shift = self._spread.share_vector(self.exchange.take_shift())
        if order.is_done:
            self.schedule.confirm(plan, order.counted_steps)
        else:
            if self.keeper.ahead.is_waiting:
                self.log.take()
            self.keeper.ahead.drop()
            self._begin_steps(plan, order.counted_steps, self._data)
        self.bookmark.write()
        if self.keeper.has_something_to_write:
            state = collect_state(self.keeper.state(), self._spread, self.optimizers)
            self._lead(partial(self.keeper.write, state))
        self._viewers.show(plan, self.exchange.report)
        if self.training and not order.is_done:  # A callback may have left the run.
            self.keeper.batch_norms.begin()
        self.schedule.start_clock()

    def _begin_steps(self, plan: pb.Plan, counted_steps: int, start: torch.Tensor) -> None:
        """Count a round's steps from the weights `start`, and give them the last order's term."""
        order, vector = self._order, self._shift
        self._shift = vector if order.ahead else None  # Only the steps ahead need it again.
        if order.proximal:  # The vector is then an anchor, into which any shift is folded.
            anchor = self._weights.layout.parameter_vector(start)
            vector = anchor if vector is None else anchor.sub(vector, alpha=1 / order.proximal)
        self._sums_gradients = order.wants_mean_gradient and self._spread.contributes
        self.schedule.begin(plan, counted_steps)
        self.steps.begin(vector, order.proximal, self._sums_gradients)

    def _load_global_model(self) -> None:
        self._weights.load(self._data)

    def _load_last_model(self) -> None:
        self._weights.load(self._data)
        # Checked afterwards, because a download may begin at any moment.
        if self._data is self._model and (earlier := self.exchange.displaced_model) is not None:
            self._weights.load(earlier)

    def _load_final_weights(self) -> None:
        with contextlib.suppress(ModelError):  # The user has made another model of it.
            self._weights.load(self._data)
            self.keeper.undo_private_steps()
