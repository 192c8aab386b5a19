"""What must hold for every kind of caller. A subclass's `kind` fixture chooses them."""

import asyncio
import signal
from contextlib import suppress

import pytest

from handoff_mq import ConfigError, KeyConflict, SerializationError, TransactionError
from tests.support import inside, raw
from tests.support.callers import Rollback
from tests.support.docs import ROOT
from tests.support.histories import KEY, found_in, history, markers
from tests.support.waiting import failure, result, until


def collecting(mq, name="c"):
    channel, got = mq.channel(name), []
    channel.consumer(lambda state: got.append(state))
    return channel, got


class TransactionContract:
    async def test_a_commit_delivers_once(self, mq, kind):
        channel, got = collecting(mq)
        large = bytes(range(256)) * 400
        async with kind.begin() as t:
            await t.insert("order")  # on SQLite, this takes the lock before our schema exists
            handoff = await t.send(channel, large, key="k", ttl="1h")
            assert await t.send(channel, large, key="k") == handoff
        await mq.drain()
        assert (got, kind.rows()) == ([large], ["order"])

    async def test_a_rollback_delivers_nothing_even_if_the_send_came_first(self, mq, kind):
        channel, got = collecting(mq)
        for attempt in ("without a schema", "with one"):
            with pytest.raises(Rollback):
                async with kind.begin() as t:
                    await t.send(channel, attempt, key="k")
                    await t.insert("order")
                    raise Rollback
            await mq.drain()
        assert (got, kind.rows(), (await channel.handoff("k").status()).delivery) == ([], [], None)

    async def test_ordered_sends_keep_their_order_and_a_rollback_leaves_no_gap(self, mq, kind):
        channel, got = mq.channel("c", order_by=lambda number: "one key"), []
        channel.consumer(got.append)
        for start in (0, 5, 10):
            with suppress(Rollback):
                async with kind.begin() as t:
                    for number in range(start, start + 4):
                        await t.send(channel, number)
                    if start == 5:
                        raise Rollback
            await channel.send(start + 4)
        await mq.drain()
        assert got == [*range(5), *range(9, 15)]

    async def test_another_tenant_and_a_keyless_process_are_refused(self, make_mq, kind):
        channel, keyless = make_mq(encryption_keys=[KEY]).channel("c"), make_mq().channel("c")
        await channel.send(0, key="k", tenant="a")
        async with kind.begin() as t:
            with pytest.raises(KeyConflict, match="tenant"):
                await t.send(channel, 0, key="k", tenant="b")
            with pytest.raises(ConfigError, match="encryption_keys"):
                await t.send(keyless, 0)

    async def test_encrypted_turns_share_chunks_and_an_error_stays_hidden(self, make_mq, kind):
        mq = make_mq(encryption_keys=[KEY])
        channel = mq.channel("c", order_by=lambda said: "one key")

        @channel.consumer(backoff=0)
        async def handle(said, ctx):
            if ctx.attempt == 1:
                raise LookupError(markers("Ada")["failure"])
            async with kind.begin() as t:
                await t.complete(said)

        await channel.send(history(8))
        alone = len(await raw.parts(mq, "shared:"))
        async with kind.begin() as t:
            handoff = await t.send(channel, history(9))
        await mq.drain()
        assert await result(handoff) == history(9)
        assert not found_in(await raw.everything(mq), "Ada") and not await raw.parts(mq, "pin:")
        if kind.url.startswith(("sqlite", "redis")):  # a slow pool is passed over after a second
            assert alone < len(await raw.parts(mq, "shared:")) < 1.5 * alone

    async def test_a_send_past_the_hop_limit_has_its_notice(self, make_mq, kind):
        mq = make_mq(max_hops=1)
        notices, told = collecting(mq, "notices")
        channel = mq.channel("c")

        @channel.consumer(on_dead=notices)
        async def handle(hop):
            async with kind.begin() as t:
                await t.send(channel, hop + 1, key=hop)

        await channel.send(0)
        await mq.drain()
        assert [notice["reason"] for notice in told] == ["hop_limit"]

    async def test_a_signal_and_a_cancel_commit_or_vanish_with_the_rest(self, mq, kind):
        channel = mq.channel("c")
        channel.consumer(lambda key, ctx: ctx.ask("help", channel, 0) if key else ctx.wait("go"))
        async with kind.begin() as t:  # on SQLite, before our schema exists
            assert await t.steer(
                early := channel.handoff("early"), "signal", "go", "early", early=True
            )
            await t.send(channel, 0, key="early")
        approved, cancelled = await channel.send(0), await channel.send(1)
        await mq.drain()
        for value in ("rolled back", "committed"):
            with suppress(Rollback):
                async with kind.begin() as t:
                    await t.insert(value)
                    assert await t.steer(approved, "signal", "go", value) is True
                    assert await t.steer(cancelled, "cancel", value) is True
                    assert await t.steer(early, "signal", "go") is False
                    if value == "rolled back":
                        raise Rollback
            await mq.drain()
        assert [await result(early), await result(approved)] == ["early", "committed"]
        assert (await failure(cancelled)).detail == "committed"
        assert [one.status for one in await mq.admin.chain(cancelled.id)] == ["cancelled"] * 2
        assert kind.rows() == ["committed"]

    async def test_a_handler_that_is_emitting_completes_in_its_transaction(self, mq, kind):
        channel = mq.channel("c")

        @channel.consumer(max_attempts=1)
        async def handle(state, ctx):
            async with kind.begin() as t:
                if not kind.url.startswith("redis"):
                    await t.insert("order")  # on SQLite, this keeps our own writes out
                for number in range(20):
                    ctx.emit(number)
                    await asyncio.sleep(0.005)
                await t.complete("done")

        async with mq.running():
            handoff = await channel.send(0)
            assert [event.value async for event in handoff.events()] == [*range(20), "completed"]

    async def test_refusals_leave_the_transaction_usable(self, mq, kind):
        channel, got = collecting(mq)
        await channel.send("first", key="taken")
        async with kind.begin() as t:
            with pytest.raises(KeyConflict):
                await t.send(channel, "second", key="taken")
            with pytest.raises(SerializationError):
                await t.send(channel, object())
            await t.send(channel, "third", key="taken", keep_first=True)
            await t.send(channel, "fine")
            await t.insert("order")
        await mq.drain()
        assert (sorted(got), kind.rows()) == (["fine", "first"], ["order"])

    async def test_a_late_commit_is_still_delivered(self, make_mq, kind):
        """SQLite has one writer, so there the late send is only older, and not uncommitted too."""
        mq = make_mq()
        channel, got = collecting(mq)
        async with mq.running():
            async with kind.begin() as t:
                late = await t.send(channel, "late")
                if not kind.url.startswith("sqlite"):
                    await result(await channel.send("early"))
                await asyncio.sleep(0.3)  # past the burst of polling that the send set off
                assert "late" not in got
            await result(late)
        assert got.count("late") == 1

    async def test_a_completion_commits_with_the_handlers_writes_or_is_retried(self, mq, kind):
        channel, (onward, got) = mq.channel("c"), collecting(mq, "next")

        @channel.consumer(backoff=0)
        async def handle(state, ctx):
            ctx.send_on_complete(onward, ctx.attempt)
            try:
                async with kind.begin() as t:
                    await t.complete(f"result {ctx.attempt}")
                    await t.insert(f"row {ctx.attempt}")
                    if ctx.attempt < 3:
                        raise Rollback
            except Rollback:
                if ctx.attempt == 1:
                    raise
            else:
                raise RuntimeError("too late to matter")

        handoff = await channel.send(0)
        await mq.drain()
        assert (await result(handoff), kind.rows(), got) == ("result 3", ["row 3"], [3])

    async def test_a_publisher_completes_in_its_own_transaction(self, mq, kind):
        channel, got = collecting(mq)

        @channel.publisher(key=lambda commit: "k")
        async def price(commit):
            try:
                async with kind.begin() as t:
                    await t.complete("quote")
                    await t.insert("priced")
                    if not commit:
                        raise Rollback
            except Rollback:
                pass
            return "quote"

        with pytest.raises(TransactionError, match="not committed"):
            await price(False)
        assert [await price(True), await price(True)] == ["quote", "quote"]
        await mq.drain()
        assert (got, kind.rows()) == (["quote"], ["priced"])

    async def test_a_frozen_worker_leaves_exactly_one_business_row(self, app, make_mq, kind):
        # A `def` that runs its own loop cannot be cancelled, so only the fence can stop it.
        app.write(f"""
            sys.path.insert(0, {str(ROOT)!r})
            from tests.support.callers import Kind

            async def write():
                async with Kind({kind.name!r}, {kind.url!r}, {kind.table!r}).begin() as t:
                    # As if it had woken past the last check of its own, and before any renewal.
                    current()._attempt.lease.require_open = lambda: None
                    await t.complete()
                    await t.insert("by the frozen worker")

            @mq.channel("c").consumer
            def handle(state):
                note("started")
                wait_for_file("wake")
                try:
                    asyncio.run(write())
                except LeaseLost:
                    note("fenced")
        """)
        mq = make_mq()
        channel = mq.channel("c")

        @channel.consumer
        async def handle(state):
            async with kind.begin() as t:
                await t.complete()
                await t.insert("by its successor")

        handoff = await channel.send(0)
        frozen = await app.worker()
        await until(app.notes)
        await app.freeze(frozen, lambda: inside.store_is_free(mq))
        async with mq.running():
            await result(handoff)
        app.touch("wake")
        frozen.send_signal(signal.SIGCONT)
        await until(lambda: "fenced" in app.notes())
        assert kind.rows() == ["by its successor"]


class SqlTransactionContract(TransactionContract):
    async def test_a_savepoint_rollback_takes_only_its_own_send(self, mq, kind):
        channel, got = collecting(mq)
        async with kind.begin() as t:
            for state in ("as the first statement", "as a later one"):
                with pytest.raises(Rollback):
                    async with t.savepoint():
                        await t.send(channel, state)
                        raise Rollback
                await t.send(channel, "kept")
        await mq.drain()
        assert got == ["kept", "kept"]
