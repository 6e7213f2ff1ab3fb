import sys
from contextlib import ExitStack

import numpy as np
import pytest

from harness import ROOT, ServerThread
from localsgd_protos import training_pb2 as pb
from support.raw_client import VALUES, RawClient

# The proxy and the forked processes serve the chaos benchmark too.
sys.path.append(str(ROOT / "benchmarks"))

NAMES = ("alice", "bob", "carol", "dave", "erin")


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def raw(stack):
    """Make hand-driven clients that are dropped after the test."""

    def make(*arguments, **options):
        client = RawClient(*arguments, **options)
        stack.callback(client.drop)
        return client

    return make


@pytest.fixture
def begin(tmp_path, stack, raw):
    """Start a run whose hand-driven clients have taken round 1, from a model of zeros."""

    def begin(clients=3, values=VALUES, directory=None, examples=None, tensors=None, **settings):
        initial = settings.pop("initial", np.zeros(values))
        server = ServerThread(directory or tmp_path / "run", clients=clients, **settings)
        stack.enter_context(server)
        members = [
            raw(server, name, values, count, tensors).join()
            for name, count in zip(NAMES, examples or [1] * clients, strict=False)
        ]
        assert members[0].take().plan.task == pb.Plan.SEND_WEIGHTS
        members[0].answer(initial)
        if not settings.get("clients_per_round"):
            assert all(member.take().plan.round == 1 for member in members)
        return server, members

    return begin


@pytest.fixture
def proxy(stack):
    from proxy import Proxy

    return lambda server: stack.enter_context(Proxy(server.address))


@pytest.fixture
def forks():
    from forked import Forks

    with Forks() as forks:
        yield forks
