"""`on_dead`: sends a notice for each dead letter of the application's channels.

The write that makes a dead letter also inserts a chore, its obituary, from which the notice is
made.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.errors import ConfigError
from handoff_mq.outbox.access import Direct
from handoff_mq.outbox.outgoing import Options, address
from handoff_mq.outbox.route import Addressee, Route, route_of
from handoff_mq.outbox.writer import Outbox
from handoff_mq.records import obituaries
from handoff_mq.records.durations import LAST_MOMENT
from handoff_mq.records.obituaries import Obituary
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import removal
from handoff_mq.records.rows import Row
from handoff_mq.records.status import Reason
from handoff_mq.records.subjects import member
from handoff_mq.steps.failures import locate
from handoff_mq.store import chores, notes
from handoff_mq.store.chores import Again, Duty
from handoff_mq.store.repository import Repository
from handoff_mq.worker.specs import Registry

log = logging.getLogger("handoff_mq")

_BATCH = 100
_RENEW_SECONDS = 3600
_FIELDS = ("id", "channel", "key", "reason", "detail")


def declare_on_dead(registry: Registry, channel: str, target: object) -> None:
    if target is None:
        return
    route = route_of(target) if isinstance(target, Addressee) else None
    if route is None or registry.routes.get(route.name) is not route:
        raise ConfigError("on_dead takes a channel or a sink of the same HandoffMQ")
    onward: Route | None = route
    while onward:
        if onward.name == channel:
            raise ConfigError(f"on_dead leads back to {channel}, so one failure would never end")
        onward = registry.on_dead.get(onward.name)
    try:
        _notice(route, Obituary("0" * 32, channel, "key", Reason.REJECTED.value, "detail", 0))
    except (TypeError, ValueError) as error:
        wanted = f"a dict, or a class whose fields are among {', '.join(_FIELDS)}"
        raise ConfigError(f"for on_dead, the type of {route.name} must be {wanted}") from error
    registry.on_dead[channel] = route


def _notice(to: Route, obituary: Obituary) -> Any:
    from pydantic import TypeAdapter

    fields = {name: getattr(obituary, name) for name in _FIELDS}
    return TypeAdapter(to.state.hint).validate_python(fields)


class Notifier:
    """Turns obituaries into sends. A notice's key names the death, so a crash sends none twice."""

    def __init__(
        self, targets: Mapping[str, Route], repository: Repository, outbox: Outbox
    ) -> None:
        # An obituary is due only when it is to be pruned.
        self.duty = Duty(lambda queue, _: queue in self._targets, self._do, self._has_work)
        self._channels = list(targets)
        self._targets = {obituaries.board(channel): to for channel, to in targets.items()}
        self._repository = repository
        self._outbox = outbox
        self._unsendable: set[str] = set()
        self._has_sent = False
        """Whether it has sent since `drain` last asked, whose look may have missed that send."""

    async def keep_declared(self) -> None:
        while True:
            await self.declare()
            await asyncio.sleep(_RENEW_SECONDS)

    async def declare(self) -> None:
        cells = map(obituaries.declaration, self._channels)
        await notes.post(
            self._repository, *(notes.Note(c, None, obituaries.KEPT_MS) for c in cells)
        )

    async def _do(self, boards: Sequence[Queue]) -> Again:
        for board in boards:
            async for rows in self._sendable(board):
                found = await chores.read(self._repository, Obituary, rows)
                await asyncio.gather(*(self._send(*one, board) for one in found.items()))
        return {}

    async def _has_work(self, boards: Sequence[Queue]) -> bool:
        """Whether `drain` must wait. It does not for an obituary that cannot be sent."""
        if not self._unsendable:
            return bool(boards)
        for board in boards:
            async for rows in self._sendable(board):
                if rows:
                    return True
        has_sent, self._has_sent = self._has_sent, False
        return has_sent

    async def _sendable(self, board: Queue) -> AsyncIterator[list[Row]]:
        async for page in self._repository.pages(board, _BATCH, LAST_MOMENT, ENDLESS):
            yield [row for row in page if row.id not in self._unsendable]

    async def _send(self, row: Row, obituary: Obituary, board: Queue) -> None:
        to, outbox, access = self._targets[board], self._outbox, Direct(self._repository, ENDLESS)
        try:
            await outbox.ordered.admit(access, to)
            encoded = await outbox.payloads.encode(
                to.name, to.state, notice := _notice(to, obituary)
            )
            options = Options(keep_first=True).ordered(to, notice)
        except Exception as error:  # the application's validators and `order_by` have run
            log.error(
                "%s: a notice cannot be made, and waits for a restart: %s", to.name, locate(error)
            )
            self._unsendable.add(row.id)
            return
        key, packed = f"{obituary.id}/{obituary.died_at}", await outbox.payloads.pack(encoded)
        envelope = address(to, key, packed.checkpoint, await access.now(), None)
        envelope = envelope._replace(parent=obituary.id, subject=obituary.subject)
        await outbox.send(access, outbox.prepare(to, envelope, packed, options), encoded, to.state)
        self._has_sent = True
        index = list(member(obituary.subject, row.id))
        await self._repository.write(removal(row)._replace(drops=index), ENDLESS)
