"""Packs a large state for a send that no lease covers, building on what its pool has."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from handoff_mq.concurrency.retries import NONE, RetryBudget
from handoff_mq.errors import HandoffError
from handoff_mq.outbox.access import Access, Direct
from handoff_mq.outbox.audience import SECOND_CONNECTION_SECONDS
from handoff_mq.outbox.route import Route
from handoff_mq.payloads import pools
from handoff_mq.payloads.chunks import DIGEST_BYTES, Listing, Piece
from handoff_mq.payloads.fetching import Fetcher
from handoff_mq.payloads.packed import Packed
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.pools import Shelf
from handoff_mq.records import stored
from handoff_mq.records.rows import PartKey
from handoff_mq.settings import Settings
from handoff_mq.state.schema import Encoded
from handoff_mq.store.repository import CurrentRepository

log = logging.getLogger("handoff_mq")


@dataclass(frozen=True, slots=True)
class Sending:
    """Where a large state is going."""

    route: Route
    id: str
    subject: str
    order: str
    budget: RetryBudget
    chain: Shelf | None = None
    """That of the attempt that sends it, if it may share with that."""
    transaction: Access | None = None


@dataclass(eq=False)
class Sharing:
    """Shares a send's chunks with its pool. It pins and reads them, so never builds on damage."""

    _settings: Settings
    _repository: CurrentRepository
    _payloads: Payloads

    def stays_here(self, route: Route) -> bool:
        """With a transit, a state may be for another service, which gets a whole copy."""
        return route.is_sink or not self._settings.transit

    async def pack(self, encoded: Encoded, to: Sending) -> Packed:
        payloads, pool, in_transaction = self._payloads, "", to.transaction is not None
        pieces = await payloads.cut(encoded)
        if to.order:
            pool = pools.pool_id(to.subject, to.route.name, to.order)
        elif to.chain and to.chain.has_met(pieces):
            pool = to.chain.pool
        if not (pool and self.stays_here(to.route)):
            return await payloads.pack(encoded, pieces=pieces)
        shelf, pins = Shelf(pool), list[PartKey]()
        may_starve = in_transaction and self._settings.store_kind == "postgres"
        try:
            async with asyncio.timeout(SECOND_CONNECTION_SECONDS if may_starve else None):
                await self._borrow(shelf, pieces, to, pins)
        except (TimeoutError, HandoffError) as error:
            if not in_transaction:
                raise
            log.debug("a state is stored in full, as its pool cannot be read: %r", error)
        return (await payloads.pack(encoded, shelf.adding, pieces=pieces))._replace(pins=pins)

    async def _borrow(
        self, shelf: Shelf, pieces: Sequence[Piece], to: Sending, pins: list[PartKey]
    ) -> None:
        repository, pool = self._repository(), shelf.pool
        budget = NONE if to.transaction else to.budget
        access: Access = Direct(repository, budget)
        if to.transaction and self._settings.store_kind == "sqlite":
            access = to.transaction  # it has the only write lock
        links = await repository.part_names(pool, stored.USER_PART, budget)
        if any(pools.head_of(link)[0] == to.id for link in links):
            return  # its key is taken, so no write would remove the pin
        sources, digests = pools.latest_heads(links), {piece.digest for piece in pieces}
        listed = await pools.listed(access.load, pool, sources)
        if not (wanted := [entry for entry in listed if entry[:DIGEST_BYTES] in digests]):
            return
        key, pin = pools.pin(Listing(wanted, pool), to.subject, await access.now())
        pins.append(key)
        await access.write(pin)
        # A sweep may have missed the pin, but not also a source that is still there after it.
        safe = (await pools.listed(access.load, pool, sources)).intersection(wanted)
        cipher = self._payloads.cipher
        shelf.stock(
            safe, await Fetcher(access.load, cipher, bool(cipher.key_id)).damaged(pool, safe)
        )

    async def restock(self, shelf: Shelf, parent: str, budget: RetryBudget) -> None:
        """Adds the chunks of a running execution's children, which stay until it has finished."""
        repository, cipher = self._repository(), self._payloads.cipher
        names = await repository.part_names(parent, stored.CHILD_PART, budget)
        children = {name.removeprefix(stored.CHILD_PART) for name in names}
        links = await repository.part_names(shelf.pool, stored.USER_PART, budget)
        heads = pools.latest_heads(link for link in links if pools.head_of(link)[0] in children)
        sent = [head for head in heads if head[1].startswith(stored.SENT_PART)]
        load = Direct(repository, budget).load
        entries = await pools.listed(load, shelf.pool, sent)
        damaged = await Fetcher(load, cipher, bool(cipher.key_id)).damaged(shelf.pool, entries)
        shelf.stock(entries, damaged)
