"""One run of a pydantic-ai agent: the steps that the application's functions become."""

import copy
import dataclasses
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel
from pydantic_ai import (
    FunctionToolset,
    ModelMessage,
    ModelRequest,
    RunContext,
    RunUsage,
    UnexpectedModelBehavior,
)

from handoff_mq.context.context import Context
from handoff_mq.errors import Reject
from handoff_mq.integrations.runs import Run, setting
from handoff_mq.steps.open_steps import OpenStep

T = TypeVar("T")

_LONGEST_TEXT = 8000
"""In characters, so that an event is never too large."""

current_run: ContextVar["AgentRun"] = ContextVar("handoff_mq_pydantic_ai_run")
_inner_steps: ContextVar[tuple["AgentRun", list[str]] | None] = ContextVar(
    "handoff_mq_pydantic_ai_inner_steps", default=None
)


class _Additions(NamedTuple):
    """What one step has added to its run."""

    usage: list[RunUsage]
    enqueued: list[Any]
    steps: list[str]

    @contextmanager
    def collected(self, ctx: RunContext[Any], *, is_apart: bool) -> Iterator[None]:
        """Collects what the block adds. Tools run side by side, so each adds to copies."""
        usage, queue = ctx.usage, ctx.pending_messages
        usage_before, queue_before = copy.deepcopy(usage), list(queue or ())
        if is_apart:
            ctx.usage, ctx.pending_messages = copy.deepcopy(usage), queue_before.copy()
        try:
            yield
        finally:
            if ctx.usage != usage_before:
                self.usage.append(ctx.usage - usage_before)
            self.enqueued.extend(m for m in ctx.pending_messages or () if m not in queue_before)
            ctx.usage, ctx.pending_messages = usage, queue

    def apply(self, ctx: RunContext[Any]) -> None:
        for usage in self.usage:
            ctx.usage.incr(usage)
        for message in self.enqueued:
            ctx._queue_pending(message, call_order=ctx._tool_call_order())


class _Tools(dict[str, Any]):
    """A function toolset's tools. A step of a run that uses them may not add one."""

    def __setitem__(self, name: str, tool: Any) -> None:
        inner = _inner_steps.get()
        if inner and any(getattr(one, "tools", None) is self for one in inner[0].shared):
            raise Reject(
                f"the tool {name!r} cannot be added from a step of the run, since a replay would "
                "lack it; add it beforehand, and offer it with `prepare` or `filtered`"
            )
        super().__setitem__(name, tool)


class AgentRun(Run):
    """Names a step by its turn and tool call, so that tools may run and end in any order."""

    run_id: str | None
    """The id that the framework has given the run."""
    around: OpenStep | None
    """The step that the run is in, such as another agent's tool."""
    began: datetime
    reply_turn = 0
    deadline: Callable[[], Any] | None = None
    """Starts the model's `request_timeout`, if that must wait for a permit."""
    delegates_error: BaseException | None = None
    """The error of an agent that a tool has called, which this run's last reply did not cause."""

    @staticmethod
    def of(ctx: RunContext[Any]) -> "AgentRun | None":
        """The run of `ctx`, or None if it is not durable or the caller is already inside a step."""
        run = current_run.get(None)
        is_own = run and run.run_id == ctx.run_id and run.attempt.steps.current() is run.around
        return run if is_own else None

    def enter(self, ctx: RunContext[Any]) -> None:
        self.run_id, self.around = ctx.run_id, self.attempt.steps.current()
        self.began = datetime.now(UTC)
        self.replies: list[str] = []
        """The streams of the last reply, which are retracted if the run does not use it."""
        self._answers: dict[str, object] = {}
        self._stamps: set[datetime] = set()
        self.shared = parts_of(ctx.agent.root_capability, *ctx.agent.toolsets) if ctx.agent else []
        """The agent's capabilities and toolsets, which its other runs use too."""
        self._capabilities = self.own("capability", ctx.root_capability)
        for one in self.shared:
            if isinstance(one, FunctionToolset) and not isinstance(one.tools, _Tools):
                one.tools = _Tools(one.tools)

    def own(self, kind: str, whole: object) -> dict[str, object]:
        """Finds the application's capabilities or toolsets in `whole` that only this run uses."""
        shared = set(map(id, self.shared))
        parts = [p for p in parts_of(whole) if is_foreign(type(p)) and id(p) not in shared]
        return {f"{kind}-{at}": part for at, part in enumerate(parts)}

    def memory(self, ctx: RunContext[Any]) -> dict[str, object]:
        """The objects that any step of the run may change, by the names in their records."""
        return {"deps": ctx.deps, "metadata": ctx.metadata, **self._capabilities}

    async def keep_defaults(self, ctx: RunContext[Any], parsed: object) -> None:
        """Records the ids and times that parsing has generated, as a replay would get new ones."""

        async def defaults() -> list[object]:
            return [getattr(*field) for field in fields]

        if fields := list(_generated_fields(parsed)):
            values = await self.step(
                step_name(ctx, "defaults"), defaults, is_pure=True, is_transparent=True
            )
            for field, value in zip(fields, values, strict=False):
                object.__setattr__(*field, value)

    async def ask_model(
        self, ctx: RunContext[Any], call: Callable[[], Awaitable[T]], request: object
    ) -> T:
        """Records a model call. Its text has its own stream, as a step's cannot be retracted."""

        async def in_time() -> T:
            self.retract(text)
            deadline = self.deadline and self.deadline()
            try:
                with deadline.enforce() if deadline else nullcontext():
                    return await call()
            except BaseException:
                self.retract(text)
                raise

        self.replies.append(text := self.next_name(what := step_name(ctx, "model")) + "/text")
        reply: T = await self.step(what, in_time, request=request)
        return reply

    def say(self, text: str) -> None:
        for at in range(0, len(text), _LONGEST_TEXT):
            self.emit(text[at : at + _LONGEST_TEXT], self.replies[-1])

    def ask_again(self, error: BaseException) -> None:
        if self._last_reply:
            self.retract(*self.replies)
        super().ask_again(error)

    async def record(
        self,
        ctx: RunContext[Any],
        what: str,
        function: Callable[[], Awaitable[T]],
        *,
        has_own_ctx: bool = False,
        watching: dict[str, object] | None = None,
        **options: bool,
    ) -> T:
        """Makes a step of `function`, with what it changes in memory and adds to the run."""
        what, added, has_run = step_name(ctx, what), _Additions([], [], []), False
        is_tool = has_own_ctx and not options.get("is_pure")

        async def call() -> T:
            nonlocal has_run
            has_run = True
            with (
                setting(_inner_steps, (self, added.steps)),
                added.collected(ctx, is_apart=has_own_ctx),
                _history_unchanged(ctx) if is_tool else nullcontext(),
            ):
                return await function()

        watching = {**self.memory(ctx), **added._asdict(), **(watching or {})}
        try:
            value: T = await self.step(what, call, watching=watching, **options)
            return value
        except UnexpectedModelBehavior as error:
            self.delegates_error = error
            raise
        finally:
            if has_own_ctx or not has_run:
                added.apply(ctx)
            for name in () if has_run else added.steps:  # a later call must not get their records
                self.name_for(name)
            if (outer := _inner_steps.get()) and outer[0] is self:
                outer[1].extend([what, *added.steps])

    async def decide(
        self, ctx: RunContext[Any], what: str, function: Callable[[], Awaitable[T]]
    ) -> T:
        """Records a function that runs before each model call. Only a changed answer is stored.

        `ctx` must be the function's own.
        """

        async def changed() -> list[T]:
            answer = await function()
            return [] if what in self._answers and self._answers[what] == answer else [answer]

        for answer in await self.record(ctx, what, changed, has_own_ctx=True, is_pure=True):
            self._answers[what] = copy.deepcopy(answer)
        return copy.deepcopy(self._answers[what])  # type: ignore[return-value]

    async def hold_to(
        self,
        what: str,
        hooks: Callable[[], Awaitable[T]],
        errors: tuple[type[Exception], ...] = (),
    ) -> T:
        """Runs hooks so that a replay gets their first result, or the same one of `errors`.

        They cannot be a step, since they may wait for a person. If they come to a step or a wait,
        then that has the record.
        """

        def heard() -> object:
            branch = self.attempt.steps.origin().branch
            return branch.heard, branch.heard_at

        async def outcome() -> T:
            if refusal:
                raise refusal
            return value

        refusal, before = None, heard()
        if not self.has_record(what):
            try:
                value = await hooks()
                if errors or heard() != before:
                    return value
            except errors as error:
                if heard() != before:
                    raise
                refusal = error
        recorded: T = await self.step(what, outcome, is_pure=True)
        return recorded

    def has_record(self, what: str) -> bool:
        entries = self.attempt.progress.records.named(self.next_name(what))
        return any(entry.value is not None or entry.error for entry in entries)

    def stamp(self, messages: Iterable[ModelMessage]) -> None:
        """Gives the run's own requests times that are the same in every replay."""
        self._stamps.add(now := Context(self.attempt).now())
        for request in (message for message in messages if isinstance(message, ModelRequest)):
            holder: Any
            for holder in (request, *request.parts):
                at = getattr(holder, "timestamp", None)
                if at and at.tzinfo and at >= self.began and at not in self._stamps:
                    holder.timestamp = now


def step_name(ctx: RunContext[Any], what: str) -> str:
    return f"turn-{ctx.run_step}/{what}{f'-{ctx.tool_call_id}' * bool(ctx.tool_call_id)}"


def is_foreign(definition: object) -> bool:
    """Whether a class or function is not the framework's, whose own ones do the same each time."""
    definition = definition.func if isinstance(definition, partial) else definition
    module = getattr(definition, "__module__", None) or ""
    return module.partition(".")[0] != "pydantic_ai" and not module.startswith(__package__)


def parts_of(*wholes: Any) -> list[Any]:
    """The capabilities in capabilities, or the toolsets in toolsets."""
    found: list[Any] = []
    for whole in filter(None, wholes):
        whole.apply(found.append)
    return found


def _generated_fields(value: Any) -> Iterator[tuple[object, str]]:
    """Each field that a `default_factory` may have filled, such as an id, with its owner."""
    factories: dict[str, object] = {}
    if isinstance(value, BaseModel):
        fields, given = type(value).model_fields, value.model_fields_set
        factories = {n: None if n in given else f.default_factory for n, f in fields.items()}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):  # its default may be a `pydantic.Field`
            factories[field.name] = getattr(field.default, "default_factory", field.default_factory)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _generated_fields(item)
    for name, factory in factories.items():
        if factory in (None, dataclasses.MISSING, list, dict, set, tuple):
            yield from _generated_fields(getattr(value, name, None))
        else:
            yield value, name


@contextmanager
def _history_unchanged(ctx: RunContext[Any]) -> Iterator[None]:
    """Rejects a tool that changes `ctx.messages` in the block. `ctx` must be the tool's own."""

    def contents() -> list[object]:
        return [getattr(part, "content", part) for one in ctx.messages for part in one.parts]

    messages, before = ctx.messages, contents()
    ctx.messages = messages.copy()  # the run may go on while a cancelled tool finishes
    try:
        yield
        if contents() != before:
            raise Reject(
                f"the tool {ctx.tool_name!r} has changed ctx.messages, which a replay could not "
                "do again; change the history in a ProcessHistory, or add to it with ctx.enqueue"
            )
    finally:
        ctx.messages = messages
