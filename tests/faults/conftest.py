"""`disk` comes before `daemons` among a test's arguments, so it is unmounted after they end."""

import shutil
from contextlib import closing

import pytest

from tests.faults.disk import Disk


@pytest.fixture
def disk(request):
    with closing(Disk(megabytes=getattr(request, "param", 64))) as made:
        yield made


@pytest.fixture
def strace(tmp_path):
    """Gives the prefix that makes a daemon's system calls misbehave, in strace's own notation."""
    if not shutil.which("strace"):
        pytest.skip("injecting a fault into a system call needs strace")

    def prefix(calls, fault):
        options = ["-f", "--seccomp-bpf", "-qq", "-o", tmp_path / "trace"]
        return ["strace", *options, "-e", f"trace={calls}", "-e", f"inject={calls}:{fault}"]

    return prefix
