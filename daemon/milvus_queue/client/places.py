"""Where a daemon is, when nobody says."""

import os
from pathlib import Path

SOCKET_NAME = "queue.sock"
SYSTEM_DIRECTORY = Path("/var/lib/milvus-queue")
SYSTEM_SOCKET = Path("/run/milvus-queue.sock")


def user_directory() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 - never raises
    return Path(state, "milvus-queue")


def default_socket() -> Path:
    """MILVUS_QUEUE_SOCKET, else the user's own daemon, else the system's."""
    if chosen := os.environ.get("MILVUS_QUEUE_SOCKET"):
        return Path(chosen)
    if directory := os.environ.get("MILVUS_QUEUE_DIR"):
        return Path(directory, SOCKET_NAME)
    own = user_directory() / SOCKET_NAME
    return SYSTEM_SOCKET if SYSTEM_SOCKET.exists() and not os.access(own, os.F_OK) else own
