"""Test hosts: network namespaces on a private bridge, with no route to anywhere else."""

import os
import secrets
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest


def ip(*words):
    subprocess.run(["ip", *words], check=True)


class Network:
    def __init__(self, cleanup, folder):
        self._cleanup, self._folder = cleanup, folder
        self._prefix = f"localsgd-{secrets.token_hex(3)}-"
        self.address = {}
        self._add_namespace("switch")
        self._switch("link add lan up type bridge")

    def on(self, host):
        """What to put before a command to run it on `host`."""
        return ["ip", "netns", "exec", self._prefix + host]

    def add_host(self, host, delay_ms=0):
        """Plug in a host. `delay_ms` is added to each direction of its link."""
        self._add_namespace(host)
        self.address[host] = f"10.77.0.{len(self.address) + 1}"
        self._switch(f"link add name {host} up type veth peer name eth0 netns {self._prefix}{host}")
        for command in (f"addr add {self.address[host]}/24 dev eth0", "link set eth0 up"):
            ip("-n", self._prefix + host, *command.split())
        self._switch(f"link set dev {host} master {self._slow(delay_ms) if delay_ms else 'lan'}")

    @contextmanager
    def cut_off(self, host):
        """Drop every packet to and from `host` without a word, as a broken link does."""
        rules = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} eth0 drop; }}\n"
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        subprocess.run([*self.on(host), "nft", f"table inet cut {{\n{rules}}}"], check=True)
        yield
        subprocess.run([*self.on(host), "nft", "delete table inet cut"], check=True)

    def _slow(self, delay_ms):
        """Return a bridge that reaches `lan` through a delay. Not every kernel has netem."""
        self._switch("link add slow up type bridge")
        for tap, bridge in (("near", "slow"), ("far", "lan")):
            self._switch(f"tuntap add {tap} mode tap")
            self._switch(f"link set {tap} up master {bridge}")
        hub = self._folder / "hub"
        self._keep_running("vde_switch", "--hub", "--tap", "near", "--sock", hub)
        deadline = time.monotonic() + 30
        while not (hub / "ctl").exists():
            assert time.monotonic() < deadline, "vde_switch did not start"
            time.sleep(0.05)
        self._keep_running("wirefilter", "-v", f"{hub}:tap://far", "-d", str(delay_ms))
        return "slow"

    def _keep_running(self, *command):
        # Both programs stop when their input ends, so they cannot outlive the tests.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        process = subprocess.Popen([*self.on("switch"), *command], **pipes)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)

    def _switch(self, command):
        ip("-n", self._prefix + "switch", *command.split())

    def _add_namespace(self, host):
        ip("netns", "add", self._prefix + host)
        self._cleanup.callback(ip, "netns", "delete", self._prefix + host)
        ip("-n", self._prefix + host, "link", "set", "lo", "up")


@contextmanager
def private_network(folder):
    if not all(map(shutil.which, ["ip", "nft", "vde_switch", "wirefilter"])):
        pytest.skip("needs iproute2, nftables, vde-switch and vde-wirefilter")
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs the right to make network namespaces")
    with ExitStack() as cleanup:
        yield Network(cleanup, folder)
