"""A small ext4 file system of a test's own, which can fill up or lose power. It needs root.

A kill leaves the page cache intact, so it cannot show a missing sync. Shutting the file system
down without a flush can. Neither shows torn sectors or a drive that lies about its cache.
"""

import fcntl
import os
import shutil
import struct
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.waiting import wait_until

_SHUT_DOWN = 0x8004587D  # EXT4_IOC_SHUTDOWN
_WITHOUT_FLUSHING = struct.pack("I", 2)
_LOOP_MAJOR = 7


def _succeeds(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


class Disk:
    def __init__(self, megabytes):
        if os.geteuid() != 0 or not shutil.which("mkfs.ext4"):
            pytest.skip("a file system of its own needs root and mkfs.ext4")
        self._home = Path(tempfile.mkdtemp(prefix="mq-disk-"))
        self._image, self.path = self._home / "image", self._home / "mnt"
        self.path.mkdir()
        with self._image.open("xb") as image:
            image.truncate(megabytes << 20)
        eager = "lazy_itable_init=0,lazy_journal_init=0"
        subprocess.run(["mkfs.ext4", "-qb4096", "-m0", "-E", eager, self._image], check=True)
        if not self._mount():
            shutil.rmtree(self._home)
            pytest.skip("loop devices cannot be mounted here")

    def _mount(self):
        # By default ext4 commits every 5 s, which would cover for a missing sync.
        return _succeeds("mount", "-t", "ext4", "-o", "loop,commit=900", self._image, self.path)

    def _unmount(self):
        wait_until(lambda: _succeeds("umount", self.path), 30, what="the disk's users to end")

    def cut_power(self):
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            # Were the mount gone, this would stop the machine's own file system.
            device = os.fstat(descriptor).st_dev
            assert device != self._home.stat().st_dev and os.major(device) == _LOOP_MAJOR
            backing = Path(f"/sys/dev/block/{_LOOP_MAJOR}:{os.minor(device)}/loop/backing_file")
            assert self._image.samefile(backing.read_text().strip())
            fcntl.ioctl(descriptor, _SHUT_DOWN, _WITHOUT_FLUSHING)
        finally:
            os.close(descriptor)

    def reboot(self):
        self._unmount()
        assert self._mount()

    def fill(self):
        """Take every block that is left."""
        assert self.path.is_mount()
        with (self.path / "filler").open("ab") as filler:
            for step in (1 << 20, 4096):
                with suppress(OSError):
                    while True:
                        os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, step)

    def free(self):
        (self.path / "filler").unlink()

    def close(self):
        if self.path.is_mount():
            self._unmount()
        shutil.rmtree(self._home)
