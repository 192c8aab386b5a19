"""`ctx.ask` and `ctx.ask_all`: sends children, and waits for their results.

If a child is erased, its result moves to a part of its parent, which may still be replayed. `keep`
and `read` write and read that part.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.errors import HandoffFailed, SerializationError, TooLarge
from handoff_mq.ordering.rules.order import held_by, require_no_deadlock
from handoff_mq.outbox.access import Direct
from handoff_mq.outbox.outgoing import Options, Outgoing, address
from handoff_mq.outbox.route import Route
from handoff_mq.outbox.writer import Outbox
from handoff_mq.payloads.chunks import Listing
from handoff_mq.payloads.packed import Packed, Role
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.pools import Load
from handoff_mq.records import stored
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import derive_id, new_id, printable
from handoff_mq.records.records import Record, Records
from handoff_mq.records.rows import PartKey, Parts
from handoff_mq.records.status import Reason, Refused
from handoff_mq.state.schema import Encoded
from handoff_mq.steps.results import read_result
from handoff_mq.store.leases import Lease
from handoff_mq.waits import joins
from handoff_mq.waits.past_waits import PastWaits
from handoff_mq.waits.rules import timeouts
from handoff_mq.waits.rules.awaited import Awaited, WaitKind
from handoff_mq.waits.rules.joins import Failures
from handoff_mq.waits.waits import Beginning, Look

_AT_ONCE = 200
_MS_PER_CHILD = 2
"""A parent in memory reads all its children again only after this long for each of them."""


@dataclass(eq=False)
class Children:
    """The children of one ask, as something to wait for."""

    kind: ClassVar[str] = WaitKind.ASK
    brief_ms: ClassVar[int] = 250

    _outbox: Outbox
    _lease: Lease[Execution]
    _pack: Callable[[Route, str, Encoded, Options], Awaitable[Packed]]
    _build_on: Callable[[Envelope, Listing], Awaitable[None]]
    _route: Route
    _states: Sequence[Any]
    _options: Options
    _timeout_ms: int | None
    _fails_fast: bool
    _next_full_look: float = 0
    _ended: Sequence[Records] = ()
    """The children, as the look that ended the wait has read them."""

    async def begin(self, name: str, now: int) -> Beginning:
        """Prepares the sends. Their keys can be random, as they commit with the wait's entry."""
        await self._outbox.ordered.admit(Direct(self._lease.repository(), HANDLER), self._route)
        awaited = Awaited(
            name,
            WaitKind.ASK.value,
            now,
            channel=self._route.name,
            prefix=f"{printable(name, 100)}/{new_id()[:20]}",
            children=len(self._states),
            fails_fast=self._fails_fast,
        )
        awaited = timeouts.started(awaited, self._timeout_ms)
        sends = []
        for index, state in enumerate(self._states):
            sends.append(await self._child(awaited.child_key(index), state, now))
            if len(sends) % _AT_ONCE == 0:
                await asyncio.sleep(0)
        self._put_off_full_look(awaited)
        return Beginning(awaited, children=self._outbox.inserts(sends, now))

    async def _child(self, key: str, state: Any, now: int) -> Outgoing:
        outbox, route = self._outbox, self._route
        encoded = await outbox.payloads.encode(route.name, route.state, state)
        parent, options = self._lease.record.envelope, self._options.ordered(route, state)
        packed = await self._pack(route, derive_id(route.name, key), encoded, options)
        envelope = address(route, key, packed.checkpoint, now, parent)
        envelope = envelope._replace(is_asked=True, holds=held_by(parent))
        with outbox.tracer.create(route.name, envelope.id):
            child = outbox.prepare(route, envelope, packed, options)
        require_no_deadlock(parent, child.envelope)
        return child

    async def look(self, awaited: Awaited, past: PastWaits) -> Look:
        """Reads the children, to see whether the wait is over.

        A failure that ends it is returned as the step's error, so that a retry looks again.
        """
        repository = self._lease.repository()
        if at_all := ticks() >= self._next_full_look:
            self._put_off_full_look(awaited)
        join = await joins.look(repository, awaited, HANDLER, at_all=at_all, known=past.succeeded)
        if join.failures is None:
            return Look(join.awaited, wanted=join.first_open)
        self._ended = join.children
        for reason, detail in join.failures.values() if awaited.fails_fast else ():
            if reason != timeouts.TIMED_OUT:
                return Look(join.awaited, HandoffFailed(reason, detail), join.ended_at)
        ending = [[index, *failure] for index, failure in join.failures.items()]
        return Look(join.awaited, ending, join.ended_at)

    def _put_off_full_look(self, awaited: Awaited) -> None:
        self._next_full_look = ticks() + _MS_PER_CHILD * awaited.children

    async def value(self, awaited: Awaited, ending: Any, past: PastWaits) -> list[Any]:
        failures: Failures = {index: failure for index, *failure in ending}
        if failures and awaited.fails_fast:
            raise _error(awaited, *next(iter(failures.values())))
        children = self._ended or await joins.read_children(
            self._lease.repository(), awaited.child_ids(), HANDLER, past.succeeded
        )
        results: list[Any] = []
        for at in range(0, len(children), _AT_ONCE):
            some = enumerate(children[at : at + _AT_ONCE], at)
            reads = (
                self._result(past.load, awaited, child, failures.get(index))
                for index, child in some
            )
            results += await asyncio.gather(*reads)
        return results

    async def _result(
        self, load: Load, awaited: Awaited, child: Records, failure: Sequence[str] | None
    ) -> Any:
        if failure:
            return _error(awaited, *failure)
        try:
            if child.decisive is None:
                raise HandoffFailed(Reason.CHECKPOINT_MISSING, "the asked handoff is not stored")
            payloads, on_chunks = self._outbox.payloads, self._build_on
            try:
                return await read_result(load, payloads, self._route, child.decisive, on_chunks)
            except HandoffFailed as loss:  # it may have been erased, even since it was read
                return await read(load, payloads, self._route, child.decisive.envelope, loss)
        except (HandoffFailed, SerializationError, TooLarge) as error:
            if awaited.fails_fast:
                raise
            return error


def _error(awaited: Awaited, reason: str, detail: str) -> Exception:
    is_late = reason == timeouts.TIMED_OUT
    return timeouts.error(awaited) if is_late else HandoffFailed(reason, detail)


def key(parent: str, child: str) -> PartKey:
    """Names the part in which a parent keeps the result of an erased child."""
    return parent, stored.ANSWER_PART + child


async def keep(load: Load, payloads: Payloads, child: Record) -> Parts:
    """Returns that part. The result keeps its own signature, so an erase needs no signing key."""
    envelope, where = child.envelope, key(child.envelope.parent or "", child.envelope.id)
    ref, error = (child.result, child.result_error) if type(child) is Execution else (None, ())
    try:
        data = (await payloads.fetch(load, envelope, Role.RESULT, ref)).data if ref else b""
    except Refused:  # the parent could not have read it again either
        return {}
    return {where: payloads.seal(where, [ref, data, error])}


async def read(
    load: Load, payloads: Payloads, route: Route, envelope: Envelope, loss: HandoffFailed
) -> Any:
    """Returns what `read_result` gave before an erase. Raises `loss` if nothing was kept."""
    [part] = await load([where := key(envelope.parent or "", envelope.id)], 0)
    if part is None:
        raise loss
    try:
        fields, data, error = payloads.unseal(where, part, trusting=True)[:3]
    except Refused as damage:
        raise HandoffFailed(damage.reason, damage.detail) from damage
    ref, parts = fields and PayloadRef(*fields), {}
    if ref:
        parts = (await payloads.pack_copy(Encoded(ref, data))).parts(envelope.id, Role.RESULT)

    async def load_kept(keys: Sequence[PartKey], _size: int) -> list[bytes | None]:
        return list(map(parts.get, keys))

    child = Execution.accepted(envelope, 0).changed(result=ref, result_error=error)
    return await read_result(load_kept, payloads, route, child)
