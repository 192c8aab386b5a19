"""Notices an agent that a handler runs in a thread pool, which passes on no context variables.

Such a run cannot find its handler, and would make all its calls again in each replay. So importing
an integration wraps `ThreadPoolExecutor.submit`, to mark the calls that a handler submits.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from handoff_mq.context.attempt import Attempt, current_attempt
from handoff_mq.errors import ConfigError
from handoff_mq.steps.open_steps import current_step

_is_from_a_handler = ContextVar("handoff_mq_pool_job", default=False)
_submit = ThreadPoolExecutor.submit


def attempt_here() -> Attempt | None:
    """The attempt in which a run begins, or None outside any handler or publisher."""
    if (attempt := current_attempt.get()) is None and _is_from_a_handler.get():
        raise ConfigError(
            "an agent in a thread pool cannot reach its handler, so it would not be recorded; "
            "submit it as pool.submit(contextvars.copy_context().run, function, ...)"
        )
    return attempt


def _marking(
    pool: ThreadPoolExecutor, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Future[Any]:
    """Submits a call with the mark. A step's call needs none, as the step's record covers it."""
    if current_attempt.get() is None or current_step.get():
        return _submit(pool, fn, *args, **kwargs)

    def marked() -> Any:
        outside = _is_from_a_handler.set(True)
        try:
            return fn(*args, **kwargs)
        finally:
            _is_from_a_handler.reset(outside)

    return _submit(pool, marked)


ThreadPoolExecutor.submit = _marking  # type: ignore[method-assign, assignment]
