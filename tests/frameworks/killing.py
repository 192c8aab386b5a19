"""`python -m tests.frameworks.killing FRAMEWORK`: kills a worker in each call, and starts another.

The framework is imported once. Each life is a fork, with a folder of its own.
"""

import asyncio
import importlib
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

from handoff_mq import HandoffFailed, HandoffMQ
from tests.frameworks.provider import World
from tests.shared.events.test_events import standing

CALLS = ["boss 0", "lookup order", "lookup policy", "boss 1", "expert 0", "lookup precedent"]
CALLS += ["expert 1", "boss 2", "refund", "boss 3"]


async def live(framework, folder, fatal, stream):
    async def on_call(name):
        with (folder / "calls").open("a") as calls:
            print(name, file=calls)
        if name == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    mq = HandoffMQ(f"sqlite:///{folder}/store.db", lease=1)
    channel, ask = mq.channel("c"), framework.support(World(on_call=on_call), stream)
    channel.consumer(max_attempts=1)(ask)
    handoff = await channel.send("Refund me.", key="k")
    async with mq.running():
        while (status := await handoff.status()).execution not in ("completed", "dead"):
            for wait in await handoff.waits() if status.execution == "suspended" else ():
                assert wait.prompt == {"tool": "refund", "arguments": {"cents": 40}}
                await handoff.signal(wait.name, True)
            await asyncio.sleep(0.05)
    try:
        answer, _ = await handoff.result()
    except HandoffFailed as error:
        answer = str(error)
    text = "".join(standing([event async for event in handoff.events()]))
    (folder / "ending").write_text(json.dumps([answer, text]))


def die_and_live_again(framework, fatal, stream, turn):
    (folder := Path(f"{fatal} {stream}").absolute()).mkdir()
    with turn:
        for window in (fatal, None):
            process = fork(lambda w=window: asyncio.run(live(framework, folder, w, stream)))
            process.join(60)
            process.kill()


def fork(work, *arguments):
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return process


def windows():
    return [(call, False) for call in CALLS] + [("boss 1", True), ("boss 3", True)]


if __name__ == "__main__":
    module = importlib.import_module(f"tests.frameworks.with_{sys.argv[1]}")
    # Outside a handler the agent runs as it did. This also loads what the forks would each load.
    plain = module.support(World({"boss": ["Hello there."]}))
    assert asyncio.run(plain("Hello."))[0] == "Hello there."
    turns = multiprocessing.Semaphore(4)
    for call, is_streamed in windows():
        fork(die_and_live_again, module, call, is_streamed, turns)
