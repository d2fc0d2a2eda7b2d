"""Fetches a whole Milvus server into the user's cache, once. Nothing is installed system-wide.

The server is the `milvus` package that Milvus's makers publish for pip. Its last release with
every component inside is 2.3.5, and its only Linux build is for x86-64. Other machines run that
build under qemu, taken from the machine's own Debian mirror.
"""

import fcntl
import lzma
import os
import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

VERSION = "2.3.5"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "milvus-queue-tests"

# Bookworm's own qemu, 7.2, crashes the server within minutes. The backport is linked statically,
# so it also runs on other releases of Debian.
EMULATOR_PACKAGES = ["qemu-user/bookworm-backports", "libc6-amd64-cross"]
DEBIAN_KEYS = "/usr/share/keyrings/debian-archive-keyring.gpg"


def server_files():
    return _cached(f"milvus-{VERSION}", _fetch_server)


def server_command():
    files = server_files()
    program = [files / "milvus", "run", "standalone"]
    if platform.machine() == "x86_64":
        return ["env", f"LD_LIBRARY_PATH={files}", *program]
    usr = _cached("qemu", _fetch_emulator) / "usr"
    guest = usr / "x86_64-linux-gnu"
    qemu = [usr / "bin/qemu-x86_64", "-cpu", "Westmere", "-L", guest]
    qemu += ["-E", f"LD_LIBRARY_PATH={files}:{guest / 'lib'}"]
    # Milvus's allocator needs addresses below 2**47, which the legacy memory layout gives it.
    return ["setarch", "--addr-compat-layout", *qemu, *program]


def _cached(name, fetch):
    """The directory that `fetch` fills. It appears only when complete."""
    target = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                draft = Path(scratch, "draft")
                draft.mkdir()
                fetch(Path(scratch), draft)
                draft.rename(target)
    return target


def _fetch_server(scratch, into):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch]
    pip += ["--only-binary=:all:", "--platform=manylinux2014_x86_64", f"milvus=={VERSION}"]
    subprocess.run(pip, check=True)
    (wheel,) = scratch.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.namelist():
            if member.startswith("milvus/data/"):
                path, content = into / Path(member).name, archive.read(member)
                if path.suffix == ".lzma":
                    path, content = path.with_suffix(""), lzma.decompress(content)
                path.write_bytes(content)
    (into / "milvus").chmod(0o755)


def _fetch_emulator(scratch, into):
    source = f"deb [signed-by={DEBIAN_KEYS}] {_debian_mirror()}"
    (scratch / "sources.list").write_text(
        f"{source} bookworm main\n{source} bookworm-backports main\n"
    )
    (scratch / "lists/partial").mkdir(parents=True)
    private = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": scratch / "lists",
        "Dir::Cache": scratch,
    }
    apt = ["apt-get", "-qq", *(f"-o{option}={value}" for option, value in private.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", *EMULATOR_PACKAGES], cwd=scratch, check=True)
    for package in scratch.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, into], check=True)


def _debian_mirror():
    apt = Path("/etc/apt")
    for path in [*apt.glob("sources.list"), *sorted(apt.glob("sources.list.d/*"))]:
        if found := re.search(r"(?m)^[^#\n]*?(\S+://\S+/debian)/?\s", path.read_text()):
            return found[1]
    raise RuntimeError(
        f"Milvus {VERSION} needs qemu on {platform.machine()}, and /etc/apt names no Debian "
        "mirror to take it from; set MILVUS_URI to a server of your own"
    )
