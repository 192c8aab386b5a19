"""Work under a lease, whose caller has gone."""

import asyncio
import concurrent.futures
import gc

import pytest

from handoff_mq import LeaseLost
from handoff_mq.store.leases import outliving


@pytest.mark.parametrize(("error", "is_logged"), [(LeaseLost, False), (ZeroDivisionError, True)])
async def test_a_write_that_fails_after_its_caller_was_cancelled(caplog, error, is_logged):
    waiting = asyncio.create_task(outliving(write := concurrent.futures.Future()))
    await asyncio.sleep(0)
    waiting.cancel()
    await asyncio.wait([waiting])
    write.set_exception(error())
    del write, waiting
    await asyncio.sleep(0.01)
    gc.collect()
    logged = [
        record for record in caplog.records if record.exc_info and record.exc_info[0] is error
    ]
    assert [(one.name, one.exc_info[0]) for one in logged] == [("handoff_mq", error)] * is_logged
