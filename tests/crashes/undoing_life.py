"""The lives of two trips that are undone: one is cancelled as it waits, and one is rejected."""

from handoff_mq import HandoffMQ, Reject
from handoff_mq.brokers import make_transport
from handoff_mq.store import make_store
from tests.crashes.effects import Effects
from tests.support.waiting import until

effects = None


def book(what):
    effects.happened(f"run book {what}")
    return what


def unbook(what):
    effects.happened(f"run unbook {what}")


class _UndoingLife:
    def __init__(self, folder, settings, fatal):
        global effects
        self.folder, effects = folder, Effects(folder / "effects", fatal)
        self.mq = HandoffMQ(**settings, lease=1)
        self.trips = self.mq.channel("c")
        self.trips.consumer(max_attempts=1)(self.trip)
        ours = self.mq._engine.settings
        effects.watch({type(make_store(ours))}, type(make_transport(ours, None)), None)

    async def has_ended(self, handoff):
        status = await handoff.status()
        if status.execution == "suspended":
            await handoff.cancel()
        return status.reason and status

    async def live(self):
        handoff = await self.trips.send(0, key="k")
        async with self.mq.running():
            status = await until(lambda: self.has_ended(handoff))
        (self.folder / "ending").write_text(f"{status.execution} {status.reason}")


class CancelledLife(_UndoingLife):
    """Its undos are lambdas, which only a replay finds."""

    async def trip(self, state, ctx):
        for what in ("flight", "hotel"):
            await ctx.step(what, book, what, undo=lambda booked: unbook(booked))
        try:
            await ctx.wait("approval")
        finally:
            for what in ("release", "apologise"):
                await ctx.step(what, effects.happened, f"run {what}")


class RejectedLife(_UndoingLife):
    """Its undos are found by name."""

    def trip(self, state, ctx):
        for what in ("flight", "hotel"):
            ctx.step(what, book, what, undo=unbook)
        raise Reject
