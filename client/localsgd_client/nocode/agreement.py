"""The site's side of agreeing on a schema."""

import logging
from dataclasses import dataclass, field
from functools import cached_property

import grpc
from pydantic import ValidationError

from localsgd_client.connection.dialer import Dialer, Patience
from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.overseer import Overseer
from localsgd_client.policy import Policy
from localsgd_common.errors import DataError, ProtocolError, SettingsError
from localsgd_common.limits import MAX_MESSAGE_BYTES
from localsgd_common.nocode.schema import SERVICE, Dictionary, ModelCard, Recipe, Summary
from localsgd_common.wire import require_same_protocol, study_terms
from localsgd_protos.schema_pb2 import SummaryRequest, TargetReply, TargetRequest, Verdict
from localsgd_protos.training_pb2 import PROTOCOL_VERSION

_CALL_SECONDS = 20.0
_log = logging.getLogger("localsgd")


def summary_text(summary: Summary) -> str:
    """Return the summary just as it is sent."""
    return summary.model_dump_json(exclude_none=True, indent=2)


@dataclass(frozen=True)
class Negotiation:
    """Calls to the coordinator, which ride out its absence for `patience` seconds."""

    endpoint: Endpoint
    patience: float
    policy: Policy = field(default_factory=Policy)
    """Every call checks it, so that nothing is said to a run that it forbids."""

    def is_secure(self) -> bool:
        return bool(self._plan().run.secure_sites)

    def only_evaluates(self) -> bool:
        return not self._plan().run.rounds

    @property
    def fewest_sites(self) -> int:
        """What this site's policy, and its agent's, demand of a round."""
        turn = self.endpoint.turn
        return max(p.min_announced_sites or 1 for p in (self.policy, turn and turn.policy) if p)

    def target(self) -> str | None:
        """Ask which column the run predicts."""
        return self._plan().target or None

    def dictionary(self) -> Dictionary | None:
        text = self._plan().dictionary_json
        try:
            return Dictionary.model_validate_json(text) if text else None
        except ValidationError:
            raise ProtocolError("the coordinator runs another version of localsgd") from None

    @cached_property
    def _overseer(self) -> Overseer:
        return Overseer(self.endpoint, self.policy)

    def _plan(self) -> TargetReply:
        def ask(channel: grpc.Channel) -> TargetReply:
            call: grpc.UnaryUnaryMultiCallable[TargetRequest, TargetReply] = channel.unary_unary(
                f"/{SERVICE}/GetPlan", TargetRequest.SerializeToString, TargetReply.FromString
            )
            request = TargetRequest(protocol=PROTOCOL_VERSION)
            return call(request, _CALL_SECONDS, self.endpoint.metadata)

        reply = self._dialer().keep_calling(ask)
        require_same_protocol(coordinator=reply.protocol)
        study = study_terms(reply.target, reply.dictionary_json)
        if any(getattr(reply.run, key) != value for key, value in study.items()):
            raise ProtocolError("the coordinator's study is not the one that it has announced")
        self._overseer.check_run(reply.run)
        return reply

    def agree(self, summary: Summary) -> tuple[ModelCard, Recipe, bool]:
        """Send the summary and wait for the other sites.

        The flag says that the model may already hold this site's data without privacy.
        """
        offer = SummaryRequest(summary_json=summary_text(summary), protocol=PROTOCOL_VERSION)
        if offer.ByteSize() > MAX_MESSAGE_BYTES // 2:
            raise DataError(
                f"the summary of {len(summary.columns):,} columns passes the limit of "
                f"{MAX_MESSAGE_BYTES >> 21} MiB; use fewer columns or shorter names"
            )

        self._plan()  # This checks the coordinator's version and terms before it gets the summary.
        self._overseer.note("summary", sent=summary.model_dump(mode="json", exclude_none=True))
        dialer = self._dialer()

        def wait(channel: grpc.Channel) -> Verdict:
            call: grpc.UnaryStreamMultiCallable[SummaryRequest, Verdict] = channel.unary_stream(
                f"/{SERVICE}/Agree", SummaryRequest.SerializeToString, Verdict.FromString
            )
            for verdict in call(offer, metadata=self.endpoint.metadata):
                dialer.heard = True
                if not verdict.HasField("waiting_reason"):
                    return verdict
                _log.info("%s", verdict.waiting_reason)
            raise ProtocolError("the coordinator ended the call without a schema")

        verdict = dialer.keep_calling(wait)
        if verdict.HasField("refusal"):
            raise DataError(verdict.refusal)
        for warning in verdict.agreement.warnings:
            _log.warning("%s", warning)
        try:
            card = ModelCard.model_validate_json(verdict.agreement.card_json)
            recipe = Recipe.model_validate_json(verdict.agreement.recipe_json)
            return card, recipe, verdict.agreement.unprotected
        except ValidationError:
            raise ProtocolError("the coordinator runs another version of localsgd") from None

    def _dialer(self) -> Dialer:
        unknown_call = SettingsError(
            f"the run at {self.endpoint.address} is for clients with their own code; for "
            "`localsgd client`, start the coordinator with --target or --model"
        )
        return Dialer(self.endpoint, Patience(self.patience), unknown_call)
