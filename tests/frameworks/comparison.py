"""Runs a scenario bare, and in a handler that is replayed after every record. Both must agree.

A scenario is a function that is called once for each way, and makes its own world: the mock
provider, the tools' log, a session or a checkpointer. It returns a `Scene`.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from handoff_mq.records import history
from handoff_mq.testing import Sandbox

_MOST_ROUNDS = 20


@dataclass
class Scene:
    play: Callable[[], Awaitable[Any]]
    """Runs the agent, and returns its output and usage. In a handler it is called many times."""
    observe: Callable[[], Awaitable[Any]]
    """What the world has seen: effects, requests to the model, the stored session or thread."""
    answer: Callable[[Any], Any] = lambda prompt: True
    """A person's answer to a wait, given its prompt. None leaves it to its timeout."""
    streamed: Callable[[], str] | None = None
    """In the bare run: the final text that a reader was shown."""


@dataclass
class Outcome:
    output: Any
    world: Any
    text: str | None


async def bare(scenario):
    scene = scenario(False)
    output = await scene.play()
    return Outcome(output, await scene.observe(), scene.streamed and scene.streamed())


async def durable(mq, scenario, *, streams=False):
    """The outcome, and how often the handler was called."""
    scene, channel, outputs, calls = scenario(True), mq.channel("compared"), [], []

    @channel.consumer(backoff=0, max_attempts=1)
    async def handle(_):
        calls.append(None)
        outputs.append(await scene.play())

    with Sandbox(mq, replay=True) as sandbox, patch.object(history, "_LAPSES_OF_A_CRASH_LOOP", 999):
        _crash_after_every_record(sandbox._observer)
        handoff = await channel.send(None)
        for _ in range(_MOST_ROUNDS):
            await sandbox.drain()
            answers = {w.name: scene.answer(w.prompt) for w in await handoff.waits() if w.prompt}
            given = [await handoff.signal(n, v) for n, v in answers.items() if v is not None]
            if not given:
                await sandbox.drain(through_waits=True)
            if (await handoff.status()).execution in ("completed", "dead"):
                break
        await handoff.result(timeout=10)
        text = await _final_text(handoff) if streams else None
    assert outputs[-1] == outputs[0], "the last replay gave another output"
    return Outcome(outputs[-1], await scene.observe(), text), len(calls)


async def compare(mq, scenario):
    """`scenario(is_durable)` makes a `Scene`. Returns the outcome on which both ways agree."""
    expected = await bare(scenario)
    found, calls = await durable(mq, scenario, streams=expected.text is not None)
    assert found.output == expected.output
    assert found.world == expected.world, (found.world, expected.world)
    assert found.text == expected.text
    assert calls > 2, "nothing was recorded, so nothing was replayed"
    return found


def _crash_after_every_record(observer):
    """But not while another step is between its effect and its record, which nothing can mend."""
    at_step = observer.at_step

    async def crashing(lease, name, moment):
        running = observer._running.get(lease)
        if moment == "after" and running and not running.crash:
            steps = running.attempt.steps.open.all()
            others = [s for s in steps if s.call.name != name and not s.call.is_wait]
            if all(s.call.is_transparent or not s.has_begun for s in others):
                observer.crashes.append((name, moment))
        await at_step(lease, name, moment)

    observer.at_step = crashing


async def _final_text(handoff):
    said = []
    async for event in handoff.events():
        if event.kind == "data":
            said.append(event)
        elif event.kind == "retract":
            said = [e for e in said if e.step != event.step or e.cursor < event.value]
    return "".join(event.value for event in said if isinstance(event.value, str))
