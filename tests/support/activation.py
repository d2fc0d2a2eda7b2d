"""Socket activation without systemd. The test holds the sockets, so they outlive each daemon.

    with Activation(daemon, port=socket.create_server(...)):    # FileDescriptorName: socket
        daemon.start()

Run as a program, this takes the sockets from the test and becomes the command that follows.
"""

import fcntl
import os
import socket
import sys
import threading
from contextlib import ExitStack, suppress

FIRST_DESCRIPTOR = 3


class Activation(ExitStack):
    def __init__(self, daemon, **sockets):
        super().__init__()
        self._sockets = {name: self.enter_context(one) for name, one in sockets.items()}
        path = daemon.home / "activation"
        self._manager = self.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
        self.callback(self._manager.shutdown, socket.SHUT_RDWR)
        daemon.prefix = [sys.executable, "-I", __file__, path]
        threading.Thread(target=self._hand_out, daemon=True).start()

    def _hand_out(self):
        names, descriptors = ":".join(self._sockets), [s.fileno() for s in self._sockets.values()]
        with suppress(OSError):
            while True:
                with self._manager.accept()[0] as child:
                    socket.send_fds(child, [names.encode()], descriptors)


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as manager:
        manager.connect(sys.argv[1])
        names, received, *_ = socket.recv_fds(manager, 1024, 16)
    out_of_the_way = [fcntl.fcntl(one, fcntl.F_DUPFD_CLOEXEC, 100) for one in received]
    os.closerange(FIRST_DESCRIPTOR, 100)
    for place, descriptor in enumerate(out_of_the_way):
        os.dup2(descriptor, FIRST_DESCRIPTOR + place)
    os.environ["LISTEN_FDNAMES"] = names.decode()
    os.environ.update(LISTEN_FDS=str(len(received)), LISTEN_PID=str(os.getpid()))
    os.execv(sys.argv[2], sys.argv[2:])
