"""Switches off one safeguard, to show that the checker notices."""

import os

from handoff_mq.brokers.port import Published
from handoff_mq.brokers.rabbitmq import RabbitTransport
from handoff_mq.inbox import rules as acceptance
from handoff_mq.ordering.rules.order import Advance
from handoff_mq.outbox.writer import Outbox
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import change, put
from handoff_mq.relay import lost_messages
from handoff_mq.store.leases import Lease
from handoff_mq.waits.signals import Signals


def fencing():
    complete = Outbox.complete

    async def whoever_holds_it(self, access, completing):
        running = completing.running
        [records] = await access.read([running.envelope.id])
        holder = running.changed(token=getattr(records, running.kind).token)
        return await complete(self, access, completing._replace(running=holder))

    Lease.lose, Outbox.complete = lambda self: None, whoever_holds_it


def duplicates():
    accept = acceptance.accept

    def again(envelope, records, now, *rest):
        if records.consumer:
            return change(records.consumer, Execution.accepted(envelope, now))
        return accept(envelope, records, now, *rest)

    acceptance.accept = again


def confirms():
    """And the search for lost messages, which would otherwise make up for them."""
    publish = RabbitTransport.publish

    async def and_forget(self, messages):
        return [Published.CONFIRMED for _ in await publish(self, messages)]

    RabbitTransport.publish, lost_messages.lost = and_forget, lambda *_: []


def waits():
    """A signal leaves the mailbox alone, so that nothing stops a second one or the timeout."""
    write = Signals._write

    def unguarded(self, *arguments):
        change = write(self, *arguments)
        return change._replace(puts=change.puts[1:])

    Signals._write = unguarded


def order():
    """The last of the sends that join a line together does not wait for its head."""
    follow = Advance._follow

    def or_overtake(self, record):
        if len(self.joiners) > 1 and record is [*self.joiners.values()][-1]:
            return [put(record, record.placed(None, self.now))]
        return follow(self, record)

    Advance._follow = or_overtake


KINDS = {kind.__name__: kind for kind in (fencing, duplicates, confirms, waits, order)}


def apply():
    if kind := os.environ.get("CHAOS_SABOTAGE"):
        KINDS[kind]()
