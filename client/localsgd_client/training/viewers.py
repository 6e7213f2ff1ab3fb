"""Shows each global model to the user's functions: `evaluate`, `appraise` and `on_model`."""

from collections.abc import Callable

from torch import nn

from localsgd_client.training.metrics import add_appraisal, mean_of, read_metrics, show_model
from localsgd_client.training.ranks import Ranks
from localsgd_client.training.site import Site
from localsgd_common.errors import SettingsError
from localsgd_protos import training_pb2 as pb


class Viewers:
    """`reload` puts the global weights back. `is_training` turns false if a function leaves."""

    def __init__(
        self, site: Site, ranks: Ranks, reload: Callable[[], None], is_training: Callable[[], bool]
    ) -> None:
        self.has_joined = False
        """`join` has returned, so `on_model` can refer to the run."""
        self._site, self._ranks = site, ranks
        self._reload, self._is_training = reload, is_training
        self._looking = ""
        """The name of the function that is looking at the global model."""
        self._shown = 0, 0

    def show(self, plan: pb.Plan, report: pb.Report) -> None:
        """The model holds the weights that came with `plan`. Put any scores in `report`."""
        site = self._site
        if plan.evaluate and site.evaluate:
            own = read_metrics(self._call("evaluate", site.evaluate), "evaluate")
            if self._is_training():
                report.evaluation.extend(mean_of(self._ranks.each(lambda: own)))
                report.evaluation_examples = site.evaluation_examples
        if plan.evaluate and site.appraise and not site.privacy:
            add_appraisal(report, *site.appraise(plan.round - 1, plan.task == pb.Plan.FINISH))
        if plan.question and site.answer and not site.privacy:
            site.answer(plan.question, report)
        # The same model may come twice: to evaluate and then to train, or for a second try.
        shown, self._shown = self._shown, (plan.round, plan.rollbacks)
        if site.on_model and self.has_joined and shown != self._shown:
            self._call("on_model", site.on_model)

    def forbid_step(self) -> None:
        """Raise if the step that has just been taken came from one of these functions."""
        if self._looking:
            raise SettingsError(
                f"`{self._looking}` stepped the run's optimizer; let it tune a copy instead"
            )

    def _call(self, name: str, function: Callable[[nn.Module], object]) -> object:
        self._looking = name
        try:
            result = show_model(self._site.model, function)
        finally:
            self._looking = ""
        self._reload()  # A function that called `model.train()` has moved BatchNorm's statistics.
        return result
