"""The request that each phase sends to a site."""

import copy

import xxhash

from localsgd_common.settings import Settings
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.learner import Learner
from localsgd_server.run.answers import Request
from localsgd_server.run.phases import TASKS, Phase
from localsgd_server.run.round import RoundMachine
from localsgd_server.run.sessions import Sessions
from localsgd_server.transport.connection import Connection
from localsgd_server.transport.download import Publication

FIRST_UPLOAD_TICKET = 1


def for_weights(sessions: Sessions, settings: Settings) -> Request:
    """Return the request for a site's own weights, from which the first global model is made."""
    framings = sessions.framings
    assert framings is not None
    plan = pb.Plan(task=TASKS[Phase.FIRST_UPLOAD], round=1, rounds=settings.rounds)
    message = pb.ServerMessage(start=pb.Start(plan=plan, ticket=FIRST_UPLOAD_TICKET), go=True)
    return Request(FIRST_UPLOAD_TICKET, lambda to: to.tell(message), framings, framings.initial)


def for_phase(
    machine: RoundMachine,
    learner: Learner,
    publication: Publication,
    best_round: int | None,
    secure: bool,
) -> Request:
    """Return the request to train from the published model, or only to evaluate it."""
    plan, model = learner.plan, learner.model
    ticket, resting = _ticket(plan, publication.version), machine.resting_next()

    def send(connection: Connection) -> None:
        start = learner.start_for(connection.name, resting)
        start.ticket = ticket
        if best_round is not None:
            start.best_round = best_round
        publication.send(connection, start)

    is_open = machine.task is Phase.TRAINING and not secure
    framing = model.framings.change(plan.sections) if is_open else None
    return Request(ticket, send, model.framings, framing, model.published)


def _ticket(plan: pb.Plan, version: int) -> int:
    """Name a request by its model and its plan, less the length of the run.

    A coordinator that restarts then takes the answers that the sites hold, unless its new settings
    would have asked for something else.
    """
    endless = copy.copy(plan)
    endless.rounds = 0
    ticket = xxhash.xxh3_64_intdigest(endless.SerializeToString(), version)
    return max(ticket, FIRST_UPLOAD_TICKET + 1)
