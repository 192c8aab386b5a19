"""A step whose result could no longer be recorded does not start."""

from contextlib import suppress

import pytest

from handoff_mq.testing import Sandbox
from handoff_mq.testing.observer import Crash
from tests.support.waiting import result


@pytest.mark.parametrize("repeat", [True, False])
async def test_a_step_does_not_start_in_an_attempt_that_has_just_ended(mq, repeat, monkeypatch):
    channel, paid = mq.channel("c"), []

    @channel.consumer(backoff=0)
    async def handle(_, ctx):
        await ctx.step("pay", lambda: paid.append(ctx.attempt), repeat=repeat)

    with Sandbox(mq) as sandbox:
        at_step = sandbox._observer.at_step

        async def crash_as_another_branch_would(lease, name, moment):
            with suppress(Crash):
                await at_step(lease, name, moment)

        monkeypatch.setattr(sandbox._observer, "at_step", crash_as_another_branch_would)
        sandbox._observer.crashes.append(("pay", "before"))
        handoff = await channel.send(0)
        await sandbox.drain()
        await result(handoff)
    assert paid == [2]
