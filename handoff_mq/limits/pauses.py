"""Which channels are paused. Each is a queue with one cell, so every poll shows it at no cost."""

import asyncio
import logging
from collections.abc import Mapping

from handoff_mq.concurrency.clock import GRACE, ticks
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.records import stored
from handoff_mq.records.cells import FOR_GOOD_MS, Cell
from handoff_mq.records.names import derive_id
from handoff_mq.records.queues import Queue, queue_prefix
from handoff_mq.records.rows import ABSENT
from handoff_mq.records.status import Kind
from handoff_mq.store import cells, presence
from handoff_mq.store.repository import Repository

log = logging.getLogger("handoff_mq")

_PAUSED = None
"""The cell says nothing but that it is there."""


def is_pause(queue: Queue) -> bool:
    return queue.kind is Kind.CELL and queue.status == stored.PAUSES_CELL


def board(channel: str) -> Queue:
    return Queue.of(Kind.CELL, stored.PAUSES_CELL, channel)


def among(heads: Mapping[Queue, int]) -> dict[str, int]:
    """Each paused channel, and since when it has been."""
    return {queue.channel: at - FOR_GOOD_MS for queue, at in heads.items() if is_pause(queue)}


async def read(repository: Repository) -> dict[str, int]:
    return among((await repository.survey(queue_prefix(Kind.CELL, stored.PAUSES_CELL))).heads)


async def set_paused(repository: Repository, channel: str, is_paused: bool) -> bool:
    """Pauses or resumes a channel, and waits until its live workers know.

    Returns False if it was so already.
    """
    cell = Cell(board(channel), derive_id("", stored.PAUSES_CELL, channel))
    is_news = await cells.update(repository, cell, lambda _: _PAUSED if is_paused else 0, empty=0)
    if is_news:  # an erasure wakes nobody by itself
        repository.wakeups.written([cell.put(_PAUSED, await repository.now(), ABSENT).row])
    await _until_known(repository, channel, is_paused)
    return is_news


async def _until_known(repository: Repository, channel: str, is_paused: bool) -> None:
    give_up, pauses = ticks() + 1000 * GRACE, poll_pauses(0.1)
    while unaware := [
        worker
        for worker in await presence.live_workers(repository)
        if channel in worker.offers and (channel in worker.paused) != is_paused
    ]:
        if ticks() >= give_up:
            return log.warning(
                "%s: process %s on %s has not confirmed; it has died or is stuck",
                *(channel, unaware[0].pid, unaware[0].host),
            )
        await asyncio.sleep(next(pauses))
