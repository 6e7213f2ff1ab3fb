"""Looks after what is a site's own, through restarts, rejected updates and rollbacks."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import Size, Tensor
from torch.optim import Optimizer

from localsgd_client.connection.exchange import Exchange, Order
from localsgd_client.model.weights import Weights
from localsgd_client.oversight.log import UntrainedError
from localsgd_client.training.ahead import Ahead
from localsgd_client.training.batch_norm import BatchNorms
from localsgd_client.training.best import BestModel, Copy
from localsgd_client.training.earlier_layers import find_layers, has_left_layers, leave_layers
from localsgd_client.training.local_state import LocalState
from localsgd_client.training.packs import Packs
from localsgd_client.training.saved_state import StateFile, read_earlier_run
from localsgd_client.training.site import Site
from localsgd_common.errors import SettingsError, StorageError
from localsgd_common.model.layout import Layout
from localsgd_protos import training_pb2 as pb

logger = logging.getLogger("localsgd.client")


class Keeper:
    """A `state_dir` gets everything. Without one, the default folder gets the private tensors.

    Only the first rank calls `read` and `write`, with the whole site's `state`. An update may
    count while its site is dead, so a second file has the state in which the last one was sent.
    """

    def __init__(
        self, site: Site, optimizers: Sequence[Optimizer], weights: Weights, run_id: str, name: str
    ) -> None:
        self.file = StateFile(site.state_dir, run_id, name)
        self._sent_file = StateFile(site.state_dir, run_id, name, ".sent")
        self._packs = Packs(self.file.path)
        self._sent: dict[str, Any] | None = None
        self._site, self._weights, self._name = site, weights, name
        self._local = LocalState(optimizers, weights.private)
        self.ahead = Ahead(weights, optimizers, self._local)
        self._best = BestModel()
        self.batch_norms = BatchNorms(site.model, weights.private)
        self._packages = {type(each).__module__.partition(".")[0] for each in optimizers} - {
            "torch"
        }
        self._has_restored = self._has_warned = False
        self._rollbacks: int | None = None
        """As the last model had it. None until this site has taken a model, or restored a state."""

    @property
    def has_something_to_write(self) -> bool:
        return bool(self._site.state_dir or self._local.private)

    def read(self, exchange: Exchange) -> dict[str, Any] | None:
        """Return what every rank must `restore`: this run's state, or else an earlier run's."""
        site = self._site
        if site.state_dir:
            self._local.require_saveable()
        if site.state_dir or self._trained_shapes:
            self.file.make_folder()
        if (site.state_dir or self._weights.private) and (state := self._load(self.file)):
            if chain := state.pop("exchange", None):
                exchange.restore(chain)
            if (sent := self._load(self._sent_file)) and "exchange" in sent:
                exchange.offer(sent.pop("exchange"))
                self._sent = sent
            return {"rollbacks": 0} | state
        if not site.private_from:
            return None
        earlier = read_earlier_run(site.private_from, self._name, self._packages)
        if not (private := earlier.get("private")):
            raise StorageError(f"`private_from`: {site.private_from} holds no private tensors")
        return {"private": private, "rollbacks": None}

    def read_sent(self, order: Order) -> dict[str, Any] | None:
        """Return what every rank must `restore` if an earlier process's last update has counted."""
        has_counted = self._sent and self._sent.get("counted_steps") == order.counted_steps
        return self._sent if order.catches_up or has_counted else None

    def goes_back(self, plan: pb.Plan) -> bool:
        """Whether there has been a rollback since the site's last model."""
        return self._rollbacks not in (None, plan.rollbacks)

    def _load(self, file: StateFile) -> dict[str, Any] | None:
        try:
            return (state := file.load(self._packages)) and self._packs.fetch(state)
        except StorageError as error:
            if self._weights.private:
                raise
            self._do_without(error)
            return None

    def _save(self, file: StateFile, state: dict[str, Any]) -> None:
        file.make_folder()  # A cleaner may have deleted it.
        file.save(self._packs.store(state))

    def _do_without(self, error: StorageError) -> None:
        """The script did not ask an agent to keep its optimizer's state, so that cannot stop it."""
        if not self._site.has_agents_folder:
            raise error
        if not self._has_warned:
            logger.warning("the optimizer's state does not outlast a restart (%s)", error)
        self._has_warned = True

    @property
    def may_find_layers(self) -> bool:
        """Whether an earlier run under this agent may have left layers for the first model."""
        turn = self._site.turn
        if not (turn and self._trained_shapes and self._rollbacks is None) or self._site.privacy:
            return False
        return has_left_layers(turn)

    def read_layers(self, layout: Layout, model: Tensor) -> dict[str, Any] | None:
        assert self._site.turn
        return find_layers(self._site.turn, layout, model, self._trained_shapes)

    @property
    def _trained_shapes(self) -> dict[str, Size]:
        return {each.name: each.tensor.shape for each in self._weights.private if not each.frozen}

    def require_trained_layers(self) -> None:
        """Raise if the site would score a given model with private layers that nothing trained."""
        if self._site.evaluate and self._trained_shapes and not self._has_restored:
            raise UntrainedError(
                "the run only evaluates, and this site's private layers have not been trained "
                "with that model; its script can give `private_from`, or load and freeze them"
            )

    def restore(self, state: dict[str, Any]) -> None:
        try:
            self._local.restore(state)
        except StorageError as error:  # A resumed run's `config` may choose another optimizer.
            self._do_without(error)
            self._local.restore(_lasting(state))
        if not state.get("was_sent"):
            self._best.restore(state)
        elif "round" in state:  # A rollback may return to the round that was sent.
            self._local.mark(state["round"], counted_steps=state["counted_steps"])
        self.batch_norms.restore(state)
        self._rollbacks, self._has_restored = state["rollbacks"], True

    def state(self) -> dict[str, Any]:
        everything = self._site.state_dir is not None
        state = self._local.state(everything) | {"rollbacks": self._rollbacks}
        return state | self._best.state() | self.batch_norms.state() if everything else state

    def write(self, state: dict[str, Any], exchange: Exchange) -> None:
        whole = state | {"exchange": exchange.state()} if self._site.state_dir else state
        try:
            self._save(self.file, whole)
        except StorageError as error:
            self._do_without(error)
            self._write_lasting(state)
        self._sent = None
        self._sent_file.path.unlink(missing_ok=True)
        self._packs.drop_unused()

    def _write_lasting(self, state: dict[str, Any]) -> None:
        self._save(self.file, _lasting(state))
        self._packs.drop_unused()

    def sent_state(self, round: int, counted_steps: int) -> dict[str, Any]:
        """Return what the round's steps have changed of the `state`."""
        changed = {"private": self._local.copy_private(), "was_sent": True}
        changed |= {"round": round, "counted_steps": counted_steps}
        state = self._local.state(self._site.state_dir is not None) | self.batch_norms.state()
        del state["marks"], state["counted"]  # The last `write` has them.
        return state | changed | {"rollbacks": self._rollbacks}

    def write_sent(self, state: dict[str, Any], exchange_state: dict[str, Any]) -> None:
        if not self._site.state_dir:
            exchange_state = {key: exchange_state[key] for key in ("answered_round", "rollbacks")}
        try:
            self._save(self._sent_file, state | {"exchange": exchange_state})
        except StorageError as error:
            self._do_without(error)

    def finish(self, layout: Layout, model: Tensor) -> None:
        """Under an agent, keep the private tensors for any run that begins with the final model."""
        turn = self._site.turn
        state = self.file.load(self._packages) if turn and self._weights.private else None
        if not (turn and state):
            return
        if state["private"] and max(state["marks"]):  # A run of no rounds has trained none.
            leave_layers(turn, self._name, layout, model, state["private"])
        if self._site.has_agents_folder:  # It must not fill up with optimizer state.
            self._write_lasting(state)

    def take_model(self, plan: pb.Plan, order: Order, data: Tensor) -> bool:
        """Note a new global model, and drop any training that diverged. Return whether any did."""
        round, is_fresh = plan.round - 1, self._rollbacks is None
        went_back, self._rollbacks = self.goes_back(plan), plan.rollbacks
        self.ahead.rewind()
        if went_back:
            self._follow_rollback(round, order.counted_steps)
        elif order.diverged:
            self._local.roll_back(plan.sound_round)
        else:
            self._local.return_to(round)
        self._local.mark(round, plan.sound_round, order.counted_steps)
        if plan.drop_momentum:
            self._local.drop_momentum()
        self.batch_norms.take_model(plan, went_back or order.diverged)
        if self._site.keep_best:
            copy = Copy(round=round, data=data.clone(), private=self._local.private)
            self._best.see(copy, order.best_round, went_back)
        if is_fresh and order.counted_steps and self._local.private:
            logger.warning(
                "this site has trained in this run, but %s is missing, so its private tensors "
                "start over; keep `state_dir` where it outlives the machine or container",
                self.file.path,
            )
        return went_back or order.diverged

    def _follow_rollback(self, round: int, counted_steps: int) -> None:
        if (instead := self._local.follow_rollback(round, counted_steps)) is not None:
            logger.warning(
                "this site's private tensors cannot go back to round %d, since it keeps only "
                "three rounds of them; it takes those of round %d",
                round,
                instead,
            )

    def undo_private_steps(self) -> None:
        self._local.load_private(self._local.private)

    def load_best(self, round: int | None) -> None:
        if not self._site.keep_best:
            raise SettingsError("`load_best` needs `keep_best=True` in `join`")
        if round is None:
            raise SettingsError("no round is the best, because none was scored; give `evaluate`")
        if (copy := self._best.find(round)) is None:
            raise StorageError(
                f"round {round} is the best, but this site missed it or has restarted without "
                "`state_dir`; the coordinator has it as best.safetensors"
            )
        self._weights.load(copy["data"])
        self._local.load_private(copy["private"])


def _lasting(state: dict[str, Any]) -> dict[str, Any]:
    keys = "private", "marks", "counted", "rollbacks"
    return {key: state[key] for key in keys if key in state}
