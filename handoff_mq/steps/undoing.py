"""`ctx.step(..., undo=)`: takes back the steps of a handoff that will not complete, newest first.

An undo that is a function at the top of one of the application's modules is found by its name.
Any other is had only by replaying the handler as far as its step.
"""

import sys
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from handoff_mq.concurrency.threads import INLINE, Caller
from handoff_mq.errors import ConfigError
from handoff_mq.records.status import Reason, Refused
from handoff_mq.steps.digests import Digester
from handoff_mq.steps.failures import describe
from handoff_mq.steps.fingerprint import Call
from handoff_mq.steps.journal import Entry
from handoff_mq.steps.open_steps import OpenStep, StepCall, Undo
from handoff_mq.steps.step_records import StepRecords
from handoff_mq.steps.steps import Steps
from handoff_mq.store.leases import outliving

_ADVICE = "make it a function at the top of one of your modules"


def declared(steps: Steps, name: str, fn: object, undo: object) -> Undo:
    """Checks a step's `undo`, and refuses one that could not be found or run later."""
    if not callable(undo):
        raise ConfigError(f"undo takes a function of the step's value, not {type(undo).__name__}")
    if steps.progress.lease.record.kind != "consumer":
        raise ConfigError("only a handler's steps can be undone; a publisher's caller retries it")
    found = Undo(undo, (_name_of(undo, steps.digester), _name_of(fn, steps.digester)))
    step, final = steps.current(), steps.progress.without_retry
    if step and not found.names[0]:
        why = f"{name!r} is inside another step, so no replay finds its undo"
        raise final(ConfigError(f"{why}; {_ADVICE}"))
    while step and step.owner is steps:
        if not step.call.repeat:
            why = f"it is inside {step.call.name!r}, which must not repeat"
            raise final(ConfigError(f"{name!r} could not be made again after its undo, as {why}"))
        step = step.outer
    return found


def require_all_findable(steps: Steps) -> None:
    """Refuses a checkpoint if only a replay could find some undo, since a replay would skip it."""
    for entry in steps.progress.records.all() if steps.progress.lease.record.undos else ():
        if entry.undo and not entry.undo[0]:
            why = f"no replay from this checkpoint would find the undo of {entry.step!r}"
            raise steps.progress.without_retry(ConfigError(f"{why}; {_ADVICE}"))


def needs_replay(steps: Steps) -> bool:
    entries = steps.progress.records.all()
    return any(entry.undo and not _named(entry.undo[0], steps.digester) for entry in entries)


async def undo_all(steps: Steps, caller: Caller) -> None:
    """Runs each undo as a step, newest first. `caller` is the handler's thread, if it has one."""
    records, ending = steps.progress.records, steps.progress.lease.record.ending
    for number, entry in reversed(list(enumerate((e for e in records.all() if e.undo), 1))):
        if ending and number == ending.spared:
            tries = records.named(records.next_undo(entry.step or ""))
            await outliving(steps.progress.recorder.write(None, [entry, *tries]))
        else:
            await _undo(steps, caller, entry)


async def _undo(steps: Steps, caller: Caller, entry: Entry) -> None:
    progress, digester, name = steps.progress, steps.digester, entry.step or ""
    reached = steps.undoable.get(name)
    fn = reached.undo.function if reached and reached.undo else _named(entry.undo[0], digester)
    if fn is None:
        detail = (
            f"the undo of the step {name!r} cannot be found, as the handler no longer comes to "
            "that step; mend that and replay it, or undo the step yourself and discard it"
        )
        progress.doom(Refused(Reason.UNDO_FAILED, detail))
    maker = _named(entry.undo[1], digester) or fn
    schema = reached.schema if reached else progress.route.step_schema(maker, ())
    function = partial(fn, await steps.recall.value_of(entry, schema))

    async def in_own_thread(_: OpenStep) -> Any:
        value = await caller.call(function)
        return await value if isawaitable(value) else value

    invoke: Callable[[OpenStep], Awaitable[Any]] = in_own_thread
    if caller is INLINE or iscoroutinefunction(fn):
        invoke = OpenStep.call_function
    made = Call(digester, "undo")
    made.connections = Call.of(digester, fn, (), {}).connections
    call = StepCall(
        progress.records.next_undo(name),
        *(entry.repeat, function, invoke, made, schema, steps.origin()),
        caller=caller,
        max_attempts=entry.max_attempts or 1,
        undoes=_going_with(entry, progress.records),
    )
    try:
        await steps.run(call)
    except Exception as error:
        if not steps.setbacks.behind(error):
            raise
        detail = f"the undo of the step {name!r} failed: {describe(error)}"
        progress.doom(Refused(Reason.UNDO_FAILED, detail))


def _going_with(entry: Entry, records: StepRecords) -> list[Entry]:
    """Returns the records that go when a step is undone, so that a later attempt makes it again.

    They are its own, and those of the steps in it and around it.
    """
    return [
        one
        for one in records.all()
        if one.name in (entry.step, *entry.inside) or entry.step in one.inside
        if one.position == entry.position or not one.undo
    ]


def _name_of(fn: object, digester: Digester) -> str:
    name = f"{getattr(fn, '__module__', '')}:{getattr(fn, '__qualname__', '')}"
    return name if _named(name, digester) is fn else ""


def _named(name: str, digester: Digester) -> Callable[[Any], Any] | None:
    """Finds a function of the application's by its name.

    It imports nothing, and gives none of a library's functions, so that whoever can write to the
    store cannot make a worker call those.
    """
    module, _, qualname = name.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(qualname)
    is_own = getattr(found, "__module__", None) == module and not digester.is_library(found)
    return found if is_own and callable(found) else None
