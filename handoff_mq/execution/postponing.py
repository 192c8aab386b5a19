"""What a `RetryAfter` does on its way out of a step, a handler or a sink."""

import asyncio

from handoff_mq.execution.limits import RetryAfter, hold
from handoff_mq.state.exception_parts import walk_group


def delay_ms(error: BaseException) -> int | None:
    """None unless it is a `RetryAfter`, or a group of nothing else."""
    members = [one for one in walk_group(error) if not isinstance(one, BaseExceptionGroup)]
    asked = [one.seconds for one in members if isinstance(one, RetryAfter)]
    return round(1000 * max(asked)) if asked and len(asked) == len(members) else None


async def hold_limits(error: BaseException, now: int) -> None:
    for one in walk_group(error):
        if isinstance(one, RetryAfter) and (written := hold(one, now)):
            await asyncio.wrap_future(written)
