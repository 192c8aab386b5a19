"""Handlers generated from a seed, and a checker for the log of what their steps did."""

import asyncio
import random
import time
from dataclasses import dataclass, field
from itertools import count

from handoff_mq import NotDelivered

FAILING_ATTEMPTS = (1, 2, 3)
MAX_ATTEMPTS = len(FAILING_ATTEMPTS) + 3  # a crash can leave an error to be raised once more


@dataclass
class Node:
    kind: str
    children: list["Node"] = field(default_factory=list)
    name: str = ""
    style: str = "async"
    repeat: bool = True
    seconds: float = 0
    fails_in: tuple[int, ...] = ()
    error: type[Exception] = NotDelivered

    def steps(self):
        return [self] if self.kind == "step" else [s for c in self.children for s in c.steps()]

    def walk(self):
        return [self, *(node for child in self.children for node in child.walk())]


def generate(seed):
    source, numbers = random.Random(seed), count()

    def attempts(chance):
        return tuple(n for n in FAILING_ATTEMPTS if source.random() < chance / n)

    def step(chance=0.2):
        repeat = source.random() < 0.55
        return Node(
            "step",
            name=f"{seed}.{next(numbers)}",
            style=source.choice(["async", "async", "def", "lambda"]),
            repeat=repeat,
            seconds=source.choice([0, 0, 0.002, 0.01, 0.03]),
            fails_in=attempts(chance),
            error=ConnectionError if repeat or source.random() < 0.1 else NotDelivered,
        )

    def node(depth):
        kinds = ["step", "step", "fallback", "raise"]
        kind = source.choice(kinds + ["sequence", "gather", "group", "try", "timeout"] * depth)
        if kind == "step":
            return step()
        if kind == "fallback":
            return Node("try", [step(0.8), step()])
        if kind == "raise":
            return Node(kind, fails_in=attempts(0.4), seconds=source.choice([0, 0.005]))
        if kind == "timeout":
            return Node("try", [Node(kind, [step()], seconds=0.008), step()])
        size = 2 if kind == "try" else source.randint(2, 4)
        return Node(kind, [node(depth - 1) for _ in range(size)])

    return Node("sequence", [node(2), node(2), Node("raise", fails_in=attempts(0.6)), step(0)])


class Run:
    """One attempt at a generated handler. `note` takes a step's name, an event and the attempt."""

    def __init__(self, ctx, note):
        self._ctx, self._attempt, self._note = ctx, ctx.attempt, note

    async def play(self, node):
        children = node.children
        if node.kind == "step":
            await self._step(node)
        elif node.kind == "raise":
            await asyncio.sleep(node.seconds)
            if self._attempt in node.fails_in:
                raise RuntimeError("the handler's own code failed")
        elif node.kind == "sequence":
            for child in children:
                await self.play(child)
        elif node.kind == "gather":
            await asyncio.gather(*map(self.play, children))
        elif node.kind == "group":
            async with asyncio.TaskGroup() as group:
                for child in children:
                    group.create_task(self.play(child))
        elif node.kind == "timeout":
            await asyncio.wait_for(self.play(children[0]), node.seconds)
        else:
            try:
                await self.play(children[0])
            except Exception:
                await self.play(children[1])

    async def _step(self, node):
        functions = {"async": self._work, "def": self._block, "lambda": lambda s: self._work(s)}
        value = await self._ctx.step(node.name, functions[node.style], node, repeat=node.repeat)
        self._note(node.name, "returned" if value == node.name else "wrong value", self._attempt)

    async def _work(self, node):
        self._note(node.name, "started", self._attempt)
        await asyncio.sleep(node.seconds)
        return self._finish(node)

    def _block(self, node):
        self._note(node.name, "started", self._attempt)
        time.sleep(node.seconds)
        return self._finish(node)

    def _finish(self, node):
        if self._attempt in node.fails_in:
            self._note(node.name, f"raised {node.error.__name__}", self._attempt)
            raise node.error(node.name)
        self._note(node.name, "finished", self._attempt)
        return node.name


def faults(program, log, report):
    """What is wrong, given the notes in order and what `admin.show` says in the end."""
    history = [event["what"] for event in report["execution"]["history"]]
    endings = [what for what in history if what in ("failed", "lease_lost")]
    crashed = {number for number, what in enumerate(endings, 1) if what == "lease_lost"}
    timed = {node.children[0].name for node in program.walk() if node.kind == "timeout"}
    found, may_be_unknown = [], False
    for step in program.steps():
        events = [(what, attempt) for name, what, attempt in log if name == step.name]
        for at, (what, attempt) in enumerate(events):
            # A step that may repeat is not owed a record if the process died before it had
            # returned, or if the handler timed it out.
            is_excused = step.repeat and (attempt in crashed or step.name in timed)
            is_owed = what in ("returned", "raised ConnectionError")[: 2 - step.repeat]
            is_owed |= what == "finished" and not is_excused
            if is_owed and any(later == "started" for later, _ in events[at:]):
                found.append(f"{step.name} {what} in attempt {attempt}, and started again")
            if what == "wrong value":
                found.append(f"{step.name} returned another step's value")
            may_be_unknown |= what == "raised ConnectionError" and not step.repeat
    found += _both_branches(program, log)
    expected = [None, "step_unknown"] if may_be_unknown or crashed else [None]
    tried = [
        one for node in program.walk() if node.kind == "try" for one in node.children[0].walk()
    ]
    if any(node.kind == "raise" and node.fails_in for node in tried):
        expected.append("step_mismatch")  # its own code takes another path in some attempts
    if report["reason"] not in expected:
        found.append(f"it ended as {report['reason']}: {report['detail']}")
    return found


def _both_branches(program, log):
    events = [(name, what) for name, what, _ in log]
    for node in program.walk():
        if node.kind == "try" and [child.kind for child in node.children] == ["step", "step"]:
            first, fallback = (child.name for child in node.children)
            if (fallback, "returned") in events and (first, "started") in events[
                events.index((fallback, "returned")) :
            ]:
                yield f"{first} started after its fallback {fallback} had returned"
