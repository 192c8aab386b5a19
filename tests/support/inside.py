"""Reaches past the public surface, to damage what is stored and to play the broker."""

from contextlib import asynccontextmanager

from handoff_mq import StoreUnavailable
from handoff_mq.brokers.embedded import EmbeddedTransport
from handoff_mq.payloads.chunks import CHUNKED_FROM, Listing, name_of
from handoff_mq.payloads.packed import Role, head_name
from handoff_mq.processes.relay import Relay
from handoff_mq.processes.supervisor import Supervisor
from handoff_mq.processes.worker import make_inbox
from handoff_mq.records.records import change
from handoff_mq.records.rows import Change
from handoff_mq.records.wire import encode_message
from handoff_mq.store.watcher import Watcher


def repository(mq):
    return mq._engine.repository()


@asynccontextmanager
async def serving(mq, **parts):
    """As the command runs a worker or a relay. Yields its supervisor."""
    supervisor = Supervisor(mq._engine, **parts)
    supervisor.start()
    try:
        yield supervisor
    finally:
        await supervisor.stop(0)


async def records(mq, handoff):
    return await repository(mq).read(handoff.id)


async def envelope(mq, handoff):
    return (await records(mq, handoff)).delivery.envelope


async def rewrite(mq, record, **changes):
    assert await repository(mq).write(change(record, record.changed(**changes)))


async def part_names(mq, handoff, saved=None):
    """The head and the chunks of the sent state, or of a checkpoint by its index."""
    found = await records(mq, handoff)
    role, checkpoint = Role.SENT, found.delivery.envelope.checkpoint
    if saved is not None:
        role, checkpoint = Role.SAVED, found.consumer.checkpoints[saved].checkpoint
    head = head_name(role, checkpoint)
    if checkpoint.size < CHUNKED_FROM:
        return [head]
    return [head, *map(name_of, Listing.read(await part(mq, handoff, head)).entries)]


async def part(mq, handoff, name):
    return (await repository(mq).load([(handoff.id, name)], 0))[0]


def flip(data):
    return data[:-1] + bytes([data[-1] ^ 1])


async def damage(mq, handoff, how=flip, *, name=None, saved=None):
    """`how` returns the new bytes, or None to delete the part."""
    name = name or (await part_names(mq, handoff, saved))[-1]
    key, data = (handoff.id, name), how(await part(mq, handoff, name))
    assert await repository(mq).write(
        Change([], drops=[key]) if data is None else Change([], {key: data})
    )


async def deliver(mq, *envelopes, to=None):
    body = encode_message([one.encode() for one in envelopes])
    if to is None:
        await make_inbox(mq._engine).receive(envelopes[0].channel, body)
    else:
        await give_back(mq, body)


async def give_back(mq, body):
    """Play the broker's dead-letter queue, or another service's receipts."""
    await Relay(mq._engine, Watcher(repository(mq)), EmbeddedTransport(None), None).receive(body)


async def store_is_free(mq):
    try:
        await repository(mq).store.write([])
    except StoreUnavailable:
        return False
    return True


async def leftovers(mq):
    """The queues of lines, tickets and other chores that still have rows."""
    heads = (await repository(mq).survey()).heads
    live = [queue for queue in heads if queue.phase == "live" and not queue.is_transient]
    return sorted(queue.name for queue in live if queue.kind in ("chore", "cell"))
