"""What becomes of the steps that are still open when a function returns, raises or is cancelled."""

import asyncio
from collections.abc import Callable

from handoff_mq.steps.call_queue import Origin
from handoff_mq.steps.causes import causes
from handoff_mq.steps.journal import Entry, unknown_steps
from handoff_mq.steps.open_steps import OpenStep
from handoff_mq.steps.steps import Steps

_TIMED_OUT_SECONDS = 10
"""How much longer a failed attempt waits for a thread that the handler itself has timed out."""


async def finish(steps: Steps, which: Callable[[OpenStep], bool]) -> None:
    """Waits for some of the open steps, apart from those that the caller is in."""
    own = steps.current()
    around = own.path if own else ()
    await steps.open.wait(lambda step: which(step) and step.call.name not in around)
    steps.give_up_threads()


async def prepare_completion(steps: Steps, origin: Origin) -> None:
    """Waits for the steps that have not been cancelled, and checks that none was left out."""
    if steps.open:
        await finish(steps, lambda step: step.is_wanted)
    if steps.progress.interruption or steps.progress.lease.record.is_winding_up:
        return
    await steps.setbacks.let_go(of_all=True)
    if not steps.current():
        await steps.checks.require_reached(steps.replay, origin)


async def finish_after(steps: Steps, error: BaseException) -> None:
    """Waits until the steps that have begun are recorded, after the handler has raised `error`."""
    steps.open.has_failed = True
    steps.open.interrupt(lambda s: s.call.is_wait or not s.has_begun or s.pause_ms is not None)
    is_timeout = any(isinstance(cause, TimeoutError) for cause in causes(error))
    loop = asyncio.get_running_loop()
    timer = loop.call_later(_TIMED_OUT_SECONDS, steps.give_up_threads, None if is_timeout else ())
    try:
        await steps.open.wait(lambda step: not step.is_given_up)
    finally:
        timer.cancel()


async def cancel_branches(steps: Steps) -> None:
    """Passes a cancel on to the tasks that are still in a call when the handler has ended.

    It then waits until they have all finished their clean-up.
    """
    loop = asyncio.get_running_loop()
    for step in steps.open.all():
        task = step.call.origin.task
        if task and task.get_loop() is loop and not (step.inside or step.is_clean_up):
            await steps.open.wait(lambda one: one.is_finishing and not one.is_clean_up)
            if not task.cancelling() and task is not steps.trunk.task:
                task.cancel()
    steps.progress.is_cancel_delivered = True
    while ending := [
        task for task in steps.trunk.tasks_on(loop) if task.cancelling() and not task.done()
    ]:
        await asyncio.wait(ending)
    await steps.open.wait(lambda step: step.is_clean_up)


def unknown_after_cancel(steps: Steps) -> list[Entry]:
    """Returns the starts of the `repeat=False` steps that may or may not have taken effect.

    Each has no outcome, or has raised an error that no code has dealt with.
    """
    entries = steps.progress.records.all()
    standing = {entry.step for entry in entries if entry.error and entry.stands}
    return [entry for entry in unknown_steps(entries) if entry.step not in standing]
