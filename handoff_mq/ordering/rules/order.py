"""The rules of an order key's line. Only its head is let go on, to the broker or to a worker.

Followers wait in the inbox, with no trip through the broker. Those that may be for another
service wait in the outbox instead, as that service cannot see the line.
A handoff that has left its line never comes back to its old place: a replay joins at the end.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from handoff_mq.errors import ConfigError
from handoff_mq.ordering.rules.lines import Line, order_line
from handoff_mq.records import stored
from handoff_mq.records.envelope import NO_STATE, Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.queues import IN_ORDER, Queue
from handoff_mq.records.records import Record, has_ended, put
from handoff_mq.records.rows import Change, Put
from handoff_mq.records.status import Kind, Place, Reason

LINES = Queue.of(Kind.CELL, stored.LINE_CELL)

_FIRST_CHECK_MS, _LONGEST_CHECK_MS = 10_000, 3_600_000
"""A head whose record is found damaged leaves no departure, so lines are checked too."""


def blocked(channel: str) -> Queue:
    """The lines whose heads are dead letters."""
    return Queue.of(Kind.CELL, stored.BLOCKED_CELL, channel)


def holds_lines(queue: Queue) -> bool:
    return queue.stage in (stored.LINE_CELL, stored.BLOCKED_CELL)


def held_by(envelope: Envelope) -> tuple[str, ...]:
    """The lines that cannot move while this handoff's handler waits."""
    return *envelope.holds, *([order_line(envelope)] if envelope.order else ())


class Deadlock(ConfigError):
    """A handler would wait for a handoff that must wait for that handler."""


def require_no_deadlock(waiting: Envelope, awaited: Envelope) -> None:
    if awaited.order and awaited.id != waiting.id and order_line(awaited) in held_by(waiting):
        raise Deadlock(
            f"the handoff to {awaited.channel} has an order key that this handler holds, or one "
            "that waits for it does, so it could never start; give it another order key or None, "
            "or use send_on_complete"
        )


def has_left(record: Record | None, line_id: str) -> bool:
    """A dead letter keeps its place, unless it has expired or has broken a cycle."""
    if record is None or record.kind is Kind.PUBLISHER:
        return True  # it has been pruned, and its key may be in use again
    if has_ended(record):
        return record.status != "dead" or record.reason in (Reason.EXPIRED, Reason.DEADLOCK)
    return record.envelope.checkpoint != NO_STATE and order_line(record.envelope) != line_id


@dataclass(eq=False, slots=True)
class Advance:
    """What one write does to a line: some join it, some leave, and its head may be let go on."""

    line: Line
    now: int
    is_for_this_store: bool = False
    """False with a transit, when only a receipt tells where a channel is consumed."""
    joiners: dict[str, Record] = field(default_factory=dict)
    needs_look: bool = False
    """Its head may have changed, or stopped, or come back."""
    is_changed: bool = False
    head: Record | None = None

    def join(self, record: Record) -> None:
        line, envelope = self.line, record.envelope
        is_dead_head = line.front[:1] == [envelope.id]
        if envelope.replaces and not record.history:  # a replay must not cancel newer work
            line.replaced = line.length
        self.needs_look |= bool(is_dead_head or line.replaced or not line.length)
        if not is_dead_head:
            line.append(envelope.id)
        self.joiners[envelope.id], self.is_changed = record, True

    def leave(self, handoff_id: str) -> None:
        self.needs_look = True
        if handoff_id not in self.joiners and self.line.remove(handoff_id):
            self.is_changed, self.line.moved_at = True, self.now

    def find_head(self, records: Mapping[str, Record | None]) -> bool:
        """Passes over those that have left. False if that needs more records, or another page."""
        line = self.line
        while line.front and (first := line.front[0]) in records:
            record = records[first]
            is_replaced_letter = line.replaced and record and record.status == "dead"
            if not (is_replaced_letter or has_left(record, line.id)):
                self.head = record
                return True
            line.remove(first)
            self.is_changed, line.moved_at = True, self.now
        return not line.length

    def change(self) -> Change | None:
        line, head, puts = self.line, self.head, list[Put]()
        queue = Queue.named(line.queue) if line.queue and not self.needs_look else LINES
        if head and head.status == "dead":
            queue = blocked(head.envelope.channel)
        if not (head and head.place in IN_ORDER) or line.replaced:
            head = None
        for record in self.joiners.values():
            if record is not head:
                puts += self._follow(record)
        if head and (head.place is Place.FOLLOWING or head.envelope.id in self.joiners):
            due_at = head.envelope.sent_at + head.envelope.delay
            puts.append(put(head, head.placed(None, max(due_at, self.now))))
        is_due = line.due_at <= self.now
        if not (puts or self.is_changed or (line.token and (is_due or queue.name != line.queue))):
            return None
        line.moved_at = line.moved_at or self.now
        return line.change(queue, self._next_check(), puts)

    def _follow(self, record: Record) -> list[Put]:
        envelope, now = record.envelope, self.now
        sent_at = min(envelope.sent_at, now)
        if isinstance(record, Execution) or envelope.sender or not self.is_for_this_store:
            return [put(record, record.placed(Place.FOLLOWING, sent_at))]
        follower = Execution.accepted(envelope, now).changed(place=Place.FOLLOWING)
        return [put(record, record.delivered(now)), put(None, follower)]

    def _next_check(self) -> int:
        line = self.line
        if line.length < 2:
            return self.now + _LONGEST_CHECK_MS
        pause = _FIRST_CHECK_MS if self.joiners else 3 * (self.now - line.moved_at)
        later = self.now + min(max(pause, _FIRST_CHECK_MS), _LONGEST_CHECK_MS)
        is_put_off = not self.needs_look and line.due_at > self.now
        return min(later, line.due_at) if is_put_off else later
