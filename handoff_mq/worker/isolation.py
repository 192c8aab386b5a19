"""Keeps apart, within one worker, the pieces of work that have been in a crash.

A suspect has been in at least two crashes. Work is on its last run if one more crash would make it
a dead letter. `docs/workers.md` has the table of what may run together.
"""

from typing import TYPE_CHECKING, NamedTuple

from handoff_mq.concurrency.clock import ticks
from handoff_mq.records import history
from handoff_mq.records.records import Record
from handoff_mq.records.status import DeliveryStatus

if TYPE_CHECKING:
    from handoff_mq.worker.slots import Slot

_ALONE_MS = 3000
"""For how long in all suspects run one at a time, before some may run together."""
_CALM_MS = 5000
"""How long a busy worker must have stayed alive before it starts a last run."""


class _Stay(NamedTuple):
    """How many crashes some work has been in, and when it started here."""

    lapses: int
    began: float


def lapses_of(record: Record) -> int:
    """Counts the crashes that matter here. None counts against a delivery being reconciled."""
    return 0 if record.status is DeliveryStatus.UNKNOWN else record.lapses


class Isolation:
    """Applies `history.may_run_together` to the work that is in the worker now.

    Work that waits for a result cannot be what kills the worker, so it keeps nothing out. Work on
    its last run is the exception, because it must not die of another's crash either.
    """

    def __init__(self) -> None:
        self._crashed: dict[Slot, _Stay] = {}
        self._began = ticks()
        self._suspects_ran_ms = 0.0

    def add(self, slot: "Slot", record: Record) -> None:
        if lapses := lapses_of(record):
            self._crashed[slot] = _Stay(lapses, ticks())

    def discard(self, slot: "Slot") -> None:
        stay = self._crashed.pop(slot, None)
        if stay and history.is_suspect(stay.lapses):
            self._suspects_ran_ms += ticks() - stay.began

    @property
    def last_run(self) -> "Slot | None":
        """The work that one more crash would make a dead letter. There is at most one."""
        for slot, stay in self._crashed.items():
            if history.is_last_run(stay.lapses):
                return slot
        return None

    def may_start(self, lapses: int, *, is_worker_idle: bool) -> bool:
        """Whether work that has been in this many crashes may start now.

        A last run waits until the worker has been up for a while. With several poisonous handoffs
        in the backlog a worker dies young, and an innocent last run would die with it.

        Suspects run one by one at first, which soon shows up one that kills quickly. That is slow
        for long work, so after some time with no crash they share the worker where the rules allow.
        """
        if not lapses:
            return True
        if self.last_run:
            return False
        if not history.is_suspect(lapses):
            return True
        if history.is_last_run(lapses) and not is_worker_idle and ticks() - self._began < _CALM_MS:
            return False
        working = self._working()
        return not working or (
            self._suspects_ran_ms + ticks() - min(stay.began for stay in working) >= _ALONE_MS
            and all(history.may_run_together(lapses, stay.lapses) for stay in working)
        )

    def admit_back(self, slot: "Slot") -> bool:
        """Whether work that lent its slot to wait for a result may now go on.

        It may not beside another's last run. If that one is waiting too, each could be waiting for
        the other, so the last run is handed back to the store.
        """
        if (own := self._crashed.get(slot)) is None:
            return True
        if (last := self.last_run) and last is not slot:
            if last.is_lent:
                last.step_aside()
            return False
        return all(history.may_run_together(own.lapses, stay.lapses) for stay in self._working())

    def make_way(self, kept_out: Record, *, is_awaited: bool) -> None:
        """Hand the last run back to the store if it may be waiting for the work that it keeps out.

        A wait that goes through other workers cannot be seen here, so any work that is further
        down a chain counts as awaited.
        """
        last = self.last_run
        if last and last.is_lent and (is_awaited or kept_out.envelope.hops > last.hops):
            last.step_aside()

    def _working(self) -> list[_Stay]:
        return [stay for slot, stay in self._crashed.items() if not slot.is_lent]
