"""Lets a handler *linger*: stay in memory for a signal, because its replay would be dear.

A wake replays every record since the checkpoint. So a long chat or agent run that was suspended at
each signal would cost more with every turn. Lingering only puts a suspension off, and within
bounds, so a wrong guess costs some memory or one replay.
"""

from collections.abc import Callable

from handoff_mq.concurrency.retries import NONE
from handoff_mq.records.execution import Execution
from handoff_mq.store.repository import Repository
from handoff_mq.store.watcher import Watcher
from handoff_mq.waits.rules.mailbox import MAILBOXES
from handoff_mq.waits.rules.nudges import NUDGES

_FEWEST_RECORDS = 30
_MS_FOR_A_RECORD, _LONGEST_MS = 100, 30_000
_MOST_HANDLERS = 50
"""Fewer than the waiting handlers at which a channel stops taking new work (`worker/slots.py`)."""


def worth_ms(execution: Execution, records: int) -> int:
    """Returns how long it is worth lingering, to save the replay of this many records.

    It is 0 if more depends on the suspension: a wake checks a deadline, and work that has been in a
    crash keeps other work from starting.
    """
    if records < _FEWEST_RECORDS or execution.lapses or execution.envelope.deadline is not None:
        return 0
    return min(records * _MS_FOR_A_RECORD, _LONGEST_MS)


class Lingerers:
    """The handlers that linger in one worker. `admit` and `leave` are safe from any thread."""

    def __init__(
        self, repository: Repository, watcher: Watcher, has_room: Callable[[str], bool]
    ) -> None:
        """`has_room` says whether the worker would now take on a handler of the given channel."""
        self._repository = repository
        self._nudges = watcher.view(lambda queue: queue == NUDGES)
        self._has_room = has_room
        self._is_open = True
        self._wakers: dict[str, Callable[[], None]] = {}
        self._channels: dict[str, str] = {}

    def admit(self, execution: Execution, wake: Callable[[], None]) -> bool:
        """Whether it may linger, or go on doing so. `wake` is called when it should look again."""
        envelope = execution.envelope
        fits = envelope.id in self._wakers or len(self._wakers) < _MOST_HANDLERS
        if is_admitted := fits and self._is_open and self._has_room(envelope.channel):
            self._wakers[envelope.id], self._channels[envelope.id] = wake, envelope.channel
        return is_admitted

    def leave(self, execution: Execution) -> None:
        self._wakers.pop(execution.envelope.id, None)
        self._channels.pop(execution.envelope.id, None)

    def has_any(self, channel: str) -> bool:
        return channel in self._channels.copy().values()

    def close(self) -> None:
        """Has every handler suspended from now on, for a shutdown or a `drain`."""
        self._is_open = False
        for wake in self._wakers.copy().values():
            wake()

    async def run(self) -> None:
        """Wakes a handler as soon as its mailbox changes, which it would find out by polling.

        Each signal leaves a nudge. Another process may claim that, so it only tells us to look.
        """
        seen: dict[str, int] = {}
        while True:
            await self._nudges.take_due()
            if wakers := self._wakers.copy():
                before, seen = seen, await self._tokens(list(wakers))
                for handoff_id, token in seen.items():
                    if token != before.get(handoff_id):
                        wakers[handoff_id]()

    async def _tokens(self, ids: list[str]) -> dict[str, int]:
        mailboxes = [(handoff_id, MAILBOXES.kind) for handoff_id in ids]
        tokens = await self._repository.ask(lambda store: store.tokens(mailboxes), NONE)
        return dict(zip(ids, tokens, strict=True))
