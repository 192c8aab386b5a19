"""Runs scripts as real handoffs in a `Sandbox`, and forces a replay after every record."""

import asyncio
from collections import Counter
from functools import partial
from unittest.mock import patch

from handoff_mq.context.attempt import current_attempt
from handoff_mq.records import history
from handoff_mq.testing import Sandbox
from tests.support.generated import oracle
from tests.support.generated.playing import Play, World, answer, mix, worlds
from tests.support.generated.scripts import generate

_OPTIONS = {"concurrency": 8, "backoff": 0, "max_attempts": 1000}
_MOST_ROUNDS = 100


class Failure(Exception):
    """Of the handler's own code."""


class Blocking:
    """Lets `Play` call a `SyncContext`. Its coroutines never yield."""

    def __init__(self, ctx):
        self.scope, self._ctx = ctx.scope, ctx

    def __getattr__(self, method):
        async def call(*args, **options):
            return getattr(self._ctx, method)(*args, **options)

        return call


async def run(mq, seeds, store=None):
    """The faults by seed, and how many handlers ended in which way."""
    child, on_the_loop, in_a_thread = map(mq.channel, ["child", "async", "def"])
    child.consumer(answer, concurrency=8)

    @on_the_loop.consumer(**_OPTIONS)
    async def handle(key, ctx):
        return await Play(ctx, worlds[key], child).run()

    @in_a_thread.consumer(**_OPTIONS)
    def block(key, ctx):
        try:
            Play(Blocking(ctx), worlds[key], child).run().send(None)
        except StopIteration as end:
            return end.value

    worlds.clear()
    with (
        Sandbox(mq, store=store, replay=True) as sandbox,
        patch.object(history, "_LAPSES_OF_A_CRASH_LOOP", 999),
    ):
        handoffs = {}
        for script in map(generate, seeds):
            world = World(str(script.seed), script)
            handoff = await (in_a_thread if script.is_def else on_the_loop).send(world.key)
            world.cancel, world.on_record = handoff.cancel, partial(_replay, sandbox, world)
            handoffs[world] = handoff
        for _ in range(_MOST_ROUNDS):
            await sandbox.drain(through_waits=True)
            if not sum([await _answer(world, handoff) for world, handoff in handoffs.items()]):
                break
        endings = {world: await _ending(mq, handoff) for world, handoff in handoffs.items()}
    found, tally = {}, Counter()
    for world, (how, result, detail) in endings.items():
        if faults := await oracle.faults(world, how, result):
            found[world.script.seed] = [*faults, detail]
        is_changed = world.root is not world.script.root or not world.script.is_deterministic
        tally["changing" if is_changed else "deterministic", how] += 1
        tally["replays", ""] += len(world.received)
    return found, tally


async def _replay(sandbox, world, may_fail):
    script = world.script
    if script.edited and len(world.received) == script.edited_after:
        world.root = script.edited
        world.log.append(("deploy", "", None))
    if script.replays_by == "failure" and may_fail:
        world.log.append(("cut", "", None))
        raise Failure
    if not script.is_def:
        world.log.append(("crash", "", None))
        sandbox.crash_at("here")
        try:
            await sandbox._observer.at_step(current_attempt.get().lease, "here", "during")
        finally:
            sandbox._observer.crashes.clear()


async def _answer(world, handoff):
    """Whether there was a wait to answer."""
    for wait in await handoff.waits():
        id, value, outcome, after = wait.prompt or (None, None, "hangs", "")
        if outcome == "cancels":
            return await handoff.cancel()
        if outcome == "answers" and (not after or after in world.received):
            await handoff.signal(wait.name, mix(id, value))
            return True
    return False


async def _ending(mq, handoff):
    report = await mq.admin.show(handoff.id)
    how = str(report["reason"] if report["status"] == "dead" else report["status"])
    result = await asyncio.wait_for(handoff.result(), 10) if how == "completed" else None
    return how, result, report["detail"]
