"""`on_dead`: turns the obituaries of the application's channels into sends."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.consumer.specs import Registry
from handoff_mq.errors import ConfigError
from handoff_mq.execution.failures import locate
from handoff_mq.model import obituaries
from handoff_mq.model.durations import LAST_MOMENT
from handoff_mq.model.obituaries import Obituary
from handoff_mq.model.queues import Queue
from handoff_mq.model.records import erasure
from handoff_mq.model.rows import Row
from handoff_mq.model.status import Reason
from handoff_mq.model.subjects import member
from handoff_mq.outbox.access import Direct
from handoff_mq.outbox.outgoing import Options, address
from handoff_mq.outbox.route import Addressee, Route, route_of
from handoff_mq.outbox.writer import Outbox
from handoff_mq.storage import notes
from handoff_mq.storage.repository import Repository
from handoff_mq.storage.watcher import Watcher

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
    """Any number may run, and crash anywhere, since a notice's key names the death."""

    def __init__(
        self, targets: Mapping[str, Route], repository: Repository, watcher: Watcher, outbox: Outbox
    ) -> None:
        self._channels = list(targets)
        self._targets = {obituaries.board(channel): to for channel, to in targets.items()}
        self._repository = repository
        self._outbox = outbox
        self._view = watcher.view(self._targets.__contains__)
        self._unsendable: set[str] = set()
        self.sent = 0
        """Lets a drain see that a notice was sent while it was looking for work."""

    async def keep_declared(self) -> None:
        while True:
            await self.declare()
            await asyncio.sleep(_RENEW_SECONDS)

    async def declare(self) -> None:
        board, ids = obituaries.DECLARATIONS, map(obituaries.declaration_id, self._channels)
        declarations = [notes.Note(board, one, None, obituaries.KEPT_MS) for one in ids]
        await notes.post(self._repository, *declarations)

    async def run(self) -> None:
        while True:
            while not self._view.heads:  # an obituary is due only when it is to be pruned
                await self._view.changed([])
            for board in list(self._view.heads):
                self._view.take(board)
                await self._send_all(board)

    async def has_work(self, queues: Iterable[Queue]) -> bool:
        """An obituary that cannot be sent is no work, though it keeps its board among `queues`."""
        boards = [queue for queue in queues if queue in self._targets]
        if not self._unsendable:
            return bool(boards)
        for board in boards:
            async for page in self._repository.pages(board, _BATCH, LAST_MOMENT, ENDLESS):
                if any(row.id not in self._unsendable for row in page):
                    return True
        return False

    async def _send_all(self, board: Queue) -> None:
        async for page in self._repository.pages(board, _BATCH, LAST_MOMENT, ENDLESS):
            rows = [row for row in page if row.id not in self._unsendable]
            await asyncio.gather(*(self._send(row, board) for row in rows))

    async def _send(self, row: Row, board: Queue) -> None:
        to, outbox, access = self._targets[board], self._outbox, Direct(self._repository, ENDLESS)
        try:
            await outbox.ordered.admit(access, to)
            obituary = Obituary.from_row(row)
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
        self.sent += 1
        done = erasure(row.id, {row.kind: row.token})
        index = list(member(obituary.subject, row.id))
        await self._repository.write(done._replace(drops=index), ENDLESS)
