"""Stores what a handler emits, in batches, under its lease.

Events that are still in memory ride along with any other write of the execution. So a step's events
are stored no later than its record, and the last ones with the end of the attempt.
"""

import contextvars
import threading
from collections import deque

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import GLANCE
from handoff_mq.concurrency.retries import HANDLER, LockTimeout, log_failure
from handoff_mq.concurrency.tasks import next_beat
from handoff_mq.errors import LeaseLost, TooLarge, TooManyEvents
from handoff_mq.events import rules as events
from handoff_mq.events.event_log import standing
from handoff_mq.events.rules import CUT, OWN_CODE, Emitted, Stream
from handoff_mq.outbox.access import Direct
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records.execution import Execution
from handoff_mq.records.rows import NO_CHANGE, Change, PartKey, Parts
from handoff_mq.store.leases import Lease
from handoff_mq.store.repository import Repository

_UNLESS_LOCKED = HANDLER._replace(lock=0)
"""A write of events gives up at a lock. The lock may be held by the handler's own transaction,
whose completion is about to wait for this write."""


class _NothingToWrite(Exception):
    """Another write has taken the events along, or the completion is about to."""


class Emitter:
    """One attempt's events. Any thread may use it."""

    def __init__(self, lease: Lease[Execution], payloads: Payloads) -> None:
        stream = lease.record.stream or Stream()
        self.is_held = False
        """The execution is being completed, so its token must not change."""
        self._lease = lease
        self._payloads = payloads
        self._lock = threading.Lock()
        self._pending: list[Emitted] = []
        self._before = stream.events
        """How many events precede the pending ones."""
        self._size = stream.size
        self._unsettled = set(stream.unsettled)
        self._cut: set[str] = set()
        """The steps whose readers have been told of a gap."""
        self._is_flushing = False
        self._said: deque[tuple[int, bytes]] = deque()
        """What the handler's own code said before and has yet to say again, with the cursors."""
        lease.rider = self._ride

    async def recall(self) -> None:
        """Reads what the handler's own code has emitted, so that a replay does not repeat it."""
        record = self._lease.record
        if record.stream and (first := record.stream.unsettled.get(OWN_CODE)):
            load = Direct(self._lease.repository(), HANDLER).load
            found = await standing(
                load, self._payloads, record.envelope, record.stream, OWN_CODE, first
            )
            self._said = deque(found)

    def retract_unsaid(self) -> None:
        """Retracts the earlier events that the replay has gone past without emitting them again."""
        with self._lock:
            self._retract_unsaid()

    def _retract_unsaid(self) -> None:
        if self._said:
            self._add(Emitted(OWN_CODE, self._said[0][0]))
            self._said.clear()

    def emit(self, step: str, data: bytes) -> None:
        with self._lock:
            if step == OWN_CODE and self._said:
                if self._said[0][1] == data:
                    self._said.popleft()
                    return
                self._retract_unsaid()
            if (size := self._size + len(data)) > events.MOST_BYTES:
                raise TooLarge("handoff's stream of events", size, events.MOST_BYTES, "ctx.emit")
            if self._before + len(self._pending) >= events.MOST_EVENTS and data != CUT:
                raise TooManyEvents(events.MOST_EVENTS)
            self._size = size
            self._unsettled.add(step)
            self._add(Emitted(step, data))

    def cut(self, step: str) -> bool:
        """Marks a step's first gap, even in a full stream. False if it has been marked."""
        with self._lock:
            if step in self._cut:
                return False
            self._cut.add(step)
        self.emit(step, CUT)
        return True

    def retract(self, step: str) -> None:
        """Retracts the events of a step that is about to run again, if it has any."""
        with self._lock:
            if step in self._unsettled:
                self._unsettled.remove(step)
                self._cut.discard(step)
                self._add(Emitted(step, 0))

    def _add(self, event: Emitted) -> None:
        self._pending.append(event)
        if not self._is_flushing:
            self._is_flushing = True
            contextvars.Context().run(bridge.submit, self._flush())

    def _unstored(self, record: Execution) -> list[Emitted]:
        """Returns the events that this record does not have yet. Call it with the lock held."""
        count = record.stream.events if record.stream else 0
        del self._pending[: count - self._before]
        self._before = max(count, self._before)
        return self._pending

    def _ride(self, record: Execution) -> tuple[Execution, Parts]:
        """Adds the pending events to a write of the execution. The lease calls it for each one."""
        with self._lock:
            pending = self._unstored(record).copy()
        stream, most = record.stream or Stream(), events.CURSORS_PER_BATCH - 1
        parts: dict[PartKey, bytes] = {}
        for at in range(0, len(pending), most):
            stream, batch = stream.after(pending[at : at + most])
            key = events.batch_key(record.envelope.id, stream.batches)
            parts[key] = self._payloads.seal(key, batch)
        return record.changed(stream=stream) if parts else record, parts

    async def _flush(self) -> None:
        while True:
            await next_beat(GLANCE)  # all handlers write together, and share a round trip
            with self._lock:
                is_over = self.is_held or not self._lease.is_open
                if is_over or not self._unstored(self._lease.record):
                    self._is_flushing = False
                    return
            try:
                await self._lease.advance(self._build, _UNLESS_LOCKED)
            except (_NothingToWrite, LeaseLost, LockTimeout):
                pass  # the next beat sees how things stand
            except Exception as error:
                log_failure(error)

    async def _build(
        self, _: Repository, old: Execution, lease_end: int
    ) -> tuple[Execution, Change]:
        """Makes a write that only carries events. `old` has had them added by `_ride`."""
        if self.is_held or old is self._lease.record:
            raise _NothingToWrite
        return old.progressed(lease_end), NO_CHANGE
