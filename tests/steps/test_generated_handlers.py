"""Seeded handlers made of steps, `gather`, `TaskGroup`, `try`, timeouts, failures and crashes."""

import random

import pytest

from handoff_mq.steps import finishing
from handoff_mq.steps.setbacks import Setbacks
from handoff_mq.testing import Sandbox
from tests.support import programs


async def faults_of(mq, seeds):
    channel, logs, found = mq.channel("c", int), {seed: [] for seed in seeds}, {}

    @channel.consumer(concurrency=8, backoff=0, max_attempts=programs.MAX_ATTEMPTS)
    async def handle(seed, ctx):
        run = programs.Run(ctx, lambda *event: logs[seed].append(event))
        await run.play(programs.generate(seed))

    with Sandbox(mq) as sandbox:
        for seed in seeds:
            source, steps = random.Random(seed), programs.generate(seed).steps()
            for step in source.choices(steps, k=seed % 4):
                sandbox.crash_at(step.name, source.choice(["before", "during", "after"]))
            await channel.send(seed, key=seed)
        planned = len(sandbox._observer.crashes)
        await sandbox.drain(through_waits=True)
        assert len(sandbox._observer.crashes) < planned * 0.7
        sandbox._observer.crashes.clear()  # these were on branches that were never taken
        for seed in seeds:
            report = await mq.admin.show(channel.handoff(seed).id)
            assert report["status"] in ("completed", "dead")
            found[seed] = programs.faults(programs.generate(seed), logs[seed], report)
    return {seed: faults for seed, faults in found.items() if faults}


@pytest.mark.parametrize(
    "first",
    [0, 150, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(300, 3000, 150))],
)
async def test_no_finished_step_runs_again(mq, first):
    assert await faults_of(mq, range(first, first + 150)) == {}


async def test_the_checker_notices_open_steps_that_are_not_waited_for(mq, monkeypatch):
    monkeypatch.setattr(
        finishing, "finish_after", lambda steps, _: steps.open.wait(lambda _: False)
    )
    assert "finished in attempt" in str(await faults_of(mq, range(60)))


async def test_the_checker_notices_a_forgotten_fallback(mq, monkeypatch):
    monkeypatch.setattr(Setbacks, "_stand", lambda *_: None)
    assert "after its fallback" in str(await faults_of(mq, range(60)))
