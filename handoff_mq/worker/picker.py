"""Claims records one by one, where taking whatever is at the head of a queue will not do.

That is so for work that a handler here waits for, which goes first; for work that has been in a
crash, since a queue's name does not say in how many; and for a queue in which some states are too
large for the room that is left.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import NONE
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import Record, change, moved
from handoff_mq.store.repository import Repository
from handoff_mq.worker.admission import Admission, Admitted

LOOK_AGAIN_MS = 250
_PAGE = 100
_MOST_PASSED_OVER = 1000
"""How many states that have no room a look reads past, in search of smaller ones."""


@dataclass(eq=False)
class Picker:
    """Reads records, offers them to `Admission`, and claims each with a guarded write."""

    _repository: Repository
    _admission: Admission
    _lease_ms: int
    _start: Callable[[list[Admitted]], None]

    def __post_init__(self) -> None:
        self._fruitless_at: dict[Queue, float] = {}

    async def pick(self, queues: list[Queue]) -> None:
        await self._pick_awaited()
        for queue in sorted(queues, key=lambda queue: not queue.holds_suspects):
            if self._is_worth_a_look(queue) and not await self._pick_from(queue):
                self._fruitless_at[queue] = ticks()

    async def _pick_awaited(self) -> None:
        admission, now = self._admission, self._repository.clock.now()
        awaited = admission.slots.awaited
        chosen: dict[str, Admitted] = {}
        for wait, record in list(awaited.items()):
            # Claimed `unknown` deliveries stay in their queue, so we cannot tell if one is free.
            if record.envelope.id in chosen or admission.target(record.queue) in (
                None,
                record.queue,
            ):
                del awaited[wait]  # the wait will report the record again when it changes
            elif (
                record.due_at <= now
                and admission.places(record.envelope.channel, is_awaited=True)
                and (slot := admission.admit(record, is_awaited=True))
            ):
                chosen[record.envelope.id] = Admitted(record, slot)
        await self._claim(list(chosen.values()))
        for wait, record in list(awaited.items()):
            if (tried := chosen.get(record.envelope.id)) and tried.record.token == record.token:
                del awaited[wait]

    def _is_worth_a_look(self, queue: Queue) -> bool:
        looked_at = self._fruitless_at.get(queue, 0)
        is_too_soon = (
            looked_at > self._admission.memory.freed_at and ticks() - looked_at < LOOK_AGAIN_MS
        )
        return not is_too_soon and self._admission.may_pick(queue)

    async def _pick_from(self, queue: Queue) -> bool:
        """Returns whether anything there could start."""
        repository, admission = self._repository, self._admission
        chosen: list[Admitted] = []
        too_large: list[Record] = []
        async for rows in repository.pages(queue, _PAGE, repository.clock.now(), NONE):
            with_place = (
                r for r in await repository.decode(rows) if admission.places(queue.channel)
            )
            chosen = admission.admit_in_order(queue, with_place, too_large)
            if chosen or len(too_large) >= _MOST_PASSED_OVER or not self._is_worth_a_look(queue):
                break
        if not too_large:
            admission.memory.line.pop(queue, None)
        await self._claim(chosen)
        return bool(chosen)

    async def _claim(self, chosen: list[Admitted]) -> None:
        """A record that another worker has taken since it was read fails its guard."""
        if not chosen:
            return
        unused = {slot for _, slot in chosen}
        try:
            moves = [(record, self._claimed(record)) for record, _ in chosen]
            applied = await self._repository.write_all([change(*m) for m in moves], NONE)
            claimed = [Admitted(new, one.slot) for one, (_, new) in zip(chosen, moves, strict=True)]
            self._start(ours := list(compress(claimed, applied)))
            unused.difference_update(slot for _, slot in ours)
        finally:
            for slot in unused:
                self._admission.slots.vacate(slot)
            self._admission.view.poke()

    def _claimed(self, record: Record) -> Record:
        target = self._admission.target(record.queue)
        assert target is not None
        return moved(record, target, self._repository.clock.now() + self._lease_ms)
