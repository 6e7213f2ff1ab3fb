"""The gRPC service at which the sites of a no-code run agree on one schema."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import grpc
from pydantic import TypeAdapter, ValidationError

from localsgd_common.errors import DataError, ProtocolError
from localsgd_common.nocode.defaults import choose_recipe
from localsgd_common.nocode.merge import choose_task, implied_summary, merge
from localsgd_common.nocode.schema import CARD_DOCUMENT, SERVICE, ModelCard, Summary
from localsgd_common.status import EventKind
from localsgd_common.wire import require_same_protocol
from localsgd_protos.schema_pb2 import (
    Agreement,
    SummaryRequest,
    TargetReply,
    TargetRequest,
    Verdict,
)
from localsgd_protos.training_pb2 import PROTOCOL_VERSION, Welcome
from localsgd_server.nocode import fit
from localsgd_server.nocode.disagreement import find_disagreements
from localsgd_server.nocode.study import Study
from localsgd_server.storage.history import History
from localsgd_server.transport.service import Services

Context = grpc.aio.ServicerContext[Any, Any]
Identify = Callable[[Context], Awaitable[str]]
Note = Callable[[EventKind, str | None, str], None]

MENDING_SECONDS = 20.0
"""How long the others wait for a refused site to come back."""
TIE_SECONDS = 10.0
"""How long an even split over a column waits for another site to settle it."""
_REPORT_SECONDS = 1.0
_EXCUSED_DOCUMENT = "excused_sites"
_SUMMARIES_DOCUMENT = "summaries"
_SUMMARIES = TypeAdapter(dict[str, Summary])


@dataclass(frozen=True)
class Run:
    """What the service needs of the run that the sites will join."""

    welcome: Callable[[], Welcome]
    excuse: Callable[[int, Mapping[str, str]], None]
    """Says how many of `clients` round 1 need not wait for, and why each was refused."""
    is_unprotected: Callable[[str], bool]


@dataclass
class _WaitingSite:
    summary: Summary
    verdict: asyncio.Future[Verdict] = field(default_factory=asyncio.Future)


class SchemaService:
    """Collects summaries from `clients` sites, then serves the card of those that fit."""

    def __init__(
        self, study: Study, history: History, identify: Identify, note: Note, run: Run
    ) -> None:
        self._card, self._study, self._run = study.card, study, run
        run.excuse(int(history.document(_EXCUSED_DOCUMENT) or 0), {})
        self._settings = study.settings
        self._history = history
        self._identify = identify
        self._note = note
        self._waiting: dict[str, _WaitingSite] = {}
        self._refusals: dict[str, str] = {}
        self._accepted: dict[str, Summary] = {}
        """A card that came with `init` has no founders, so sites meet it and each other."""
        self._disagreeing: set[str] = set()
        """Refused sites that the others never go on without, since either side may be right."""
        self._timer: asyncio.TimerHandle | None = None

    @property
    def waiting_reason(self) -> str | None:
        """Why there is no schema yet, or None once there is."""
        if self._card:
            return None
        count, wanted = len(self._waiting), self._settings.clients
        reason = f"waiting for sites to describe their data ({count} of {wanted} have)"
        return "; ".join([reason, *list(dict.fromkeys(self._refusals.values()))[-3:]])

    async def get_target(self, request: TargetRequest, context: Context) -> TargetReply:
        await self._admit(request.protocol, context)
        return TargetReply(
            target=self._settings.target or "",
            protocol=PROTOCOL_VERSION,
            dictionary_json=self._study.dictionary_json,
            run=self._run.welcome(),
        )

    async def agree(self, offer: SummaryRequest, context: Context) -> AsyncIterator[Verdict]:
        name = await self._admit(offer.protocol, context)
        try:
            site = _WaitingSite(Summary.model_validate_json(offer.summary_json))
        except ValidationError:
            yield self._refusal(name, f"{name} sent a summary that this version cannot read")
            return
        if problem := fit.check_alone(name, site.summary, self._settings):
            refusal = self._refusal(name, problem)
            self._decide()  # It may have been the last one that the others were waiting for.
            yield refusal
            return
        if name in self._waiting:
            self._refuse(name, f"another process has offered data as {name}")
        self._refusals.pop(name, None)
        self._disagreeing.discard(name)
        self._waiting[name] = site
        try:
            self._decide()
            told = None
            while not site.verdict.done():
                if told != self.waiting_reason:
                    told = self.waiting_reason
                    yield Verdict(waiting_reason=told)
                await asyncio.wait([site.verdict], timeout=_REPORT_SECONDS)
                await self._identify(context)  # Its invite may have been revoked meanwhile.
            yield site.verdict.result()
        finally:
            if self._waiting.get(name) is site:
                del self._waiting[name]

    async def _admit(self, protocol: int, context: Context) -> str:
        """Return the caller's name. One that could never train must not shape the schema."""
        name = await self._identify(context)
        try:
            require_same_protocol(client=protocol)
        except ProtocolError as error:
            self._note("refused", name, str(error))
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        return name

    def _decide(self, *, break_ties: bool = False, go_on: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
        if self._card is None:
            self._try_to_agree(break_ties, go_on)
        if self._card:
            founders = stored_summaries(self._history)
            for name, site in list(self._waiting.items()):
                del self._waiting[name]
                site.verdict.set_result(self._verdict(name, site.summary, self._card, founders))

    def _decide_later(self, seconds: float, **flags: bool) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, lambda: self._decide(**flags))

    def _try_to_agree(self, break_ties: bool, go_on: bool) -> None:
        if len(self._waiting.keys() | self._refusals.keys()) < self._settings.clients:
            return
        conflicts = fit.find_conflicts(self._summaries())
        for name, conflict in conflicts.items():
            if conflict.outvoted or break_ties:
                self._refuse(name, conflict.message)
        if conflicts.keys() & self._waiting.keys():
            self._decide_later(TIE_SECONDS, break_ties=True)
            return
        for name, disagreement in self._disagreements(self._summaries()).items():
            self._disagreeing.add(name)
            self._refuse(name, disagreement)
        excused = max(0, self._settings.clients - len(self._waiting))
        if len(self._waiting) < self._settings.quorum or (excused and self._disagreeing):
            return
        if excused and not go_on:
            self._decide_later(MENDING_SECONDS, go_on=True)
            return
        try:
            card = merge(self._summaries(), self._settings, self._study.dictionary)
        except DataError as error:
            for name in list(self._waiting):
                self._refuse(name, str(error))
            return
        # A site that does not fit must not shape the card, nor count towards `clients`.
        for name, summary in self._summaries().items():
            if problem := fit.check_against(name, summary, card):
                self._refuse(name, problem)
                self._decide()
                return
        self._history.put_document(_EXCUSED_DOCUMENT, str(excused))
        summaries = _SUMMARIES.dump_json(self._summaries(), exclude_none=True)
        self._history.put_document(_SUMMARIES_DOCUMENT, summaries.decode())
        self._history.put_document(CARD_DOCUMENT, card.model_dump_json(exclude_none=True))
        self._history.flush()
        self._card = card
        self._run.excuse(excused, self._refusals if excused else {})
        outcome = f"{len(card.classes)} classes" if card.classes else "a number"
        agreed = f"{card.model} model from {card.inputs} inputs to `{card.target}` ({outcome})"
        self._note("decision", None, f"{len(self._waiting)} sites agreed on a {agreed}")

    def _disagreements(self, summaries: Mapping[str, Summary]) -> dict[str, str]:
        if len(summaries) < 2:
            return {}
        task = self._card.task if self._card else choose_task(summaries.values(), self._settings)
        allowed = self._settings.allow_different
        return find_disagreements(summaries, allowed, classes=task == "classification")

    def _verdict(
        self, name: str, summary: Summary, card: ModelCard, founders: dict[str, Summary]
    ) -> Verdict:
        """`founders` agreed on the card. A later site, or a changed file, is compared with them."""
        problem = fit.check_against(name, summary, card)
        if self._settings.init and not founders:
            self._accepted.pop(name, None)
            founders = {"the earlier model": implied_summary(card)} | self._accepted
        if not problem and founders.get(name) != summary:
            earlier = {f"{name} earlier" if n == name else n: s for n, s in founders.items()}
            problem = self._disagreements(earlier | {name: summary}).get(name)
        if problem:
            return self._refusal(name, problem)
        self._accepted[name] = summary
        warnings = fit.differences(name, summary, card)
        for warning in warnings:
            self._note("decision", name, warning)
        agreement = Agreement(
            card_json=card.model_dump_json(exclude_none=True),
            recipe_json=choose_recipe(card, self._settings).model_dump_json(),
            warnings=warnings,
            unprotected=self._run.is_unprotected(name),
        )
        return Verdict(agreement=agreement)

    def _summaries(self) -> dict[str, Summary]:
        return {name: site.summary for name, site in self._waiting.items()}

    def _refuse(self, name: str, problem: str) -> None:
        self._waiting.pop(name).verdict.set_result(self._refusal(name, problem))

    def _refusal(self, name: str, problem: str) -> Verdict:
        self._refusals[name] = problem
        self._note("refused", name, problem)
        return Verdict(refusal=problem)


def stored_summaries(history: History) -> dict[str, Summary]:
    """Return those of the sites that agreed on the card."""
    return _SUMMARIES.validate_json(history.document(_SUMMARIES_DOCUMENT) or "{}")


def add_schema_service(server: Services, service: SchemaService) -> None:
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "GetPlan": grpc.unary_unary_rpc_method_handler(
            service.get_target, TargetRequest.FromString, TargetReply.SerializeToString
        ),
        "Agree": grpc.unary_stream_rpc_method_handler(
            service.agree, SummaryRequest.FromString, Verdict.SerializeToString
        ),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
