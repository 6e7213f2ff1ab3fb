"""A network namespace at the end of a slow link. Needs root, vde-switch and vde-wirefilter.

Call `keep_to_loopback` first, so that both ends of the link are namespaces of the benchmark's own.
"""

import subprocess
from pathlib import Path

from processes import Processes

NEAR = "10.77.0.1"


def add_far_host(
    processes: Processes, megabits: float, round_trip_ms: float, number: int = 0
) -> list[str]:
    """Lay a link to a new host, and return the prefix that runs a command there.

    Links are numbered from 0. Each host reaches NEAR, through the device `near{number}` here.
    """
    near, far = f"near{number}", f"far{number}"
    host = processes.start(far, "unshare", "--net", "sleep", "infinity")
    here = Path("/proc/self/ns/net").readlink()
    processes.wait_until(lambda: Path(f"/proc/{host.pid}/ns/net").readlink() != here)
    there = ["nsenter", "--target", str(host.pid), "--net"]

    # wirefilter delays packets in user space, which works on kernels without netem.
    hub = processes.folder / f"hub{number}"
    switch = f"sleep infinity | vde_switch --hub --tap {near} --sock {hub}"
    processes.start(hub.name, "sh", "-c", switch)
    processes.wait_until((hub / "ctl").exists)
    wire = f"sleep infinity | wirefilter -v {hub}:tap://{far} -d {round_trip_ms / 2}"
    processes.start(f"wire{number}", "sh", "-c", wire)
    processes.wait_until(lambda: f"{far}:" in Path("/proc/self/net/dev").read_text())
    subprocess.run(["ip", "link", "set", far, "netns", str(host.pid)], check=True)

    for prefix, device, end in [([], near, 1), (there, far, 2)]:
        for command in [
            f"ip address add 10.77.{number}.{end}/24 dev {device}",
            f"ip link set {device} up",
            f"tc qdisc add dev {device} root tbf rate {megabits}mbit burst 64k latency 100ms",
        ]:
            subprocess.run([*prefix, *command.split()], check=True)
    for command in ["ip link set lo up", f"ip route add {NEAR} via 10.77.{number}.1"]:
        subprocess.run([*there, *command.split()], check=True)
    return there
