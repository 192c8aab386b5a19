from tests.crashes import windows
from tests.crashes.check import survives_each, waits_survive_each


async def test_a_kill_in_every_window(app, store_url, namespace):
    await survives_each(
        app, windows.SHARED_STORE, store=store_url, broker="embedded", namespace=namespace
    )


async def test_a_kill_between_any_two_writes_of_waiting(app, store_url, namespace):
    await waits_survive_each(app, store=store_url, broker="embedded", namespace=namespace)
