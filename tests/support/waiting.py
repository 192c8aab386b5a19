"""Tests wait for a condition, never for a guessed time."""

import asyncio
import inspect
import time

import pytest

from handoff_mq import HandoffFailed

PATIENCE = 45


async def until(condition, seconds=PATIENCE):
    give_up = time.monotonic() + seconds
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < give_up, f"timed out on {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.01)


async def until_status(handoff, **expected):
    give_up = time.monotonic() + PATIENCE
    while True:
        status = await handoff.status()
        if all(getattr(status, name) == value for name, value in expected.items()):
            return status
        assert time.monotonic() < give_up, f"wanted {expected}, still {status}"
        await asyncio.sleep(0.01)


async def result(handoff):
    return await handoff.result(timeout=PATIENCE)


async def failure(handoff):
    with pytest.raises(HandoffFailed) as raised:
        await result(handoff)
    return raised.value
