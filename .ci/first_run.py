"""A newcomer's first minutes: the README's commands, in a fresh copy with nothing installed.

The developer's own `.venv` has every optional dependency, so it cannot show that one is missing.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
README = (ROOT / "README.md").read_text()
# What `pip` needs in order to reach its index. Nothing else of the caller's shell is passed on.
INHERITED = re.compile(r"PATH|HOME|LANG|TMPDIR|PIP_.*|.*_PROXY|.*_CA_BUNDLE|SSL_CERT_.*", re.I)
READY_S = 300


def block(language):
    return re.search(rf"```{language}\n(.*?)```", README, re.DOTALL)[1]


class FreshCopy:
    def __init__(self, scratch):
        self.directory = scratch / "clone"
        listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
        for name in filter(None, listed.split("\0")):
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, self.directory / name)
        self.environment = {k: v for k, v in os.environ.items() if INHERITED.fullmatch(k)}
        self.environment |= dict.fromkeys(("XDG_STATE_HOME", "XDG_CONFIG_HOME"), str(scratch))
        self.environment["MILVUS_QUEUE_SOCKET"] = str(scratch / "milvus-queue" / "queue.sock")

    def start(self, *words, **options):
        return subprocess.Popen(words, cwd=self.directory, env=self.environment, **options)

    def run(self, *words):
        print("$", *words, flush=True)
        if code := self.start(*words).wait():
            sys.exit(f"`{' '.join(words)}` exited with {code} in a fresh copy")

    def run_daemon_and_example(self, *words):
        print("$", *words, "&", flush=True)
        daemon = self.start(*words, process_group=0)
        try:
            deadline = time.monotonic() + READY_S
            while self.start(".venv/bin/milvus-queue", "status").wait():
                if daemon.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"`{' '.join(words)}` did not start a healthy daemon")
                time.sleep(1)
            self.run(".venv/bin/python", "-c", block("python"))
        finally:
            if daemon.poll() is None:
                os.killpg(daemon.pid, signal.SIGINT)  # as Ctrl-C does
            daemon.wait()


def main():
    with tempfile.TemporaryDirectory(prefix="mq-") as scratch:
        copy = FreshCopy(Path(scratch))
        for line in block("sh").splitlines():
            match line.partition("#")[0].split():
                case ["make", "test"]:
                    pass  # `.ci/run` calls it next
                case ["make", "run"] as words:
                    copy.run_daemon_and_example(*words)
                case words:
                    copy.run(*words)


if __name__ == "__main__":
    main()
