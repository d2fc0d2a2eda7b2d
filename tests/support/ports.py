"""Loopback ports that stay free between being picked and being used, and across a restart."""

import random
import socket
from collections import deque

HOST = "127.0.0.1"

# Below the ephemeral range, so the kernel never lends one to an outgoing connection.
CANDIDATES = range(20_000, 32_000)
MAX_CLAIMS = 128

_claims = deque()
_random = random.SystemRandom()


def free_port():
    """Claim a port against every other test process on this host.

    The claim is an abstract Unix socket named for the port: only one process can bind it, and it
    vanishes with that process.
    """
    for port in _random.sample(CANDIDATES, 200):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0milvus-queue-test-port-{port}")
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > MAX_CLAIMS:
            _claims.popleft().close()
        return port
    raise RuntimeError("no free port")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
