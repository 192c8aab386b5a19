"""Stores and reads signals. The first value for a name wins, unless its timeout comes first.

Every write of a signal or a timeout also writes the handoff's mailbox, so only one of two that race
applies (`waits/rules/mailbox.py`). Those that one event loop makes for one handoff do not race:
they take turns, and whoever has the turn writes for all that are waiting.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from handoff_mq.concurrency.batcher import cuts
from handoff_mq.errors import HandoffFailed
from handoff_mq.outbox.access import Access, Direct
from handoff_mq.payloads import keyring
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.pools import Load
from handoff_mq.records import stored
from handoff_mq.records.records import RECORD_KINDS, Records, change, from_row, group, has_ended
from handoff_mq.records.rows import Change, PartKey, Parts
from handoff_mq.records.status import ExecutionStatus, Refused
from handoff_mq.records.wire import ArrayLayout
from handoff_mq.remote.rules.follow_ups import FORWARDS, FollowUp
from handoff_mq.waits.rules import timeouts
from handoff_mq.waits.rules.awaited import Awaited, WaitKind
from handoff_mq.waits.rules.mailbox import MAILBOXES, Mailbox, Signal, signal_key
from handoff_mq.waits.rules.nudges import Nudge, Why

_SIGNAL = ArrayLayout(Signal, stored.SIGNAL)
_USUAL_BYTES = 1024

Vet = Callable[[Records], Awaitable[None]]
"""Sees the records that a signal is about to be stored beside, and raises to prevent that."""


class Standing(NamedTuple):
    """A handoff's records and its mailbox, which together decide a signal or a cancel."""

    records: Records
    mailbox: Mailbox


async def read_standing(access: Access, ids: Sequence[str]) -> list[Standing]:
    """Reads each handoff's records and its mailbox as of one moment."""
    rows = await access.rows(ids)
    try:
        found = group(from_row(row) for row in rows if row.kind in RECORD_KINDS)
    except Refused:  # reading them as records makes a dead letter of the damaged one
        found = dict(zip(ids, await access.read(ids), strict=True))
    try:
        mailboxes = {row.id: Mailbox.from_row(row) for row in rows if row.queue == MAILBOXES.name}
    except Refused as damage:
        raise HandoffFailed(damage.reason, damage.detail) from damage
    return [Standing(found.get(i, Records()), mailboxes.get(i, Mailbox())) for i in ids]


class Verdict(NamedTuple):
    """What became of a signal."""

    has_won: bool
    why_not: str = ""
    is_forwarded: bool = False
    """Another service has accepted the handoff, and has the last word."""


@dataclass(eq=False)
class _Offer:
    """A value, or the mark of a timeout, on its way into the store."""

    signal: Signal
    judge: Callable[[Records, Signal | None, int], Awaitable[Verdict | None]]
    """Sees the records, the signal that has the name, and the time. None has it stored."""
    first: Signal | None = None
    outcome: Verdict | Exception | None = None


@dataclass(eq=False)
class _Turns:
    """The offers that one event loop is making to one handoff."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    offers: dict[_Offer, None] = field(default_factory=dict)


_turns: WeakValueDictionary[object, _Turns] = WeakValueDictionary()


@dataclass(eq=False)
class Signals:
    """The signals of one store, by our own connections or in a caller's transaction."""

    _access: Access
    _payloads: Payloads
    _has_transit: bool = False

    async def read(self, handoff_id: str, name: str, *, trusting: bool = True) -> Signal | None:
        """Raises `Refused` if it is damaged or, unless `trusting`, not signed as it must be."""
        return await self.read_part(signal_key(handoff_id, name), trusting=trusting)

    async def read_part(
        self, key: PartKey, *, trusting: bool = True, load: Load | None = None
    ) -> Signal | None:
        [part] = await (load or self._access.load)([key], _USUAL_BYTES)
        if part is None:
            return None
        return _SIGNAL.read(self._payloads.unseal(key, part, trusting=trusting))

    def value(self, handoff_id: str, signal: Signal, *, is_encrypted: object = False) -> bytes:
        """Decrypts a signal's value. Nothing else of it is encrypted, as relays need the rest."""
        key = signal_key(handoff_id, signal.name)
        return self._payloads.cipher.decrypt(key, signal.data or b"", is_encrypted)

    async def give(self, handoff_id: str, signal: Signal, vet: Vet | None = None) -> Verdict:
        cipher, key = self._payloads.cipher, signal_key(handoff_id, signal.name)
        signal = signal._replace(data=cipher.encrypt(key, signal.data or b""))

        async def judge(records: Records, first: Signal | None, now: int) -> Verdict | None:
            if verdict := _verdict(records, signal.name, signal.token, first, now):
                return verdict
            if signal.answers:
                wait = open_wait(records, signal.name)
                if not (wait and wait.stamp == signal.answers):
                    return Verdict(False, "the wait that it answers is over")
            key_id = records.decisive.envelope.key_id if records.decisive else b""
            await keyring.require(self._access.rows, self._payloads, key_id)
            if vet:
                await vet(records)
            return None

        return await self._offer(handoff_id, _Offer(signal, judge))

    async def judge(self, handoff_id: str, name: str, token: int) -> Verdict | None:
        """What `give` would say of this signal without a write; None if it would be stored."""
        [(records, mailbox)] = await read_standing(self._access, [handoff_id])
        first = await self.read(handoff_id, name) if mailbox.token else None
        return _verdict(records, name, token, first, await self._access.now())

    async def time_out(self, handoff_id: str, awaited: Awaited) -> Signal:
        """Marks the name as timed out, unless a value has it. Returns whichever won."""

        async def judge(_: Records, first: Signal | None, _now: int) -> Verdict | None:
            return Verdict(False) if first and first.token != awaited.set_aside else None

        offer = _Offer(timeouts.mark(awaited, await self._access.now()), judge)
        verdict = await self._offer(handoff_id, offer)
        return offer.first if offer.first and not verdict.has_won else offer.signal

    async def _offer(self, handoff_id: str, offer: _Offer) -> Verdict:
        # A caller's transaction writes only for itself.
        way = self._payloads if type(self._access) is Direct else self._access
        turns = _turns.setdefault((id(way), asyncio.get_running_loop(), handoff_id), _Turns())
        turns.offers[offer] = None
        try:
            async with turns.lock:
                while offer.outcome is None:
                    waiting = [one for one in turns.offers if one.outcome is None]
                    sizes = [_USUAL_BYTES + len(one.signal.data or b"") for one in waiting]
                    await self._try(handoff_id, waiting[next(cuts(sizes))])
        finally:
            del turns.offers[offer]
        if isinstance(offer.outcome, Exception):
            raise offer.outcome
        return offer.outcome

    async def _try(self, handoff_id: str, offers: Sequence[_Offer]) -> None:
        """Judges each offer, and stores the first of each name that passes, in one write.

        It reads the mailbox before the signals, so one that arrives in between fails that write.
        """
        [standing] = await read_standing(self._access, [handoff_id])
        (records, mailbox), now = standing, await self._access.now()

        async def judge(offer: _Offer) -> None:
            try:
                name = offer.signal.name
                offer.first = await self.read(handoff_id, name) if mailbox.token else None
                offer.outcome = await offer.judge(records, offer.first, now)
            except Exception as error:
                offer.outcome = error

        await asyncio.gather(*map(judge, offers))
        passed = [*{o.signal.name: o for o in reversed(offers) if o.outcome is None}.values()]
        if passed and await self._access.amend(self._write(handoff_id, standing, passed, now)):
            for offer in passed:
                offer.outcome = Verdict(True, is_forwarded=_is_remote(records))

    async def reopen(self, handoff_id: str, name: str) -> None:
        """Removes the mark of a timeout, for a wait that an operator has had run again."""
        while (mark := await self.read(handoff_id, name)) and mark.data is None:
            [(_, mailbox)] = await read_standing(self._access, [handoff_id])
            put = mailbox.put(handoff_id, await self._access.now())
            await self._access.amend(Change([put], drops=[signal_key(handoff_id, name)]))

    def _write(
        self, handoff_id: str, standing: Standing, offers: Sequence[_Offer], now: int
    ) -> Change:
        (records, mailbox), more = standing, []
        execution = records.consumer
        values = {o.signal.name: o.signal.token for o in offers if o.signal.data is not None}
        if values and self._may_be_elsewhere(records):
            mailbox = mailbox._replace(unanswered={**mailbox.unanswered, **values})
            more.append(Change([FollowUp(handoff_id, now).put(FORWARDS)]))
        # A caller's transaction leaves the execution alone, or it would hold up the worker.
        is_ours = type(self._access) is Direct and execution and not execution.remote
        is_asleep = is_ours and execution and execution.status is ExecutionStatus.SUSPENDED
        if execution and is_asleep and any(open_wait(records, name) for name in values):
            more.append(change(execution, execution.woken(now)))
        elif values:
            more.append(Change([Nudge(handoff_id, now, Why.NEWS).put()]))
        for one in offers:
            more.append(Change((), self._parts(handoff_id, one.signal._replace(at=now), one.first)))
        return Change([mailbox.put(handoff_id, now)]).plus(*more)

    def _may_be_elsewhere(self, records: Records) -> bool:
        if records.consumer:
            return records.consumer.remote
        return bool(records.delivery.envelope.sender) if records.delivery else self._has_transit

    def _parts(self, handoff_id: str, signal: Signal, replaced: Signal | None) -> Parts:
        """Returns the signal's part. A value that it replaces is kept, for an operator to see."""
        signals = {signal_key(handoff_id, signal.name): signal}
        if replaced:
            signals[handoff_id, f"{stored.SET_ASIDE_PART}{replaced.token}"] = replaced
        seal = self._payloads.seal
        return {key: seal(key, _SIGNAL.write(one), encrypt=False) for key, one in signals.items()}


def open_wait(records: Records, name: str) -> Awaited | None:
    """The wait for this signal, if the handoff has reached it."""
    execution = records.consumer or records.publisher
    waits = execution.waits if execution else ()
    return next((w for w in waits if w.name == name and w.kind == WaitKind.SIGNAL), None)


def _is_remote(records: Records) -> bool:
    return bool(records.consumer and records.consumer.remote)


def _verdict(
    records: Records, name: str, token: int, first: Signal | None, now: int
) -> Verdict | None:
    if first and first.token == token:
        return Verdict(True, is_forwarded=_is_remote(records))
    return Verdict(False, why) if (why := _why_not(records, name, first, now)) else None


def _why_not(records: Records, name: str, first: Signal | None, now: int) -> str:
    record, awaited = records.decisive, open_wait(records, name)
    if first and not (awaited and first.token == awaited.set_aside):
        return timeouts.LATE_SIGNAL if first.data is None else "it has that signal already"
    if record and has_ended(record):
        return f"it is {record.status}"
    if records.consumer and records.consumer.cancel:
        return "it is being cancelled"
    if records.consumer and records.consumer.ending:
        return "it is being undone"
    if record and record.expires_at is not None and now >= record.expires_at:
        return "its deadline has passed"
    return timeouts.LATE_SIGNAL if awaited and awaited.is_due(now) else ""
