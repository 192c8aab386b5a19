"""What `dlq replay`, `dlq discard` and `resolve` share: choosing handoffs, and reporting."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer
from rich.progress import MofNCompleteColumn, Progress

from handoff_mq.admin import letters
from handoff_mq.admin.letters import Filters
from handoff_mq.admin.repairs import Repair
from handoff_mq.cli import options
from handoff_mq.cli.output import err, out, print_json, text
from handoff_mq.errors import ConfigError
from handoff_mq.mq import HandoffMQ, engine_of

_AT_ONCE = 16

Extend = Annotated[
    str | None, typer.Option(metavar="DURATION", help="Move the deadline to this long from now.")
]
Seen = Annotated[
    str | None,
    typer.Option(metavar="STAMP", help="Only if it still has this stamp, which `show` prints."),
]


class Selection:
    """The handoffs that a command repairs, as they were before its first repair.

    While the command walks a long list, another operator may repair a letter further down, and
    that one may die again. Its etag then differs, so it is skipped.
    """

    def __init__(
        self, ids: list[str] | None, everything: bool, filters: Filters, seen: str | None
    ) -> None:
        self._ids = options.parse_ids(ids or [])
        self._filters = filters
        if bool(self._ids) == everything:
            raise ConfigError("give either some ids, or --all for all that the filters match")
        if seen is not None and len(self._ids) != 1:
            raise ConfigError("--seen is the stamp of one handoff, so give exactly one id")
        self._given = {} if seen is None else {self._ids[0]: letters.parse(seen, "--seen")}

    async def stamps(self, mq: HandoffMQ) -> dict[str, str]:
        """The etag of each chosen id that the filters match."""
        if self._ids and self._filters == Filters():
            return self._given or await letters.current_etags(engine_of(mq).repository(), self._ids)
        found = await mq.admin.dead_letters(**self._filters._asdict())
        matching = {letter.id: letters.etag_of_letter(letter) for letter in found}
        return {i: self._given.get(i, matching[i]) for i in self._ids or matching if i in matching}

    async def apply(
        self, mq: HandoffMQ, act: Callable[[str, str], Awaitable[Repair]]
    ) -> list[Repair]:
        """Call `act` with each id and its etag, and show the progress."""
        seen = await self.stamps(mq)
        ids = list(seen)
        repairs = [
            Repair(i, "skipped", "it is not a dead letter that matches the filters")
            for i in self._ids
            if i not in seen
        ]
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=err, disable=not ids) as bar:
            task = bar.add_task("Dead letters", total=len(ids))
            for at in range(0, len(ids), _AT_ONCE):
                repairs += await asyncio.gather(*(act(i, seen[i]) for i in ids[at : at + _AT_ONCE]))
                bar.update(task, completed=min(at + _AT_ONCE, len(ids)))
        return repairs


def json_of(repair: Repair) -> dict[str, str]:
    return {"id": repair.id, "outcome": repair.outcome, "detail": repair.detail}


def report(repairs: list[Repair], verb: str, *, as_json: bool) -> None:
    words = {"done": verb, "possible": f"would be {verb}"}
    if as_json:
        print_json(list(map(json_of, repairs)))
    else:
        for repair in repairs:
            if repair.outcome != "done":
                line = f"{repair.id} {words.get(repair.outcome, repair.outcome)}: {repair.detail}"
                out.print(text(line.removesuffix(": ")), soft_wrap=True)
        counts = Counter(words.get(repair.outcome, repair.outcome) for repair in repairs)
        out.print(", ".join(f"{n} {word}" for word, n in counts.items()) or "No dead letters.")
    if any(repair.outcome == "refused" for repair in repairs):
        raise SystemExit(1)
