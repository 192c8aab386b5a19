"""Makes steps of the filters that reshape an OpenAI agent's history, as one may call a model.

A filter gives back most of what it was given, or what it gave on the turn before. So its record
has only the items that are new, and the positions of the others.
"""

import copy
import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

from agents import Agent, HandoffInputData
from agents import items as run_items
from agents.run_config import ModelInputData
from agents.run_internal.items import NestedHistoryOwnedItem

from handoff_mq.integrations.openai_agents.running import AgentRun, hook
from handoff_mq.integrations.runs import resolved

Lists = dict[str, Sequence[Any]]

_OWNED = "_nested_history_owned_items"
_HANDED_OVER = ("input_history", "pre_handoff_items", "new_items", "input_items")


def hook_filters(owner: Any) -> None:
    """Hooks the filters of a `RunConfig` or a `Handoff`, except the SDK's, which make no calls."""
    for name, around in (
        ("call_model_input_filter", _model_input),
        ("session_input_callback", _session_input),
        ("handoff_input_filter", _handoff_input),
        ("input_filter", _handoff_input),
    ):
        if not getattr(getattr(owner, name, None), "__module__", "").startswith("agents."):
            hook(owner, name, around)


async def _model_input(run: AgentRun, call: partial[Any]) -> Any:
    def split(data: ModelInputData) -> Lists:
        return {"input": data.input, "instructions": [data.instructions]}

    def join(lists: Lists) -> ModelInputData:
        return ModelInputData(list(lists["input"]), *lists["instructions"])

    data = call.args[0].model_data
    given = [*data.input, data.instructions]
    return await _filter(run, "input-filter", call, given, ModelInputData, split, join)


async def _session_input(run: AgentRun, call: partial[Any]) -> Any:
    given = [item for items in call.args for item in items]
    split, join = (lambda items: {"input": items}), (lambda lists: lists["input"])
    return await _filter(run, "session-filter", call, given, list, split, join)


async def _handoff_input(run: AgentRun, call: partial[Any]) -> Any:
    def split(data: HandoffInputData) -> Lists:
        parts = {name: getattr(data, name) for name in _HANDED_OVER}
        lists = {name: part for name, part in parts.items() if isinstance(part, tuple | list)}
        owned = [value for one in getattr(data, _OWNED, ()) for value in vars(one).values()]
        return lists | {"owned": owned, "rest": [parts[n] for n in parts if n not in lists]}

    def join(lists: Lists) -> HandoffInputData:
        rest, owned = iter(lists["rest"]), lists["owned"]
        parts = {n: tuple(lists[n]) if n in lists else next(rest) for n in _HANDED_OVER}
        data, size = call.args[0].clone(**parts), len(dataclasses.fields(NestedHistoryOwnedItem))
        owners = (NestedHistoryOwnedItem(*owned[n : n + size]) for n in range(0, len(owned), size))
        object.__setattr__(data, _OWNED, tuple(owners))
        return data  # type: ignore[no-any-return]

    given = [item for items in split(call.args[0]).values() for item in items]
    return await _filter(run, "handoff-filter", call, given, HandoffInputData, split, join)


async def _filter(
    run: AgentRun,
    what: str,
    call: partial[Any],
    given: list[Any],
    kind: type,
    split: Any,
    join: Any,
) -> Any:
    """Runs a filter as a step.

    The SDK knows some items by their identity, so a replay gives back those very objects.
    Each item becomes a token: its position among the given ones, or else its value in a list. The
    list "edits" has a token for each given item, which is a value if it was changed in place.
    """
    known = [*run.filtered.get(what, ()), *range(len(given))]
    results = []

    async def invoke() -> Any:
        before = [repr(_plain(run, item)) for item in given]
        results.append(result := await resolved(call()))
        if not isinstance(result, kind):
            return None  # the SDK says what is wrong with it
        positions = {id(item): at for at, item in enumerate(given)}
        after = [_plain(run, item) for item in given]
        tokens = {"edits": [at if repr(one) == before[at] else one for at, one in enumerate(after)]}
        for name, items in split(result).items():
            tokens[name] = [
                positions[id(i)] if id(i) in positions else _plain(run, i) for i in items
            ]
        return {name: _spans(each, known) for name, each in tokens.items()}

    if (stored := await run.step(run.in_turn(what), invoke, is_pure=True)) is None:
        return results[0] if results else await resolved(call())
    tokens = {
        name: [t for one in spans for t in (known[slice(*one)] if type(one) is tuple else [one])]
        for name, spans in stored.items()
    }
    run.filtered[what] = [token for each in tokens.values() for token in each]
    if results:
        return results[0]
    for item, token in zip(given, tokens.pop("edits"), strict=False):
        if not isinstance(token, int):
            members = item if isinstance(item, dict) else vars(item)
            members.clear()
            members.update(new if isinstance(new := _item(run, token), dict) else vars(new))
    return join(
        {
            name: [given[t] if isinstance(t, int) else _item(run, t) for t in each]
            for name, each in tokens.items()
        }
    )


def _spans(tokens: list[Any], known: list[Any]) -> list[Any]:
    """The tokens, with a start and an end in place of each stretch that is among the known."""
    keys, spans = list(map(repr, known)), list[Any]()
    firsts = {key: at for at, key in reversed(list(enumerate(keys)))}
    for token in tokens:
        key, last = repr(token), spans[-1] if spans else None
        if type(last) is tuple and keys[last[1] : last[1] + 1] == [key]:
            spans[-1] = last[0], last[1] + 1
        else:
            spans.append((firsts[key], firsts[key] + 1) if key in firsts else copy.deepcopy(token))
    return spans


def _plain(run: AgentRun, item: Any) -> list[Any]:
    """Makes an item storable, by putting a label in place of each agent that it holds."""
    if not isinstance(item, run_items.RunItemBase):
        return [item]
    fields = {f.name: getattr(item, f.name) for f in dataclasses.fields(item) if f.init}
    agents = {n: run.effects.label_of(v) for n, v in fields.items() if isinstance(v, Agent)}
    return [{n: v for n, v in fields.items() if n not in agents}, agents, type(item).__name__]


def _item(run: AgentRun, token: list[Any]) -> Any:
    value, *more = copy.deepcopy(token)
    if not more:
        return value
    agents = {name: run.effects.agents[label] for name, label in more[0].items()}
    return getattr(run_items, more[1])(**value, **agents)
