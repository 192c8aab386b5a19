"""Where to start reading each queue while an old snapshot keeps its dead rows in the index.

Every row that leaves a queue leaves an index entry at the queue's head. PostgreSQL normally learns
to skip those. While an old snapshot could still see them, each look from the start reads them all.
"""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

from handoff_mq.records.durations import describe
from handoff_mq.records.rows import Row
from handoff_mq.store.port import Finding, Heads, Take

START = -(2**63)
ROUND_MS = 1000
"""How long bookmarks last, and so how long they can hide a row that was committed behind them."""

# A sender dates a row and commits it a moment later, so a bookmark stays this far in the past.
_LAG_MS = 250
# A snapshot matters once it has lasted this long and this many transactions have gone by.
_OLD_SECONDS, _OLD_TRANSACTIONS = 2, 10
_REPORTED_SECONDS, _REPORTED_TRANSACTIONS = 60, 1000


class Bookmarks:
    """The due time at which claims and polls start to read each queue, for one round.

    A round lasts `ROUND_MS` and begins with no bookmarks, so no row is missed for longer than that.
    """

    def __init__(self, now: int) -> None:
        self.starts: dict[str, int] = {}
        self._full_poll: Heads | None = None
        self._busy_queue: str | None = None
        self._offset = now - _ticks()

    def now(self) -> int:
        return int(_ticks() + self._offset)

    def claimed(self, takes: Sequence[Take], starts: list[int], rows: list[Any], at: int) -> None:
        """Move each bookmark forward, past the rows that a claim took.

        `starts` are the bookmarks that the claim used, and `at` is when it began. `rows` come from
        the query `claim_from`, and so end with the queue and the due time that each had before.

        While the claim ran, a write or a poll may have moved a bookmark back, for a row that the
        claim could not see. Such a bookmark is left where it is.
        """
        for take, start in zip(takes, starts, strict=True):
            times = [due_at for *_, source, due_at in rows if source == take.source]
            if times and take.source != take.target:
                self._busy_queue = take.source
            if self.starts.get(take.source, START) == start:
                reached = max(times) if times and len(times) >= take.limit else at
                self.starts[take.source] = min(reached, at - _LAG_MS)

    def written(self, rows: Iterable[Row]) -> None:
        """Move a bookmark back if this process has written a row behind it."""
        for row in rows:
            if row.due_at < self.starts.get(row.queue, START):
                self.starts[row.queue] = row.due_at

    def polled(self, heads: Heads) -> None:
        """Set the bookmarks from a full poll, which read every queue from its start."""
        self._full_poll = heads
        for queue in {*self.starts, *heads.due}:
            self.starts[queue] = min(heads.due.get(queue, heads.now), heads.now - _LAG_MS)

    def bounds(self) -> tuple[list[str], list[int], int, int] | None:
        """The arguments of `heads_between`, or None if the next poll must be a full one.

        Dead rows also lie in the future, where leases would have ended. So the poll reads no
        further than the end of the round.
        """
        if not (self._full_poll and self._busy_queue):
            return None
        now, _, expiry = self._full_poll
        first_expiry = now if expiry is None else min(expiry, now)
        return list(self.starts), list(self.starts.values()), first_expiry, now + ROUND_MS

    def merged_with_full_poll(self, near: Heads) -> Heads:
        """Add what the poll from the start found beyond the bounds.

        A row may be hidden behind a bookmark, so `drain` must not conclude from such a poll that
        the work is done. A queue that has just had work therefore counts as due for the round.
        """
        assert self._full_poll
        assert self._busy_queue
        now, due, expiry = self._full_poll
        due = {queue: at for queue, at in due.items() if at > now + ROUND_MS} | near.due
        due[self._busy_queue] = min(due.get(self._busy_queue, near.now), near.now)
        if near.next_expiry is not None or expiry is None or expiry <= now + ROUND_MS:
            expiry = near.next_expiry
        return Heads(near.now, due, expiry)


class SnapshotWatch:
    """Hands out bookmarks while something holds an old snapshot, and none at other times."""

    def __init__(self) -> None:
        self.bookmarks: Bookmarks | None = None
        self._oldest: str | None = None
        self._checked_at = -math.inf

    def current(self) -> Bookmarks | None:
        return self.bookmarks if _ticks() - self._checked_at < ROUND_MS else None

    def begin_round(self) -> bool:
        """Whether the last round is over, in which case its bookmarks are dropped."""
        if _ticks() - self._checked_at < ROUND_MS:
            return False
        self._checked_at = _ticks()
        self.bookmarks = None
        return True

    def is_old(self, holders: list[Any]) -> bool:
        """Whether the oldest snapshot among the rows of the query `horizon` calls for bookmarks.

        PostgreSQL hides when another role's transaction began. So a snapshot also counts as old if
        it was already the oldest in the round before.
        """
        before, self._oldest = self._oldest, holders[0]["xid"] if holders else None
        if not holders or holders[0]["transactions"] < _OLD_TRANSACTIONS:
            return False
        return self._oldest == before or (holders[0]["seconds"] or 0) > _OLD_SECONDS


def old_snapshots(holders: list[Any]) -> list[Finding]:
    """A finding for each holder of an old snapshot. It is a fault only once it slows the polls."""
    findings = []
    for holder, remedy, _, transactions, seconds in holders:
        is_long = seconds is None or seconds > _REPORTED_SECONDS
        is_fault = is_long and transactions >= _REPORTED_TRANSACTIONS
        if transactions >= _OLD_TRANSACTIONS or (seconds or 0) > _OLD_SECONDS:
            age = "" if seconds is None else f"{describe(seconds * 1000)} and "
            problem = (
                f"{holder} holds a snapshot that is {age}{transactions} transactions old, "
                "so dead rows pile up and polls grow slower"
            )
            findings.append(Finding(problem, remedy, "snapshots", is_fault))
    return findings


def _ticks() -> float:
    return time.monotonic() * 1000
