"""How Milvus is reached: the TLS files, and the proxy that the environment names."""

import ipaddress
import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

# The variables that gRPC reads, in its order. It ignores their upper-case spellings.
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXEMPTION_VARIABLES = ("no_grpc_proxy", "no_proxy")


@dataclass(frozen=True)
class Tls:
    """With no `ca_file`, the usual public authorities are trusted."""

    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    server_name: str | None = None

    def context(self) -> ssl.SSLContext:
        """Raises `OSError` for a file that cannot be read or used."""
        context = ssl.create_default_context(cafile=self.ca_file)
        # Accept the authorities that gRPC accepts, whatever this Python's defaults are.
        context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
        if self.cert_file:
            context.load_cert_chain(self.cert_file, self.key_file, password="")
        return context


class Proxy(NamedTuple):
    variable: str
    url: str

    def hint(self) -> str:
        address = urlsplit(self.url).netloc.rpartition("@")[2]  # without its password
        step = "check that proxy, or add Milvus to no_proxy"
        return f"{self.variable} sends it through {address}; {step}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def proxy_for(uri: str, environment: Mapping[str, str] = os.environ) -> Proxy | None:
    """The proxy that pymilvus would use, except that this host is always reached directly."""
    host = urlsplit(uri).hostname
    variable = next((name for name in _PROXY_VARIABLES if name in environment), None)
    if not (host and variable and environment[variable].startswith("http://")):
        return None
    exempt = next((environment[name] for name in _EXEMPTION_VARIABLES if name in environment), "")
    if is_loopback(host) or any(_covers(entry.strip(), host) for entry in exempt.split(",")):
        return None
    return Proxy(variable, environment[variable])


def _covers(entry: str, host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return bool(entry) and host.endswith(entry.lower())
