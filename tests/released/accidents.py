"""Causes what a recording cannot ask for through the public surface.

Of all that records samples, only this file reaches inside the release. No test imports it.
"""

import os
import signal
from contextlib import suppress
from unittest import mock

from handoff_mq.outbox.sharing import Sharing
from handoff_mq.records import obituaries
from handoff_mq.worker.dealer import Dealer
from tests.support import tampering


class _Died(Exception):
    pass


def lasting_obituaries():
    """They are pruned after 30 days, which a sample must outlive."""
    return mock.patch.object(obituaries, "KEPT_MS", 36_500 * 86_400_000)


def die_after_a_tenants_turn():
    """Kills this worker when it has called a tenant's handoff, and has yet to claim it."""
    call = Dealer._call

    async def call_and_die(*arguments):
        await call(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    Dealer._call = call_and_die


async def die_after_pinning(send):
    """Stops `send` when it has pinned the chunks that it would build on."""
    borrow = Sharing._borrow

    async def borrow_and_die(*arguments):
        await borrow(*arguments)
        raise _Died

    with mock.patch.object(Sharing, "_borrow", borrow_and_die), suppress(_Died):
        await send


async def damage(mq, handoff):
    await tampering.rewrite(mq, handoff, "consumer", body=b"\xff not CBOR")
