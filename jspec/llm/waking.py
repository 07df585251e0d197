"""Lets asyncio tasks wait for the engine's thread, at one wake-up of their loop for a step.

`asyncio.wrap_future` wakes the loop for each request, by a system call in the engine's thread.
"""

import asyncio
import collections
import weakref
from concurrent.futures import Future


class _Waker:
    """For one event loop."""

    def __init__(self) -> None:
        self._due: collections.deque[asyncio.Future[None]] = collections.deque()
        self._is_scheduled = False

    def wake(self, waiter: asyncio.Future[None]) -> None:
        """From any thread."""
        self._due.append(waiter)
        if not self._is_scheduled:
            self._is_scheduled = True
            try:
                waiter.get_loop().call_soon_threadsafe(self._wake_all)
            except RuntimeError:  # the loop is closed, so nobody waits
                self._due.clear()
                self._is_scheduled = False

    def _wake_all(self) -> None:
        self._is_scheduled = False  # first, so that none which comes meanwhile is missed
        while self._due:
            if not (waiter := self._due.popleft()).cancelled():
                waiter.set_result(None)


_wakers = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waker]()


def when_done(change: Future[None]) -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    waker, waiter = _wakers.get(loop) or _wakers.setdefault(loop, _Waker()), loop.create_future()
    change.add_done_callback(lambda _: waker.wake(waiter))
    return waiter
