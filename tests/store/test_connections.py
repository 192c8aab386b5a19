import asyncio
from contextlib import suppress

from handoff_mq.store.connections import Connections, Driver
from tests.support.waiting import until


async def test_a_listener_stops_although_its_driver_swallows_the_cancellation():
    connecting, closed = asyncio.Event(), []

    async def connect():
        connecting.set()
        with suppress(asyncio.CancelledError):  # as `wait_for` can, before Python 3.12
            await asyncio.Future()
        return "connection"

    connections = Connections("test://spare", Driver(connect, bool, closed.append), 1)
    listening = asyncio.create_task(connections.use_spare(lambda _: asyncio.Future()))
    await connecting.wait()
    listening.cancel()
    await until(listening.done)
    assert listening.cancelled() and closed == ["connection"]
