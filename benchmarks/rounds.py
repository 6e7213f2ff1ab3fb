"""Time rounds of localsgd beside its peers, an all-reduce and a bare gRPC stream, on loopback.

Each peer gets a virtual environment of its own under --peers, made on first use. The timings then
run in a network namespace that holds nothing but loopback.
"""

import argparse
import dataclasses
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from processes import keep_to_loopback
from systems import launch
from systems.case import Case
from tables import duration, print_header, print_row

PEERS = {"flower": ["flwr==1.42.0"], "nvflare": ["nvflare==2.9.0", "safetensors"]}
SYSTEMS = {
    "ours": "localsgd",
    "tls": "localsgd, TLS",
    "auto": "localsgd, TLS and `auto`",
    "flower": "Flower, legacy gRPC",
    "nvflare": "NVFlare, tuned",
    "all-reduce": "`torch.distributed` all-reduce",
    "floor": "Bare gRPC stream",
}
OURS = ("ours", "tls", "auto")
# Each case with the peer that it runs by default.
CASES = {
    "4x0.1": (Case(clients=4, megabytes=0.1, tensors=4, rounds=300), "flower"),
    "32x0.1": (Case(clients=32, megabytes=0.1, tensors=4, rounds=60), "flower"),
    "4x45": (Case(clients=4, megabytes=45, tensors=120, rounds=8), "nvflare"),
    "16x45": (Case(clients=16, megabytes=45, tensors=120, rounds=5), "nvflare"),
    "4x500": (Case(clients=4, megabytes=500, tensors=120, rounds=6), "nvflare"),
}


def install_peer(venv: Path, requirements: list[str]) -> None:
    """Give a peer the torch that we run on, unless an earlier run finished doing so."""
    if not (venv / "installed").exists():
        torch = f"torch=={version('torch').partition('+')[0]}"
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", torch, *requirements], check=True)
        (venv / "installed").touch()


def time_system(system: str, case: Case, peers: Path) -> launch.Timing:
    match system:
        case "flower":
            return launch.time_streams(case, peers / "flower/bin/python", "systems.flower_legacy")
        case "nvflare":
            return launch.time_nvflare(case, peers / "nvflare/bin/python")
        case "auto":
            return launch.time_auto(case)
        case "all-reduce":
            return launch.time_streams(case, sys.executable, "systems.all_reduce")
        case "floor":
            return launch.time_streams(case, sys.executable, "systems.bare_grpc")
    return launch.time_ours(case, insecure=system == "ours")


def print_case(case: Case, systems: list[str], peers: Path) -> None:
    timings = {system: time_system(system, case, peers) for system in systems}
    peer = min((timings[name].median for name in PEERS if name in timings), default=None)
    alone_mb = launch.memory_without_us(case) if set(OURS) & set(systems) else 0
    for system, timing in timings.items():
        ours = system in OURS
        print_row(
            case,
            SYSTEMS[system],
            duration(timing.median),
            duration(timing.mean),
            f"{peer / timing.median:.1f}×" if ours and peer else None,
            f"{timing.median / timings['floor'].median:.1f}×" if "floor" in timings else None,
            duration(timing.start_up),
            f"{timing.server_mb:,.0f}",
            f"{timing.client_mb:,.0f}" + (f" ({timing.client_mb - alone_mb:+.0f})" if ours else ""),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--systems",
        nargs="+",
        choices=[*SYSTEMS, "peer"],
        default=[*OURS, "peer", "all-reduce", "floor"],
        help="`peer` is Flower on small models, and NVFlare on large ones",
    )
    parser.add_argument("--rounds", type=int, help="in place of each case's own; at least 2")
    parser.add_argument("--tensors", type=int, help="in place of each case's own")
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/localsgd-peers")
    args = parser.parse_args()

    plan = {}
    for case, peer in map(CASES.get, args.cases):
        rounds, tensors = args.rounds or case.rounds, args.tensors or case.tensors
        case = dataclasses.replace(case, rounds=rounds, tensors=tensors, matrices=True)
        plan[case] = [peer if system == "peer" else system for system in args.systems]
    for peer, requirements in PEERS.items():
        if any(peer in systems for systems in plan.values()):
            install_peer(args.peers / peer, requirements)
    keep_to_loopback()

    print_header(
        *("Clients × model", "System", "Median round", "Mean round", "Faster than the peer"),
        *("Over the floor", "Start-up", "Server MB", "Client MB (over the loop alone)"),
    )
    for case, systems in plan.items():
        print_case(case, systems, args.peers.resolve())


if __name__ == "__main__":
    main()
