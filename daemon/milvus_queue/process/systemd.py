"""What systemd offers a service. With no systemd, each of these does nothing."""

import os
import socket
import sys
from contextlib import suppress
from itertools import chain, repeat

_FIRST_PASSED_DESCRIPTOR = 3


def notify(*lines: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            address = "\0" + path[1:] if path.startswith("@") else path
            manager.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, address)


def watchdog_s() -> float | None:
    """How long systemd waits for a sign of life."""
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    microseconds = os.environ.get("WATCHDOG_USEC")
    return int(microseconds) / 1e6 if microseconds and ours else None


def passed_sockets() -> list[tuple[str, socket.socket]]:
    """Each with its FileDescriptorName."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return []
    count = int(os.environ.get("LISTEN_FDS", 0))
    sockets = [socket.socket(fileno=_FIRST_PASSED_DESCRIPTOR + place) for place in range(count)]
    for passed in sockets:
        passed.set_inheritable(False)
    names = os.environ.get("LISTEN_FDNAMES", "").split(":")
    return list(zip(chain(names, repeat("")), sockets, strict=False))


def logs_to_journald() -> bool:
    stream = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
