"""Holds one process to its site's policy, and logs what it is asked and what it sends."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager

from google.protobuf.json_format import MessageToDict

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.oversight.log import RunLog, site_folder
from localsgd_client.oversight.turn import RUN_ID, digest_of, rules_of_agent, terms_of
from localsgd_client.policy import Policy, PolicyError
from localsgd_common.errors import ProtocolError, SettingsError
from localsgd_protos import training_pb2 as pb


class UnapprovedError(PolicyError):
    """The run is no longer the one that a person has approved."""


class Overseer:
    """Sees every Welcome and Plan before the site acts on it, and every answer before it leaves."""

    def __init__(self, endpoint: Endpoint, policy: Policy) -> None:
        turn = endpoint.turn
        self._endpoint = endpoint
        self._policies = [policy, rules_of_agent(turn.policy)] if turn else [policy]
        self._approved = turn.approved if turn else None
        self._log = RunLog(turn.folder) if turn else None
        self._least_steps = max(each.min_local_steps or 0 for each in self._policies)
        self._run: pb.Welcome | None = None
        self._plan = pb.Plan()
        self._has_trained = False
        self._refusal: PolicyError | None = None
        if policy.approve and not self._approved:
            raise SettingsError("a policy with `approve` must be given to `localsgd site`")

    def check_run(self, run: pb.Welcome) -> None:
        """Take the terms of a new stream. They may have changed since the last."""
        if run == self._run:
            return
        if self._log is None and self._policies[0].log:
            self._begin_log(run)
        with self._logging_refusal():
            for policy in self._policies:
                policy.check_run(run)
            self._require_approved(digest_of(terms_of(run)) == self._approved)
        self._endpoint.pin(run.run_id)
        self._run = run

    def check_plan(self, plan: pb.Plan) -> pb.Plan:
        """Return the plan to follow, in which `local_steps` is at least the policy's."""
        self._plan, asked = plan, self._asked(plan)
        self.note("asked", **asked)
        with self._logging_refusal():
            if plan.task == pb.Plan.SEND_WEIGHTS:
                if self._has_trained and (self._least_steps or self._approved):
                    raise PolicyError.because("lets no weights leave in the middle of a round")
                return plan
            return self._check_terms(plan)

    def allow_ahead(self, plan: pb.Plan) -> pb.Plan | None:
        """Do the same for a round that is only announced. If it would be refused, return None."""
        try:
            return self._check_terms(plan)
        except PolicyError:
            return None

    def clear(self, report: pb.Report, nbytes: int, *, is_masked: bool = False) -> None:
        """Pass an answer to the last plan. With `nbytes` it carries an update or weights."""
        with self._logging_refusal():
            if nbytes and self._plan.task == pb.Plan.TRAIN:
                for policy in self._policies:
                    policy.check_steps(report.steps)
                self._check_memory(report)
        if self._log:
            told = MessageToDict(report, preserving_proto_field_name=True)
            told.pop("ticket", None)
            self.note("sent", round=self._plan.round, bytes=nbytes, masked=is_masked, report=told)

    def note_join(self, join: pb.Join, private: int | None) -> None:
        told = MessageToDict(join, preserving_proto_field_name=True)
        told.pop("layout", None)
        told |= {"examples": join.examples, "shared": len(join.layout.tensors), "private": private}
        self.note("joined", **told)

    def note(self, event: str, **fields: object) -> None:
        if self._log:
            self._log.add(event, **fields)

    def _check_terms(self, plan: pb.Plan) -> pb.Plan:
        assert self._run
        for policy in self._policies:
            policy.check_config(plan.config)
        self._require_approved((plan.config or "{}") == self._run.config)
        return self._check_training(plan, self._run) if plan.task == pb.Plan.TRAIN else plan

    def _check_training(self, plan: pb.Plan, run: pb.Welcome) -> pb.Plan:
        self._has_trained = True
        epochs = 0 if plan.seconds else plan.local_epochs
        self._require_approved(
            plan.round <= run.rounds
            and (plan.seconds, epochs) == (run.round_seconds, run.local_epochs)
            and run.local_steps in (0, plan.local_steps)
        )
        if plan.seconds or epochs:
            return plan
        if not run.local_steps:  # Under `auto` nobody has chosen a short round, so step on.
            plan = copy.copy(plan)
            plan.local_steps = max(plan.local_steps, self._least_steps)
        for policy in self._policies:
            policy.check_steps(plan.local_steps)
        return plan

    def _check_memory(self, report: pb.Report) -> None:
        """A proximal term forgets a step after 1 / (proximal · rate) more, however many follow."""
        rate = report.step_sum / report.steps if report.step_sum else report.peak_rate
        if self._plan.proximal * rate * self._least_steps > 1:
            raise PolicyError.because(
                f"demands {self._least_steps:,} local steps in each round, and the run's proximal "
                "term would undo all but the last few; lower `proximal`"
            )

    def _asked(self, plan: pb.Plan) -> dict[str, object]:
        length = (
            "seconds" if plan.seconds else "local_epochs" if plan.local_epochs else "local_steps"
        )
        task = pb.Plan.Task.Name(plan.task).lower() if plan.task in pb.Plan.Task.values() else "?"
        asked: dict[str, object] = {"task": task, "round": plan.round, "evaluate": plan.evaluate}
        if plan.task == pb.Plan.TRAIN:
            asked[length] = getattr(plan, length)
        if plan.proximal:
            asked["proximal"] = plan.proximal
        if plan.question:
            asked["question"] = plan.question
        has_config = plan.task != pb.Plan.SEND_WEIGHTS
        if has_config and self._run and (plan.config or "{}") != self._run.config:
            asked["config"] = plan.config
        return asked

    def _require_approved(self, is_as_approved: bool) -> None:
        if self._approved and not is_as_approved:
            raise UnapprovedError("the run has changed since this site approved it")

    def _begin_log(self, run: pb.Welcome) -> None:
        if not re.fullmatch(RUN_ID, run.run_id):
            raise ProtocolError("the coordinator sent a malformed run id")
        endpoint = self._endpoint
        folder = site_folder(None, endpoint.name, endpoint.federation or endpoint.address)
        self._log = RunLog(folder / "runs" / run.run_id)
        self.note("offered", name="", task="", terms=terms_of(run))

    @contextmanager
    def _logging_refusal(self) -> Iterator[None]:
        if self._refusal:  # A script may catch the error, and step on.
            raise self._refusal
        try:
            yield
        except PolicyError as error:
            self._refusal = error
            event = "unapproved" if isinstance(error, UnapprovedError) else "refused"
            self.note(event, reason=str(error))
            raise
