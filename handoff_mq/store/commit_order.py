"""Puts ordered sends in the order of their commits, with no counter that a transaction could lock.

A new ordered delivery waits in its channel's `joining` queue, which is emptied from the front. Its
due time is made later than that of every row that the queue has just then. So a send that had
committed before this one began is either ahead of it there, or is in its line already.
"""

from collections.abc import Awaitable, Callable, Sequence

from handoff_mq.records.queues import Queue
from handoff_mq.records.rows import ABSENT, Change, Put, Row
from handoff_mq.records.status import Place

Newest = Callable[[str], Awaitable[Sequence[Row]]]
"""Reads the row with the latest due time of a queue, if it has any."""


class CommitOrder:
    """Gives each joiner its due time.

    It remembers the last that it gave, since a Redis pipeline cannot read what it has queued.
    """

    def __init__(self) -> None:
        self._last = 0

    async def applied(self, changes: Sequence[Change], newest: Newest) -> list[Change]:
        if not (queues := {p.row.queue for one in changes for p in one.puts if _is_new_joiner(p)}):
            return list(changes)
        latest = [row.due_at for queue in queues for row in await newest(queue)]
        self._last = max([self._last, *latest])
        return [one._replace(puts=tuple(map(self._timed, one.puts))) for one in changes]

    def _timed(self, put: Put) -> Put:
        if not _is_new_joiner(put):
            return put
        self._last = due_at = max(self._last + 1, put.row.due_at)
        return Put(put.row._replace(due_at=due_at), ABSENT)


def _is_new_joiner(put: Put) -> bool:
    return put.expect == ABSENT and Queue.named(put.row.queue).place is Place.JOINING
