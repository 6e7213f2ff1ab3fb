"""One TCP connection moves the model's bytes down and up: `server ADDRESS` or `client ADDRESS`."""

import os
import socket
import sys
import time

from systems.case import Case, report


def endpoint(address: str) -> tuple[str, int]:
    host, port = address.split(":")
    return host, int(port)


def server(address: str) -> None:
    case = Case.current()
    model = bytearray(os.urandom(int(case.megabytes * 1e6)))
    round_ends = []
    with socket.create_server(endpoint(address)) as listener:
        print("listening", flush=True)
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(case.rounds):
            connection.sendall(model)
            assert connection.recv_into(model, len(model), socket.MSG_WAITALL) == len(model)
            round_ends.append(time.time())
    report("server", round_ends=round_ends, right=True)


def client(address: str) -> None:
    model = bytearray(int(Case.current().megabytes * 1e6))
    with socket.create_connection(endpoint(address)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while connection.recv_into(model, len(model), socket.MSG_WAITALL):
            connection.sendall(model)


if __name__ == "__main__":
    {"server": server, "client": client}[sys.argv[1]](*sys.argv[2:])
