"""Lets code that waits for another handoff lend its worker's slot, from any thread or loop."""

import asyncio
import concurrent.futures
import math
from contextvars import ContextVar
from typing import Protocol, Self

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.threads import call_soon
from handoff_mq.errors import LeaseLost
from handoff_mq.model.records import Record

_OVERTIME_SECONDS = 3


class Lender(Protocol):
    """The slot of a running handler or sink. Its methods are called on its own loop."""

    loop: asyncio.AbstractEventLoop
    has_stepped_aside: bool
    """Its work was handed back, to make way for what it waits for."""

    def lend(self, wait: "Wait", awaited: Record | None) -> None:
        """The wait has begun, or the record that it waits for has changed."""

    def take_back(self, wait: "Wait") -> None:
        """The wait is over. End it once its code may go on."""

    def take_back_now(self, wait: "Wait") -> None:
        """The wait's code has gone on, whether or not a slot was free."""


current_slot: ContextVar[Lender | None] = ContextVar("handoff_mq_slot", default=None)


class Wait:
    """Put `async with` around a polling loop, and call `lend` before each pause.

    Leaving the block waits for a slot again. So that timeouts keep their meaning, that lasts only
    a few seconds past `give_up` (in `ticks`) or a cancellation.
    """

    def __init__(self, slot: Lender | None, give_up: float = math.inf) -> None:
        self.was_cancelled = False
        self._is_leaving = False
        self._slot = slot
        self._give_up = give_up
        self.awaited: Record | None = None
        # Pending until the worker's loop has lent the slot, and finished once it is back.
        self._loan: concurrent.futures.Future[None] | None = None

    def lend(self, awaited: Record | None = None) -> None:
        """`awaited` is the record as it was just read, which the worker will start first."""
        if (slot := self._slot) is None:
            return
        if slot.has_stepped_aside:
            raise LeaseLost("this attempt was handed back, so that what it waits for can run")
        if self._loan is None or _token(awaited) != _token(self.awaited):
            self._loan, self.awaited = self._loan or concurrent.futures.Future(), awaited
            call_soon(slot.loop, slot.lend, self, awaited)

    def leave_at_once(self) -> None:
        """The work is on its way out of the worker, and needs no slot for that."""
        self._is_leaving = True

    def begin(self) -> bool:
        """For the lender. False if the wait was over before the worker's loop heard of it."""
        return self._loan is not None and self._loan.set_running_or_notify_cancel()

    def end(self) -> None:
        """For the lender: the code that waited may go on."""
        assert self._loan is not None
        self._loan.set_result(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Wait for a slot again, if one was lent.

        A handler that blocks the worker's loop has lent nothing, since that loop never ran `lend`.
        Waiting for that loop would be a deadlock.
        """
        if self._slot is None or self._loan is None or self._loan.cancel():
            return
        slot, loan = self._slot, self._loan
        try:
            if kind is not GeneratorExit and not self._is_leaving:
                self.was_cancelled = kind is asyncio.CancelledError
                call_soon(slot.loop, slot.take_back, self)
                await self._until_back(asyncio.wrap_future(loan))
        finally:
            if not loan.done():
                call_soon(slot.loop, slot.take_back_now, self)

    async def _until_back(self, back: asyncio.Future[None]) -> None:
        left = 0 if self.was_cancelled else max(self._give_up - ticks(), 0) / 1000
        try:
            await asyncio.wait(
                [back], timeout=None if left == math.inf else left + _OVERTIME_SECONDS
            )
        finally:
            back.cancel()


def _token(record: Record | None) -> int | None:
    return record.token if record else None
