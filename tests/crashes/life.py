"""One handoff's whole life, as a program that can be killed anywhere and started again.

`python -m tests.crashes.life SETTINGS WINDOWS` lives it for each window, in a namespace and
folder of its own: once in a process that dies there, and then in another to the end.
"""

import asyncio
import gc
import json
import multiprocessing
import sys
from pathlib import Path

from handoff_mq import HandoffMQ, Reject, current
from handoff_mq.brokers import make_transport
from handoff_mq.relay import lost_messages
from handoff_mq.remote.rules import mirror
from handoff_mq.remote.transit import make_transit
from handoff_mq.settings import Settings
from handoff_mq.store import make_store
from tests.crashes.cycle_life import CycleLife
from tests.crashes.effects import Effects
from tests.crashes.erasing_life import ErasingLife
from tests.crashes.holding_life import HoldingLife
from tests.crashes.ordered_life import OrderedLife
from tests.crashes.undoing_life import CancelledLife, RejectedLife
from tests.crashes.waiting_life import WaitingLife
from tests.support import inside

STATE = {"plan": ("exact", 1), "padding": bytes(range(256)) * 200}
ASKED_AND_ANSWERED = ("chore ask", "chore report", "c consumer running")


class Life:
    def __init__(self, folder, settings, fatal):
        self.folder, self.effects = folder, Effects(folder / "effects", fatal)
        self._relays_alone = fatal == ("c delivery sent", 1)
        receiver_store = settings.pop("receiver_store", None)
        self.sender = self.receiver = HandoffMQ(**settings, lease=1)
        if receiver_store:
            settings |= {"transit": f"file://{folder}/transit", "lease": 1}
            self.sender = HandoffMQ(**settings, service="a")
            self.receiver = HandoffMQ(**settings | {"store": receiver_store}, service="b")
        self.sides = {self.sender, self.receiver}
        self.outgoing = self.sender.channel("c")
        incoming = self.receiver.channel("c") if receiver_store else self.outgoing
        incoming.consumer(self.handle)
        self.mail = self.receiver.sink("mail")(lambda text: self.effects.happened("run mail"))
        self.publish = self.outgoing.publisher(key=lambda: "k")(self.research)
        ours = self.sender._engine.settings
        self.effects.watch(
            {type(make_store(side._engine.settings)) for side in self.sides},
            type(make_transport(ours, None)),
            ours.transit and type(make_transit(ours)),
        )

    async def research(self):
        await current().step("research", self.effects.happened, "run research")
        return STATE

    def refuse(self):
        self.effects.happened("run first choice")
        raise LookupError("sold out")

    async def handle(self, state, ctx):
        if state != "saved":
            assert state == STATE
            try:
                await ctx.step("first choice", self.refuse)
            except LookupError:
                await ctx.step("reserve", self.effects.happened, "run reserve")
            await ctx.step("charge", self.effects.happened, "run charge", repeat=False)
            ctx.send_on_complete(self.mail, "receipt")
            await ctx.checkpoint("saved")
        if not (self.folder / "fixed").exists():
            while len(self.sides) > 1 and not all(map(self.effects.has, ASKED_AND_ANSWERED)):
                await asyncio.sleep(0.05)
            raise Reject
        self.effects.happened("run return")
        return "done"

    async def operate(self):
        """Does what a person on call would, from the logs. Returns how the handoff ended."""
        admin, handoff = self.receiver.admin, self.outgoing.handoff("k")
        while True:
            await asyncio.sleep(0.15)
            status = await handoff.status()
            # Between services, the sender's status can still be that of a death since replayed.
            at_receiver = await admin.show(handoff.id)
            if at_receiver and at_receiver["reason"] != status.reason:
                continue
            if status.reason == "step_unknown" and self.effects.has("run charge"):
                for side in self.sides:
                    await side.admin.discard(handoff.id)
                return status.reason
            if status.reason == "rejected":
                (self.folder / "fixed").touch()
            if status.reason in ("rejected", "step_unknown"):
                unknown_steps = ["charge"] * (status.reason == "step_unknown")
                await admin.replay(handoff.id, rerun_steps=unknown_steps)
            for unknown in await admin.unknown_deliveries():
                await admin.resolve(unknown.id, delivered=self.effects.has("run mail"))
            family = [one.status for one in await admin.chain(handoff.id)]
            if status.execution == "completed" and family == ["completed", "delivered"]:
                return await handoff.result(timeout=0)

    async def live(self):
        ending = self.folder / "ending"
        if not ending.exists():
            await self.publish()
            if self._relays_alone:  # or the acceptance would come first, and save that write
                async with inside.serving(self.sender, consumers=False):
                    await asyncio.Future()
            async with self.sender.running(), self.receiver.running():
                outcome = await self.operate()
            await self.sender.drain()  # only now can the receiver make no further copy
            ending.write_text(outcome)
        admin = self.sender.admin
        await admin.prune(older_than=0)
        await admin.prune(older_than=0)  # a child outlasts a parent that was dead
        assert not [c for c in (await admin.status()).channels if c.deliveries or c.executions]
        assert not [path for path in self.folder.glob("transit/**/*") if path.is_file()]


def live(folder, settings, fatal):
    lost_messages.SUSPECT_AFTER_MS, lost_messages._CHECK_SECONDS = 2000, 0.2
    mirror.FIRST_QUESTION_MS = 300
    lives = {"waiting": WaitingLife, "ordered": OrderedLife, "erasing": ErasingLife, "": Life}
    lives |= {"cancelled": CancelledLife, "rejected": RejectedLife, "cycle": CycleLife}
    lives |= {"holding": HoldingLife}
    life = lives[settings.pop("life", "")]
    asyncio.run(asyncio.wait_for(life(folder, settings, fatal).live(), 60))


def fork(work, *arguments):
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return process


def die_and_live_again(number, settings, fatal, turn):
    (folder := Path(str(number)).absolute()).mkdir()
    settings = {k: v.replace(".db", f"{number}.db") for k, v in settings.items()}
    settings["namespace"] += f"_{number}"
    with turn:
        for window in (tuple(fatal), None) if fatal else (None,):
            (process := fork(live, folder, settings, window)).join()
            with (folder / "exit codes").open("a") as codes:
                print(process.exitcode, file=codes)


if __name__ == "__main__":
    given, turns = json.loads(sys.argv[1]), multiprocessing.Semaphore(6)
    # Once, here, rather than in each of the forks.
    make_transport(Settings.resolve(broker=given["broker"]), None)
    for url in {given["store"], given.get("receiver_store")}:
        make_store(Settings.resolve(store=url))
    gc.freeze()
    for place, window in enumerate(json.loads(sys.argv[2])):
        fork(die_and_live_again, place, given, window, turns)
