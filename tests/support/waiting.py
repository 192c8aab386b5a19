"""Tests wait for a condition, never for a guessed time."""

import asyncio
import inspect
import time

import pytest

from handoff_mq import HandoffFailed

PATIENCE = 45


async def _pause(began):
    """Longer as the wait goes on, since many a look is a query."""
    await asyncio.sleep(min(0.01 + (time.monotonic() - began) / 20, 0.1))


async def until(condition, seconds=PATIENCE):
    began = time.monotonic()
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        is_in_time = time.monotonic() - began < seconds
        assert is_in_time, f"timed out on {inspect.getsource(condition).strip()}"
        await _pause(began)


async def until_status(handoff, **expected):
    began = time.monotonic()
    while True:
        status = await handoff.status()
        if all(getattr(status, name) == value for name, value in expected.items()):
            return status
        assert time.monotonic() - began < PATIENCE, f"wanted {expected}, still {status}"
        await _pause(began)


async def result(handoff):
    return await handoff.result(timeout=PATIENCE)


async def failure(handoff):
    with pytest.raises(HandoffFailed) as raised:
        await result(handoff)
    return raised.value
