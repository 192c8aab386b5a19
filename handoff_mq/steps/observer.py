"""The points at which `Sandbox` looks in on running work."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from handoff_mq.records.execution import Execution
from handoff_mq.store.leases import Lease


class Observer:
    """Does nothing outside a sandbox."""

    def watch(self, attempt: Any, function: Awaitable[Any]) -> Awaitable[Any]:
        """Returns what to await in place of a handler's or publisher's function."""
        return function

    async def at_step(self, lease: Lease[Execution], step: str, moment: str) -> None:
        """A step is `before` its function, `during` it (not yet recorded), or `after`."""

    async def pause(self, seconds: float) -> None:
        """Waits between two tries of a step."""
        await asyncio.sleep(seconds)

    def wants_replay(self, lease: Lease[Execution]) -> bool:
        """Whether a handler that has returned is to be called once more before it completes."""
        return False

    def failed(self, error: BaseException) -> None:
        """A handler or sink has raised."""
