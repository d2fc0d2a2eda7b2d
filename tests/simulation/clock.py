"""An event loop whose time jumps to the next timer, so that days pass in moments."""

import asyncio


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector = self
        # Far above a float's rounding after days, or a timer could be due and never fire.
        self._clock_resolution = 1e-7
        self._unfinished = set()

    def create_task(self, coro, **options):
        """A dead daemon's tasks are kept, or the collector would unwind them at a random time."""
        self._unfinished.add(task := super().create_task(coro, **options))
        task.add_done_callback(self._unfinished.discard)
        return task

    def call_exception_handler(self, context):
        """A daemon that dies inside a callback unwinds it by a cancellation."""
        if not isinstance(context.get("exception"), asyncio.CancelledError):
            super().call_exception_handler(context)

    def time(self):
        return self._now

    def skip(self, seconds):
        self._now += seconds

    def select(self, timeout):
        if timeout is None:
            raise AssertionError("every task is waiting, and no timer is set")
        # Work takes a little time too, so code that spins cannot stop the clock.
        self._now += max(timeout, 1e-6)
        return ()

    def _process_events(self, events):
        """There is no I/O."""

    def _write_to_self(self):
        """There is no other thread to be woken by."""


def simulate(coroutine):
    with asyncio.Runner(loop_factory=VirtualLoop, debug=False) as runner:
        try:
            return runner.get_loop().run_until_complete(coroutine)
        finally:
            runner.run(_end_every_task())


async def _end_every_task():
    """As the end of a process would. Some tasks put off their first cancellation."""
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.sleep(0)
