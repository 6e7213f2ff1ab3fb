"""Brings what an earlier release stored up to today's format."""

import json
import struct

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import allocate
from localsgd_server.storage.checkpoints import State
from localsgd_server.storage.history import History

# Fields of the protocol 1 message in which a format 1 checkpoint kept the next round's plan.
_EXCHANGE_CONTROLS, _LEAN_SCALE = 7, 9


def upgrade_checkpoint(round: int, state: State, framings: Framings, history: History) -> None:
    """Change the `state` of a format 1 checkpoint into that of format 2, and leave any other."""
    if "ledger" not in state:
        return
    fields = UnknownFieldSet(Empty.FromString(bytes.fromhex(state.pop("plan"))))
    plan = {field.field_number: field.data for field in fields}  # type: ignore[attr-defined]
    ledger, counted = state.pop("ledger"), state.pop("counted_rounds")
    steps, sites = 0, dict.fromkeys(counted, 0)
    for after in range(0, round, 1000):
        for record in history.rounds(after, min(1000, round - after)):
            steps += record.local_steps
            for client in record.clients:
                sites[client.name] = sites.get(client.name, 0) + client.steps
    state["memory"] = {
        "round": round,
        "steps": steps,
        "counted": {name: (last, sites[name]) for name, last in counted.items()},
        "tuner": state.pop("tuner"),
        "health": {"sound_round": max(0, round - 2)},
        "controls": {
            "members": ledger["entries"],
            "broken": ledger["broken"],
            "even": not plan.get(_EXCHANGE_CONTROLS),
            "lean_scale": struct.unpack("<d", struct.pack("<Q", plan.get(_LEAN_SCALE, 0)))[0],
        },
    }
    expected = state.pop("roster")
    absent = {
        name: {"since": last + 1, "why": "it was no longer connected"}
        for name, last in counted.items()
        if name not in expected and last < round
    }
    complete_round = min((counted[name] for name in absent), default=round)
    state["attendance"] = {
        "rounds": round,
        "expected": expected,
        "absent": absent,
        "members": [*counted, *expected],
        "fullest_round": complete_round,
    }
    state["record"] = state["record"] and json.loads(state["record"])
    # `auto` under a robust aggregate had no room for control variates.
    if len(published := state["published"]) < framings.snapshot.nbytes:
        state["published"] = allocate(framings.snapshot.nbytes)
        state["published"][: len(published)] = published
        state.pop("controls", None)
