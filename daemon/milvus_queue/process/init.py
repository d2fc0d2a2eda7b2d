"""Being PID 1, as in a container with no init.

The kernel gives PID 1 two duties that a daemon does not expect: it inherits every orphan and must
reap it, and it ignores any signal that it has no handler for. So PID 1 stays behind as a minimal
init, and the daemon runs as its child.
"""

import os
import signal

_PASSED_ON = {
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGABRT),
    *(signal.SIGUSR1, signal.SIGUSR2),
}
_HOLD_OUR_PID = ("LISTEN_PID", "WATCHDOG_PID")


def leave_pid_1() -> None:
    """Returns in a process that is not PID 1. Call it before any thread is started."""
    if os.getpid() != 1:
        return
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, exit codes would be lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if daemon := os.fork():
        os._exit(_supervise(daemon, awaited))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    for name in _HOLD_OUR_PID:
        if os.environ.get(name) == "1":
            os.environ[name] = str(os.getpid())


def _supervise(daemon: int, awaited: set[signal.Signals]) -> int:
    """The daemon's exit code, or 128 plus the signal that ended it."""
    while True:
        if (number := signal.sigwait(awaited)) != signal.SIGCHLD:
            os.kill(daemon, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == daemon:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code
