"""Log lines: readable on a terminal, JSON anywhere else."""

import logging
import sys
from contextlib import suppress
from typing import Any

import structlog

from milvus_queue.process import systemd

_SYSLOG_PRIORITIES = {"critical": 2, "error": 3, "exception": 3, "warning": 4}


class _Stderr:
    """A log that cannot be written, as on a full disk, must not stop the queue."""

    def _write(self, line: str) -> None:
        with suppress(OSError, ValueError):
            print(line, file=sys.stderr, flush=True)

    info = warning = error = exception = critical = _write


def configure() -> None:
    processors: list[Any] = [structlog.processors.add_log_level]
    if sys.stderr.isatty():
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False)]
        plain = structlog.dev.plain_traceback  # the richer ones print locals, tokens among them
        processors += [structlog.dev.ConsoleRenderer(exception_formatter=plain)]
    else:
        journald = systemd.logs_to_journald()
        processors += [] if journald else [structlog.processors.TimeStamper("iso")]
        processors += [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
        if journald:
            processors += [lambda _, level, line: f"<{_SYSLOG_PRIORITIES.get(level, 6)}>{line}"]
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: _Stderr(),
    )
