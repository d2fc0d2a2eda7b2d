"""A child process that logs to a file, and that leaves nothing running behind it."""

import os
import signal
import subprocess
from contextlib import suppress

from tests.support.waiting import wait_until


class ExitedEarly(AssertionError):
    def __init__(self, command, returncode, log):
        super().__init__(f"{' '.join(command)} exited with {returncode}:\n{log}")
        self.returncode = returncode
        self.log = log


class Process:
    def __init__(self, command, log_path, env=None):
        self.command = [str(word) for word in command]
        self._log_path = log_path
        with log_path.open("ab") as log:
            self._log_start = log.tell()
            # A group of its own lets `end` reach its children, and nobody else's.
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                process_group=0,
            )

    @property
    def running(self):
        return self.popen.poll() is None

    def log(self):
        return self._log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def wait_ready(self, is_ready, timeout):
        def ready():
            if not self.running:
                raise ExitedEarly(self.command, self.popen.returncode, self.log())
            return is_ready()

        try:
            return wait_until(ready, timeout, what="the process to be ready")
        except AssertionError as error:
            if self.running:
                error.add_note(self.log())
            raise

    def end(self):
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()
