"""A network namespace at the end of a slow link. Needs root, vde-switch and vde-wirefilter.

Call `keep_to_loopback` first, so that both ends of the link are namespaces of the benchmark's own.
"""

import subprocess
from pathlib import Path

from processes import Processes

NEAR, FAR = "10.77.0.1", "10.77.0.2"


def add_far_host(processes: Processes, megabits: float, round_trip_ms: float) -> list[str]:
    """Lay a link from NEAR to a new host, FAR, and return the prefix that runs a command there."""
    host = processes.start("far-host", "unshare", "--net", "sleep", "infinity")
    here = Path("/proc/self/ns/net").readlink()
    processes.wait_until(lambda: Path(f"/proc/{host.pid}/ns/net").readlink() != here)
    there = ["nsenter", "--target", str(host.pid), "--net"]

    # wirefilter delays packets in user space, which works on kernels without netem.
    hub = processes.folder / "hub"
    processes.start("hub", "sh", "-c", f"sleep infinity | vde_switch --hub --tap near --sock {hub}")
    processes.wait_until((hub / "ctl").exists)
    wire = f"sleep infinity | wirefilter -v {hub}:tap://far -d {round_trip_ms / 2}"
    processes.start("wire", "sh", "-c", wire)
    processes.wait_until(lambda: "far:" in Path("/proc/self/net/dev").read_text())
    subprocess.run(["ip", "link", "set", "far", "netns", str(host.pid)], check=True)

    for prefix, device, address in [([], "near", NEAR), (there, "far", FAR)]:
        for command in [
            f"ip address add {address}/24 dev {device}",
            f"ip link set {device} up",
            f"tc qdisc add dev {device} root tbf rate {megabits}mbit burst 64k latency 100ms",
        ]:
            subprocess.run([*prefix, *command.split()], check=True)
    return there
