"""A step that leaves writes uncommitted: its record and its writes are stored together, or neither.

A subclass's `kind` fixture chooses the connections, which are on the store's own database.
"""

import asyncio

from handoff_mq import Context, SyncContext, current
from tests.support.callers import Rollback
from tests.support.waiting import failure, result


async def insert(t, name, ran, step=None):
    """Inserts a row in a step that is given the connection, from the kind of code that owns it."""

    def block(tx, name):
        ran.append(name)
        t.execute(name)
        return name

    async def work(tx, name):
        ran.append(name)
        await t.execute(name)
        return name

    context, fn = (Context, work) if t.kind.is_async else (SyncContext, block)
    return await t.kind.call(lambda: current(context).step(step or name, fn, t.tx, name))


class JoinedContract:
    async def test_a_committed_step_does_not_run_again(self, mq, kind):
        channel, ran = mq.channel("c"), []

        @channel.consumer(backoff=0)
        async def handle(_, ctx):
            async with kind.begin() as t:
                values = [await insert(t, name, ran) for name in ("debit", "credit")]
            await ctx.sleep("a while", 0.01)
            if ctx.attempt == 1:
                raise ConnectionError
            return values

        async with mq.running():
            assert await result(await channel.send(1)) == ["debit", "credit"]
        assert ran == kind.rows() == ["debit", "credit"]

    async def test_a_step_that_was_rolled_back_runs_again(self, mq, kind):
        channel, ran = mq.channel("c"), []

        @channel.consumer(backoff=0)
        async def handle(_, ctx):
            async with kind.begin() as t:
                await insert(t, "debit", ran)
                if ctx.attempt == 1:
                    raise Rollback

        async with mq.running():
            await result(await channel.send(1))
        assert (ran, kind.rows()) == (["debit", "debit"], ["debit"])

    async def test_a_rollback_that_the_handler_catches_gives_the_record_up(self, mq, kind):
        channel, ran = mq.channel("c"), []

        @channel.consumer(backoff=0)
        async def handle(_, ctx):
            for is_last in (False, True):
                try:
                    async with kind.begin() as t:
                        await insert(t, "debit", ran, f"debit, last: {is_last}")
                        if not is_last:
                            raise Rollback
                except Rollback:
                    continue
            await ctx.sleep("a while", 0.01)

        async with mq.running():
            await result(await channel.send(1))
        assert kind.rows() == ["debit"]

    async def test_a_resource_commits_when_the_handler_waits(self, mq, kind):
        channel, ran = mq.channel("c"), []

        @mq.resource
        async def t():
            async with kind.begin() as transaction:
                yield transaction

        @channel.consumer
        async def handle(_, ctx, t):
            await insert(t, "debit", ran)
            await ctx.wait("approval", bool)
            await insert(t, "credit", ran)

        handoff = await channel.send(1)
        await mq.drain()
        assert kind.rows() == ["debit"]
        await handoff.signal("approval", True)
        await mq.drain()
        await result(handoff)
        assert ran == kind.rows() == ["debit", "credit"]

    async def test_a_wait_that_rolls_a_step_back_is_a_dead_letter(self, mq, kind):
        channel = mq.channel("c")

        @channel.consumer
        async def handle(_, ctx):
            async with kind.begin() as t:
                await insert(t, "debit", [])
                await ctx.wait("approval", bool)

        async with mq.running():
            failed = await failure(await channel.send(1))
        assert "'debit' left writes uncommitted, and they were rolled back" in failed.detail
        assert kind.rows() == []

    async def test_no_checkpoint_is_taken_over_uncommitted_steps(self, mq, kind):
        channel = mq.channel("c")

        @channel.consumer
        async def handle(state, ctx):
            async with kind.begin() as t:
                await insert(t, "debit", [])
                await asyncio.wait_for(ctx.checkpoint(state + 1), 10)

        async with mq.running():
            failed = await failure(await channel.send(1))
        assert "a checkpoint could outlive a rollback" in failed.detail
        assert kind.rows() == []


class ForeignContract:
    """The connections are on some other database, in which no record can be written."""

    async def test_a_step_that_leaves_writes_uncommitted_is_refused(self, mq, kind):
        channel, ran = mq.channel("c"), []

        @channel.consumer
        async def handle(_):
            async with kind.begin() as t:
                await insert(t, "debit", ran)

        async with mq.running():
            failed = await failure(await channel.send(1))
        assert "commit inside the step's function" in failed.detail
        assert (ran, kind.rows()) == (["debit"], [])

    async def test_writes_made_before_a_step_are_not_its_own(self, mq, kind):
        channel = mq.channel("c")

        @channel.consumer
        async def handle(_):
            async with kind.begin() as t:
                await t.insert("before")
                context = current(Context if kind.is_async else SyncContext)

                async def look(tx):
                    return "seen"

                fn = look if kind.is_async else lambda tx: "seen"
                return await kind.call(lambda: context.step("look", fn, t.tx))

        async with mq.running():
            assert await result(await channel.send(1)) == "seen"
        assert kind.rows() == ["before"]
