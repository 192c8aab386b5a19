"""One run of an agent inside a handler: the names of its steps, and what all frameworks need.

A run's calls are known by their order in it, so the run itself must be recognised in every later
call of the handler. It is recognised by its input, so that runs may start in any order. A run that
is in no `ctx.scope` has no name of its own, and so is a decision: a replay must come to it.
"""

import asyncio
import hashlib
import inspect
import logging
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, Self
from weakref import WeakKeyDictionary

from handoff_mq.context.attempt import Attempt
from handoff_mq.context.context import Context, current
from handoff_mq.context.permits import Pass
from handoff_mq.errors import TooLarge
from handoff_mq.integrations import providers
from handoff_mq.integrations.thread_pools import attempt_here
from handoff_mq.limits.limit import RetryAfter, Use, hold_limits
from handoff_mq.records import cbor
from handoff_mq.records.durations import Duration
from handoff_mq.records.history import backoff
from handoff_mq.records.names import printable
from handoff_mq.records.status import Reason, Refused
from handoff_mq.steps import scopes
from handoff_mq.steps.causes import causes
from handoff_mq.steps.fingerprint import RUN, Call
from handoff_mq.steps.journal import Entry
from handoff_mq.steps.open_steps import OpenStep, StepCall, current_step, tell_steps

log = logging.getLogger("handoff_mq")

NOT_IN_TIME = "Nobody approved this call in time, so it was not made."
_LONGEST_NAME = 200
_FIRST_PAUSE_MS, _LONGEST_PAUSE_MS = 1000, 60_000
"""The bounds of the backoff after a 429 that does not say when to come back."""

_taken: WeakKeyDictionary[Attempt, set[str]] = WeakKeyDictionary()
_taking = threading.Lock()


class _Start(NamedTuple):
    """The record of a run's beginning."""

    input: bytes
    """The digest of the input, in format 1. Later records have it in their fingerprint."""
    state: bytes
    """The checksum of the handler's state or checkpoint, as a loop may repeat an input."""
    is_branch: bool = False


class Run:
    """Records the calls of one run, under names that begin with the run's own."""

    def __init__(
        self, attempt: Attempt, name: str, use: Use | None, approval_timeout: Duration | None = None
    ) -> None:
        self.attempt = attempt
        self.name = name
        self.approval_timeout = approval_timeout
        self._use = use
        self._last_reply: list[str] | None = None
        """The last model call and the steps since, unless one of those has had an effect."""
        self._refusals: list[tuple[BaseException, RetryAfter]] = []
        self._counts: Counter[str] = Counter()
        self._is_muted = attempt.host is None

    @classmethod
    async def begin(
        cls,
        label: str,
        *inputs: object,
        uses: object = None,
        approval_timeout: Duration | None = None,
    ) -> Self | None:
        """Records the start of a run, or returns None outside a handler or publisher.

        `uses` is the limit for each of its model calls.
        """
        use = None if uses is None else Use.of(uses)
        if (attempt := attempt_here()) is None:
            return None
        current(Context)  # from here on, the tasks that are started are followed
        outer, scope = attempt.steps.current(), scopes.current(attempt)
        made = Call.about(attempt.digester, RUN, input=inputs)
        start = _Start(b"", attempt.lease.record.latest.sha256[:16])
        stem = _short(f"{outer.call.name}/{label}" if outer else scope.prefix + label) + "#"
        with _taking:
            taken = _taken.setdefault(attempt, set())
            taken.add(name := _name_for(attempt, stem, made, inputs, taken))
        run = cls(attempt, name, use, approval_timeout)

        async def note_start() -> list[Any]:
            return list(start)

        call = run._call(name, note_start)._replace(made=made, is_decision=not scope.prefix)
        await attempt.steps.run(call)
        return run

    def resuming(self) -> AbstractContextManager[None]:
        """Lets a replay pass over the records of the steps and waits inside the block.

        A run that goes on from the framework's own checkpoints does not repeat its finished parts,
        and so never reaches their records.
        """
        return scopes.entered(self.attempt, is_loose=True)

    def name_for(self, what: str) -> str:
        """Takes the next step name for `what`. It is numbered if it comes again, as in a retry."""
        name = self.next_name(what)
        self._counts[what] += 1
        return name

    def next_name(self, what: str) -> str:
        """The name that `name_for` will give next, without taking it."""
        again = f"#{count + 1}" if (count := self._counts[what]) else ""
        return _short(f"{self.name}/{what}{again}")

    async def step(
        self,
        what: str,
        function: Callable[[], Awaitable[Any]],
        *,
        repeat: bool = True,
        request: object = None,
        is_transparent: bool = False,
        is_pure: bool = False,
        watching: Mapping[str, object] | None = None,
    ) -> Any:
        """Runs `function` as a step of this run.

        `request` makes it a model call, whose tokens are estimated from that request. A pure step,
        such as a policy, has no outside effect. What a step changes in the objects that it is
        `watching`, such as a run's context, is recorded, and is changed again at a replay.
        """
        if request is None:
            call = self._call(self.name_for(what), function)
            call = call._replace(repeat=repeat, is_transparent=is_transparent)
        else:
            call = self._call(self.name_for(what), lambda: self._heeding_429(function))
            call, self._last_reply = call._replace(gate=self.gate(request)), []
        for name, value in (watching or {}).items():
            call.made.watch(name, value)
        if self._last_reply is not None:
            self._last_reply.append(call.name)
        try:
            value = await self.attempt.steps.run(call)
            if request is None and not is_pure:
                self._last_reply = None
            return value
        except Exception as error:
            if request is not None:  # it may have come from the record
                await self.model_failed(error, is_new=False)
            self.retract(call.name)  # it may be tried again, under another name
            raise

    def ask_again(self, error: BaseException) -> None:
        """Makes the next attempt ask the model again, as the framework has rejected its reply.

        The reply then counts as the step's `error`: a failed attempt forgets it, unless it stands.
        It is kept if the run once went on from it, as when a deploy has since removed a tool.
        """
        steps, names = self.attempt.steps, self._last_reply or ()
        own = [
            e for e in steps.progress.records.all() if (e.step or "").startswith(f"{self.name}/")
        ]
        if not all(entry.inside or entry.step in steps.replay_here().called for entry in own):
            return
        entries = [e for e in steps.progress.records.all() if {e.step, *e.inside} & {*names}]
        for entry in entries if all(entry.repeat for entry in entries) else ():
            steps.setbacks.receive(steps.origin().branch, entry, error)

    def gate(self, request: object) -> Pass | None:
        use = self._use and providers.metered(self._use, request)
        return use and Pass.of(self.attempt, use)

    async def _heeding_429(self, function: Callable[[], Awaitable[Any]]) -> Any:
        try:
            return await function()
        except Exception as error:
            await self.model_failed(error)  # before its permit goes to the next call
            raise

    async def model_failed(self, error: BaseException, *, is_new: bool = True) -> None:
        """Holds the run's limit at once, if `error` is a provider's refusal such as a 429.

        The framework still sees the error, and may fall back. An error that comes from a record is
        not new, and held the limit when it first came.
        """
        for refusal in providers.refusals(error):
            if not any(refusal.error is known for known, _ in self._refusals):
                await self._hold(refusal, is_new)

    async def _hold(self, refusal: providers.Refusal, is_new: bool) -> None:
        if (seconds := refusal.seconds) is None:
            tries = self.attempt.lease.record.postponements + 1
            seconds = min(backoff(_FIRST_PAUSE_MS, tries), _LONGEST_PAUSE_MS) / 1000
        later = RetryAfter(seconds, self._use.limit if self._use and is_new else None)
        self._refusals.append((refusal.error, later))
        await hold_limits(later, self.attempt.lease.clock.now())

    @contextmanager
    def postponing(self) -> Iterator[None]:
        """Turns a provider's refusal that ends a handler's run into `RetryAfter`."""
        try:
            yield
        except Exception as error:
            behind = causes(error) if self.attempt.host else []
            found = [later for e, later in self._refusals if any(e is cause for cause in behind)]
            if not found:
                raise
            later = max(found, key=lambda later: later.seconds)
            tell_steps(current_step.get(), later)  # a tool that ran this agent may have acted
            raise later from error

    def unrecorded(self, what: str) -> StepCall:
        """Stands for a call that waits for a limit, and that the framework records by itself."""
        return self._call(f"{self.name}/{what}", lambda: asyncio.sleep(0))

    def _call(self, name: str, function: Callable[[], Awaitable[Any]]) -> StepCall:
        """Makes a step that is known by its name alone, as its arguments hold the whole history."""

        async def call() -> Any:
            return await function()

        schema = self.attempt.route.signal_type(None).schema
        made, origin = Call.about(self.attempt.digester, "call"), self.attempt.steps.origin()
        is_loose = scopes.current(self.attempt).is_loose
        return StepCall(
            name, True, call, OpenStep.call_function, made, schema, origin, is_loose=is_loose
        )

    async def until_signal(self, name: str, type: Any = None, **options: Any) -> Any:
        with scopes.left(self.attempt):  # the name has the run's, and so its scope's
            return await Context(self.attempt).wait(name, type, **options)

    async def sleep(self, seconds: float) -> None:
        with scopes.left(self.attempt):
            await Context(self.attempt).sleep(self.name_for("sleep"), max(seconds, 0))

    async def approval(self, call_id: str, tool: str, arguments: Any, own: Any = bool) -> Any:
        """Waits for a person's answer: a bool, a reason to refuse, or the framework's `own`."""
        name, prompt = self.name_for(f"approval-{call_id}"), {"tool": tool, "arguments": arguments}
        try:
            return await self.until_signal(
                name, bool | str | own, prompt=prompt, timeout=self.approval_timeout
            )
        except TimeoutError:
            return NOT_IN_TIME

    def emit(self, value: Any, step: str | None = None) -> None:
        """Emits an event, or a `cut` if it does not fit, so that a paid call does not fail."""
        if not self._is_muted:
            try:
                self.attempt.emit(value, step)
            except TooLarge as error:
                if self.attempt.cut_events(step):
                    handoff = self.attempt.route.name, self.attempt.lease.record.envelope.id
                    log.warning("%s: the stream of %s is cut: %s", *handoff, error)

    def retract(self, *streams: str) -> None:
        """Tells the handoff's readers to drop the events that were emitted under these names."""
        if emitter := self.attempt.progress.emitter:
            for stream in streams:
                emitter.retract(stream)

    def mismatch(self, why: str) -> NoReturn:
        """Makes the handoff a `step_mismatch` dead letter, even if the framework catches this."""
        self.attempt.progress.doom(Refused(Reason.STEP_MISMATCH, why))


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Gives a context variable a value for the length of a block."""
    outer = variable.set(value)
    try:
        yield
    finally:
        variable.reset(outer)


async def resolved(value: Any) -> Any:
    """The result of a callback that the application may have written as `def` or `async def`."""
    return await value if inspect.isawaitable(value) else value


def _name_for(
    attempt: Attempt, stem: str, made: Call, inputs: tuple[object, ...], taken: set[str]
) -> str:
    """Gives a run the name of the recorded run that it repeats, or else a new name."""
    steps, state = attempt.steps, attempt.lease.record.latest.sha256[:16]
    recorded = {
        entry.step: entry
        for entry in steps.progress.records.all()
        if entry.value and entry.step and entry.step.startswith(stem)
        if entry.step.removeprefix(stem).isdecimal()
    }
    open_ones = [
        entry
        for name, entry in recorded.items()
        if name not in taken
        if entry.position > steps.first_position or _start_of(entry).state == state
    ]
    old_digest = _format_1_digest(attempt.lease.record.envelope.id, inputs)
    same = [e for e in open_ones if _start_of(e).input == old_digest or _has_input(e, made)]
    # Any other is taken in its turn, and is a mismatch unless records are matched by name.
    in_turn = [entry for entry in open_ones if entry.position > steps.first_position]
    numbers = [name.removeprefix(stem) for name in (*recorded, *taken) if name.startswith(stem)]
    highest = max(map(int, filter(str.isdecimal, numbers)), default=0)
    return [*(entry.step or "" for entry in (*same, *in_turn)), f"{stem}{highest + 1}"][0]


def _start_of(entry: Entry) -> _Start:
    return _Start(*cbor.loads(entry.value or b""))


def _has_input(entry: Entry, made: Call) -> bool:
    return bool(entry.call and entry.call.members and not made.differences(entry.call))


def _format_1_digest(salt: str, inputs: tuple[object, ...]) -> bytes:
    """The digest that format 1 gave an input of text, which tells its concurrent runs apart."""
    parts = [salt, "_input"]
    for number, value in enumerate(inputs):
        if not isinstance(value, str | int):
            break
        text = f"'{value}" if isinstance(value, str) else f"int {value:x}"
        parts += f"{number}=", f"{len(text)}:{text}"
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).digest()[:16]


def _short(name: str) -> str:
    name = printable(name, 10_000)
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{hashlib.sha256(name.encode()).hexdigest()[:16]}~{name[-_LONGEST_NAME // 2 :]}"
