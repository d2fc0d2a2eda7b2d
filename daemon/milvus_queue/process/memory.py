"""Keeping a long-running daemon's memory flat."""

import ctypes
import gc

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc only


def give_back() -> None:
    gc.collect()  # under a light load, the raised threshold takes hours to reach
    if _malloc_trim:
        _malloc_trim(0)  # buffers of many sizes leave holes in the heap, which glibc would keep
