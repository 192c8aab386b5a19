"""Order, turns and limits with real processes, which are killed as they work."""

import asyncio
from collections import defaultdict

from tests.support.waiting import result, until

APP = """
    chat = mq.channel("chat", order_by=lambda state: state[0])
    gpu, slow = mq.limit("gpu", concurrency=1), mq.channel("slow")

    @chat.consumer(backoff="20ms", concurrency=4)
    async def reply(state, ctx):
        note([*state, "start"])
        await asyncio.sleep(0.005)
        if state[1] % 9 == 4 and first_time(f"fail-{state[0]}-{state[1]}"):
            raise ConnectionError
        if state[0] == 0 and state[1] in (3, 11) and first_time(f"die-{state[1]}"):
            die()
        note([*state, "end"])

    @slow.consumer(per_tenant=1)
    def work(name, ctx):
        def call():
            note([name, os.getpid()])
            if first_time():
                wait_for_file("never")

        ctx.step("call", call, uses=gpu if ctx.tenant is None else None)
"""


async def test_order_holds_through_retries_and_kills_under_three_relays(app, mq):
    app.write(APP)
    chat = mq.channel("chat", order_by=lambda state: state[0])
    relays = [app.start("relay") for _ in range(3)]
    await asyncio.gather(*(app.worker("--no-relay") for _ in range(3)))

    async def converse(key):
        return [await chat.send([key, number]) for number in range(20)]

    conversations = await asyncio.gather(*map(converse, range(8)))
    await until(lambda: len(app.notes()) > 40)
    relays[0].kill()
    await asyncio.gather(*(result(sent[-1]) for sent in conversations))
    by_key = defaultdict(list)
    for key, number, _ in app.notes():
        by_key[key].append(number)
    for numbers in by_key.values():
        assert numbers == sorted(numbers)
        assert set(numbers) == set(range(20))
    assert (app.folder / "die-11").exists()


async def _survives_its_holder(app, mq, **options):
    app.write(APP)
    slow, holder = mq.channel("slow"), await app.worker()
    first = await slow.send("first", **options)
    await until(app.notes)
    await app.worker()
    second = await slow.send("second", **options)
    await asyncio.sleep(2)  # two leases, through which the holder's place must be renewed
    assert app.notes() == [["first", holder.pid]]
    holder.kill()
    await result(first), await result(second)


async def test_a_killed_workers_permit_comes_back_with_its_lease(app, mq):
    await _survives_its_holder(app, mq)


async def test_a_killed_workers_tenant_gets_its_place_back(app, mq):
    await _survives_its_holder(app, mq, tenant="t")
