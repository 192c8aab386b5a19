"""Runs a script once, straight through and without handoff_mq, and judges a real run by that."""

import asyncio
import inspect
from contextlib import nullcontext
from typing import NamedTuple

from handoff_mq import Reject
from tests.support.generated.playing import HANG_SECONDS, Declined, Play, World, act, mix


class Ending(NamedTuple):
    how: str
    """`completed`, `cancelled`, or a dead letter's reason."""
    result: object
    effects: set


class Straight:
    """A context that only calls."""

    def __init__(self, world, is_patched):
        self._world, self._is_patched = world, is_patched
        self.undos = []

    def scope(self, name):
        return nullcontext()

    async def patched(self, name):
        return self._is_patched

    async def sleep(self, name, until):
        await asyncio.sleep(0)

    async def step(self, name, fn, *args, repeat=True, undo=None):
        value = await value if inspect.isawaitable(value := fn(*args)) else value
        self.undos += [(undo, value)] if undo else []
        return value

    async def ask(self, name, channel, state):
        return act(*state)[2]

    async def wait(self, name, type, *, prompt, timeout):
        id, value, outcome, after = prompt
        if timeout:
            raise TimeoutError
        if outcome == "cancels":
            await self._world.cancel()
        await asyncio.sleep(0 if outcome == "answers" else HANG_SECONDS)
        await self._world.until_received(after)
        return mix(id, value)


async def straight_through(script, root, *, is_patched=True):
    world = World(f"oracle {script.seed} {root is script.root} {is_patched}", script)
    world.root, context = root, Straight(world, is_patched)
    task = asyncio.create_task(Play(context, world, None).run())

    async def cancel():
        task.cancel()

    world.cancel = cancel
    await asyncio.wait([task])
    how = "cancelled" if task.cancelled() else "rejected" if task.exception() else "completed"
    assert how != "rejected" or isinstance(task.exception(), Reject | Declined), task.exception()
    for undo, value in reversed(context.undos if how != "completed" else []):
        undo(value)
    return Ending(how, task.result() if how == "completed" else None, effects_in(world.log))


def effects_in(log):
    return {(id, value) for what, id, value in log if what == "effect"}


async def faults(world, how, result):
    """What is wrong with a real run that has ended so."""
    script, log = world.script, world.log
    deploy = log.index(("deploy", "", None)) if world.root is not script.root else len(log)
    before, since = effects_in(log[:deploy]), effects_in(log[deploy:])
    old = await straight_through(script, script.root)
    oracles = [old]
    if world.root is not script.root:
        oracles = [await straight_through(script, world.root, is_patched=p) for p in (True, False)]
    found = [*_repeats(log), *_undo_order(log)]
    found += [f"{effect} is no effect of the code" for effect in before - old.effects]
    if how == "step_mismatch" and script.is_deterministic:
        found.append("a deterministic handler is a step_mismatch")
    if how == "step_unknown" and (script.replays_by != "crash" and script.is_deterministic):
        found.append("a step is unknown, and nothing has crashed")
    # What the old code has done is rightly undone, though the new code would not have done it.
    since -= {(f"undo {id}", mix(id, value)) for id, value in before}
    # A child or a step that the old code has begun is under way, whatever comes of its handler.
    since -= {one for one in old.effects if ("begun", *one) in log[:deploy]}
    ending = Ending(how, result, effects_in(log))
    return found + min((_differences(ending, since, oracle) for oracle in oracles), key=len)


def _differences(ending, since, oracle):
    found = [f"{effect} is a different effect" for effect in since - oracle.effects]
    if ending.how in ("step_mismatch", "step_unknown"):
        return found
    if ending[:2] != oracle[:2]:
        found.append(f"it ended as {ending[:2]}, and not as {oracle[:2]}")
    return found + [f"{effect} is missing" for effect in oracle.effects - ending.effects]


def _repeats(log):
    """Only a crash between an effect and its record excuses a second one."""
    for at, (what, id, _) in enumerate(log):
        earlier = [place for place, event in enumerate(log[:at]) if event[:2] == ("effect", id)]
        if what == "effect" and earlier:
            between = [event[:2] for event in log[earlier[-1] : at]]
            if ("received", id) in between or not {("crash", ""), ("cut", "")} & set(between):
                yield f"{id} has happened twice"


def _undo_order(log):
    received = [id for what, id, _ in log if what == "received"]
    undone = dict.fromkeys(id[5:] for what, id, _ in log if id.startswith("undo "))
    known = [id for id in undone if id in received]
    if known != sorted(known, key=received.index, reverse=True):
        yield f"the undos ran as {known}, which is not newest first"
