"""The daemon as a container runs it: PID 1, set up by variables, in a directory of another's."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import PROGRAM
from tests.support.ports import HOST
from tests.support.process import Process
from tests.support.rest import Rest
from tests.support.samples import memory
from tests.support.waiting import wait_until

AS_PID_1 = ["unshare", "--map-current-user", "--pid", "--fork", "--kill-child"]
# With no capabilities, root is held to file permissions like any other user.
POWERLESS = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
NOBODY = 65534

ORPHAN_THEN_EXIT = """
import os, signal, subprocess, sys, time
from milvus_queue.process.init import leave_pid_1
leave_pid_1()
orphan = int(subprocess.check_output("true & echo $!", shell=True))
try:
    while not os.kill(orphan, 0):  # succeeds for as long as it is a zombie
        time.sleep(0.01)
except ProcessLookupError:
    os.kill(1, signal.SIGUSR1) or time.sleep(60) if sys.argv[1] == "signal" else sys.exit(78)
"""


def works(prefix):
    try:
        return subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


pytestmark = pytest.mark.skipif(not works(AS_PID_1), reason="cannot make a PID namespace here")


@pytest.mark.parametrize(("ending", "code"), [("exit", 78), ("signal", 128 + signal.SIGUSR1)])
def test_pid_1_reaps_orphans_passes_signals_on_and_gives_the_daemons_exit_code(ending, code):
    command = [*AS_PID_1, sys.executable, "-c", ORPHAN_THEN_EXIT, ending]
    assert subprocess.run(command, timeout=30).returncode == code


@pytest.mark.skipif(os.geteuid() or not works(POWERLESS), reason="only root can give away a folder")
def test_it_serves_as_pid_1_from_variables_alone_in_a_shared_directory(daemons, standin):
    standin.create("memories")
    daemon = daemons(standin, port=True, start=False)
    daemon.dir.mkdir()
    os.chown(daemon.dir, NOBODY, os.getegid())
    daemon.dir.chmod(0o2770)
    daemon.env = {
        "MILVUS_QUEUE_DIR": daemon.dir,
        "MILVUS_QUEUE_MILVUS_URI": standin.uri,
        "MILVUS_QUEUE_PORT_LISTEN": f"{HOST}:{daemon.port}",
        "MILVUS_QUEUE_PORT_ALLOW_PLAINTEXT": "true",
        "MILVUS_QUEUE_PORT": "tcp://192.0.2.1:19531",  # Kubernetes adds this for a Service
    }
    command = ["unshare", "--pid", "--fork", "--kill-child", *POWERLESS, *PROGRAM, "serve"]
    process = Process(command, daemon.log_path, daemon.environment())
    try:
        process.wait_ready(lambda: daemon.logs("ready"), 60)
        rest = Rest(daemon.port_uri)
        assert rest.post("entities/upsert", collectionName="memories", data=[memory("a")])["data"]
        wait_until(lambda: standin.rows("memories"))
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in daemon.dir.rglob("*")}
        assert {"grpc.sock", "queue.sock", "segments"} < set(modes)
        assert not any(mode & 0o077 for mode in modes.values())
        outer = process.popen.pid
        os.kill(int(Path(f"/proc/{outer}/task/{outer}/children").read_text()), signal.SIGTERM)
        assert process.popen.wait(30) == 0 and daemon.logs("stopped")
    finally:
        process.end()
