"""A line: the ids of the handoffs of one order key or one tenant, first in and first out.

It is one cell, which has the front and the back, and numbered parts for what lies between. So a
change costs the same however long the line is. An empty line has no row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from operator import attrgetter
from typing import Self

import cbor2

from handoff_mq.records import cbor, chores, stored
from handoff_mq.records.cells import Cell
from handoff_mq.records.chores import Chore
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.names import derive_id
from handoff_mq.records.queues import Queue
from handoff_mq.records.rows import ABSENT, Change, PartKey, Put, Row
from handoff_mq.records.status import Reason, Refused

PAGE = 16

_line_id = lru_cache(maxsize=4096)(derive_id)
_VALUES = attrgetter(*stored.LINE.values())


def order_line(envelope: Envelope) -> str:
    return _line_id("", "order", envelope.channel, envelope.order)


def tenant_line(envelope: Envelope) -> str:
    return _line_id("", "tenant", envelope.channel, envelope.tenant)


@dataclass(eq=False, slots=True)
class Line:
    """One reading of a line, and what has been done to it since. `change` writes that."""

    id: str
    token: int = ABSENT
    queue: str = ""
    due_at: int = 0
    front: list[str] = field(default_factory=list)
    first_page: int = 0
    end_page: int = 0
    back: list[str] = field(default_factory=list)
    moved_at: int = 0
    """Of an order key: when it got its present head."""
    replaced: int = 0
    """Of an order key: how many of the first are to be cancelled."""
    running: list[str] = field(default_factory=list)
    """Of a tenant: those that count toward `per_tenant`."""
    _new_pages: dict[int, list[str]] = field(default_factory=dict)
    _spent_pages: list[PartKey] = field(default_factory=list)

    @classmethod
    def from_row(cls, row: Row) -> Self:
        """Raises `Refused` if it is damaged."""
        if type(body := cbor.loads_own(row.body)) is not dict:
            raise Refused(Reason.UNDECODABLE, "it is not a map")
        known = {stored.LINE[key]: body[key] for key in stored.LINE.keys() & body.keys()}
        return cls(row.id, row.token, row.queue, row.due_at, **known)

    @property
    def length(self) -> int:
        return len(self.front) + PAGE * (self.end_page - self.first_page) + len(self.back)

    def append(self, handoff_id: str) -> None:
        if self.first_page == self.end_page and not self.back and len(self.front) < PAGE:
            return self.front.append(handoff_id)
        self.back.append(handoff_id)
        if len(self.back) == PAGE:
            self._new_pages[self.end_page], self.back = self.back, []
            self.end_page += 1

    def remove(self, handoff_id: str) -> bool:
        """False if the id is in a page. It then stays, and is passed over at the front."""
        if handoff_id in self.front:
            self.replaced -= self.front.index(handoff_id) < self.replaced
            self.front.remove(handoff_id)
        elif handoff_id in self.back and not self.replaced:
            self.back.remove(handoff_id)
        else:
            return False
        return True

    def pages_for(self, count: int) -> list[PartKey]:
        """Brings `count` ids to the front, or names the pages that `add_page` needs for that."""
        while len(self.front) < count and self.first_page in self._new_pages:
            self.front += self._new_pages.pop(self.first_page)
            self.first_page += 1
        if (lacking := count - len(self.front)) <= 0:
            return []
        if self.first_page == self.end_page:
            self.front, self.back = self.front + self.back, []
            return []
        numbers = range(self.first_page, self.end_page)[: -(-lacking // PAGE)]
        return [self._key(number) for number in numbers if number not in self._new_pages]

    def add_page(self, data: bytes | None) -> None:
        """Raises `Refused` if the page is missing or damaged."""
        if data is None or type(ids := cbor.loads(data)) is not list:
            raise Refused(Reason.CHECKPOINT_MISSING, "one of its pages is missing")
        self.front += ids
        self._spent_pages.append(self._key(self.first_page))
        self.first_page += 1

    def change(self, queue: Queue, due_at: int, puts: Sequence[Put] = ()) -> Change:
        """Replaces the line as it was read, together with the records that `puts` move."""
        values = _VALUES(self)
        body = dict(compress(zip(stored.LINE, values, strict=True), values))
        guarded = Cell(queue, self.id).put(body, due_at, self.token), *puts
        if not (self.length or self.running):
            return Change(guarded, erase=self.id)
        if not (self._new_pages or self._spent_pages):
            return Change(guarded)
        parts = {self._key(number): cbor2.dumps(ids) for number, ids in self._new_pages.items()}
        return Change(guarded, parts, self._spent_pages)

    def _key(self, number: int) -> PartKey:
        return self.id, f"{stored.PAGE_PART}{number}"


DEPARTURES = chores.queue(stored.DEPARTURE_CHORE)
"""From the lines of order keys."""


def vacancies(channel: str) -> Queue:
    """Departures from the lines of a channel's tenants."""
    return chores.queue(stored.VACANCY_CHORE, channel)


class Departure(Chore, frozen=True):
    """The chore of looking at those who are in line behind a handoff that has stopped.

    The write that ends a handoff inserts one, and so never contends for the line's own row.
    """

    line: str
    handoff: str
    is_final: bool
    """No replay can bring the handoff back, so its records need not be read."""

    def put(self, now: int, queue: Queue = DEPARTURES) -> Put:
        return self.inserted(queue, now)
