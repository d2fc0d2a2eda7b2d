"""What this server can do. `dialect.py` says which release brought each feature.

A server drops request fields that it does not know, and says nothing. So sending an option to a
server that lacks it does not fail: it stores something else. An unknown version therefore has no
optional feature, until `[milvus] version` states one.
"""

import re
from functools import lru_cache
from typing import Any

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import PARTIAL_ROW_OPS, Write
from milvus_queue.milvus.dialect import Dialect, Feature, Grammar, Release
from milvus_queue.milvus.lite.dialect import VERSION_PREFIX, Lite
from milvus_queue.milvus.proto import common

# As in `2.6.11`, `v2.3.5-dev`, `pkg/v2.5.5`, `2.6-DATE-HASH` and `Compatible with Milvus 2.5`.
_RELEASE = re.compile(r"(^|/|Milvus )v?(\d{1,2})\.(\d{1,3})(?:\.(\d{1,4}))?(?!\d)")
_NEWEST = 9999
_FULL, _LITE = Dialect(), Lite()


class Server:
    """What Milvus said of itself when it last answered, and what follows from that."""

    def __init__(self, stated_version: str | None = None) -> None:
        self._stated_version = stated_version
        self.version = ""
        self.info = b""  # its ServerInfo
        self.wants_token = False  # it refused the daemon's token, or the lack of one

    @property
    def greeting(self) -> Any:
        """What is kept on disk with the catalog."""
        return self.version, self.info, self.wants_token

    @greeting.setter
    def greeting(self, saved: Any) -> None:
        self.version, self.info, self.wants_token = saved

    @property
    def dialect(self) -> Dialect:
        return _LITE if self.version.startswith(VERSION_PREFIX) else _FULL

    @property
    def release(self) -> Release | None:
        return _release(self._stated_version or "", self.version, self.info)

    @property
    def grammar(self) -> Grammar:
        return self.dialect.grammar(self.release)

    def has(self, feature: Feature) -> bool:
        if (features := self.dialect.features) is not None:
            return feature in features
        return (self.release or (0, 0, 0)) >= feature.value.since

    def may_have(self, feature: Feature) -> bool:
        return self.has(feature) or (self.dialect.features is None and self.release is None)

    def require(self, write: Write) -> None:
        """Raises `InvalidWrite` if the write uses a feature that this server would ignore."""
        if write.field_ops:
            self._require(Feature.FIELD_OPS, "read the row, change it, and upsert it")
        if write.op in PARTIAL_ROW_OPS:
            self._require(Feature.PARTIAL_UPDATE, "upsert the whole row")
        if write.namespace is not None:
            self._require(Feature.NAMESPACES, "name none")

    def _require(self, feature: Feature, instead: str) -> None:
        if self.has(feature):
            return
        since = ".".join(map(str, feature.value.since))
        if self.dialect.features is not None:
            found = f"{self.dialect.name} would ignore it"
        elif self.release:
            found = f"this is {'.'.join(map(str, self.release)).removesuffix(f'.{_NEWEST}')}"
            instead += ", or correct the release in [milvus] version"
        else:
            found = f"the version {self.version!r:.60} cannot be read"
            instead = f"state the release in [milvus] version, or {instead}"
        raise InvalidWrite.at(f"{feature.value.name} needs Milvus {since}, and {found}; {instead}")


@lru_cache(maxsize=4)
def _release(stated: str, version: str, info: bytes) -> Release | None:
    """Hosted services hide the version, and may name it in their build tags instead."""
    for text in (stated, version, common.ServerInfo.FromString(info).build_tags):
        if found := _RELEASE.search(text):
            # A service that names only a line keeps to the newest release in it.
            return int(found[2]), int(found[3]), int(found[4] or _NEWEST * (found[1] == "Milvus "))
    return None
