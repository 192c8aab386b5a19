"""Waits until a function's tasks have done all that they can do without news from outside."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any

from handoff_mq.concurrency.clock import BEAT, ticks
from handoff_mq.concurrency.lineage import Trunk, current_branch


class _Activity:
    """Wraps a loop's `call_soon` while anyone is in `settle`, to see which functions are active."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._call_soon: Callable[..., asyncio.Handle] = loop.call_soon
        self._own = vars(loop).get("call_soon")
        self._waiting: dict[asyncio.Future[None], tuple[Trunk, float]] = {}
        self._joined: dict[asyncio.Future[None], tuple[Trunk, float]] = {}
        self._active: set[Trunk] = set()
        vars(loop)["call_soon"] = self
        self._call_soon(self._look, context=Context())

    def __call__(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:
        branch = current_branch.get() if context is None else context.get(current_branch)
        while branch and branch.trunk not in self._active:
            self._active.add(branch.trunk)
            branch = branch.trunk.caller
        return self._call_soon(callback, *args, context=context)

    def wait_for(self, trunk: Trunk) -> asyncio.Future[None]:
        settled = self._loop.create_future()
        self._joined[settled] = trunk, ticks() + 1000 * BEAT
        return settled

    def _look(self) -> None:
        """Wakes a waiter of each function that has gone quiet.

        All that was scheduled before the last look has run by now. So if nothing of a function has
        been scheduled since, nothing of it is left to run. Only one of its waiters is woken, since
        that one may set it going again.
        """
        active, self._active, now = self._active, set(), ticks()
        for settled, (trunk, give_up) in list(self._waiting.items()):
            if trunk not in active or now > give_up or settled.done():
                del self._waiting[settled]
                if not settled.done():
                    settled.set_result(None)
                    active.add(trunk)
        self._waiting, self._joined = self._waiting | self._joined, {}
        if self._waiting:
            self._call_soon(self._look, context=Context())
        elif self._own is None:
            del vars(self._loop)["call_soon"]
        else:
            vars(self._loop)["call_soon"] = self._own


async def settle(trunk: Trunk) -> None:
    """Waits until nothing of the function, or of its steps, is ready to run on this loop.

    It gives up after a while, since a task that spins on `sleep(0)` never settles.
    """
    loop = asyncio.get_running_loop()
    activity = vars(loop).get("call_soon")
    await (activity if isinstance(activity, _Activity) else _Activity(loop)).wait_for(trunk)
