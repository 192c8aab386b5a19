"""Records a step's side effects on its run of the OpenAI Agents SDK, so a replay can repeat them.

A callback may add to the run's usage, approve or reject a call, replace the run's context, or
change one of its agents.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from agents import Agent, ModelSettings, RunContextWrapper, ToolApprovalItem, Usage
from openai.types.responses.response_usage import InputTokensDetails, OutputTokensDetails

from handoff_mq.errors import ConfigError
from handoff_mq.integrations.runs import setting

Effect = list[Any]
"""One side effect: its kind, and then the arguments with which `Effects.redo` repeats it."""

UNSTORED = "unstored"
"""The kind of a change to an agent that no record can hold, such as a new tool."""

_collectors: ContextVar[tuple[tuple["Effects", list[Effect]], ...]] = ContextVar(
    "handoff_mq_agents_effects", default=()
)


class Effects:
    """Knows the parts of one run that its steps can change."""

    def __init__(self, outer: "Effects | None") -> None:
        self.wrapper: Any = None
        self.usage: Any = None
        self.root: Any = None
        """The run's own wrapper, of which a tool gets a copy."""
        self.agents: dict[str, Agent[Any]] = outer.agents if outer else {}
        self._labels: dict[int, str] = outer._labels if outer else {}

    def meet(self, *things: object) -> None:
        for thing in things:
            if isinstance(thing, RunContextWrapper):
                self.wrapper, self.usage = thing, thing.usage
            if type(thing) is RunContextWrapper:
                self.root = thing

    def add_agent(self, agent: Agent[Any]) -> None:
        if id(agent) not in self._labels:
            label = agent.name
            while label in self.agents:
                label += "'"
            self.agents[label], self._labels[id(agent)] = agent, label

    def label_of(self, agent: Agent[Any]) -> str:
        self.add_agent(agent)
        return self._labels[id(agent)]

    @contextmanager
    def collecting(self) -> Iterator[list[Effect]]:
        """Collects the side effects of a block.

        The wrapped methods report each assignment. A change in place is found by comparing.
        """
        done: list[Effect] = []
        before = [
            (agent, field, value, _parts(value))
            for agent in self.agents.values()
            for field, value in vars(agent).items()
            if isinstance(value, list | ModelSettings)
        ]
        root, context = self.root, self.root and self.root.context
        with setting(_collectors, (*_collectors.get(), (self, done))):
            yield done
        if root and root.context is not context:
            done.append(["context", root.context])
        for agent, field, value, parts in before:
            if getattr(agent, field) is value and [*map(id, parts)] != [*map(id, _parts(value))]:
                done += self.assigned(agent, field, value)
        for effect in done:  # a value may have been changed further since it was assigned
            if effect[0] in ("set", UNSTORED):
                value = getattr(self.agents[effect[1]], effect[2])
                is_data = isinstance(value, str | bool | None) or (
                    isinstance(value, ModelSettings) and not value.retry
                )
                effect[0], effect[3] = ("set", value) if is_data else (UNSTORED, _names(value))

    def assigned(self, agent: Any, field: str, value: Any) -> list[Effect]:
        label = self._labels.get(id(agent))
        return [["set", label, field, None]] if label and field[0] != "_" else []

    def added(self, usage: Any, other: Any) -> list[Effect]:
        return [["usage", copy.deepcopy(other)]] if usage is self.usage else []

    def counted(self, counter: Any, field: str, value: Any) -> list[Effect]:
        """Records an assignment to the usage as a difference, since other steps add to it too."""
        parts = [name for name, part in self._counters().items() if part is counter]
        if not parts or field[0] == "_":
            return []
        old = getattr(counter, field, None)
        is_count = isinstance(old, int) and isinstance(value, int)
        return [["count", parts[0], field, value - old if is_count else [copy.deepcopy(value)]]]

    def _counters(self) -> dict[str, Any]:
        details = "input_tokens_details", "output_tokens_details"
        return {"": self.usage} | {name: getattr(self.usage, name, None) for name in details}

    def decided(
        self, wrapper: Any, approval_item: Any, *args: Any, kind: str, **options: Any
    ) -> list[Effect]:
        label = self._labels.get(id(approval_item.agent))
        if not label or wrapper._approvals is not self.wrapper._approvals:
            return []
        item = {n: getattr(approval_item, n) for n in ("raw_item", "tool_name", "tool_namespace")}
        return [[kind, label, item, args, options]]

    def redo(self, step: str, effect: Effect) -> None:
        match effect:
            case ["usage", usage]:
                self.usage.add(usage)
            case ["count", part, field, change]:
                counter = self._counters()[part]
                is_count = isinstance(change, int)
                setattr(counter, field, getattr(counter, field) + change if is_count else change[0])
            case ["context", context]:
                self.root.context = context
            case [_, label, *_] if label not in self.agents:
                raise ConfigError(f"the step {step!r} acted on the agent {label!r}, which is gone")
            case ["set", label, field, value]:
                setattr(self.agents[label], field, value)
            case [kind, label, item, args, options]:
                approval = ToolApprovalItem(self.agents[label], **item)
                getattr(self.wrapper, kind)(approval, *args, **options)
            case [_, label, field, names] if names != _names(getattr(self.agents[label], field)):
                raise ConfigError(
                    f"the step {step!r} has changed `{field}` of the agent {label!r}, and a replay "
                    "cannot; make that change in a hook, or choose with is_enabled"
                )


def _hear(owner: type, name: str, describe: Callable[..., list[Effect]]) -> None:
    """Tells the steps under way of each call of this method that their own code makes."""
    method = getattr(owner, name)

    @wraps(method)
    def heard(*arguments: Any, **options: Any) -> None:
        news = [
            (done, describe(effects, *arguments, **options)) for effects, done in _collectors.get()
        ]
        outer = _collectors.set(())  # `Usage.add` assigns
        try:
            method(*arguments, **options)
        finally:
            _collectors.reset(outer)
        for done, new in news:
            done += new

    setattr(owner, name, heard)


_hear(Agent, "__setattr__", Effects.assigned)
_hear(Usage, "add", Effects.added)
for _counter in (Usage, InputTokensDetails, OutputTokensDetails):
    _hear(_counter, "__setattr__", Effects.counted)
for _kind in ("approve_tool", "reject_tool"):
    _hear(RunContextWrapper, _kind, partial(Effects.decided, kind=_kind))


def _parts(value: Any) -> list[Any]:
    return [*value] if isinstance(value, list) else [*vars(value).values()]


def _names(value: Any) -> list[str]:
    """Describes a value well enough to tell whether a long-lived agent still has it."""
    if isinstance(value, ModelSettings):
        return [repr(part) for part in vars(value).values() if part is not value.retry]
    return [
        next(
            (str(getattr(part, n)) for n in ("name", "tool_name", "__name__") if hasattr(part, n)),
            f"{type(part).__name__} {getattr(part, 'model', '')}",
        )
        for part in (value if isinstance(value, list) else [value])
    ]
