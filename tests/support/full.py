"""A full Milvus as a child process: proxy, coordinators, nodes, etcd and RocksMQ.

    with Full(directory) as milvus:             # answering; also a `Server`
        milvus.kill()                           # SIGKILL
        milvus.start()                          # same port and data
        milvus.settings["quotaAndLimits.limitWriting.forceDeny"] = True    # from the next start
    Full(directory, auth=True)                  # `milvus.token` is root's
    Full(directory, settings={"proxy.maxFieldNum": 8})

For use by hand, `python -m tests.support.full [--auth] [KEY=VALUE ...]` prints a URI and serves
until it is interrupted. With `--run COMMAND` it serves for as long as that command runs, which
finds it in MILVUS_URI. Milvus listens on every interface. To stall or cut its connections, put a
`Proxy` in front of it.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import grpc

from tests.support.full_install import server_command, server_files
from tests.support.ports import HOST, free_port
from tests.support.process import Process
from tests.support.raw import Raw
from tests.support.server import Server

ROOT_TOKEN = "root:Milvus"

# Timers and pool sizes only: none of these changes what a request means.
SETTINGS = {
    "log.level": "warn",
    "common.session.ttl": 120,  # a server that misses its lease exits, even if only starved of CPU
    "rootCoord.dmlChannelNum": 2,  # every channel costs CPU on every time tick
    "proxy.timeTickInterval": 100,  # a Strong read waits for the next tick
    "queryCoord.checkInterval": 200,  # a load waits for several rounds of these four
    "queryCoord.checkSegmentInterval": 200,
    "queryCoord.checkChannelInterval": 200,
    "queryCoord.distPullInterval": 200,
}


class Full(Server):
    def __init__(self, directory, *, auth=False, settings=None):
        self.port = free_port()
        super().__init__(f"http://{HOST}:{self.port}", ROOT_TOKEN if auth else None)
        self.data_dir = Path(directory) / "full"
        self.log_path = Path(directory) / "full.log"
        self.settings = SETTINGS | {"common.security.authorizationEnabled": auth} | (settings or {})
        self._etcd_port = free_port()
        self._leases = []
        self._process = None
        self._write_config()
        self.start()

    @property
    def pid(self):
        return self._process.popen.pid

    def start(self, timeout=240):
        if self._process:
            return
        # A crash under the emulator would otherwise leave a core file of several gigabytes.
        command = ["prlimit", "--core=0", "env", f"--chdir={self.data_dir}", *server_command()]
        self._process = Process(command, self.log_path, self._environment())
        try:
            self._process.wait_ready(self._end_old_leases, timeout)
            with Raw(self.uri, token=self.token) as raw:
                self._process.wait_ready(lambda: _is_healthy(raw), timeout)
            self._leases = self._etcd("lease/leases")["leases"]
        except BaseException:
            self.kill()
            raise

    def kill(self):
        # A client that outlived the server would spend its next call finding that out.
        self.__dict__.pop("admin", None)
        if self._process:
            self._process.end()
            self._process = None

    stop = kill

    def close(self):
        super().close()
        self.kill()

    def _end_old_leases(self):
        """Each component waits for its predecessor's lease in etcd to run out. Spare it that."""
        with suppress(OSError):
            while self._leases:
                if self._leases[-1] in self._etcd("lease/leases").get("leases", []):
                    self._etcd("lease/revoke", self._leases[-1])
                self._leases.pop()
        return not self._leases

    def _etcd(self, path, body=None):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://{HOST}:{self._etcd_port}/v3/{path}"
        with direct.open(url, json.dumps(body or {}).encode(), timeout=30) as reply:
            return json.load(reply)

    def _environment(self):
        """Milvus reads any setting from a variable named after it."""
        settings = {
            key.replace(".", "_").upper(): value if isinstance(value, str) else json.dumps(value)
            for key, value in self.settings.items()
        }
        return settings | {
            "PATH": os.environ["PATH"],
            "DEPLOY_MODE": "STANDALONE",
            "ETCD_CONFIG_PATH": str(self.data_dir / "configs/etcd.yaml"),
            "MILVUS_RUN_DIR": str(self.data_dir / "run"),
            "METRICS_PORT": str(free_port()),
            "AWS_EC2_METADATA_DISABLED": "true",  # or its S3 library calls the cloud's metadata
        }

    def _write_config(self):
        chosen = {"proxy_port": self.port, "etcd_port": self._etcd_port}

        def fill(slot):
            name, _, default = slot[1].partition(":")
            name = name.partition("(")[0].strip()
            if name.endswith("_port"):
                return str(chosen.get(name) or free_port())
            return default.strip() or str(self.data_dir / name)

        files, configs = server_files(), self.data_dir / "configs"
        configs.mkdir(parents=True)
        (self.data_dir / "logs").mkdir()
        config = re.sub(r"\{\{(.*?)\}\}", fill, (files / "config.yaml.template").read_text())
        (configs / "milvus.yaml").write_text(re.sub(r"(?m)^(  ip:).*", rf"\1 {HOST}", config))
        (configs / "glog.conf").write_bytes((files / "glog.conf").read_bytes())
        (configs / "etcd.yaml").write_text(
            f"listen-client-urls: http://{HOST}:{self._etcd_port}\n"
            f"advertise-client-urls: http://{HOST}:{self._etcd_port}\n"
            f"listen-peer-urls: http://{HOST}:{free_port()}\n"
        )


def _is_healthy(raw):
    try:
        return raw.call("CheckHealth").isHealthy
    except grpc.RpcError:
        return False


def main():
    parser = argparse.ArgumentParser(description="Serve a throwaway full Milvus.")
    parser.add_argument("--auth", action="store_true", help=f"require the token {ROOT_TOKEN}")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="as in milvus.yaml")
    parser.add_argument("--run", nargs=argparse.REMAINDER, metavar="COMMAND")
    given = parser.parse_args()
    settings = dict(setting.split("=", 1) for setting in given.settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="milvus-") as directory,
        Full(directory, auth=given.auth, settings=settings) as milvus,
    ):
        if given.run:
            found = {"MILVUS_URI": milvus.uri, "MILVUS_TOKEN": milvus.token or ""}
            sys.exit(subprocess.call(given.run, env=os.environ | found))
        print(milvus.uri, flush=True)
        with suppress(KeyboardInterrupt):
            signal.pause()


if __name__ == "__main__":
    main()
