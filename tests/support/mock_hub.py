"""A Standby service that a test steers by hand, and an agent in a thread that stands at it."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc

from harness import PATIENCE, free_port, in_thread, wait_for
from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.oversight.log import RunLog
from localsgd_client.standing.agent import Agent, Duties
from localsgd_client.standing.folder import SiteFolder
from localsgd_protos import training_pb2 as pb
from localsgd_protos.standby_pb2 import Notice, Offer, SiteState


def run_id(number):
    return f"{number:016x}"


def python(code, *arguments):
    """Return a command that starts in milliseconds."""
    return [sys.executable, "-I", "-S", "-c", f"import os, sys, time\n{code}", *map(str, arguments)]


class MockHub:
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"
        self.states, self.refusal = [SiteState()], None
        self._offer, self._outcomes = None, {}

    def start(self):
        stand = grpc.stream_stream_rpc_method_handler(
            self._stand, SiteState.FromString, Notice.SerializeToString
        )
        service = grpc.method_handlers_generic_handler("localsgd.standby.Standby", {"Stand": stand})
        self._server = grpc.server(ThreadPoolExecutor(4), [service])
        self._server.add_insecure_port(self.address)
        self._server.start()
        return self

    def stop(self):
        self._server.stop(0).wait()

    def offer(self, number, *, name="trial", task="", config=None, **terms):
        terms = {"run_id": run_id(number), "rounds": 3, "local_steps": 20, "quorum": 2} | terms
        run = pb.Welcome(config=json.dumps(config or {}), **terms)
        self._offer = Offer(turn=f"turn {number}", name=name, task=task, run=run)

    def end(self, outcome=Notice.FINISHED):
        self._outcomes[self._offer.turn], self._offer = outcome, None

    def wait(self, activity, number=None, **fields):
        """Return the site's state, once it is so."""
        fields["activity"] = getattr(SiteState, activity)
        if number is not None:
            fields["run_id"] = run_id(number)

        def reached():
            state = self.states[-1]
            is_so = state.protocol and all(getattr(state, k) == v for k, v in fields.items())
            return is_so and state

        return wait_for(reached, f"{activity} {fields}")

    def _stand(self, states, context):
        def read():
            with suppress(grpc.RpcError):
                for state in states:
                    self.states.append(state)

        self.states.append(next(states))
        in_thread(read)
        last = None
        while context.is_active():
            if self.refusal:
                context.abort(*self.refusal)
            offer, turn = self._offer, self.states[-1].turn
            notice = Notice(offer=offer, outcome=self._outcomes.get(turn), outcome_of=turn)
            if notice != last:
                yield (last := notice)
            time.sleep(0.02)


class AgentThread:
    def __init__(self, address, state_dir, tasks, **duties):
        endpoint = Endpoint.parse(address, "alice", insecure=True)
        self.folder, self._stop = SiteFolder(state_dir, endpoint), threading.Event()
        duties = Duties(tasks=tasks if isinstance(tasks, dict) else {"": tasks}, **duties)
        self.done = in_thread(Agent(endpoint, self.folder, duties).run, self._stop)

    def events(self, number):
        return [each["event"] for each in RunLog(self.folder.run(run_id(number))).read()]

    def stop(self):
        self._stop.set()
        return self.done.exception(PATIENCE)
