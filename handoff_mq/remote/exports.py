"""The sender's copies in the transit: it makes one before each publish, and deletes the spent ones.

The sender finds spent copies by listing the transit and reading its own records. Unlike deleting on
each receipt, that also finds what a crash has left behind.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from handoff_mq.concurrency.clock import BEAT, POLL
from handoff_mq.concurrency.retries import ENDLESS, log_failure
from handoff_mq.concurrency.tasks import wait_for
from handoff_mq.errors import ConfigError, MissingKey, StoreUnavailable
from handoff_mq.payloads.packed import Role
from handoff_mq.payloads.rules.signing import Signer
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.endings import How, Outcome, Policy, decide
from handoff_mq.records.records import Record
from handoff_mq.records.status import Refused
from handoff_mq.records.stored import PROMPT_COPY, SIGNAL_COPY
from handoff_mq.remote.copies import Copies
from handoff_mq.remote.rules import mirror
from handoff_mq.remote.transit.port import Transit, batches
from handoff_mq.settings import EMBEDDED, Settings
from handoff_mq.store.repository import Repository
from handoff_mq.waits.cancels import stopped

_OURS = re.compile(r"(?P<id>[0-9a-f]{32})\.(?P<role>[a-z]+)\.[0-9a-f]{64}(#[0-9]+)?")
_NEEDS = {"sent": mirror.needs_state}
_NEEDS |= dict.fromkeys(("result", SIGNAL_COPY, PROMPT_COPY), mirror.needs_result)
_BATCH = 500
_LOOKS_PER_SECOND = 1000
_IDLE_SECONDS = 30
"""The longest pause between listings, which is reached while nothing is sent or received."""


@dataclass(eq=False)
class Exporter:
    """Copies the states of claimed deliveries to the transit, if there is one."""

    _repository: Repository
    _settings: Settings
    _signer: Signer
    _copies: Copies
    _on_copy: Callable[[], None]

    async def prepare(self, claimed: list[Delivery]) -> AsyncIterator[list[Delivery]]:
        """Yields those that may be published, a batch at a time, and puts the others back."""
        if not self._copies.has_transit:
            sender = next((d.envelope.sender for d in claimed if d.envelope.sender), None)
            if sender and self._settings.broker != EMBEDDED:
                await self._postpone(claimed, 0)
                raise ConfigError(f"{sender} sends through a transit store, and transit is not set")
            yield claimed
            return
        left = [await self._addressed(delivery) for delivery in await self._unstopped(claimed)]
        for batch in batches(left, lambda delivery: delivery.envelope.checkpoint.size):
            try:
                ready = await self._copy(batch)
            except StoreUnavailable as outage:
                log_failure(outage)
                await self._postpone(left, int(1000 * BEAT))
                return
            except MissingKey:
                await self._postpone(left, 0)
                raise
            yield ready
            left = left[len(batch) :]
            if left and self._repository.clock.now() >= left[0].due_at:
                await self._postpone(left, 0)  # the lease is over, and they may be taken already
                return

    async def _unstopped(self, claimed: list[Delivery]) -> list[Delivery]:
        """Cancel the deliveries whose parent was cancelled with its chain, and return the rest.

        A receiver in this store would see the parent's cancel by itself, but another store cannot.
        """
        firsts = [d for d in claimed if d.envelope.parent and not (d.exports or d.attempts)]
        parents = await stopped(self._repository, {d.envelope.parent or "" for d in firsts})
        late = {d.envelope.id: d for d in firsts if d.envelope.parent in parents}
        outcome, now = Outcome(How.CANCELLED), self._repository.clock.now()
        moves = [(d, decide(d, outcome, Policy(), now)) for d in late.values()]
        await self._repository.move_all(moves, ENDLESS)
        return [delivery for delivery in claimed if delivery.envelope.id not in late]

    async def _addressed(self, delivery: Delivery) -> Delivery:
        """Name this service as the sender, if the handoff was sent before it had a transit."""
        old = delivery.envelope
        if old.sender:
            return delivery
        try:
            new = self._signer.amend(old, old._replace(sender=self._settings.service))
        except Refused:
            return delivery  # it goes as it is, and its receiver says what is wrong with it
        addressed = delivery.changed(envelope=new)
        await self._repository.move(delivery, addressed, ENDLESS)
        return addressed

    async def _copy(self, batch: list[Delivery]) -> list[Delivery]:
        now = self._repository.clock.now()
        copied = [d for d in batch if d.envelope.sender and not d.envelope.is_expired(now)]
        wanted = [(d.envelope, d.envelope.checkpoint) for d in copied]
        outcomes = await self._copies.send_out(Role.SENT, wanted)
        self._on_copy()
        dead: list[tuple[Record, Record]] = [
            (delivery, delivery.dead(now, damage.reason, damage.detail))
            for delivery, damage in zip(copied, outcomes, strict=True)
            if damage
        ]
        await self._repository.move_all(dead, ENDLESS)
        dead_ids = {record.envelope.id for record, _ in dead}
        return [delivery for delivery in batch if delivery.envelope.id not in dead_ids]

    async def _postpone(self, deliveries: list[Delivery], delay: int) -> None:
        now = self._repository.clock.now()
        moves = [(delivery, delivery.postponed(now, delay)) for delivery in deliveries]
        await self._repository.move_all(moves, ENDLESS)


class Sweeper:
    """Deletes spent copies. It runs in the sender's relay, as only the sender can tell them."""

    def __init__(self, repository: Repository, service: str, transit: Transit) -> None:
        self._repository = repository
        self._service = service
        self._transit = transit
        self._poked = asyncio.Event()

    def poke(self) -> None:
        self._poked.set()

    async def run(self) -> None:
        pause = POLL
        while True:
            kept = await self.sweep()
            # A long listing, as when a receiver is down, must not take over the relay.
            await asyncio.sleep(max(kept / _LOOKS_PER_SECOND, BEAT))
            pause = POLL if self._poked.is_set() else min(pause * 2, _IDLE_SECONDS)
            await wait_for(self._poked, pause)

    async def sweep(self) -> int:
        """Delete the copies that no record needs, and return how many are left."""
        service, repository = self._service, self._repository
        named = map(_OURS.fullmatch, await self._transit.names(service))
        copies = [copy for copy in named if copy and copy["role"] in _NEEDS]
        kept = len(copies)
        for at in range(0, len(copies), _BATCH):
            batch = copies[at : at + _BATCH]
            found = await repository.read_all([copy["id"] for copy in batch], ENDLESS)
            pairs = zip(batch, found, strict=True)
            if spent := [copy.string for copy, of in pairs if not _NEEDS[copy["role"]](of)]:
                await self._transit.delete(service, spent)
                kept -= len(spent)
        return kept
