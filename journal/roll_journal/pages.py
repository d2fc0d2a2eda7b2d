"""An LMDB 0.9 file seen without LMDB: whether it is safe to map, and where its values lie.

LMDB has no page checksums, and follows a bad pointer to a crash. Its Python binding also loads
every page of a value that it returns, and a replay wants only the index at the start of each.
"""

import os
import struct
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from lmdb.verify import VerifyError, verify

INDEX_BYTES = 8 << 10  # holds the index of most commits

_META = struct.Struct("=40xIH46xHH24xQQQQ")
_PAGE = struct.Struct("=12xH2x")  # where the offsets of the page's nodes end
_NODE = struct.Struct("=IHH")  # a value's size or a child's page, flags, and the key's size
_PAGE_NUMBER = struct.Struct("=Q")
_OVERFLOW = 1  # the node holds the number of the page where its value starts
_MAX_DEPTH = 8


class _Meta(NamedTuple):
    """What is used of each of LMDB's two meta pages."""

    page_size: int
    free_list_flags: int
    flags: int
    depth: int
    entries: int
    root: int
    last_page: int
    transaction: int


class Extent(NamedTuple):
    """Where one value lies in the file."""

    key: int
    offset: int
    size: int


def problem(path: Path) -> str | None:
    """What is wrong with the file's structure, if anything."""
    with path.open("rb") as file:
        _prefetch(file.fileno())
        try:
            if problems := verify(str(path)):  # type: ignore[no-untyped-call]
                return str(problems[0])
            older, newer = _metas(file.fileno())
        except (VerifyError, struct.error) as error:
            return str(error)
        size = file.seek(0, os.SEEK_END)
    # Each transaction adds entries. A wrong id would make LMDB fall back, in silence, to the
    # transaction before the last.
    if (
        newer.transaction != older.transaction + 1
        or newer.entries <= older.entries
        or newer.free_list_flags != older.free_list_flags  # a wrong one aborts the next commit
        or newer.flags
        or older.flags
    ):
        return "its meta pages disagree with its contents"
    # `verify` reads only the first page of a long value.
    if size < (max(older.last_page, newer.last_page) + 1) * newer.page_size:
        return "the file is cut short"
    return None


def extents(descriptor: int) -> list[Extent]:
    """Every value, in order, of a file that has no `problem` and is not being written."""
    meta = _metas(descriptor)[1]
    level = [meta.root]
    for _ in range(min(meta.depth, _MAX_DEPTH) - 1):
        pages = (_read_page(descriptor, meta, number) for number in level)
        children = (_NODE.unpack_from(page, node)[0] for page in pages for node in _nodes(page))
        level = [*dict.fromkeys(children)]  # a damaged tree may have cycles
    found = []
    for number in level:
        page = _read_page(descriptor, meta, number)
        for node in _nodes(page):
            size, flags, key_size = _NODE.unpack_from(page, node)
            key_at = node + _NODE.size
            value_at = key_at + key_size
            if flags & _OVERFLOW:
                offset = _PAGE_NUMBER.unpack_from(page, value_at)[0] * meta.page_size + _PAGE.size
            else:
                offset = number * meta.page_size + value_at
            found.append(Extent(int.from_bytes(page[key_at:value_at]), offset, size))
    return found


def _prefetch(descriptor: int) -> None:
    """Ask the disk for the start of every value at once, rather than wait for each in turn."""
    with suppress(struct.error, OSError, OverflowError, ValueError):  # `verify` names the damage
        for _, offset, size in extents(descriptor):
            os.posix_fadvise(descriptor, offset, min(size, INDEX_BYTES), os.POSIX_FADV_WILLNEED)


def _metas(descriptor: int) -> list[_Meta]:
    """The older, then the newer."""
    even = _Meta(*_META.unpack(os.pread(descriptor, _META.size, 0)))
    odd = _Meta(*_META.unpack(os.pread(descriptor, _META.size, even.page_size)))
    return sorted((even, odd), key=attrgetter("transaction"))


def _read_page(descriptor: int, meta: _Meta, number: int) -> bytes:
    return os.pread(descriptor, min(meta.page_size, 1 << 16), number * meta.page_size)


def _nodes(page: bytes) -> tuple[int, ...]:
    count = (_PAGE.unpack_from(page)[0] - _PAGE.size) // 2
    return struct.unpack_from(f"={count}H", page, _PAGE.size)
