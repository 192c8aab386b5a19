"""One poll for all the callers that wait for a record to change."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from handoff_mq.concurrency.tasks import cancel, wait_for
from handoff_mq.records.records import RECORD_KINDS, Record
from handoff_mq.records.rows import ABSENT
from handoff_mq.records.status import DeliveryStatus, Kind
from handoff_mq.store.port import RowKey

log = logging.getLogger("handoff_mq")

POLL_SECONDS = 0.25
_MOST_PER_QUESTION = 2000


class Watch(NamedTuple):
    """What one caller waits for."""

    handoff_id: str
    seen: Record | None
    """The record as it was last read, or None if the handoff had none."""
    is_over: Callable[[], bool]
    """A reason to stop waiting that is not in the store. It is called at each poll."""


class Lookout:
    """Compares tokens, so a record is read and decoded only after it has changed."""

    def __init__(self, tokens: Callable[[Sequence[RowKey]], Awaitable[list[int]]]) -> None:
        self._tokens = tokens
        self._watches: dict[asyncio.Event, Watch] = {}
        self._expected: dict[asyncio.Event, list[tuple[RowKey, int]]] = {}
        self._polling: asyncio.Task[None] | None = None

    async def wait(self, watch: Watch, seconds: float) -> None:
        """Return when the caller should read its handoff again, and after `seconds` at most."""
        woken, tokens = asyncio.Event(), _tokens_to_watch(watch.seen)
        self._watches[woken] = watch
        self._expected[woken] = [((watch.handoff_id, kind), one) for kind, one in tokens.items()]
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._run(), context=contextvars.Context())
            self._polling.add_done_callback(self._wake_all)
        try:
            await wait_for(woken, seconds)
        finally:
            del self._watches[woken], self._expected[woken]

    async def close(self) -> None:
        await cancel([self._polling] if self._polling else [])

    async def _run(self) -> None:
        try:
            while self._watches:
                await asyncio.sleep(POLL_SECONDS)
                await self._poll()
        except Exception as error:
            log.debug("the waiting callers will each read for themselves, after: %s", error)

    def _wake_all(self, _: object) -> None:
        for woken in self._watches:
            woken.set()

    async def _poll(self) -> None:
        for woken in [woken for woken, watch in self._watches.items() if watch.is_over()]:
            woken.set()
        rows = [(woken, *one) for woken, expected in self._expected.items() for one in expected]
        for at in range(0, len(rows), _MOST_PER_QUESTION):
            some = rows[at : at + _MOST_PER_QUESTION]
            found = await self._tokens([key for _, key, _ in some])
            for (woken, _, expected), token in zip(some, found, strict=True):
                if token != expected:
                    woken.set()


def _tokens_to_watch(seen: Record | None) -> dict[Kind, int]:
    """The record's own token, and the absence of any later record that would decide instead."""
    if seen is None:
        return dict.fromkeys(RECORD_KINDS, ABSENT)
    if seen.kind is Kind.DELIVERY and seen.status is not DeliveryStatus.DELIVERED:
        return {seen.kind: seen.token}  # the write that adds an execution changes this too
    later = RECORD_KINDS[RECORD_KINDS.index(seen.kind) + 1 :]
    return {seen.kind: seen.token} | dict.fromkeys(later, ABSENT)
