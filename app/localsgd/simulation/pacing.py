"""A simulated client's learning-rate scheduler, kept in step with the run as a real site's is."""

from torch.optim import Optimizer

from localsgd.simulation.problem import Problem
from localsgd_client.training.bookmark import Bookmark
from localsgd_client.training.optimizers import trained_parameters
from localsgd_client.training.pacer import Pacer
from localsgd_client.training.ranks import Ranks
from localsgd_client.training.schedule import Move, Schedule
from localsgd_client.training.tally import Tally
from localsgd_protos import training_pb2 as pb


class PacedScheduler:
    """Plays the loop of a script that gave its scheduler to `join`, to a site's own `Pacer`."""

    def __init__(
        self, problem: Problem, optimizer: Optimizer, epoch_steps: int, tally: Tally
    ) -> None:
        assert problem.scheduler is not None
        self._optimizer, self._scheduler = optimizer, problem.scheduler(optimizer)
        self._by_epoch, self._epoch_steps = problem.scheduler_interval == "epoch", epoch_steps
        self._tally, self._bookmark = tally, Bookmark()
        self._bookmark["steps_per_epoch"] = epoch_steps
        self._schedule = Schedule(tally, Ranks(), lambda: False, self._bookmark)
        self._pacer = Pacer(self._scheduler, [optimizer], self._schedule, self._bookmark, "pace")
        self._steps = 0
        self.trained: set[int] = set()
        """The ids of the parameters with a learning rate, at the moment when a site would send."""

    def begin(self, start: pb.Start) -> None:
        """Start a round, while the tally still holds the last one's steps."""
        self._schedule.begin(start.plan, start.counted_steps)

    def step(self) -> None:
        """Step the optimizer at the rates that the run has reached, and tally that step."""
        self._pacer.before_step(self._by_epoch)
        self._optimizer.step()
        self._tally.add()
        self.trained = trained_parameters([self._optimizer])
        self._steps += 1
        ends_pass = self._steps % self._epoch_steps == 0
        if ends_pass or not self._by_epoch:
            self._scheduler.step()
        if ends_pass and self._schedule.after_pass() is Move.SEND:
            self.trained = trained_parameters([self._optimizer])
