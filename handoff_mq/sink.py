"""A typed route to an outside system: email, a webhook, chat."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from handoff_mq.consumer.specs import register_once
from handoff_mq.destination import Destination
from handoff_mq.errors import ConfigError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Sink(Destination[T, None]):
    """Get one from `HandoffMQ.sink`."""

    async def _readiness(self) -> NoReturn:
        raise ConfigError("require_ready is for channels; a sink's provider cannot be asked")

    def reconcile(self, fn: F) -> F:
        """Register a function that asks the provider about a delivery whose outcome is unknown.

        It takes what the sink takes, and returns True (it arrived), False (it did not, so send
        it again) or None (the provider cannot tell yet).
        """
        register_once(self._registry.reconcilers, self.name, fn, fn, "a reconcile function")
        return fn
