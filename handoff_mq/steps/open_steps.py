"""The steps that an attempt has under way, on any thread or loop, and waiting for them to end."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from handoff_mq.concurrency.clock import GLANCE, ticks
from handoff_mq.concurrency.lineage import Trunk
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.concurrency.threads import INLINE, Caller, call_soon, close_broken_soon, offload
from handoff_mq.state.schema import Schema
from handoff_mq.steps.call_queue import Origin, QueuedCall
from handoff_mq.steps.changes import Mutation
from handoff_mq.steps.fingerprint import Call, label_of
from handoff_mq.steps.journal import Entry
from handoff_mq.steps.replay import Replay


class Gate(Protocol):
    """What a step that `uses` a limit must pass. `permits.py` has it."""

    @property
    def exclusive(self) -> str | None:
        """The limit's name if it caps concurrency, and otherwise None."""

    @property
    def has_place(self) -> bool:
        """Whether the step is counted against that concurrency just now."""

    async def take(self, step: "OpenStep") -> None: ...

    def lend(self) -> None: ...

    async def take_back(self) -> None: ...

    def settle(self, value: Any) -> None: ...

    def release(self) -> None: ...

    async def released(self) -> None: ...


class Result(NamedTuple):
    """A value or an exception, which can cross from a task or thread without harming its loop."""

    value: Any = None
    error: BaseException | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class Undo(NamedTuple):
    """What takes a step back."""

    function: Callable[[Any], Any]
    names: tuple[str, str]
    """The names by which a worker can find it, and the step's function, without running the
    handler. A name is empty if its function cannot be found in that way."""


async def _as_it_is(value: Any) -> Result:
    return Result(value)


class StepCall(NamedTuple):
    """What the application asked of `ctx.step`."""

    name: str
    repeat: bool
    function: Callable[[], Any]
    """The step's function, with its arguments bound."""
    invoke: Callable[["OpenStep"], Awaitable[Any]]
    """Calls the function, in the way that suits the kind of context."""
    made: Call
    schema: Schema
    origin: Origin
    caller: Caller = INLINE
    """Where blocking calls on its connections must run."""
    gate: Gate | None = None
    max_attempts: int = 1
    undo: Undo | None = None
    undoes: Sequence[Entry] = ()
    """The records that go when this step, an undo, has returned."""
    is_wait: bool = False
    """Its function is ours, and only waits. Nothing is lost by cutting it off."""
    is_decision: bool = False
    is_loose: bool = False
    """A framework keeps its own record of the code that calls it, so a replay may not get here."""
    is_transparent: bool = False
    """Its function only calls other steps, so running it is nothing new."""
    finish: Callable[[Any], Awaitable[Result]] = _as_it_is
    """Turns the recorded value into what the caller gets."""
    let_go: Callable[[], Awaitable[None]] | None = None
    """Ends what it has begun, if its caller is cancelled for good."""

    @property
    def must_finish(self) -> bool:
        """Whether it runs to its end and is recorded even if its caller is cancelled."""
        return not self.repeat or self.undo is not None

    @property
    def label(self) -> str:
        return label_of(self.made.function, self.name)


@dataclass(eq=False)
class OpenStep:
    """A step from when it is called until its caller has left and its record is written."""

    owner: object
    """Tells one attempt's steps from another's, when a publisher is called inside a step."""
    call: StepCall
    replay: Replay
    """The replay of the function that has called it."""
    inside: Sequence[str] = ()
    """The steps whose functions called it."""
    tries: int = 0
    pause_ms: int | None = None
    """The pause before its next try, or None if it is to have none."""
    is_running: bool = False
    """Its function has begun, and has not ended."""
    is_cancelled: bool = False
    """Its caller has stopped waiting for it."""
    is_given_up: bool = False
    """Nobody wants its outcome, though its thread may run on."""
    is_answered: bool = False
    is_clean_up: bool = False
    """It runs after a cancel, or undoes a step."""
    is_loose: bool = False
    changes: Sequence[tuple[Mutation, Any]] = ()
    """What it had changed when it was cut off, which a replay changes again at that moment."""
    entry: Entry | None = None
    """The record that its caller is about to get."""
    queued: QueuedCall | None = None
    """Its item in the replay's queue, while it waits to be given a new record."""
    cut_off: Entry | None = None
    """The record of its cut-off, while it waits to be cancelled again."""
    trunk: Trunk | None = None
    inner: Replay | None = None
    """The root of its own function's tasks, and the replay of the steps inside it."""
    inner_errors: list[BaseException] = field(default_factory=list)
    """What the steps inside it have raised."""
    thread: asyncio.Task[Result] | None = None
    """Waits for the thread that its function is in. Cancelling the step does not stop that."""
    connections: dict[int, tuple[Any, object]] = field(default_factory=dict)
    """The connections that it may write to, by their ids, each with how it stood before."""
    keyless: dict[object, int] = field(default_factory=dict)
    """How many sends with no key it has made, by channel or site. See `keys.py`."""
    began: float = field(default_factory=ticks)
    outer: "OpenStep | None" = field(default_factory=lambda: current_step.get())
    """The step whose function called it, also across a publisher."""
    waiting: dict[object, asyncio.Task[Any] | None] = field(default_factory=dict)
    """The waits inside it, and their tasks."""
    holds: int = 1
    """How many tasks keep it open: its caller, and any that finishes it in the background."""
    _awaiting: asyncio.Task[Any] | None = None

    @property
    def path(self) -> Sequence[str]:
        return *self.inside, self.call.name

    @property
    def has_begun(self) -> bool:
        return self.tries > 0

    @property
    def is_wanted(self) -> bool:
        """Whether a handler that returns waits for it."""
        if self.is_given_up:
            return False
        if self.call.is_wait:  # only until it has acted on a cancellation
            return bool((task := self.call.origin.task) and task.cancelling() and not self.inside)
        return not self.is_cancelled or self.is_finishing

    @property
    def is_finishing(self) -> bool:
        """Whether even a cancel waits for it."""
        return self.call.must_finish and self.has_begun and self.pause_ms is None

    def begin_a_try(self) -> None:
        self.tries, self.pause_ms, self.keyless = self.tries + 1, None, {}

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        self._awaiting = asyncio.current_task()
        try:
            yield
        finally:
            self._awaiting = None

    async def call_function(self) -> Any:
        """Calls the function. A plain `def` runs in a thread, and an awaitable value is awaited."""
        fn = self.call.function
        if inspect.iscoroutinefunction(fn):
            value = fn()
        else:
            self.thread = asyncio.create_task(offload(lambda: _capture(fn)))
            result = await asyncio.shield(self.thread)
            self.thread, value = None, result.unwrap()
            if not inspect.isawaitable(value):
                return value
        try:
            with self.interruptible():
                return await (_discard(value) if self.is_given_up else value)
        finally:
            close_broken_soon()

    async def thread_value(self) -> Any:
        """Waits for what the thread returns, once the step's caller has been cancelled."""
        assert self.thread is not None
        value = (await self.thread).unwrap()
        return await _discard(value) if inspect.isawaitable(value) else value

    def interrupt(self) -> None:
        """Gives the step up, and cancels its function if it can. Any thread may call it."""
        self.is_given_up = True
        self.cancel()

    def cancel(self) -> None:
        if task := self._awaiting:
            call_soon(task.get_loop(), lambda: self._awaiting and task.cancel())


def outwards(step: OpenStep | None) -> Iterator[OpenStep]:
    """Yields the step, the one whose function called it, and so on."""
    while step:
        yield step
        step = step.outer


def tell_steps(step: OpenStep | None, error: BaseException) -> None:
    """Notes that the error has come out of a call inside this step, and inside those around it."""
    for one in outwards(step):
        one.inner_errors.append(error)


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
        self.has_failed = False
        self.has_cancelled = False
        """Some step's caller has been cancelled."""
        self.wake: Callable[[], Awaitable[None]] | None = None
        """To be awaited before a step begins, once the handler has waited in memory."""
        self._steps: set[OpenStep] = set()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._steps)

    def current(self) -> OpenStep | None:
        """Returns the one of these steps whose function the calling code is in."""
        step = current_step.get()
        return step if step and step.is_running and step in self._steps else None

    def all(self) -> set[OpenStep]:
        return self._steps.copy()

    def add(self, step: OpenStep) -> bool:
        """Opens a step. Returns False if the handler has ended, and no open step is calling it."""
        with self._lock:
            if self.is_closed and not step.inside:
                return False
            self._steps.add(step)
            return True

    def hold(self, step: OpenStep) -> None:
        """Keeps the step open until one more `release`."""
        step.holds += 1

    def release(self, step: OpenStep) -> None:
        step.holds -= 1
        if not step.holds:
            self._steps.remove(step)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True

    def close_if(self, condition: Callable[[set[OpenStep]], bool]) -> bool:
        """Closes the set if the condition holds. No step can start between the two."""
        with self._lock:
            if holds := not self.is_closed and condition(self.all()):
                self.is_closed = True
            return holds

    def running(self) -> list[OpenStep]:
        """Returns the steps whose functions are running, without the waits."""
        return [step for step in self.all() if step.is_running and not step.call.is_wait]

    def must_go_on(self, step: OpenStep | None) -> bool:
        """Whether it runs even after a cancel: as a clean-up, or inside a step that must finish."""
        if step is None:
            return False
        around = (
            one for one in (self.all() if step.inside else ()) if one.call.name in step.inside
        )
        return step.is_clean_up or any(one.call.must_finish for one in around)

    def has_traced_one_running(self) -> bool:
        """Whether a step is running whose caller's other tasks we can see."""
        return any(step.is_running and step.call.origin.tasks for step in self.all())

    def interrupt(self, which: Callable[[OpenStep], bool]) -> None:
        """Interrupts some of the handler's own calls. Those inside other steps go on."""
        for step in self.all():
            if which(step) and not step.inside:
                step.interrupt()

    async def wait(self, which: Callable[[OpenStep], bool] = lambda _: True) -> None:
        """Waits until none of these is open. It polls, because they may be on other loops."""
        pauses = poll_pauses(GLANCE)
        while any(map(which, self.all())):
            await asyncio.sleep(next(pauses))
