"""Follows one run of an OpenAI agent, and wraps the SDK's functions so that they can find it.

The SDK has no hook around a call, so `hook` wraps a function in the place where the SDK looks for
it. Nothing is copied, so every object keeps its class and identity, and a clone is hooked as its
original is. A wrapper only passes the call on, unless the SDK makes it in a run of ours.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from handoff_mq.errors import ConfigError
from handoff_mq.integrations.openai_agents.effects import UNSTORED, Effect, Effects
from handoff_mq.integrations.runs import Run, resolved, setting

_OWNER, _EXTRAS, _EFFECTS = "_handoff_mq_owner", "handoff_mq notes", "handoff_mq deeds"
"""The last two are stored, as keys of a step's value."""
_NEVER: Any = object()


class AgentRun:
    """One agent's run: the handler's own, or that of an agent which is used as a tool."""

    def __init__(
        self,
        recorded: Run,
        agent: Any,
        prefix: str = "",
        *,
        repeat: bool = True,
        outer: Effects | None = None,
    ) -> None:
        self.recorded = recorded
        self.prefix = prefix
        self.repeat = repeat
        """If this is false, none of its tools may be repeated."""
        self.expected = agent
        """The agent that the SDK is about to run. Any other is the application's own affair."""
        self.turn = 0
        """How many replies it has had."""
        self.inner: dict[str, AgentRun] = {}
        entries, start = recorded.attempt.progress.records.all(), f"{recorded.name}/{prefix}"
        self.is_replaying = any((entry.step or "").startswith(start) for entry in entries)
        self.effects = Effects(outer)
        self.context: Any = None
        self.config: Any = None
        self.session: Any = None
        self.has_used_session = False
        self.tools: list[Any] = []
        self.request: object = None
        """What the model is about to be asked."""
        self.model_step = ""
        """The name of the latest model call."""
        self.filtered: dict[str, list[Any]] = {}
        """What each filter has last given, as `filters.py` stores it."""
        self._latest: dict[str, Any] = {}

    @property
    def text(self) -> str:
        """The latest reply's stream. It is not the step's own, which could not be retracted."""
        return f"{self.model_step}/text"

    def retract_text(self) -> None:
        self.recorded.retract(self.text)

    def in_turn(self, what: str) -> str:
        return f"turn-{self.turn}/{what}"

    async def step(
        self, what: str, call: Callable[[], Any], *, may_set_up: bool = False, **options: Any
    ) -> Any:
        """Records a call, sync or async, with what it changes in the run and in its context.

        A call that `may_set_up` an agent is made in each replay if no record can hold its change.
        """
        has_run = False

        async def function() -> Any:
            nonlocal has_run
            has_run, self.is_replaying = True, False
            with entered(None), self.effects.collecting() as done:
                value = await resolved(call())
            if may_set_up and _sets_up(done) and (step := self.recorded.attempt.steps.current()):
                step.call.made.members.clear()  # it will make its other changes again too
                step.call.made.objects.clear()
            return {_EFFECTS: done, "value": value} if done else value

        context = self.effects.root.context if self.effects.root else self.context
        watching = {"context": context} | options.pop("watching", {})
        stored = await self.recorded.step(
            self.prefix + what, function, watching=watching, **options
        )
        if type(stored) is not dict or _EFFECTS not in stored:
            return stored
        if not has_run and may_set_up and _sets_up(stored[_EFFECTS]):
            with entered(None):
                return await resolved(call())
        with self.refusing():
            for effect in () if has_run else stored[_EFFECTS]:
                self.effects.redo(self.prefix + what, effect)
        return stored["value"]

    @contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.recorded.attempt.progress.futile.append(error)  # a retry would be refused too
            raise

    async def decide(self, what: str, call: Callable[[], Any]) -> bool:
        """Records a policy's yes or no."""

        async def answer() -> bool:
            return bool(await resolved(call()))

        return bool(await self.step(self.in_turn(what), answer, is_pure=True))

    async def read(self, what: str, call: Callable[[], Any]) -> Any:
        """Records what is read before each turn. Its value is stored only when it has changed."""

        async def if_changed() -> list[Any]:
            value = await resolved(call())
            return [] if value == self._latest.get(what, _NEVER) else [value]

        for value in await self.step(self.in_turn(what), if_changed, is_pure=True):
            self._latest[what] = value
        return self._latest[what]


def _sets_up(done: list[Effect]) -> bool:
    return any(effect[0] == UNSTORED for effect in done)


_current: ContextVar[AgentRun | None] = ContextVar("handoff_mq_agents_run", default=None)


def entered(run: AgentRun | None) -> AbstractContextManager[None]:
    """Says which run the SDK's calls in the block belong to. With None, they are not recorded."""
    return setting(_current, run)


Around = Callable[..., Any]
"""Stands in for a call. It gets the run, and the call as a `partial` with its arguments."""


def hook(owner: Any, name: str, around: Around) -> None:
    """Wraps what a module, a class or an instance has under this name, if that can be called.

    An instance's method is wrapped in its class, so `around` finds `self` among the arguments.
    """
    if not isinstance(owner, type) and name not in getattr(owner, "__dict__", ()):
        owner = type(owner)
    found = inspect.getattr_static(owner, name, None)
    kind = type(found) if isinstance(found, classmethod | staticmethod) else None
    function: Any = found.__func__ if kind else found
    if not callable(function):
        return
    hooked, hooked_for = getattr(function, _OWNER, (None, None))
    if hooked is function:  # and not a decorator that has copied its attributes
        if isinstance(owner, type) or hooked_for == id(owner):
            return
        function = hooked.__wrapped__  # the owner is a copy, and has options of its own
    wrapper = _wrapper(function, around)
    setattr(wrapper, _OWNER, (wrapper, id(owner)))
    setattr(owner, name, kind(wrapper) if kind else wrapper)


def _wrapper(function: Callable[..., Any], around: Around) -> Callable[..., Any]:
    def wrapper(*arguments: Any, **options: Any) -> Any:
        call = partial(function, *arguments, **options)
        if (run := _current.get()) is None:
            return call()
        run.effects.meet(*arguments, *options.values())
        return around(run, call)

    async def async_wrapper(*arguments: Any, **options: Any) -> Any:
        return await wrapper(*arguments, **options)

    return wraps(function)(async_wrapper if inspect.iscoroutinefunction(function) else wrapper)


def hook_sdk(owner: Any, name: str, around: Around, *parameters: str) -> None:
    """Refuses an SDK that lacks the function, since its calls would then go unrecorded."""
    function = getattr(owner, name, None)
    if not function or not {*parameters} <= {*inspect.signature(function).parameters}:
        raise ImportError(
            f"this version of openai-agents has no {owner.__name__}.{name}({', '.join(parameters)})"
            ", which handoff-mq needs in order to record a run; upgrade handoff-mq, or pin "
            "openai-agents to a version that has it"
        )
    hook(owner, name, around)


def argument(call: partial[Any], name: str) -> Any:
    """One of a call's arguments, however it was passed."""
    if name in call.keywords:
        return call.keywords[name]
    return dict(zip(inspect.signature(call.func).parameters, call.args, strict=False)).get(name)


def with_extras(value: Any, **extras: Any) -> Any:
    """Adds to a step's value what else a replay needs. With no extras, the value stays bare."""
    kept = {name: extra for name, extra in extras.items() if extra}
    return {_EXTRAS: kept, "value": value} if kept else value


def split_extras(stored: Any) -> tuple[Any, dict[str, Any]]:
    has_extras = type(stored) is dict and _EXTRAS in stored
    return (stored["value"], stored[_EXTRAS]) if has_extras else (stored, {})
