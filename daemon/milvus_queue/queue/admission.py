"""The core's limiter, for tasks: `async with admission.admit(size)`."""

import asyncio
from contextvars import ContextVar

import structlog

from milvus_queue.core.admission import Bounds, Grant, Limiter
from milvus_queue.core.errors import Overloaded
from milvus_queue.core.settings import Settings
from milvus_queue.process import logs

log = structlog.get_logger()


def bounds_of(settings: Settings) -> Bounds:
    given = settings.admission
    return Bounds(given.capacity, given.max_queue, given.max_bytes, given.disabled)


class Admission:
    def __init__(self, name: str, settings: Settings) -> None:
        self.limiter = Limiter(name, bounds_of(settings))
        self.now = asyncio.get_running_loop().time
        self.held: ContextVar[Grant | None] = ContextVar(name, default=None)

    def admit(self, size: int) -> "_Admitted":
        """Raises `Overloaded` when the call is shed. Inside another admit, it shares that grant."""
        return _Admitted(self, size)

    def configure(self, settings: Settings) -> None:
        self.limiter.rebound(bounds_of(settings), self.now())


class _Admitted:
    __slots__ = ("_admission", "_grant", "_size")

    def __init__(self, admission: Admission, size: int) -> None:
        self._admission, self._size = admission, size
        self._grant: Grant | None = None

    async def __aenter__(self) -> None:
        admission = self._admission
        if (parent := admission.held.get()) and parent.active:
            return
        limiter = admission.limiter
        try:
            self._grant = grant = limiter.ask(self._size, admission.now())
        except Overloaded as error:
            if logs.is_due(limiter.shed):
                log.warning("call shed", total=limiter.shed, reason=str(error))
            raise
        admission.held.set(grant)
        if not grant.active:
            turn = asyncio.Event()
            grant.on_active = turn.set
            try:
                await turn.wait()
            except BaseException:
                await self.__aexit__()
                raise

    async def __aexit__(self, *_: object) -> None:
        if self._grant:
            self._admission.limiter.release(self._grant, self._admission.now())
