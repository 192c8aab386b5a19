"""A redis-py MULTI pipeline, blocking or async. Our write is queued, and runs at its EXEC."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import cbor2
import redis
import redis.asyncio

from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.concurrency.threads import Caller
from handoff_mq.errors import TransactionError
from handoff_mq.outbox.access import Direct, Insert, OwnStore, merged
from handoff_mq.outbox.transactions import refusals
from handoff_mq.payloads.error_text import encrypted
from handoff_mq.payloads.packed import Role, head_name
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import RECORD_KINDS
from handoff_mq.records.rows import ABSENT, Change, Put, Row
from handoff_mq.records.status import Kind
from handoff_mq.store.redis.scripts import change_arguments, key_prefix, script

_checked: WeakKeyDictionary[Any, set[tuple[str, str]]] = WeakKeyDictionary()
"""For each connection pool that has been checked, the stores that it reaches."""


class JoinedRedis(Direct):
    """A pipeline has no answers before EXEC, so reads go by our own connections."""

    def __init__(self, own: OwnStore, pipeline: Any, caller: Caller) -> None:
        super().__init__(own.repository, BRIEF)
        self._prefix = key_prefix(own.settings.namespace)
        self._pipeline = pipeline
        self._caller = caller
        self._cipher = own.cipher

    async def write(self, change: Change | None, inserts: Sequence[Insert] = ()) -> bool:
        puts = merged(change, inserts).puts
        completes = puts[0].row.kind != Kind.DELIVERY
        self._require_position(completes)
        if not await self._would_hold(puts):
            return False
        if completes and not await self._fence(puts[0]):
            return False

        arguments = change_arguments([encrypted(self._cipher, change or Change([]))])
        for send, delivery, new in inserts:
            new = await self._repository.with_obituary(new)
            if delivery.place:
                [new] = await self._repository.commit_order.applied([new], self._newest)
            # What the script does if the key turns out to be taken: nothing if the state,
            # tenant and subject are the same, and otherwise it keeps a dead letter.
            envelope = delivery.envelope
            same_if: list[str | bytes | int] = [
                envelope.id,
                head_name(Role.SENT, envelope.checkpoint),
            ]
            for name, value in ("tenant", envelope.tenant), ("subject", envelope.subject):
                field = cbor2.dumps(name) + (cbor2.dumps(value) if value else b"")
                same_if += [field, int(field in envelope.encode())]
            otherwise = (
                Change([]) if send.keep_first else send.change(send.conflict(envelope.sent_at))
            )
            arguments += (*change_arguments([new]), *same_if, *change_arguments([otherwise]))
        # Not EVALSHA: a script that the server has forgotten would fail alone, inside the MULTI.
        self._pipeline.eval(script("offer", when_full=False), 1, self._prefix, *arguments)
        self._repository.wakeups.written([put.row for put in puts], committed=False)
        return True

    async def amend(self, change: Change) -> bool:
        """WATCHes the rows that it replaces, so that a write which wins the race fails the EXEC.

        redis-py sends MULTI only with the EXEC, so commands that are queued already do no harm.
        """
        pipeline, handoff_id = self._pipeline, change.puts[0].row.id
        self._require_position(completes=False)
        guards = [put for put in change.puts if put.row.id == handoff_id]
        members = [f"{handoff_id}:{put.row.kind}" for put in guards]
        if any(member in command for command, _ in pipeline.command_stack for member in members):
            raise TransactionError(
                "a Redis pipeline can hold only one signal or cancel for a handoff, and no cancel "
                "of a handoff that it sends; execute it first"
            )
        for put, member in zip(guards, members, strict=True):
            key, at_once = f"{self._prefix}row:{member}", pipeline.immediate_execute_command
            await _call(self._caller, partial(at_once, "WATCH", key))
            pipeline.explicit_transaction = True
            token = await _call(self._caller, partial(at_once, "HGET", key, "token"))
            if int(token or ABSENT) != put.expect:
                return False
        arguments = change_arguments([encrypted(self._cipher, change)])
        pipeline.eval(script("offer"), 1, self._prefix, *arguments)
        self._repository.wakeups.written([put.row for put in change.puts], committed=False)
        return True

    def has_queued(self, handoff_id: str) -> bool:
        member = f"{handoff_id}:{Kind.DELIVERY}"
        return any(member in command for command, _ in self._pipeline.command_stack)

    async def _newest(self, queue: str) -> list[Row]:
        return await self._repository.newest(Queue.named(queue), 1)

    def _require_position(self, completes: bool) -> None:
        pipeline = self._pipeline
        if completes and (pipeline.command_stack or pipeline.explicit_transaction):
            raise TransactionError(
                "on a Redis pipeline, ctx.complete must come first, before multi() or any queued "
                "command, because it has to WATCH the lease"
            )
        if not completes and pipeline.watching and not pipeline.explicit_transaction:
            raise refusals.autocommits("call multi() after watch()")

    async def _would_hold(self, puts: Sequence[Put]) -> bool:
        puts = [put for put in puts if put.row.kind in RECORD_KINDS]
        found = await self.read([put.row.id for put in puts])
        stored = [getattr(records, put.row.kind) for put, records in zip(puts, found, strict=True)]
        return [record.token if record else ABSENT for record in stored] == [p.expect for p in puts]

    async def _fence(self, put: Put) -> bool:
        """From here on, a change of token fails the whole EXEC."""
        key = f"{self._prefix}row:{put.row.id}:{put.row.kind}"
        await _call(self._caller, lambda: self._pipeline.watch(key))
        token = await _call(self._caller, lambda: self._pipeline.hget(key, "token"))
        self._pipeline.multi()
        return int(token or ABSENT) == put.expect


async def join(own: OwnStore, tx: Any, caller: Caller) -> JoinedRedis:
    is_async = isinstance(tx, redis.asyncio.client.Pipeline)
    if not is_async and not isinstance(tx, redis.client.Pipeline):
        raise refusals.not_a_connection(tx, "pass client.pipeline()")
    if is_async:
        refusals.require_awaited(tx, caller)
    if not ((tx.is_transaction if is_async else tx.transaction) or tx.explicit_transaction):
        raise refusals.autocommits("make the pipeline with transaction=True")
    refusals.require_store(own, "redis")

    known = _checked.setdefault(tx.connection_pool, set())
    store = own.settings.store, own.settings.namespace
    if store not in known:
        key, ours = await own.repository.ask(lambda store: cast(Any, store).identity())
        client = (redis.asyncio.Redis if is_async else redis.Redis)(
            connection_pool=tx.connection_pool
        )
        if await _call(caller, lambda: client.get(key)) not in (ours, ours.encode()):
            raise refusals.other_database(own, "another Redis server or database")
        known.add(store)
    return JoinedRedis(own, tx, caller)


async def _call(caller: Caller, command: Callable[[], Any]) -> Any:
    reply = await caller.call(command)
    return await reply if inspect.isawaitable(reply) else reply
