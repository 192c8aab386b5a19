"""The steps that an attempt has under way, on any thread or loop, and waiting for them to end."""

import asyncio
import inspect
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.spawning import Origin
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.concurrency.threads import call_soon, offload
from handoff_mq.execution.fingerprint import Fingerprint
from handoff_mq.state.schema import Schema


class Gate(Protocol):
    """What a step that `uses` a limit must pass. `permits.py` has it."""

    @property
    def exclusive(self) -> str | None:
        """The limit's name, if it caps concurrency."""

    async def take(self, call: "StepCall") -> None: ...

    def settle(self, value: Any) -> None: ...

    def release(self) -> None: ...

    async def released(self) -> None: ...


class StepCall(NamedTuple):
    """What the application asked of `ctx.step`."""

    name: str
    repeat: bool
    function: Callable[[], Any]
    """With its arguments bound."""
    invoke: Callable[["OpenStep"], Awaitable[Any]]
    """Calls the function, in the way that suits the kind of context."""
    fingerprint: Fingerprint
    schema: Schema
    origin: Origin
    is_wait: bool = False
    """Its function is ours, and only waits. Nothing is lost by cutting it off."""
    answers: Sequence[str] = ()
    """Steps whose errors a framework has dealt with on the way here, out of our sight."""
    gate: Gate | None = None


class Result(NamedTuple):
    """A value or an exception, which can cross from a task or thread without harming its loop."""

    value: Any = None
    error: BaseException | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


@dataclass(eq=False)
class OpenStep:
    """A step from when it is admitted until its record is written, or it is given up."""

    owner: object
    """Tells one attempt's steps from another's, when a publisher is called inside a step."""
    call: StepCall
    answers: Sequence[str] = ()
    """The steps that it is the fallback for."""
    inside: Sequence[str] = ()
    """The steps whose functions called it."""
    is_running: bool = True
    """Its function has not ended."""
    is_cancelled: bool = False
    """Its caller has stopped waiting for it."""
    is_given_up: bool = False
    """Its thread runs on, but nobody wants the outcome."""
    thread: asyncio.Task[Result] | None = None
    """Waits for the thread that its function is in. Cancelling the step does not stop that."""
    keyless: Counter[tuple[str, bytes]] = field(default_factory=Counter)
    """How many sends with no key it has made, for each channel and state."""
    began: float = field(default_factory=ticks)
    outer: "OpenStep | None" = field(default_factory=lambda: current_step.get())
    """The step whose function called it, also across a publisher."""
    _awaiting: asyncio.Task[Any] | None = None

    @property
    def path(self) -> Sequence[str]:
        return *self.inside, self.call.name

    async def call_function(self) -> Any:
        """A plain `def` runs in a thread, and what it returns is awaited if it can be."""
        fn = self.call.function
        if inspect.iscoroutinefunction(fn):
            value = fn()
        else:
            self.thread = asyncio.create_task(offload(lambda: _capture(fn)))
            result = await asyncio.shield(self.thread)
            self.thread, value = None, result.unwrap()
            if not inspect.isawaitable(value):
                return value
        self._awaiting = asyncio.current_task()
        try:
            return await (_discard(value) if self.is_given_up else value)
        finally:
            self._awaiting = None

    async def thread_value(self) -> Any:
        """What the thread comes to, once the step's caller has been cancelled."""
        assert self.thread is not None
        value = (await self.thread).unwrap()
        return await _discard(value) if inspect.isawaitable(value) else value

    def interrupt(self) -> None:
        """Give the step up, and cancel its function if that can be done. From any thread."""
        self.is_given_up = True
        if task := self._awaiting:
            call_soon(task.get_loop(), lambda: self._awaiting and task.cancel())


def _capture(fn: Callable[[], Any]) -> Result:
    try:
        return Result(fn())
    except BaseException as error:
        return Result(error=error)


async def _discard(work: Awaitable[Any]) -> None:
    """A lambda has returned the real work, which is no longer wanted and must not start."""
    if inspect.iscoroutine(work):
        work.close()
    raise asyncio.CancelledError


current_step: ContextVar[OpenStep | None] = ContextVar("handoff_mq_step", default=None)


class OpenSteps:
    """A set of open steps that any thread may use."""

    def __init__(self) -> None:
        self.is_closed = False
        """The handler has ended. Only a step that is open may still start steps."""
        self._steps: set[OpenStep] = set()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._steps)

    def __contains__(self, step: object) -> bool:
        return step in self._steps

    def all(self) -> set[OpenStep]:
        return self._steps.copy()

    def add(self, step: OpenStep) -> bool:
        """False if it comes too late."""
        with self._lock:
            if self.is_closed and not step.inside:
                return False
            self._steps.add(step)
            return True

    def remove(self, step: OpenStep) -> None:
        self._steps.remove(step)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True

    def close_if(self, condition: Callable[[set[OpenStep]], bool]) -> bool:
        """No step can start between the look at the open ones and the closing."""
        with self._lock:
            if holds := not self.is_closed and condition(self.all()):
                self.is_closed = True
            return holds

    def must_go_on(self, step: OpenStep | None) -> bool:
        """Whether it is part of a `repeat=False` step, which finishes even after a cancel."""
        around = step.inside if step else ()
        return any(one.call.name in around and not one.call.repeat for one in self.all())

    def interrupt_waits(self) -> None:
        """The handler has ended. A wait inside another step goes on for as long as that does."""
        for step in self.all():
            if step.call.is_wait and not step.inside:
                step.interrupt()

    async def wait(self, which: Callable[[OpenStep], bool] = lambda _: True) -> None:
        """Until none of these is open. It polls, because they may be on other loops."""
        pauses = poll_pauses(longest=0.05)
        while any(map(which, self.all())):
            await asyncio.sleep(next(pauses))
