"""Which channels are paused. Each is a queue with one note, so every poll shows it at no cost."""

import asyncio
import logging
from collections.abc import Mapping

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.model import stored
from handoff_mq.model.names import derive_id, new_token
from handoff_mq.model.queues import Queue, live_prefix
from handoff_mq.model.rows import ABSENT, Change, Put, Row
from handoff_mq.model.status import Kind
from handoff_mq.storage import presence
from handoff_mq.storage.repository import Repository

log = logging.getLogger("handoff_mq")

_KEPT_MS = 100 * 365 * 86_400_000
_ANSWER_MS = 5000
_NO_CONTENT = b"\xf6"


def is_pause(queue: Queue) -> bool:
    return queue.kind is Kind.PROCESS and queue.status == stored.PAUSES_BOARD


def board(channel: str) -> Queue:
    return Queue.of(Kind.PROCESS, stored.PAUSES_BOARD, channel)


def among(heads: Mapping[Queue, int]) -> dict[str, int]:
    """Each paused channel, and since when it has been."""
    return {queue.channel: at - _KEPT_MS for queue, at in heads.items() if is_pause(queue)}


async def read(repository: Repository) -> dict[str, int]:
    return among((await repository.survey(live_prefix(Kind.PROCESS, stored.PAUSES_BOARD))).heads)


async def set_paused(repository: Repository, channel: str, is_paused: bool) -> bool:
    """False if it was so already. It returns once the channel's live workers know."""
    note_id, is_news = derive_id("", stored.PAUSES_BOARD, channel), False
    while bool(rows := await repository.rows([note_id])) != is_paused:
        queue, until = board(channel).name, await repository.now() + _KEPT_MS
        row = Row(note_id, Kind.PROCESS, queue, until, None, new_token(), _NO_CONTENT)
        write = Put(row, rows[0].token if rows else ABSENT)
        is_news = await repository.write(Change([write], erase=None if is_paused else note_id))
        repository.wakeups.written([row])  # which an erasure does not cause by itself
    await _until_known(repository, channel, is_paused)
    return is_news


async def _until_known(repository: Repository, channel: str, is_paused: bool) -> None:
    give_up, pauses = ticks() + _ANSWER_MS, poll_pauses(0.1)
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
