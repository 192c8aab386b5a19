"""What a channel or a sink was declared to be."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from handoff_mq.settings import Settings
from handoff_mq.state.class_names import is_importable
from handoff_mq.state.schema import Schema
from handoff_mq.state.signal_types import SignalType

T_contra = TypeVar("T_contra", contravariant=True)
R_co = TypeVar("R_co", covariant=True)


@dataclass(frozen=True, slots=True)
class Route:
    """A declaration, checked. Sending and handling go by it."""

    name: str
    state: Schema
    result: Schema
    step_schema: Callable[[Callable[..., Any], Iterable[Any]], Schema]
    """The schema for the value of a step's function, given its arguments."""
    signal_type: Callable[[Any], SignalType]
    """How a signal or a prompt of the given type, or None for any, is written and read."""
    settings: Callable[[], Settings]
    """Those of the `HandoffMQ` that declared it, which a `Sandbox` swaps."""
    ttl_ms: int | None = None
    margin_ms: int = 0
    refreshable: bool = False
    min_consumers: int = 0
    is_sink: bool = False
    order_by: Callable[[Any], object] | None = None
    replaces: bool = False
    """`when_busy` is `replace`."""
    ends_order: bool = False
    """`order_by` is False."""
    has_result: bool = False

    def schema_for(self, value: object) -> Schema:
        """For a signal, prompt or event, whose reader may have no annotation to go by."""
        return self.signal_type(None if is_importable(type(value)) else type(value)).schema


class Addressee(Generic[T_contra]):
    """A channel or a sink, as far as the code below the public surface needs to know it."""

    _route: Route


class Answering(Addressee[T_contra], Generic[T_contra, R_co]):
    """The same, with the type of its result."""


def route_of(addressee: Addressee[Any]) -> Route:
    return addressee._route
