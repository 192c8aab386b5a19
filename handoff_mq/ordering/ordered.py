"""The cell that lists the ordered channels, so that no sender can leave `order_by` out."""

import asyncio

from handoff_mq.concurrency.clock import ticks
from handoff_mq.errors import ConfigError
from handoff_mq.outbox.access import Access, Direct
from handoff_mq.outbox.route import Route
from handoff_mq.records import cbor, stored
from handoff_mq.records.cells import FOR_GOOD_MS, Cell
from handoff_mq.records.records import RECORD_KINDS
from handoff_mq.records.rows import ABSENT, Change
from handoff_mq.store import looks
from handoff_mq.store.repository import CurrentRepository

_CELL = Cell.on(stored.ORDERED_CELL)
"""It is due `FOR_GOOD_MS` after the time by which every sender has seen it."""


class OrderedChannels:
    """One process's copy of the cell, which maps a channel to whether it is still ordered."""

    def __init__(self, repository: CurrentRepository) -> None:
        self._repository = repository
        self._ordered: dict[str, bool] = {}
        self._last_look = looks.LastLook()
        self._seen_by = 0
        self._sent_to: set[str] = set()

    async def admit(self, access: Access, route: Route) -> None:
        """Before a send. Raises `ConfigError` if the channel is ordered, and this code is not."""
        # A channel with no handoff becomes ordered at once, and an order may just have been ended.
        if route.name not in self._sent_to or self._is_lacking(route):
            await self._look(access)
            self._sent_to.add(route.name)
        await self.declare(access, route)
        self.require(route)
        if route.order_by and (left := self._seen_by - await access.now()) > 0:
            await asyncio.sleep(min(left, looks.TRUSTED_MS) / 1000)

    def require(self, route: Route) -> None:
        """Raises as `admit` does, by what was last read."""
        if self._is_lacking(route):
            raise ConfigError(
                f"{route.name} is an ordered channel, but this process declares it without "
                "order_by, so its sends would overtake the others. Give it the same order_by; or, "
                "to stop ordering the channel for good, declare it with order_by=False"
            )

    async def declare(self, access: Access, route: Route, *, has_order_key: bool = False) -> None:
        """Stores whether the channel is ordered, as the route or one of its handoffs shows.

        A caller's transaction only reads it, since a write would lock it against other senders.
        """
        if self._last_look.is_due():
            await self._look(access)
        while type(access) is Direct and self._news(route, has_order_key) is not None:
            token = await self._look(access)
            if (is_ordered := self._news(route, has_order_key)) is None:
                return
            found = await self._repository().survey()
            in_use = {queue.channel for queue in found.heads if queue.kind in RECORD_KINDS}
            wait = looks.TRUSTED_MS if is_ordered and route.name in in_use else -looks.TRUSTED_MS
            seen_by = max(self._seen_by, found.now + wait)
            ordered = self._ordered | {route.name: is_ordered}
            if await access.write(Change([_CELL.put(ordered, seen_by + FOR_GOOD_MS, token)])):
                self._ordered, self._seen_by = ordered, seen_by

    def _news(self, route: Route, has_order_key: bool) -> bool | None:
        known = self._ordered.get(route.name)
        if route.ends_order:
            return None if known is False else False
        return True if (route.order_by and not known) or (has_order_key and known is None) else None

    def _is_lacking(self, route: Route) -> bool:
        return self._ordered.get(route.name, False) and not (route.order_by or route.ends_order)

    async def _look(self, access: Access) -> int:
        """Returns the cell's token."""
        began, rows = ticks(), await access.rows([_CELL.id])
        self._ordered = cbor.loads(rows[0].body) if rows else {}
        self._seen_by = rows[0].due_at - FOR_GOOD_MS if rows else 0
        self._last_look.made(began)
        return rows[0].token if rows else ABSENT
