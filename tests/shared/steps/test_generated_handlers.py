"""The generated handlers again, on real workers that are killed wherever they happen to be."""

import random

from tests.support import programs
from tests.support.docs import ROOT
from tests.support.waiting import until

SEEDS = range(5000, 5060)


async def test_no_finished_step_runs_again_when_workers_are_killed(app, mq):
    app.write(f"""
        sys.path.append({str(ROOT)!r})
        from tests.support import programs

        @mq.channel("c").consumer(concurrency=6, backoff=0, max_attempts=programs.MAX_ATTEMPTS)
        async def handle(seed, ctx):
            run = programs.Run(ctx, lambda *event: note([seed, *event]))
            await run.play(programs.generate(seed))
    """)
    channel = mq.channel("c")
    handoffs = {seed: await channel.send(seed) for seed in SEEDS}
    source = random.Random(1)
    for _ in range(4):
        enough = len(app.notes()) + source.randint(50, 200)
        worker = await app.worker()
        await until(lambda enough=enough: len(app.notes()) > enough)
        worker.kill()
        await app.exit_code(worker)
    await app.worker()

    found, lapses = {}, 0
    for seed, handoff in handoffs.items():

        async def final_report(handoff=handoff):
            report = await mq.admin.show(handoff.id)
            return report["status"] in ("completed", "dead") and report

        report = await until(final_report)
        log = [event for own, *event in app.notes() if own == seed]
        found[seed] = programs.faults(programs.generate(seed), log, report)
        lapses += str(report["execution"]["history"]).count("lease_lost")
    assert lapses and not any(found.values()), found
