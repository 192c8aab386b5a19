"""A typed route to an outside system: email, a webhook, chat."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, overload

from handoff_mq.destination import Destination
from handoff_mq.errors import ConfigError
from handoff_mq.function_types import Gives, Handler, P, T, Takes
from handoff_mq.worker.specs import register_once

X = TypeVar("X")


class Sink(Destination[T, None]):
    """Get one from `HandoffMQ.sink`."""

    async def _readiness(self) -> NoReturn:
        raise ConfigError("require_ready is for channels; a sink's provider cannot be asked")

    @overload
    def reconcile(self, fn: Handler[T, bool, P, X]) -> Callable[P, X]: ...

    @overload
    def reconcile(self, fn: Takes[T, Gives[bool]]) -> Callable[..., Any]: ...

    def reconcile(self, fn: Any) -> Any:
        """Register a function that asks the provider about a delivery whose outcome is unknown.

        It takes what the sink takes, and returns True (it arrived), False (it did not, so send
        it again) or None (the provider cannot tell yet).
        """
        register_once(self._registry.reconcilers, self.name, fn, fn, "a reconcile function")
        return fn
