import pytest

from tests.crashes import windows
from tests.crashes.check import (
    a_cycle_is_broken_after_each,
    a_holder_survives_each,
    erasing_survives_each,
    order_survives_each,
    survives_each,
    undoing_survives_each,
    waits_survive_each,
)


async def test_a_kill_in_every_window(app, store_url, namespace):
    await survives_each(
        app, windows.SHARED_STORE, store=store_url, broker="embedded", namespace=namespace
    )


async def test_a_kill_between_any_two_writes_of_waiting(app, store_url, namespace):
    await waits_survive_each(app, store=store_url, broker="embedded", namespace=namespace)


async def test_a_kill_between_any_two_writes_of_order_turns_and_limits(app, store_url, namespace):
    await order_survives_each(app, store=store_url, broker="embedded", namespace=namespace)


async def test_a_kill_before_or_after_a_cycle_is_broken(app, store_url, namespace):
    await a_cycle_is_broken_after_each(app, store=store_url, broker="embedded", namespace=namespace)


async def test_a_kill_between_any_two_writes_of_sharing_and_erasing(app, store_url, namespace):
    await erasing_survives_each(app, store=store_url, broker="embedded", namespace=namespace)


async def test_a_kill_in_an_erase_breaks_no_holder(app, store_url, namespace):
    await a_holder_survives_each(app, store=store_url, broker="embedded", namespace=namespace)


@pytest.mark.parametrize("why", ["cancelled", "rejected"])
async def test_a_kill_between_any_two_writes_of_cleaning_up_and_undoing(
    app, store_url, namespace, why
):
    await undoing_survives_each(app, why, store=store_url, broker="embedded", namespace=namespace)
