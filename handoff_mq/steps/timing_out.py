"""Makes records of the timeouts that a handler puts around its steps and waits.

One that fires around a call, or after one, is recorded, and a replay fires it as soon as its record
is next. None fires by itself while a replay is catching up. One around a wait keeps its deadline
through suspensions.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from handoff_mq.concurrency import timeouts
from handoff_mq.concurrency.lineage import Heard, aside, current_branch
from handoff_mq.concurrency.threads import call_soon
from handoff_mq.concurrency.timeouts import Timeout
from handoff_mq.errors import HandoffError
from handoff_mq.steps.call_queue import Origin
from handoff_mq.steps.journal import Entry
from handoff_mq.steps.progress import Progress
from handoff_mq.steps.replay import Replay
from handoff_mq.steps.setbacks import Setbacks
from handoff_mq.store.leases import outliving

_STRAIGHT_AFTER_MS = 1000


class Timeouts:
    """The timeouts of one attempt.

    A timeout has no name, so a record knows it by its *anchor*: the name of a call inside it, and
    its number among the timeouts around that call.
    """

    def __init__(self, progress: Progress, setbacks: Setbacks) -> None:
        self._progress = progress
        self._setbacks = setbacks
        self._tasks: set[asyncio.Task[None]] = set()

    def enclose(self, name: str, origin: Origin) -> None:
        """Notes a new call in each timeout around it, since one may yet fire after the call."""
        for number, one in enumerate(timeouts.around(origin.branch), 1):
            if one.encloses(origin.branch):
                one.calls[name] = number

    def fire_again(self, replay: Replay, entry: Entry) -> bool:
        """Fires the timeout of a record. Returns False if the function has not set it so far."""
        origin = replay.callers.get(entry.step or "")
        found = timeouts.around(origin.branch)[entry.timeout - 1 :] if origin else []
        pending = timeouts.pending(replay.trunk)
        found = found or [t for t in pending if t.calls.get(entry.step or "") == entry.timeout]
        if found:
            self._receive(found[0], entry)
            if asyncio.get_running_loop() is found[0].loop:
                found[0].fire()
            else:
                call_soon(found[0].loop, found[0].fire)
        return bool(found)

    def deadlines(self, origin: Origin) -> list[int]:
        """Returns when each timeout around a new wait runs out, by the store's clock."""
        now = self._progress.lease.clock.now()
        return [
            one.deadline or now + round(1000 * (one.handle.when() - one.loop.time()))
            for one in timeouts.around(origin.branch)
        ]

    def keep_to(self, deadlines: Sequence[int], name: str, origin: Origin) -> None:
        """Makes the timeouts that a replay has set anew run out when they first would have."""
        now = self._progress.lease.clock.now()
        for number, (one, at) in enumerate(zip(timeouts.around(origin.branch), deadlines), 1):  # noqa: B905
            if one.deadline is None:
                one.anchor = name, number
                _keep_to(one, at, now)

    def adopt(self, origin: Origin) -> None:
        """Gives a lasting deadline to the timeouts that were set after their wait had begun.

        That happens in a loop of reminders. One that was set straight after a record runs from the
        time of that record, so a suspension does not start it again.
        """
        for one in timeouts.around(origin.branch):
            if one.deadline is None and one.heard.at and one.lead_ms < _STRAIGHT_AFTER_MS:
                at = one.heard.at + round(1000 * (one.handle.when() - one.set_at))
                _keep_to(one, at, self._progress.lease.clock.now())

    def ran_out(self, replay: Replay, inside: Sequence[str], timeout: Timeout) -> None:
        """Fires a timeout that is due. If it has an anchor, it is recorded first."""
        if (
            not (timeout.anchor or timeout.calls or _anchor(replay, timeout))
            or not self._progress.lease.is_open
        ):
            return timeout.fire()
        task = timeout.loop.create_task(self._fire(replay, inside, timeout), context=aside())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _fire(self, replay: Replay, inside: Sequence[str], timeout: Timeout) -> None:
        current_branch.set(timeout.branch)  # so that nothing settles before it is in a queue
        trunk, progress, task = replay.trunk, self._progress, asyncio.current_task()
        origin = Origin(timeout.branch, task, lambda: trunk.tasks_on(timeout.loop))
        await replay.catch_up(origin)
        ending = replay.endings.join(timeout.deadline or progress.lease.clock.now(), origin)
        try:
            await replay.until_first_to_end(ending)
            anchor = _anchor(replay, timeout) or timeout.anchor
            anchor = anchor or next(reversed(timeout.calls.items()), None)
            if anchor and timeout.is_pending and not (progress.interruption or progress.completing):
                with suppress(HandoffError):  # the function meets that at its next call
                    await self._record(replay, inside, timeout, anchor, origin)
        finally:
            timeout.fire()
            replay.endings.leave(ending)

    async def _record(
        self,
        replay: Replay,
        inside: Sequence[str],
        timeout: Timeout,
        anchor: tuple[str, int],
        origin: Origin,
    ) -> None:
        recorder, (name, number) = self._progress.recorder, anchor
        is_loose = name in replay.loose
        entry = recorder.entry(name, timeout=number, inside=inside, is_loose=is_loose)
        # It has cut off code of which there is no record, and which may be quicker in a replay.
        entry = entry._replace(is_decision=name not in replay.callers and not is_loose)
        await replay.take_after(outliving(recorder.write(entry)), entry, origin)
        if timeout.is_pending:
            self._receive(timeout, entry)
        else:  # an earlier record has ended its block
            recorder.write(None, [entry])

    def _receive(self, timeout: Timeout, entry: Entry) -> None:
        timeout.branch.hear(Heard(entry.at, f"timeout of {entry.step}"))
        self._setbacks.receive(timeout.branch, entry)


def _keep_to(timeout: Timeout, deadline: int, now: int) -> None:
    timeout.deadline = deadline
    if deadline <= now and asyncio.get_running_loop() is timeout.loop:
        timeout.run_out()
    else:
        call_soon(timeout.loop, timeout.run_out_in, max(deadline - now, 0) / 1000)


def _anchor(replay: Replay, timeout: Timeout) -> tuple[str, int] | None:
    for name, origin in list(replay.callers.items()):
        if timeout in (found := timeouts.around(origin.branch)):
            return name, found.index(timeout) + 1
    return None
