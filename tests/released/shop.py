"""One application that both released code and today's code run.

It may use only what the oldest release offers. The samples hold its states and steps, so add to
it freely, but change no class, step name or argument that is here.
"""

import asyncio
import inspect
import json
import os
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from pathlib import Path
from uuid import UUID

from pydantic import BaseModel

import handoff_mq
from handoff_mq import Context, Reject, SyncContext

# The samples grow older every day, and must be neither pruned nor refused as `too_old`.
RETENTION = "36500d"
SOON, NEVER = "20s", "30000d"
"""After the dump but before any test; and after every test."""
SIGNING_KEY = "the key of the released samples"
LONG_TEXT = "".join(f"{n % 97} of the same item. " for n in range(2500))  # it is stored in chunks


class Speed(Enum):
    POST = "post"
    COURIER = "courier"


@dataclass(frozen=True)
class Item:
    sku: UUID
    price: Decimal


class Order(BaseModel):
    key: str
    items: list[Item]
    placed_at: datetime
    speed: Speed
    tags: frozenset[str]
    size: tuple[int, float]
    notes: str = ""
    turn: int = 0


@dataclass(frozen=True)
class Bill:
    key: str
    lines: list[str]
    notes: str = ""


def order(key):
    """The one state that is ever sent under `key`."""
    return Order(
        key=key,
        items=[Item(UUID(int=7), Decimal("19.90"))],
        placed_at=datetime(2025, 1, 31, 14, tzinfo=UTC),
        speed=Speed.COURIER,
        tags=frozenset({"gift", "fragile", "größe"}),
        size=(3, 0.5),
        notes=LONG_TEXT if "chunked" in key else "",
    )


@dataclass(frozen=True)
class Scenario:
    """Work that one worker takes half-way and another finishes. Its key is its channel's name."""

    name: str
    lines: list[str]
    """The lines of the bill that it returns."""
    paid: list[str]
    """All that it and its sends pay for, across all attempts and workers."""
    dies_as: str | None = None
    """The dead letter that it is or that the second worker makes of it, which is then replayed."""
    rerun_steps: tuple[str, ...] = ()
    options: dict = field(default_factory=dict)
    """For `@consumer`. A release is given only those that it knows."""

    @property
    def bill(self):
        return Bill(self.name, self.lines, order(self.name).notes)


SCENARIOS = {}


def scenario(*lines, also=(), **rest):
    """Makes a method of `Shop` the handler of a channel of its own. It must call `stall`.

    It pays once for each of `lines` and of `also`, and returns a bill of `lines`. The samples of
    the next release then hold it.
    """

    def register(method):
        name = method.__name__
        SCENARIOS[name] = Scenario(name, [*lines], [*lines, *also], **rest)
        return method

    return register


class Book:
    """The effects that the application has had outside, in a file that all its processes share."""

    def __init__(self, folder):
        self._path = Path(folder, "book.jsonl")

    def write(self, key, what):
        code = Path(handoff_mq.__file__).parents[1].name  # an unpacked release is under its name
        with self._path.open("a") as file:
            file.write(json.dumps([key, what, code]) + "\n")

    def entries(self):
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        return [json.loads(line) for line in lines]

    def paid(self, key):
        return sorted(what for its, what, _ in self.entries() if its == key and what != "stall")

    def stalls(self):
        return Counter(key for key, what, _ in self.entries() if what == "stall")


class Shop:
    """Declares every channel on `mq`, and consumes those that it `serves`, or else all.

    A `troubled` shop stalls in each scenario until it is killed, and fails the orders and emails
    whose keys ask for that. Any other finishes all that it is given.
    """

    def __init__(self, mq, folder, *, serves=None, troubled=False):
        self.mq, self.book, self.is_troubled = mq, Book(folder), troubled
        handlers = {"orders": self._fulfil, "suspects": self.steps, "invoices": self._invoice}
        handlers |= {name: getattr(self, name) for name in SCENARIOS}
        self.channels = {name: mq.channel(name, Order, result=Bill) for name in handlers}
        for name, handler in handlers.items():
            if serves is None or name in serves:
                self._consume(self.channels[name], handler)
        self.orders, self.invoices = self.channels["orders"], self.channels["invoices"]
        self.place = self.orders.publisher(key=lambda key: key)(self._place)
        if serves is None or "emails" in serves:
            self.emails = mq.sink("emails", Order)(self._email)

    def _consume(self, channel, handler):
        # The backoff of orders keeps the one that is "retrying" waiting until it has been dumped.
        options = {"backoff": "20s" if channel.name == "orders" else 0}
        if channel.name in SCENARIOS:
            known = inspect.signature(channel.consumer).parameters
            options |= {k: v for k, v in SCENARIOS[channel.name].options.items() if k in known}
        channel.consumer(**options)(handler)

    @classmethod
    def from_environment(cls, mq):
        serves = os.environ["SHOP_SERVES"].split() if "SHOP_SERVES" in os.environ else None
        return cls(mq, ".", serves=serves, troubled="SHOP_TROUBLED" in os.environ)

    async def send(self, channel, key=None, **options):
        return await self.channels[channel].send(
            order(key or channel), key=key or channel, **options
        )

    def handoff(self, channel, key=None):
        return self.channels[channel].handoff(key or channel)

    def pay(self, key: str, what: str) -> str:
        self.book.write(key, what)
        return what

    async def stall(self, key):
        if self.is_troubled:
            self.book.write(key, "stall")
            await asyncio.sleep(600)

    async def _stall_then_pay(self, key: str, what: str) -> str:
        await self.stall(key)
        return self.pay(key, what)

    async def _fulfil(self, state: Order, ctx: Context) -> Bill:
        assert state == order(ctx.key)
        quote = await ctx.step("quote", self.pay, state.key, "quote")
        if self.is_troubled and state.key.startswith(("dead", "discarded")):
            raise Reject("out of stock")
        if self.is_troubled and state.key == "retrying":
            raise ConnectionError("the provider is down")
        return Bill(state.key, [quote, *ctx.headers.values()], state.notes)

    def _invoice(self, state: Order, ctx: SyncContext) -> Bill:
        return Bill(state.key, [self.pay(state.key, "invoice")])

    async def _email(self, state: Order):
        if self.is_troubled and state.key.startswith("unknown"):
            raise ConnectionError("the reply was lost")
        if state.key == "calling":
            await self.stall(state.key)
        self.pay(state.key, "email")

    async def _place(self, key):
        ctx = handoff_mq.current()
        await ctx.step("draft", self.pay, key, "draft")
        if key == "interrupted":
            await self.stall(key)
        return order(key)

    @scenario("quote", "stock", "ship")
    async def steps(self, state: Order, ctx: Context) -> Bill:
        both = [ctx.step(name, self.pay, state.key, name) for name in ("quote", "stock")]
        lines = await asyncio.gather(*both)
        ship = await ctx.step("ship", self._stall_then_pay, state.key, "ship")
        return Bill(state.key, [*lines, ship])

    @scenario("charge")
    async def charged(self, state: Order, ctx: Context) -> Bill:
        charge = await ctx.step("charge", self.pay, state.key, "charge", repeat=False)
        await self.stall(state.key)
        return Bill(state.key, [charge])

    @scenario("quote", "charge", dies_as="step_unknown", rerun_steps=("charge",))
    async def charging(self, state: Order, ctx: Context) -> Bill:
        quote = await ctx.step("quote", self.pay, state.key, "quote")
        charge = await ctx.step("charge", self._stall_then_pay, state.key, "charge", repeat=False)
        return Bill(state.key, [quote, charge])

    @scenario("quote", also=["invoice"])
    async def sending_step(self, state: Order, ctx: Context) -> Bill:
        """It has no key, so only the recorded handle keeps the invoice from being sent again."""
        handle = await ctx.step("send", self.invoices.send, state)
        quote = await ctx.step("quote", self.pay, state.key, "quote")
        await self.stall(state.key)
        await handle.result(timeout=60)
        return Bill(state.key, [quote])

    @scenario("pack", also=["turn 0", "turn 1", "turn 2", "invoice", "invoice", "email"])
    async def checkpoints(self, state: Order, ctx: Context) -> Bill:
        """Turns are no steps, so only the checkpoints keep them from being paid for again."""
        while state.turn < 3:
            self.pay(state.key, f"turn {state.turn}")
            if state.turn == 1:
                ctx.send_on_complete(self.invoices, order(state.key))
                ctx.send_on_complete(self.emails, order(state.key))
            state.turn += 1
            await ctx.checkpoint(state)
        ctx.send_on_complete(self.invoices, order(state.key))  # this one is lost with the worker
        pack = await ctx.step("pack", self.pay, state.key, "pack")
        await self.stall(state.key)
        return Bill(state.key, [pack], state.notes)

    @scenario("pack", also=["turn 0", "turn 1", "turn 2", "invoice", "invoice", "email"])
    async def chunked_checkpoints(self, state: Order, ctx: Context) -> Bill:
        return await self.checkpoints(state, ctx)

    @scenario("book b", also=["try a"])
    async def fallback(self, state: Order, ctx: Context) -> Bill:
        """Only the recorded error keeps the first choice from being tried again."""

        def book_a() -> str:
            self.pay(state.key, "try a")
            raise LookupError("sold out")

        try:
            line = await ctx.step("a", book_a)
        except LookupError:
            line = await ctx.step("b", self.pay, state.key, "book b")
        await self.stall(state.key)
        return Bill(state.key, [line])

    @scenario(
        "second",
        also=["first"],
        dies_as="step_mismatch",
        rerun_steps=("choice",),
        options={"strict_steps": True},
    )
    async def mismatch(self, state: Order, ctx: Context) -> Bill:
        choice = "first" if self.is_troubled else "second"
        line = await ctx.step("choice", self.pay, state.key, choice)
        await self.stall(state.key)
        return Bill(state.key, [line])


WORKER = """
from tests.released.shop import Shop
shop = Shop.from_environment(mq)
"""
"""The source to give `App.write`, for workers in processes of their own."""
