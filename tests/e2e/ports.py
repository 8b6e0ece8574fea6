"""Ports for tests that leave an address unused for a while, as between a server and its successor.

A port that the kernel chose will not do: once it is closed, the kernel may give it to a server of
a test that is running in another process.
"""

import socket
from pathlib import Path

_FIRST_PORT = 20_000

# A name in Linux's abstract namespace for each reserved port, which other processes cannot bind.
_reservations: list[socket.socket] = []


def reserve_port() -> int:
    """A free port that only the caller will use until this process exits."""
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    for port in (*range(_FIRST_PORT, 1 << 16), *range(1024, _FIRST_PORT)):
        if first <= port <= last:
            continue
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0cistern-test-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            return port
    raise RuntimeError("no port outside ip_local_port_range is free")


def reserve_address() -> str:
    return f"127.0.0.1:{reserve_port()}"
