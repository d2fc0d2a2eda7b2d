"""All that the daemon is started with, read and checked before anything is touched."""

from dataclasses import dataclass, field
from pathlib import Path

from milvus_queue.core.settings import BadSetting, Settings
from milvus_queue.process.settings import (
    Sources,
    address,
    is_loopback,
    read_secret,
)

_SOCKET_PATH_BYTES = 107


@dataclass(frozen=True)
class Launch:
    directory: Path
    socket: Path
    sources: Sources = field(repr=False)  # the environment may hold the token
    settings: Settings
    token: str | None = field(repr=False)
    tls: tuple[bytes, bytes] | None = field(repr=False)  # the port's key and certificate
    authority: bytes | None  # the certificate that signs Milvus's

    @classmethod
    def prepare(cls, directory: Path, socket: Path, sources: Sources) -> "Launch":
        settings = sources.load()
        token, port, milvus = sources.token(settings), settings.port, settings.milvus
        if len(bytes(socket)) > _SOCKET_PATH_BYTES:
            raise BadSetting(f"{socket} is too long for a Unix socket; choose a shorter --dir")
        if bool(port.cert_file) != bool(port.key_file):
            raise BadSetting("TLS on the port needs both port.cert_file and port.key_file")
        tls = None
        if port.key_file and port.cert_file:
            tls = (
                read_secret(port.key_file, "port.key_file"),
                read_secret(port.cert_file, "port.cert_file"),
            )
        listen = address(port.listen)
        if listen and not is_loopback(listen[0]) and not (token and tls):
            raise BadSetting(
                f"refusing to listen on {port.listen}: beyond loopback, the port needs a token "
                "([milvus] token_file) and TLS ([port] cert_file and key_file)"
            )
        authority = read_secret(milvus.ca_file, "milvus.ca_file") if milvus.ca_file else None
        return cls(directory, socket, sources, settings, token, tls, authority)
