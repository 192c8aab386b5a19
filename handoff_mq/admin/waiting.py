"""What operators are told of waits: of one handoff's, and of a whole channel's."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.errors import MissingKey
from handoff_mq.outbox.access import Direct
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records import stored
from handoff_mq.records.durations import LAST_MOMENT, to_datetime
from handoff_mq.records.execution import Execution
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import Records, has_ended
from handoff_mq.records.status import Refused
from handoff_mq.state.faults import Fault
from handoff_mq.state.outline import outline
from handoff_mq.store.repository import Repository
from handoff_mq.waits import joins, prompts
from handoff_mq.waits.open_waits import times_of, unanswered
from handoff_mq.waits.rules.awaited import Awaited, WaitKind
from handoff_mq.waits.rules.mailbox import Signal
from handoff_mq.waits.signals import Signals

MOST_READ = 500
"""Of a queue's suspended executions, those that are due first."""
_MOST_GROUPS = 10


@dataclass(frozen=True, slots=True)
class WaitGroup:
    """The suspended handoffs of one channel that are in a wait of the same name."""

    name: str
    kind: str
    count: int
    since: datetime
    """Of the one that has waited longest."""
    until: datetime | None
    """Of the one that is due first."""
    is_partial: bool = False
    """More are suspended than were read."""

    def __str__(self) -> str:
        count, what = f"{self.count:,}{'+' * self.is_partial}", what_for(self.kind, self.name)
        said = f"{count} waiting for {what}, the oldest since {moment(self.since)}"
        if self.until:
            return f"{said}; the next timeout is at {moment(self.until)}"
        return said if self.kind == WaitKind.LIMIT else f"{said}; none has a timeout"


def what_for(kind: str, name: str) -> str:
    words = {
        WaitKind.SIGNAL: "the signal",
        WaitKind.SLEEP: "the end of",
        WaitKind.ASK: "answers to",
        WaitKind.LIMIT: "the limit",
    }
    return f"{words[WaitKind(kind)] if kind in words else kind} {name!r}"


def moment(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S}Z"


async def groups(repository: Repository, suspended: Sequence[Queue]) -> list[WaitGroup]:
    """The largest first. It costs the same however many are suspended."""
    found: dict[tuple[str, str], list[Awaited]] = {}
    is_partial = False
    for queue in suspended:
        rows = await repository.oldest(queue, MOST_READ + 1, LAST_MOMENT, BRIEF)
        is_partial |= len(rows) > MOST_READ
        for record in await repository.decode(rows[:MOST_READ]):
            for wait in record.waits if isinstance(record, Execution) else ():
                found.setdefault((wait.label, wait.kind), []).append(wait)
    largest = sorted(found.values(), key=len, reverse=True)[:_MOST_GROUPS]
    return [_group(waits, is_partial) for waits in largest]


def _group(waits: list[Awaited], is_partial: bool) -> WaitGroup:
    times = list(map(times_of, waits))
    since = min(since for since, _ in times)
    until = min((until for _, until in times if until), default=None)
    return WaitGroup(waits[0].label, waits[0].kind, len(waits), since, until, is_partial)


async def open_waits(
    repository: Repository, payloads: Payloads, records: Records
) -> list[dict[str, Any]]:
    try:
        waits = await unanswered(repository, payloads, records)
    except Refused:  # a damaged signal, which `signals` reports
        waits = list(records.consumer.waits if records.consumer else ())
    return [await _open_wait(repository, payloads, records, wait) for wait in waits]


async def _open_wait(
    repository: Repository, payloads: Payloads, records: Records, wait: Awaited
) -> dict[str, Any]:
    assert records.decisive is not None
    since, until = times_of(wait)
    found: dict[str, Any] = {"name": wait.label, "kind": wait.kind, "since": since, "until": until}
    found["stamp"] = wait.stamp
    found |= {"prompt": None, "type": None, "schema": None, "problem": wait.problem or None}
    try:
        prompt = await prompts.read(repository.load, payloads, records.decisive.envelope, wait)
        found["prompt"] = None if prompt.value is None else outline(prompt.value)
        found["type"] = prompt.type_name or None
        found["schema"] = json.loads(prompt.json_schema) if prompt.json_schema else None
    except (Refused, Fault, MissingKey) as damage:
        found["problem"] = f"its prompt cannot be read: {damage}"
    channel = wait.channel if wait.kind == WaitKind.ASK else None
    found |= {"channel": channel, "children": wait.children, "ended": None}
    if wait.kind == WaitKind.ASK and not (records.consumer and records.consumer.remote):
        children = await joins.read_children(repository, wait.child_ids(), BRIEF)
        found["ended"] = sum(has_ended(one.decisive) for one in children if one.decisive)
    return found


def describe(wait: dict[str, Any]) -> str:
    """One line for an item of a report's `waits`."""
    about = f" ({wait['type']})" if wait["type"] else ""
    if wait["channel"]:
        ended = "" if wait["ended"] is None else f"{wait['ended']:,} ended of "
        about = f" from {wait['channel']} ({ended}{wait['children']:,})"
    end = f"until {moment(wait['until'])}" if wait["until"] else "with no timeout"
    return f"{what_for(wait['kind'], wait['name'])}{about}, since {moment(wait['since'])}, {end}"


async def signals(
    repository: Repository, payloads: Payloads, records: Records, *, values: bool
) -> list[dict[str, Any]]:
    """Those that it has been given, whether taken, still early or set aside."""
    assert records.decisive is not None
    handoff_id, reader = records.decisive.envelope.id, Signals(Direct(repository, BRIEF), payloads)
    set_aside = {wait.set_aside for wait in records.consumer.waits} if records.consumer else ()
    found = []
    for prefix in (stored.SET_ASIDE_PART, stored.SIGNAL_PART):
        for name in await repository.part_names(handoff_id, prefix):
            try:
                signal = await reader.read_part((handoff_id, name))
            except Refused as damage:
                found.append({"name": name, "at": None, "outcome": f"damaged: {damage.detail}"})
                continue
            if signal:
                is_aside = prefix == stored.SET_ASIDE_PART or signal.token in set_aside
                found.append(_signal(signal, is_aside=is_aside))
                if values and signal.data is not None:
                    found[-1]["value"] = value_of(reader, handoff_id, signal)
    return found


def _signal(signal: Signal, *, is_aside: bool) -> dict[str, Any]:
    outcome = "timed out" if signal.data is None else "set aside" if is_aside else "signalled"
    return {"name": signal.name, "at": to_datetime(signal.at), "outcome": outcome}


def value_of(reader: Signals, handoff_id: str, signal: Signal) -> Any:
    try:
        data = reader.value(handoff_id, signal)
    except (Refused, MissingKey) as problem:
        return f"(unreadable: {said(problem)})"
    return json.loads(data) if signal.is_json else outline(data)


def said(problem: Refused | MissingKey) -> str:
    return problem.detail if isinstance(problem, Refused) else str(problem)
