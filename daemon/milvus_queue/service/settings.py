"""Settings: flags override MILVUS_QUEUE_* variables, which override the file."""

import ipaddress
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints
from urllib.parse import urlsplit

import msgspec

from milvus_queue.service import units

EMBEDDED = "embedded"
PREFIX = "MILVUS_QUEUE_"
_OTHER_VARIABLES = {"TOKEN", "SOCKET", "DIR", "CONFIG"}
_ADDED_BY_KUBERNETES = re.compile(r"SERVICE_.*|PORT(_\d+_.*)?")

Count = Annotated[int, msgspec.Meta(ge=1)]


class BadSetting(Exception):
    """The message names the setting and the remedy."""


class Seconds(float):
    """Written as a duration."""


class Bytes(int):
    """Written as a size."""


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Milvus(Section, frozen=True):
    uri: str = EMBEDDED
    token_file: Path | None = None
    ca_file: Path | None = None


class Journal(Section, frozen=True):
    dir: Path | None = None
    roll_cycle: Literal["minutely", "half-hourly", "hourly", "daily"] = "half-hourly"
    min_free: Bytes = Bytes(256_000_000)


class Queue(Section, frozen=True):
    max_pending: Count = 1_000_000
    max_memory: Bytes = Bytes(512_000_000)


class Drain(Section, frozen=True):
    concurrency: Count = 8
    timeout: Seconds = Seconds(15)


class Circuit(Section, frozen=True):
    failures: Count = 5


class Admission(Section, frozen=True):
    capacity: Count = 64
    max_queue: Annotated[int, msgspec.Meta(ge=0)] = 1024
    max_bytes: Bytes = Bytes(128 << 20)
    disabled: bool = False


class Port(Section, frozen=True):
    listen: str = "127.0.0.1:19531"
    cert_file: Path | None = None
    key_file: Path | None = None


class Http(Section, frozen=True):
    listen: str = "off"


class Settings(Section, frozen=True):
    milvus: Milvus = Milvus()
    journal: Journal = Journal()
    queue: Queue = Queue()
    drain: Drain = Drain()
    circuit: Circuit = Circuit()
    admission: Admission = Admission()
    port: Port = Port()
    http: Http = Http()

    def with_live_values_of(self, new: "Settings") -> "Settings":
        replace = msgspec.structs.replace
        return replace(
            self,
            journal=replace(self.journal, min_free=new.journal.min_free),
            queue=replace(self.queue, max_pending=new.queue.max_pending),
            drain=new.drain,
            circuit=new.circuit,
            admission=new.admission,
        )


@dataclass(frozen=True)
class Sources:
    file: Path | None = None
    flags: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # None means not given
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)

    def load(self) -> Settings:
        values = self._read_file()
        for layer in (self._read_environment(), self.flags):
            for section, given in layer.items():
                chosen = {key: value for key, value in given.items() if value is not None}
                if isinstance(values.setdefault(section, {}), dict):
                    values[section] |= chosen
        try:
            settings = msgspec.convert(values, Settings, strict=False, dec_hook=self._decode)
        except msgspec.ValidationError as error:
            where = (
                str(error).replace("`$.", "`").replace("Object contains unknown field", "no key")
            )
            raise BadSetting(f"bad setting in {self.file or 'the environment'}: {where}") from None
        if self.file and "uri" not in values.get("milvus", {}):
            raise BadSetting(
                f'{self.file} needs uri under [milvus]: "http://HOST:19530", or "{EMBEDDED}"'
            )
        address(settings.port.listen, "port.listen")
        address(settings.http.listen, "http.listen")
        milvus = msgspec.structs.replace(settings.milvus, uri=_canonical_uri(settings.milvus.uri))
        return msgspec.structs.replace(settings, milvus=milvus)

    def _read_file(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.file.read_text("utf-8-sig")) if self.file else {}
        except (OSError, ValueError) as error:
            raise BadSetting(f"cannot read {self.file} as UTF-8 TOML: {error}") from None

    def _read_environment(self) -> dict[str, dict[str, str]]:
        values: dict[str, dict[str, str]] = {}
        sections = get_type_hints(Settings)
        for variable, value in self.environment.items():
            name = variable.removeprefix(PREFIX)
            if name == variable or name in _OTHER_VARIABLES or _ADDED_BY_KUBERNETES.fullmatch(name):
                continue
            section, _, key = name.lower().partition("_")
            if section not in sections or key not in sections[section].__struct_fields__:
                raise BadSetting(
                    f"{variable} is not a setting; they are named like {PREFIX}DRAIN_TIMEOUT"
                )
            values.setdefault(section, {})[key] = value
        return values

    def _decode(self, kind: type, value: Any) -> Any:
        if kind is Seconds:
            if seconds := units.duration(str(value)):
                return Seconds(seconds)
            raise ValueError("must be longer than 0")
        if kind is Bytes:
            return Bytes(units.size(f"{value}B" if str(value).isdecimal() else str(value)))
        return (self.file.parent if self.file else Path()) / Path(value).expanduser()

    def token(self, settings: Settings) -> str | None:
        if token := self.environment.get(f"{PREFIX}TOKEN", "").strip():
            return token
        if path := settings.milvus.token_file:
            if (
                token := read_secret(path, "milvus.token_file")
                .decode("utf-8-sig", "replace")
                .strip()
            ):
                return token
            raise BadSetting(f"milvus.token_file {path} is empty; put the token in it")
        credentials = self.environment.get("CREDENTIALS_DIRECTORY")
        if credentials and (credential := Path(credentials, "token")).exists():
            return (
                read_secret(credential, "the token credential").decode("utf-8-sig").strip() or None
            )
        return None


def read_secret(path: Path, setting: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadSetting(f"cannot read {setting}: {error}") from None


def address(listen: str, setting: str = "listen") -> tuple[str, int] | None:
    """The host and port, or None for `off`."""
    if listen.lower() == "off":
        return None
    host, _, port = listen.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise BadSetting(f"{setting} is {listen!r}; write HOST:PORT, like 127.0.0.1:19531, or off")
    return "127.0.0.1" if host.lower() == "localhost" else host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _canonical_uri(uri: str) -> str:
    """One spelling for each Milvus, since the journal remembers which one it feeds."""
    uri = uri.strip()
    if uri.lower() == EMBEDDED or uri.startswith("unix:"):
        return EMBEDDED if uri.lower() == EMBEDDED else uri
    try:
        parts = urlsplit(uri if "://" in uri or ":" not in uri else f"http://{uri}")
        scheme, host = {"tcp": "http"}.get(parts.scheme, parts.scheme), parts.hostname
        port = parts.port or (443 if scheme == "https" else 19530)
    except ValueError:
        host = None
    if not host or scheme not in ("http", "https") or parts.path.strip("/") or "@" in uri:
        # The value is not repeated, as it may hold a password.
        raise BadSetting(
            f'milvus.uri must be http://HOST:PORT, https://HOST:PORT or "{EMBEDDED}", with no '
            "path or password; the token goes in token_file, and callers name the database"
        )
    host = "127.0.0.1" if host == "localhost" else f"[{host}]" if ":" in host else host
    return f"{scheme}://{host}:{port}"


@dataclass
class Live:
    """The settings in force. Read `now` at each use: it is replaced when the file changes."""

    now: Settings
    error: str | None = None  # why the file's latest edit was not applied
