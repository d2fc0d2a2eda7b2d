from contextlib import ExitStack

import pytest

from milvus_queue.client.protocol import Call
from tests.reads.rig import Rig
from tests.support.standin import StandIn


@pytest.fixture
def rigs():
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Rig(*args, **options))


@pytest.fixture(scope="module")
def shared_rig():
    with StandIn() as standin, Rig(standin, ["mirrored_*"]) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    """One daemon for a whole file, so use `name`. It mirrors names that start with `mirrored_`."""
    yield shared_rig
    print(shared_rig.daemon.log_text()[-4000:])
    shared_rig.milvus.faults.clear()
    shared_rig.queue.ask(Call("clear", {"lane": None}))
    shared_rig.pause(False)
    shared_rig.recover()
