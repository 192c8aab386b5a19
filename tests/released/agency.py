"""A second application, for all that the first release lacked: waits, order, limits and the rest.

It uses only the public surface. The samples hold its states and steps, so add to it freely, but
change no class, step name or argument that is here. Each handler makes the same calls in every
attempt. Only the world that its steps call on differs: see `Agency`.
"""

import asyncio
import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace

import handoff_mq
from handoff_mq import Context, HandoffFailed, Reject, RetryAfter, SyncContext
from tests.released.shop import NEVER, SOON, Book

RETIRED_KEY = "the first key that encrypted the samples"
ENCRYPTION_KEY = "the key that the samples were rotated to"
TALK = [f"talk/{n}" for n in range(36)]
"""One order key's handoffs, enough for its line to have a page."""


@dataclass(frozen=True)
class Case:
    key: str
    turn: int = 0
    file: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Decision:
    approved: bool
    cents: int = 0


def pages(count):
    """A file that grows at its end, as a conversation does. From 4 pages on it is in chunks."""
    return [_page(number) for number in range(count)]


def _page(number):
    marks = (hashlib.sha256(b"%d %d" % (number, line)).hexdigest()[:3] for line in range(200))
    return "".join(
        f"Line {mark} of page {number} says much the same as the last. " for mark in marks
    )


def case(key):
    """The one state that is ever sent under `key`."""
    return Case(key, file=pages(6) if "large" in key else [])


def cron_of(instant):
    """A schedule that comes at this instant, and then once a year."""
    return f"{instant.second} {instant.minute} {instant.hour} {instant.day} {instant.month} *"


@dataclass(frozen=True)
class Story:
    """Work that a sample holds half-way. Its key is its channel's name."""

    name: str
    result: list
    paid: list[str]
    """All that it and its sends pay for, across all attempts and workers."""
    waits: tuple[str, ...] | None = ("go",)
    """What it is suspended for in the sample. None if its worker was killed while it ran."""
    signals: dict = field(default_factory=lambda: {"go": None})
    """What it must be given to finish."""


STORIES = {}
KILLED = {"waits": None, "signals": {}}


def story(*result, paid=(), **rest):
    """Makes a method of `Agency` the handler of a channel of its own."""

    def register(method):
        STORIES[method.__name__] = Story(method.__name__, [*result], sorted(paid), **rest)
        return method

    return register


class Agency:
    """Declares every channel on `mq`, and consumes those that it `serves`, or else all.

    In a `troubled` agency, some steps stall until their worker is killed, and some fail. In any
    other they succeed, so a step that wrongly runs again changes both the book and the result.
    """

    def __init__(self, mq, folder, *, serves=None, troubled=False, cron=None):
        self.mq, self.book, self.is_troubled = mq, Book(folder), troubled
        self.seats = mq.limit("seats", concurrency=1)
        self.brief = mq.limit("brief", rate=f"1/{SOON}", tokens=f"100/{SOON}")
        self.lifelong = mq.limit("lifelong", rate=f"1/{NEVER}")
        self.notices = mq.channel("notices", dict)
        ordered = {"order_by": lambda state: state.key.partition("/")[0]}
        self.channels = {}
        for name, handler, of_channel, of_consumer in (
            *((name, getattr(self, name), {}, {}) for name in STORIES),
            ("chores", self._chore, {"min_consumers": 1}, {}),
            ("paused", self._chore, {}, {}),
            ("fragile", self._chore, {}, {"on_dead": self.notices}),
            ("chat", self._chore, ordered, {}),
            ("drafts", self._chore, ordered | {"when_busy": "replace"}, {}),
            ("jobs", self._chore, {}, {"per_tenant": 1}),
            ("turns", self._chore, {}, {"per_tenant": 1}),
            ("errands", self._errand, {}, {}),
            ("limited", self._limited, {}, {}),
        ):
            self.channels[name] = mq.channel(name, Case, result=list, **of_channel)
            if serves is None or name in serves:
                self.channels[name].consumer(backoff=0, **of_consumer)(handler)
        self.chores = self.channels["chores"]
        self.publish = self.chores.publisher(
            key=lambda key: key, subject=lambda key: "ada" if "erased" in key else None
        )(self._publish)
        if serves is None:
            self.notices.consumer(self._notice)
        if cron:
            self.chores.schedule(cron, missed="all")(self.yearly)

    @classmethod
    def from_environment(cls, mq):
        serves = os.environ["AGENCY_SERVES"].split() if "AGENCY_SERVES" in os.environ else None
        return cls(mq, ".", serves=serves, troubled=True, cron=os.environ.get("AGENCY_CRON"))

    async def send(self, channel, key=None, **options):
        return await self.channels[channel].send(
            case(key or channel), key=key or channel, **options
        )

    def handoff(self, channel, key=None):
        return self.channels[channel].handoff(key or channel)

    # The functions of steps.

    def pay(self, key: str, what: str) -> str:
        self.book.write(key, what)
        return what

    async def stall(self, key: str) -> None:
        if self.is_troubled:
            self.book.write(key, "stall")
            await asyncio.sleep(600)

    async def _slow(self, key: str, what: str) -> str:
        self.pay(key, what)
        await asyncio.sleep(600 if self.is_troubled else 0)
        return what

    def _book_hotel(self, key: str) -> str:
        self.pay(key, "try a")
        if self.is_troubled:
            raise LookupError("sold out")
        return "a"

    async def _work(self, key: str) -> str:
        if "stalling" in key:
            await self.stall(key)
        if self.is_troubled and "rejected" in key:
            raise Reject("out of stock")
        if self.is_troubled and "postponed" in key:
            raise RetryAfter(SOON)
        if self.is_troubled and "failed" in key:
            raise ConnectionError("the provider is down")
        return self.pay(key, "work")

    # The handlers whose keys say what becomes of them.

    async def _chore(self, state: Case, ctx: Context) -> list:
        assert state == case(state.key)
        if "waiting" in state.key or state.key == TALK[0]:
            await ctx.wait("go")
        work = await ctx.step("work", self._work, state.key)
        return [work, ctx.tenant] if ctx.tenant else [work]

    async def _errand(self, state: Case, ctx: Context) -> list:
        await ctx.step("send", self.chores.send, case(f"{state.key}: waiting, sent"))
        return await ctx.ask("ask", self.chores, case(f"{state.key}: waiting, asked"))

    async def _limited(self, state: Case, ctx: Context) -> list:
        uses = {"seats": self.seats, "brief": self.brief.tokens(60), "lifelong": self.lifelong}
        limit = uses[state.key.partition("/")[0]]
        return [await ctx.step("work", self._work, state.key, uses=limit)]

    async def _publish(self, key: str) -> Case:
        ctx = handoff_mq.current()
        await ctx.step("draft", self.pay, key, "draft")
        await ctx.step("check", self._work, key, repeat="unknown" not in key)
        return case(f"published {key}")

    async def _notice(self, notice: dict, ctx: Context) -> None:
        await ctx.step("page", self.pay, notice["key"], f"notice of {notice['reason']}")

    def yearly(self, at) -> Case:
        return case(f"yearly {at.year}")

    # Waits.

    @story(
        "quote",
        "pay 40",
        paid=["quote", "pay 40"],
        waits=("approval",),
        signals={"approval": Decision(True, 40)},
    )
    async def approval(self, state: Case, ctx: Context) -> list:
        quote = await ctx.step("quote", self.pay, state.key, "quote")
        decision = await ctx.wait("approval", Decision, timeout=NEVER, prompt=state)
        what = f"pay {decision.cents}"
        return [quote, await ctx.step("pay", self.pay, state.key, what, repeat=False)]

    @story(7, waits=("approval",), signals={"approval": Decision(True, 7)})
    async def set_aside(self, state: Case, ctx: Context) -> list:
        """It has had two values that do not fit, and the second replaced the first."""
        return [(await ctx.wait("approval", Decision)).cents]

    @story("quote", 5, paid=["quote"])
    def early(self, state: Case, ctx: SyncContext) -> list:
        """The approval came before its wait."""
        quote = ctx.step("quote", self.pay, state.key, "quote")
        ctx.wait("go")
        return [quote, ctx.wait("approval", Decision).cents]

    @story("before", "after", paid=["before", "after"], waits=("nap",), signals={})
    async def sleeping(self, state: Case, ctx: Context) -> list:
        before = await ctx.step("before", self.pay, state.key, "before")
        await ctx.sleep("blink", "10ms")
        await ctx.sleep("nap", SOON)
        return [before, await ctx.step("after", self.pay, state.key, "after")]

    @story("remind", paid=["remind"])
    async def timed_out(self, state: Case, ctx: Context) -> list:
        try:
            answer = await ctx.wait("answer", timeout="100ms")
        except TimeoutError:
            answer = await ctx.step("remind", self.pay, state.key, "remind")
        await ctx.wait("go")
        return [answer]

    @story("nobody answered", waits=("answer",), signals={})
    async def timing_out(self, state: Case, ctx: Context) -> list:
        try:
            return [await ctx.wait("answer", timeout=SOON)]
        except TimeoutError:
            return ["nobody answered"]

    @story("no", paid=["no"], waits=("no", "yes"), signals={"no": None, "go": None})
    async def racing_waits(self, state: Case, ctx: Context) -> list:
        waits = {asyncio.create_task(ctx.wait(name)): name for name in ("yes", "no")}
        (winner, *_), losers = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for loser in losers:
            loser.cancel()
        answer = await ctx.step("act", self.pay, state.key, waits[winner])
        await ctx.wait("go")
        return [answer, *([] if losers else ["both won"])]

    @story("no", paid=["no"])
    async def raced_waits(self, state: Case, ctx: Context) -> list:
        """The second wait has won, and the first has been signalled since."""
        return await self.racing_waits(state, ctx)

    @story(["work"], ["work"], "rejected", ["work"], waits=("parts",), signals={})
    async def joining(self, state: Case, ctx: Context) -> list:
        """One of its parts is done, one is dead, and one was running in the worker that died."""
        first = await ctx.ask("first", self.chores, case("first part"))
        parts = [case(f"{how} part") for how in ("done", "rejected", "stalling")]
        ends = await ctx.ask_all("parts", self.chores, parts, return_exceptions=True)
        return [
            first,
            *(str(end.reason) if isinstance(end, HandoffFailed) else end for end in ends),
        ]

    # Errors and cancellations that a handler went on from.

    @story("sold out", "book b", paid=["try a", "book b"])
    async def fallback(self, state: Case, ctx: Context) -> list:
        try:
            lines = [await ctx.step("a", self._book_hotel, state.key)]
        except LookupError as error:
            lines = [str(error), await ctx.step("b", self.pay, state.key, "book b")]
        await ctx.wait("go")
        return lines

    @story("none", paid=["try a"])
    async def swallowed(self, state: Case, ctx: Context) -> list:
        hotel = "none"
        with suppress(LookupError):
            hotel = await ctx.step("a", self._book_hotel, state.key)
        await ctx.wait("go")
        return [hotel]

    @story("too slow", paid=["slow"])
    async def impatient(self, state: Case, ctx: Context) -> list:
        try:
            answer = await asyncio.wait_for(ctx.step("slow", self._slow, state.key, "slow"), 0.3)
        except TimeoutError:
            answer = "too slow"
        await ctx.wait("go")
        return [answer]

    @story("fast", paid=["slow", "fast"])
    async def raced_steps(self, state: Case, ctx: Context) -> list:
        slow = asyncio.create_task(ctx.step("slow", self._slow, state.key, "slow"))
        fast = asyncio.create_task(ctx.step("fast", self.pay, state.key, "fast"))
        done, losers = await asyncio.wait([slow, fast], return_when=asyncio.FIRST_COMPLETED)
        for loser in losers:
            loser.cancel()
        await ctx.wait("go")
        return [task.result() for task in done]

    # Steps in steps, sends and checkpoints.

    async def _outer(self, key: str, name: str) -> str:
        inner = await handoff_mq.current().step(f"in {name}", self.pay, key, f"in {name}")
        if name == "second":
            await self.stall(key)
        return self.pay(key, f"around {inner}")

    @story(
        "around in first",
        "around in second",
        paid=["in first", "around in first", "in second", "around in second"],
        **KILLED,
    )
    async def nested(self, state: Case, ctx: Context) -> list:
        return [await ctx.step(name, self._outer, state.key, name) for name in ("first", "second")]

    async def _send_twice(self, key: str) -> None:
        await self.chores.send(case(key))
        await self.chores.send(case(key))
        await self.stall(key)

    @story(paid=["work", "work"], **KILLED)
    async def cut_off_send(self, state: Case, ctx: Context) -> list:
        """Its sends have no key and its step no record, so the retry must derive the same keys."""
        await ctx.step("send", self._send_twice, state.key)
        return []

    def _stage(self, key: str) -> None:
        handoff_mq.current().send_on_complete(self.chores, case(key))

    @story(paid=["work"] * 3, **KILLED)
    async def staged_in_step(self, state: Case, ctx: Context) -> list:
        """Only the second of its three equal sends is saved, and none may take another's key."""
        ctx.send_on_complete(self.chores, case(state.key))
        await ctx.step("stage", self._stage, state.key)
        await ctx.step("stall", self.stall, state.key)
        ctx.send_on_complete(self.chores, case(state.key))
        return []

    @story("turn 2", paid=["turn 0", "turn 1", "turn 2", "work", "work", "work"], **KILLED)
    async def checkpointed(self, state: Case, ctx: Context) -> list:
        """Each of the first two turns is a step and a staged send before a checkpoint."""
        while True:
            turn = await ctx.step(f"turn {state.turn}", self.pay, state.key, f"turn {state.turn}")
            ctx.send_on_complete(self.chores, case(state.key))
            if state.turn == 2:
                await ctx.step("stall", self.stall, state.key)
                return [turn]
            await ctx.checkpoint(state := replace(state, turn=state.turn + 1))

    # Events and shared chunks.

    def _say(self, key: str, what: str) -> None:
        handoff_mq.current().emit(self.pay(key, what))

    @story(paid=["draft", "final"])
    async def emitting(self, state: Case, ctx: Context) -> list:
        """It has woken once, for "first", and so has retracted its greeting once."""
        ctx.emit("hello")
        await ctx.step("draft", self._say, state.key, "draft")
        await ctx.wait("first")
        ctx.emit(Decision(True))
        await ctx.wait("go")
        await ctx.step("final", self._say, state.key, "final")
        return []

    def _read(self, key: str, count: int) -> list[str]:
        self.pay(key, f"read {count}")
        return pages(count)

    @story(pages(9), pages(10), ["work"], paid=[f"read {count}" for count in (7, 8, 9, 10)])
    async def large(self, state: Case, ctx: Context) -> list:
        """Its steps, its checkpoints and its child share the chunks of one file."""
        while (count := len(state.file) + 1) < 9:
            file = await ctx.step(f"read {count}", self._read, state.key, count)
            await ctx.checkpoint(state := replace(state, file=file))
        before = await ctx.step("read 9", self._read, state.key, 9)
        child = await ctx.ask("child", self.chores, case("large child"))
        await ctx.wait("go")
        return [before, await ctx.step("read 10", self._read, state.key, 10), child]


WORKER = """
from tests.released.agency import Agency
agency = Agency.from_environment(mq)
"""
"""The source to give `App.write`, for troubled workers in processes of their own."""
