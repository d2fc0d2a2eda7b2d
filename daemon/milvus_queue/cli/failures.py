"""Every expected failure becomes one message and a sysexits code."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

# By name, so that the modules that define them need not be imported.
_CODES = {
    "BadSetting": os.EX_CONFIG,
    "InvalidWrite": os.EX_DATAERR,
    "InvalidRequest": os.EX_DATAERR,
    "Damaged": os.EX_DATAERR,
    "UnknownFormat": os.EX_DATAERR,
    "WalkFailed": os.EX_TEMPFAIL,
    "QueueFull": os.EX_TEMPFAIL,
    "Overloaded": os.EX_TEMPFAIL,
    "Locked": os.EX_TEMPFAIL,
    "DaemonUnavailable": os.EX_UNAVAILABLE,
    "MilvusAway": os.EX_UNAVAILABLE,
    "Forbidden": os.EX_NOPERM,
    "PermissionError": os.EX_NOPERM,
    "FileNotFoundError": os.EX_NOINPUT,
    "QueueError": os.EX_IOERR,
    "JournalError": os.EX_IOERR,
    "OSError": os.EX_IOERR,
    "KeyboardInterrupt": 128 + signal.SIGINT,
}
_NEXT_STEPS = {
    "Damaged": "Put back any segment that was moved. Otherwise stop the daemon and run "
    "`milvus-queue repair`, which keeps the original and names what is lost.",
    "NoSpace": "Free some space on that disk, and try again.",
    "PermissionError": "Run it as root or as the daemon's user.",
}


class Failure(click.ClickException):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # type: ignore[misc]


def failure_of(error: BaseException, *more: str) -> Failure | None:
    """None for a fault of our own, which deserves its traceback."""
    names = [kind.__name__ for kind in type(error).__mro__]
    codes = [error.exit_code] if isinstance(error, Failure) else []
    codes += [_CODES[name] for name in names if name in _CODES]
    steps = [_NEXT_STEPS[name] for name in names if name in _NEXT_STEPS]
    return Failure("\n".join([what_of(error), *steps, *more]), codes[0]) if codes else None


def what_of(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else str(error)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects
    except KeyboardInterrupt:
        sys.exit(_CODES["KeyboardInterrupt"])  # the usual way to end --watch and --follow
    except Exception as error:
        raise failure_of(error) or error from None
