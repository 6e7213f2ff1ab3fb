"""The two phases of a site's protocol, and every move that they may make. See `protocol`."""

from enum import Enum
from typing import TypeVar

from localsgd_common.errors import ProtocolError


class StreamPhase(Enum):
    """The phase of the connection."""

    DOWN = "not connected"
    GREETING = "waiting for a welcome"
    WELCOMED = "preparing its model"
    JOINING = "waiting to be let in"
    JOINED = "in the run"
    DOWNLOADING = "downloading a model"
    CLOSED = "out of the run"


class WorkPhase(Enum):
    """The phase of the last request."""

    IDLE = "without a request"
    OFFERED = "about to take a request"
    WORKING = "working on a request"
    HELD = "holding an answer"
    SENT = "waiting after its answer"


def _staying(phase: StreamPhase, *events: str) -> dict[str, StreamPhase]:
    return dict.fromkeys(events, phase)


_ENDINGS = {"lose": StreamPhase.DOWN, "end": StreamPhase.CLOSED}
_REPLIES = ("wanted", "rejected", "sum")
_ASIDES = ("heartbeat", "ping", "waiting")
STREAM_TRANSITIONS: dict[StreamPhase, dict[str, StreamPhase]] = {
    StreamPhase.DOWN: {"connect": StreamPhase.GREETING},
    StreamPhase.GREETING: {"welcome": StreamPhase.WELCOMED, **_ENDINGS},
    StreamPhase.WELCOMED: {"join": StreamPhase.JOINING, **_ENDINGS},
    StreamPhase.JOINING: {
        "joined": StreamPhase.JOINED,
        **_staying(StreamPhase.JOINING, *_ASIDES),
        **_ENDINGS,
    },
    StreamPhase.JOINED: {
        "start": StreamPhase.DOWNLOADING,
        **_staying(StreamPhase.JOINED, *_REPLIES, *_ASIDES),
        **_ENDINGS,
    },
    StreamPhase.DOWNLOADING: {
        "go": StreamPhase.JOINED,
        **_staying(StreamPhase.DOWNLOADING, "start", "chunk", *_REPLIES, *_ASIDES),
        **_ENDINGS,
    },
    StreamPhase.CLOSED: {},
}
WORK_TRANSITIONS: dict[WorkPhase, dict[str, WorkPhase]] = {
    # An answer that comes while IDLE or OFFERED is to a request that was abandoned.
    WorkPhase.IDLE: {"start": WorkPhase.IDLE, "go": WorkPhase.OFFERED, "answer": WorkPhase.IDLE},
    WorkPhase.OFFERED: {
        "start": WorkPhase.IDLE,
        "take": WorkPhase.WORKING,
        "answer": WorkPhase.OFFERED,
    },
    WorkPhase.WORKING: {"start": WorkPhase.IDLE, "answer": WorkPhase.HELD},
    WorkPhase.HELD: {
        "start": WorkPhase.HELD,
        "go": WorkPhase.OFFERED,
        "rejected": WorkPhase.IDLE,
        "send": WorkPhase.SENT,
    },
    WorkPhase.SENT: {
        "start": WorkPhase.SENT,
        "go": WorkPhase.OFFERED,
        "rejected": WorkPhase.IDLE,
        "send": WorkPhase.SENT,
        "lose": WorkPhase.HELD,
    },
}

Phase = TypeVar("Phase", StreamPhase, WorkPhase)


def after(event: str, phase: Phase, transitions: dict[Phase, dict[str, Phase]]) -> Phase:
    try:
        return transitions[phase][event]
    except KeyError:
        raise ProtocolError(f"`{event}` came out of turn, with the site {phase.value}") from None
