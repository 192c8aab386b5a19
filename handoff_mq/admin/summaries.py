"""One handoff in a list: how it stands, and why it is not done."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from handoff_mq.admin.holds import Holds
from handoff_mq.admin.waiting import moment, what_for
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.durations import LAST_MOMENT, describe, to_datetime
from handoff_mq.records.execution import Execution
from handoff_mq.records.queues import IN_ORDER
from handoff_mq.records.records import Record, has_ended
from handoff_mq.records.status import Kind, Reason
from handoff_mq.steps.failures import headline
from handoff_mq.store import presence
from handoff_mq.store.presence import Presence
from handoff_mq.store.repository import Repository
from handoff_mq.waits.rules.awaited import Awaited

_MOST_WAITS = 3


@dataclass(frozen=True, slots=True)
class Summary:
    """One handoff in a list or a chain."""

    id: str
    channel: str
    key: str
    status: str
    """Of the record that decides how it stands."""
    reason: Reason | None
    depth: int = 0
    sent_at: datetime | None = None
    parent: str | None = None
    why: str = ""
    """Why it is not done, or what it died of."""
    cursor: str = ""
    """In a list, where the next page starts."""
    hides_children: bool = False
    """In a chain, some of its children are left out."""

    @classmethod
    def of(cls, record: Record, depth: int = 0, why: str = "", cursor: str = "") -> Self:
        envelope = record.envelope
        return cls(
            *(envelope.id, envelope.channel, envelope.key, record.status, record.reason),
            depth=depth,
            sent_at=to_datetime(envelope.sent_at),
            parent=envelope.parent,
            why=why,
            cursor=cursor,
        )


class Explainer:
    """Says why handoffs are not done, from their records and from what the workers report."""

    def __init__(self, workers: Sequence[Presence], holds: Holds, now: int) -> None:
        self.now = now
        self.holds = holds
        self._workers = workers
        self._running = {
            one.id: (worker, one.since) for worker in workers for one in worker.running
        }

    @classmethod
    async def read(cls, repository: Repository, records: Iterable[Record]) -> Self:
        holds = await Holds.read(repository, records)
        return cls(await presence.live_workers(repository), holds, await repository.now())

    def running_since(self, record: Record) -> int | None:
        found = self._running.get(record.envelope.id)
        return found[1] if found and record.status in ("running", "sending") else None

    def why(self, record: Record) -> str:
        if record.status == "dead":
            held = self.holds.held_behind(record)
            return headline(record.detail) + f"; it holds up {held:,} more" * bool(held)
        if has_ended(record):
            return ""
        if record.place in IN_ORDER:
            return self.holds.of_order(record)
        return self._of_delivery(record) if isinstance(record, Delivery) else self._of_work(record)

    def _of_delivery(self, delivery: Delivery) -> str:
        match delivery.status:
            case "pending" if delivery.due_at > self.now:
                return self._next_try(delivery)
            case "pending":
                return self._in_line(delivery) if delivery.sink else "waiting for a relay"
            case "sending":
                return self._being_run(delivery) if delivery.sink else "a relay is publishing it"
            case "unknown":
                return f"nobody knows whether the call took effect: {headline(delivery.detail)}"
        return f"in the broker since {_at(delivery.due_at)}, {self._in_line(delivery)}"

    def _of_work(self, work: Execution) -> str:
        waits = ", and for ".join(map(_wait, work.waits[:_MOST_WAITS]))
        waits += f", and for {len(work.waits) - _MOST_WAITS} more" * (len(work.waits) > _MOST_WAITS)
        if work.status == "suspended" and (
            work.is_dormant or work.remote or work.due_at > self.now
        ):
            return f"waiting for {waits or 'something'}"
        if work.remote:
            return f"another service has it, and last said that it was {work.status}"
        if work.kind is Kind.PUBLISHER:
            is_running = work.status == "running" and work.due_at > self.now
            return (
                "its publisher is running" if is_running else "its publisher must be called again"
            )
        if work.status == "running":
            more = (
                ", and is being cancelled"
                if work.cancel
                else f", waiting for {waits}" * bool(waits)
            )
            return self._being_run(work) + more
        return self._next_try(work) if work.due_at > self.now else self._in_line(work)

    def _next_try(self, record: Record) -> str:
        when = f"{_at(record.due_at)} (in {describe(record.due_at - self.now)})"
        if not record.history:
            is_delay = record.due_at <= record.envelope.sent_at + record.envelope.delay
            return f"delayed until {when}" if is_delay else f"next try at {when}"
        last = record.history[-1]
        return f"next try at {when}, after: {headline(last.detail) or last.what}"

    def _being_run(self, record: Record) -> str:
        if record.due_at <= self.now:
            return f"its worker has died or frozen, and it is {self._in_line(record)}"
        if (found := self._running.get(record.envelope.id)) is None:
            return "running, on a worker that has yet to report it"
        worker, since = found
        long = describe(max(self.now - since, 0))
        return f"running since {_at(since)} ({long}), in process {worker.pid} on {worker.host}"

    def _in_line(self, record: Record) -> str:
        ref = record if isinstance(record, Execution) else record.envelope.checkpoint
        if pause := self.holds.of_pause(record.envelope.channel):
            return pause
        offers = presence.offers_for(record.envelope.channel, self._workers)
        if not offers:
            return f"waiting, and no worker serves {record.envelope.channel}"
        if all(offer.version < ref.version for offer in offers):
            return f"waiting for a worker that knows version {ref.version} of its state"
        if turn := self.holds.of_tenant(record, self.now):
            return turn
        if any(offer.free_slots for offer in offers):
            return "waiting for its turn"
        return f"waiting for a free slot; its workers have {sum(offer.slots for offer in offers)}"


def _at(ms: int) -> str:
    return moment(to_datetime(min(ms, LAST_MOMENT)))


def _wait(wait: Awaited) -> str:
    return what_for(wait.kind, wait.label) + (f" until {_at(wait.until)}" if wait.until else "")
