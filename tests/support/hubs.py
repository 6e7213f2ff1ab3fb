"""Real hubs for tests, and the barest standing site."""

import asyncio
import queue
import subprocess
from concurrent.futures import Future

import grpc
from safetensors.torch import load_file

import localsgd
from harness import COMMAND, KILL, PATIENCE, free_port, in_thread, wait_for
from localsgd_client.connection.endpoint import Endpoint
from localsgd_protos.standby_pb2 import Notice, SiteState
from localsgd_protos.training_pb2 import PROTOCOL_VERSION
from localsgd_server.federation.invites import create_invite
from localsgd_server.hub.hub import serve_hub
from support.invited_sites import NAMES, train


class _Hub:
    """It keeps its ports, so it can be stopped and started."""

    def __init__(self, directory, **settings):
        self.directory, self.settings = directory, settings
        self.address, self.http = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.url = f"http://{self.http}"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def invite(self, name, **options):
        path = self.directory.parent / f"{name}.invite"
        create_invite(self.directory, name, self.address, out=path, **options)
        return path

    def submit(self, name, **settings):
        return localsgd.submit(self.directory, name, **settings)

    def run(self, name):
        return localsgd.runs(self.directory, name)[0]

    def wait(self, name, *states):
        """Return the run once it is in one of these states, or else once it is over."""

        def reached():
            run = self.run(name)
            return run if run.is_over or run.state in states else None

        return wait_for(reached, f"the run {name}")

    def model(self, name):
        return load_file(self.directory / "runs" / name / "model.safetensors")


class HubThread(_Hub):
    def start(self):
        listening = Future()

        async def main():
            self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            given = {"listen": self.address, "http": self.http, **self.settings}
            async with serve_hub(self.directory, given) as self.hub:
                listening.set_result(None)
                await self.hub.work(self._stop)

        self._thread = in_thread(asyncio.run, main())
        wait_for(lambda: listening.done() or self._thread.done(), "the hub")
        if not listening.done():
            self._thread.result()
        return self

    def stop(self):
        if not self._thread.done():
            self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.result(PATIENCE)


class HubProcess(_Hub):
    def start(self):
        flags = ["--dir", self.directory, "--listen", self.address, "--http", self.http]
        with (self.directory.parent / "hub.log").open("a") as log:
            self.process = subprocess.Popen([*COMMAND, "hub", *flags], stdout=log, stderr=log)
        return self

    def stop(self, number=KILL):
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)


def start(hub, run, names=NAMES, work=train):
    """Start these sites in threads, once it is this run's turn."""
    hub.wait(run, "running")
    return [in_thread(work, hub.invites[name]) for name in names]


class Standing:
    """Speaks the standby protocol by hand, and keeps every notice in `heard`."""

    def __init__(self, invite, instance=1):
        endpoint = invite if isinstance(invite, Endpoint) else Endpoint.parse(invite)
        self.heard, self._instance, self._outbox = [], instance, queue.SimpleQueue()
        self._channel = endpoint.open_channel([("grpc.use_local_subchannel_pool", 1)])
        stand = self._channel.stream_stream(
            "/localsgd.standby.Standby/Stand", SiteState.SerializeToString, Notice.FromString
        )
        self.say()
        call = stand(iter(self._outbox.get, None), metadata=endpoint.metadata)
        self.ended = in_thread(self._listen, call)
        wait_for(lambda: self.heard or self.ended.done(), "the first notice")

    def _listen(self, call):
        try:
            for notice in call:
                self.heard += [notice]
        except grpc.RpcError as error:
            return error

    def say(self, offer=None, activity="IDLE", **fields):
        if offer:
            fields |= {"run_id": offer.run.run_id, "turn": offer.turn}
        state = {"protocol": PROTOCOL_VERSION, "instance": self._instance, "activity": activity}
        self._outbox.put(SiteState(**state | fields))

    def offer(self, name):
        wait_for(lambda: self.heard[-1].offer.name == name, f"the offer of {name}")
        return next(notice.offer for notice in reversed(self.heard) if notice.offer.name == name)

    def outcome(self, offer):
        def told():
            return next((each for each in self.heard if each.outcome_of == offer.turn), None)

        return Notice.Outcome.Name(wait_for(told, "an outcome").outcome)

    def close(self):
        self._outbox.put(None)
        self._channel.close()
