"""Reads the store itself once a run has drained, and then has it pruned to nothing."""

import asyncio
import re
import time

from handoff_mq import HandoffMQ
from handoff_mq.payloads import pools
from integration.chaos import cases
from integration.chaos.rig import KEY
from tests.support import raw, servers


async def _secrets(mq, *, with_keys):
    found = await raw.everything(mq, with_keys=with_keys)
    return set(map(int, re.findall(rf"{cases.SECRET} (\d+)\.".encode(), found)))


async def _prune_everything(mq, url, patience):
    """Returns what is left."""
    pools.PIN_MS = 0  # a killed sender's pin would last a day
    fewest, since = float("inf"), time.monotonic()
    while True:
        for letter in await mq.admin.dead_letters() + await mq.admin.unknown_deliveries():
            await mq.admin.discard(letter.id)
        await mq.admin.prune(older_than=0)
        left = await asyncio.to_thread(servers.contents, url, "handoff_mq")
        if len(left) < fewest:
            fewest, since = len(left), time.monotonic()
        if not left or time.monotonic() - since > patience:
            return left
        await asyncio.sleep(1)


async def violations(url, erased, patience):
    mq = HandoffMQ(url, "embedded", encryption_keys=[KEY])
    try:
        await mq.admin.status()
        readable = await _secrets(mq, with_keys=True)
        found = {
            "no secret was found even with the key": [url] * (not readable),
            "readable without the key": sorted(await _secrets(mq, with_keys=False)),
            "stored after its erase": sorted(readable & erased),
            "left after pruning everything": await _prune_everything(mq, url, patience),
        }
    finally:
        await mq.close()
    return {invariant: some for invariant, some in found.items() if some}
