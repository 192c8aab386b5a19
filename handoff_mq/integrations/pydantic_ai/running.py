"""One run of a pydantic-ai agent: the steps that the application's functions become."""

import copy
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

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
from handoff_mq.integrations.pydantic_ai.memory import generated_fields, history_unchanged, parts_of
from handoff_mq.integrations.runs import Run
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
        """Tools run side by side, each with its own `ctx`. So each adds to copies, apart."""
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
    """The framework's."""
    around: OpenStep | None
    """The step that the run is in, such as another agent's tool."""
    began: datetime
    reply_turn = 0
    deadline: Callable[[], Any] | None = None
    """Starts the model's `request_timeout`, if that must wait for a permit."""
    delegates_error: BaseException | None = None
    """An agent that a tool has called gave up on a reply, which was not this run's."""

    @staticmethod
    def of(ctx: RunContext[Any]) -> "AgentRun | None":
        """None if that run is not durable, or if the caller is recorded as part of a step."""
        run = current_run.get(None)
        is_own = run and run.run_id == ctx.run_id and run.attempt.steps.current() is run.around
        return run if is_own else None

    def enter(self, ctx: RunContext[Any]) -> None:
        self.run_id, self.around = ctx.run_id, self.attempt.steps.current()
        self.began = datetime.now(UTC)
        self.replies: list[str] = []
        """The names under which the last reply has streamed."""
        self._answers: dict[str, object] = {}
        self._stamps: set[datetime] = set()
        self.shared = parts_of(ctx.agent.root_capability, *ctx.agent.toolsets) if ctx.agent else []
        """The agent's capabilities and toolsets, which its other runs use too."""
        self._capabilities = self.own("capability", ctx.root_capability)
        for one in self.shared:
            if isinstance(one, FunctionToolset) and not isinstance(one.tools, _Tools):
                one.tools = _Tools(one.tools)

    def own(self, kind: str, whole: object) -> dict[str, object]:
        """The application's capabilities or toolsets in it that hold the state of this run."""
        shared = set(map(id, self.shared))
        parts = [p for p in parts_of(whole) if is_foreign(type(p)) and id(p) not in shared]
        return {f"{kind}-{at}": part for at, part in enumerate(parts)}

    def memory(self, ctx: RunContext[Any]) -> dict[str, object]:
        """What any step of the run may change."""
        return {"deps": ctx.deps, "metadata": ctx.metadata, **self._capabilities}

    async def keep_defaults(self, ctx: RunContext[Any], parsed: object) -> None:
        """A replay parses an output or a tool's arguments again, with new ids and times."""

        async def defaults() -> list[object]:
            return [getattr(*field) for field in fields]

        if fields := list(generated_fields(parsed)):
            values = await self.step(
                place(ctx, "defaults"), defaults, is_pure=True, is_transparent=True
            )
            for field, value in zip(fields, values, strict=False):
                object.__setattr__(*field, value)

    async def ask_model(
        self, ctx: RunContext[Any], call: Callable[[], Awaitable[T]], request: object
    ) -> T:
        """Its text has a name of its own, since a recorded step's events cannot be retracted."""

        async def in_time() -> T:
            self.retract_reply([text])
            deadline = self.deadline and self.deadline()
            try:
                with deadline.enforce() if deadline else nullcontext():
                    return await call()
            except BaseException:
                self.retract_reply([text])
                raise

        self.replies.append(text := self.next_name(what := place(ctx, "model")) + "/text")
        reply: T = await self.step(what, in_time, request=request)
        return reply

    def say(self, text: str) -> None:
        for at in range(0, len(text), _LONGEST_TEXT):
            self.emit(text[at : at + _LONGEST_TEXT], self.replies[-1])

    def ask_again(self, error: BaseException) -> None:
        if self._last_reply:
            self.retract_reply()
        super().ask_again(error)

    def retract_reply(self, names: Iterable[str] = ()) -> None:
        """A reader must not be left with the text of a reply that the run does not use."""
        for name in names or self.replies:
            if emitter := self.attempt.progress.emitter:
                emitter.retract(name)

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
        what, added, has_run = place(ctx, what), _Additions([], [], []), False
        is_tool = has_own_ctx and not options.get("is_pure")

        async def call() -> T:
            nonlocal has_run
            has_run, token = True, _inner_steps.set((self, added.steps))
            try:
                with (
                    added.collected(ctx, is_apart=has_own_ctx),
                    history_unchanged(ctx) if is_tool else nullcontext(),
                ):
                    return await function()
            finally:
                _inner_steps.reset(token)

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
        """For a function that is asked in every turn. Its answer is stored when it changes.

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
        """Holds a replay to what the hooks first returned, or else to which of `errors` came.

        They cannot be a step, since they may wait for a person. If they come to a step or a wait,
        then that has the record.
        """

        def heard() -> object:
            branch = self.attempt.steps.origin().branch
            return branch.heard, branch.heard_at

        async def verdict() -> T:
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
        recorded: T = await self.step(what, verdict, is_pure=True)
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


def place(ctx: RunContext[Any], what: str) -> str:
    return f"turn-{ctx.run_step}/{what}{f'-{ctx.tool_call_id}' * bool(ctx.tool_call_id)}"


def is_foreign(definition: object) -> bool:
    """Whether a class or function is not the framework's, whose own ones do the same each time."""
    definition = definition.func if isinstance(definition, partial) else definition
    module = getattr(definition, "__module__", None) or ""
    return module.partition(".")[0] != "pydantic_ai" and not module.startswith(__package__)
