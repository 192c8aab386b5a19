"""Really provokes every alert, each on a channel that is named after it."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager, suppress

from handoff_mq import HandoffError, Reject
from tests.support import inside
from tests.support.waiting import until, until_status


class Lossy:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return self.value == other.value


def save_and_stop(state, ctx):
    if ctx.attempt == 1:
        ctx.checkpoint("saved")
        raise Reject


@asynccontextmanager
async def every_alert(mq, sandbox):
    """`mq` must allow 10,000 bytes of state, and lease for 10 minutes.

    In the block, a worker runs, with no relay.
    """

    def channel(name, handler=lambda state: None, on_corrupt="dead", **options):
        made = mq.channel(name, **options)
        made.consumer(on_corrupt=on_corrupt)(handler)
        return made

    slow = channel("handoff_to_processing_latency")
    for _ in range(5):
        await slow.send("patient"), await slow.send("urgent", ttl="2s")
        sandbox.advance(40)
        await mq.drain()

    await inside.damage(mq, await channel("state_checksum_mismatch_count").send("state"))
    await inside.damage(mq, await channel("truncated_payload_count").send("state"), lambda b: b[:2])
    resuming = [
        await channel("deserialization_fallback_count", save_and_stop, "last_good").send(0),
        await channel("no_readable_checkpoint_count", save_and_stop).send(0),
    ]
    await channel("handoff_dead_letters", save_and_stop).send(0)
    blocked = channel("handoff_held_by_dead_letters", save_and_stop, order_by=lambda state: "one")
    await blocked.send(0), await blocked.send(1)
    failing = mq.channel("handoff_attempt_failure_rate")
    failing.consumer(backoff="4m")(lambda state: 1 / 0)
    await failing.send(0)
    await channel("handoff_payload_size_near_limit").send("x" * 9500)
    await channel("stale_task_rejection_rate").send(0, ttl=0)
    await channel("handoff_within_margin_count", margin="1h").send(0, ttl="10m")
    await mq.channel("receiver_cold_start_miss_count").send(0)
    await mq.channel("handoff_workers_below_min_consumers", min_consumers=1).send(0)
    await mq.sink("handoff_unknown_deliveries")(lambda value: 1 / 0).send(0)
    await (rehydrating := channel("rehydration_latency")).send(0)
    rehydrating.invariant(lambda state: time.sleep(1.05))
    mq.register_type(Lossy, encode=lambda lossy: None, decode=Lossy)
    (cycle := []).append(cycle)
    for name, state in (
        ("round_trip_validation_failure_rate", Lossy(1)),
        ("serialization_error_rate", object()),
        ("state_cycle_or_depth_count", cycle),
    ):
        with suppress(HandoffError):
            await mq.channel(name).send(state)
    await asyncio.gather(*map(mq.channel("handoff_inbox_depth").send, range(1001)))
    await mq.drain()
    for handoff in resuming:
        await mq.admin.replay(handoff.id)
        await inside.damage(mq, handoff, saved=-1)
    await mq.drain()

    old = channel("handoff_waiting_for_newer_worker")
    from_the_future = (await inside.records(mq, await old.send(0))).delivery
    envelope = from_the_future.envelope
    envelope = envelope._replace(checkpoint=envelope.checkpoint._replace(version=2))
    await inside.rewrite(mq, from_the_future, envelope=envelope)
    await mq.drain()
    await mq.channel("handoff_outbox_lag_seconds").send(0)
    await inside.deliver(
        mq, await inside.envelope(mq, await mq.channel("handoff_unserved_seconds").send(0))
    )
    hanging, release = mq.channel("handoff_stuck_workers"), threading.Event()
    hanging.consumer(timeout="1s", max_attempts=1, concurrency=1)(lambda _: release.wait(120))
    dawdling = channel("handoff_slow_handlers", lambda is_slow: is_slow and release.wait(120))
    async with inside.serving(mq, relay=False) as supervisor:
        await supervisor.until_ready()
        for is_slow, status in ((False, "completed"), (True, "running")):
            await inside.deliver(
                mq, await inside.envelope(mq, sent := await dawdling.send(is_slow))
            )
            await until_status(sent, execution=status)
        await inside.deliver(mq, await inside.envelope(mq, await hanging.send(0)))
        await until(supervisor.worker.why_stuck)
        for _ in range(2):
            waiting = await slow.send("patient")
            sandbox.advance(31)
            await inside.deliver(mq, await inside.envelope(mq, waiting))
            await until_status(waiting, execution="completed")
            await mq.admin.status()
        supervisor._heartbeat.poke()
        await until(old.readiness)
        await supervisor._monitor.check()
        yield
        release.set()
