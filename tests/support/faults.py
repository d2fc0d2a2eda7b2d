"""Ways to make the stand-in misbehave, as `standin.faults.<command>`.

    fail(code, reason=...)            an error in the body; nothing is applied
    answer(reply)                     this message, or these bytes; nothing is applied
    abort(grpc.StatusCode.X)          a gRPC error; nothing is applied
    drop_reply(hang=False)            apply, then give UNAVAILABLE, or hang until the caller leaves
    delay(seconds)                    wait, then carry on
    stall()                           hold calls, even past their deadline, until `release`
    freeze()                          stall every call
    refuse_key(key, code=1100)        fail any write that names this primary key
    clear()                           end every fault; held calls go on and are applied

Each takes `method` (a name or several, such as WRITES), `collection`, `when` (a predicate on the
parsed request) and `times`. By default a fault hits every call, probes included, until it is
cleared. If several match, the oldest wins. Each returns a `Fault`, which has `hits`, `wait()`,
`clear()` and `release(apply=True)`, and clears itself at the end of a `with` block.
"""

import threading
import time

import grpc

from tests.support.model import Code, refused
from tests.support.waiting import wait_until

WRITES = ("Insert", "Upsert", "Delete")
PROBES = ("GetComponentStates", "GetVersion", "Connect")
READS = ("Query", "Search", "HybridSearch")


class Fault:
    def __init__(self, act, *, method=None, collection=None, when=None, times=None, keys=None):
        self.act = act
        self.hits = 0
        self._methods = (method,) if isinstance(method, str) else method
        self._collection = collection
        self._when = when
        self._times = times
        self._keys = keys
        self._cleared = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.clear()

    def matches(self, call):
        return (
            not self._cleared
            and self.hits != self._times
            and (self._methods is None or call.method in self._methods)
            and self._collection in (None, call.collection)
            and (self._keys is None or not self._keys.isdisjoint(call.keys))
            and (self._when is None or self._when(call.request))
        )

    def wait(self, hits=1, timeout=10):
        wait_until(lambda: self.hits >= hits, timeout, what=f"the fault to hit {hits} calls")

    def clear(self):
        self._cleared = True


class Stall(Fault):
    def __init__(self, **match):
        super().__init__(self._hold, **match)
        self._held = []
        self._apply = True
        self._changed = threading.Condition()

    def release(self, apply=True):
        """End the fault, and return once the held calls have been applied, in order, or lost."""
        with self._changed:
            self._apply = apply
            super().clear()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._held)

    def clear(self):
        self.release(self._apply)

    def lose_held_calls(self):
        with self._changed:
            self._held.clear()
            self._changed.notify_all()

    def _hold(self, call, context, proceed):
        with self._changed:
            self._held.append(call)
            self._changed.wait_for(
                lambda: call not in self._held or (self._cleared and self._held[0] is call)
            )
            if call in self._held:
                self._held.remove(call)
                self._changed.notify_all()
                if self._apply:
                    return proceed()
        return context.abort(grpc.StatusCode.UNAVAILABLE, "the stalled call was lost")


class Faults:
    def __init__(self):
        self._faults = []

    def fail(self, code, reason="injected failure", **match):
        return self._add(Fault(lambda call, *_: refused(call.method, code, reason), **match))

    def answer(self, reply, **match):
        return self._add(Fault(lambda *_: reply, **match))

    def abort(self, status=grpc.StatusCode.UNAVAILABLE, reason="injected failure", **match):
        return self._add(Fault(lambda call, context, _: context.abort(status, reason), **match))

    def drop_reply(self, hang=False, **match):
        def act(call, context, proceed):
            proceed()
            ended = threading.Event()
            if hang and context.add_callback(ended.set):
                ended.wait()
            context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")

        return self._add(Fault(act, **match))

    def delay(self, seconds, **match):
        def act(call, context, proceed):
            time.sleep(seconds)
            return proceed()

        return self._add(Fault(act, **match))

    def stall(self, **match):
        return self._add(Stall(**match))

    def freeze(self):
        return self.stall()

    def refuse_key(self, key, code=Code.INVALID, reason="injected bad row", **match):
        return self.fail(code, reason, keys={key}, **match)

    def clear(self):
        faults, self._faults = self._faults, []
        for fault in faults:
            fault.clear()

    def claim(self, call):
        """The fault that this call runs into, if any."""
        for fault in self._faults:
            if fault.matches(call):
                fault.hits += 1
                return fault
        return None

    def lose_held_calls(self):
        for fault in self._faults:
            if isinstance(fault, Stall):
                fault.lose_held_calls()

    def _add(self, fault):
        self._faults.append(fault)
        return fault
