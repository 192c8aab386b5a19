"""Conversations that grow, and an application that has a marker in every kind of value."""

import json
import random

from pydantic import BaseModel, field_validator

from handoff_mq import Reject, RetryAfter, current
from tests.support.waiting import failure, result, until

KEY, NEW_KEY = "a first key, long enough to pass", "a second key, long enough to pass"
KINDS = (
    *("state", "large state", "step", "large step", "step error", "checkpoint", "signal", "prompt"),
    *("event", "result", "failure", "death", "postponement", "question", "answer", "mail"),
    *("unfit signal", "publisher step"),
)


def turn(number):
    """20 KB that compress as prose does."""
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 9))) for _ in range(3000)]
    return " ".join(random.Random(number).choices(words, k=4000))[:20_000]


def history(turns):
    return list(map(turn, range(turns)))


def markers(person):
    return {kind: f"{person}'s secret {kind}." for kind in KINDS}


def found_in(data, person):
    return {kind for kind, marker in markers(person).items() if marker.encode() in data}


class Decision(BaseModel):
    note: str

    @field_validator("note")
    @classmethod
    def _is_fit(cls, note):
        if "unfit" in note:
            raise ValueError(note)
        return note


class Desk:
    """`front` may be another service than `back`."""

    def __init__(self, front, back):
        self.mail = back.sink("mail")(lambda text: None)
        self.notices = back.sink("notices")(lambda notice: None)
        self.experts, self.doomed = back.channel("experts"), back.channel("doomed")
        cases = back.channel("cases")
        self.cases = cases if front is back else front.channel("cases")
        self.failing = self.doomed if front is back else front.channel("doomed")
        cases.consumer(backoff=0)(self._handle)
        self.experts.consumer(lambda state: markers(state[0])["answer"])
        self.doomed.consumer(on_dead=self.notices)(self._die)
        self.open = self.cases.publisher(
            key=lambda who: f"case-{len(who)}", subject=lambda who: who
        )(self._open)

    async def _open(self, who):
        await current().step("look up", lambda: markers(who)["publisher step"])
        return [who, markers(who)["large state"], *history(3)]

    async def _handle(self, state, ctx):
        who, secret = state[0], markers(state[0])

        def fail():
            raise LookupError(secret["step error"])

        await ctx.step("small", lambda: secret["step"])
        await ctx.step("large", lambda: [secret["large step"], *history(4)])
        try:
            await ctx.step("first choice", fail)
        except LookupError:
            await ctx.step("fallback", lambda: 0)
        if ctx.attempt == 1:
            raise RuntimeError(secret["failure"])
        if not getattr(self, who, False):
            setattr(self, who, True)
            raise Postponed(secret["postponement"])
        await ctx.checkpoint([who, secret["checkpoint"]])
        ctx.emit(secret["event"])
        await ctx.ask("expert", self.experts, [who, secret["question"]])
        decision = await ctx.wait("approval", Decision, prompt=secret["prompt"])
        ctx.send_on_complete(self.mail, secret["mail"])
        return [secret["result"], decision.note]

    def _die(self, state):
        raise Reject(markers(state[0])["death"])

    async def until_waiting(self, who):
        """Leaves a dead letter, and a case that waits for its approval. Returns the case."""
        dead = await self.failing.send([who, markers(who)["state"]], subject=who)
        assert markers(who)["death"] in (await failure(dead)).detail
        await self.open(who)
        case = self.cases.handoff(f"case-{len(who)}")

        async def prompts():
            return [wait.prompt for wait in await case.waits() if wait.name == "approval"]

        assert await until(prompts) == [markers(who)["prompt"]]
        return case

    async def approve(self, case, who):
        secret = markers(who)
        assert await case.signal("approval", Decision(note=secret["signal"]))
        assert await result(case) == [secret["result"], secret["signal"]]

    async def set_aside(self, mq, case, who):
        async def is_set_aside():
            return any(wait["problem"] for wait in (await mq.admin.show(case.id))["waits"])

        typed = json.dumps({"note": markers(who)["unfit signal"]})
        outcome = (await mq.admin.signal(case.id, "approval", typed)).outcome
        assert outcome in ("refused", "done")  # done, if no worker has checked it yet
        await until(is_set_aside)


class Postponed(RetryAfter):
    def __init__(self, text):
        super().__init__(0)
        self.args = (text,)
