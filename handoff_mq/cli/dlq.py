"""`handoff-mq dlq`: list, show, replay and discard dead letters."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

import typer
from rich.progress import MofNCompleteColumn, Progress

from handoff_mq.admin.letters import DeadLetter, Filters, parse_reason
from handoff_mq.admin.repairs import Repair
from handoff_mq.cli import details, options
from handoff_mq.cli.options import Broker, Json, Namespace, Store
from handoff_mq.cli.output import err, out, print_json, table, text
from handoff_mq.errors import ConfigError
from handoff_mq.model.durations import to_ms
from handoff_mq.mq import HandoffMQ

app = typer.Typer(help="List, show, replay and discard dead letters.", no_args_is_help=True)

_AT_ONCE = 16

Ids = Annotated[
    list[str] | None,
    typer.Argument(metavar="[ID]...", help="Or - to read them from standard input."),
]
All = Annotated[bool, typer.Option("--all", help="Every dead letter that the filters match.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and report, but change nothing.")]
Channel = Annotated[str | None, typer.Option(metavar="NAME", help="Only this channel or sink.")]
Reason = Annotated[str | None, typer.Option("--reason", metavar="REASON", help="Only this reason.")]
OlderThan = Annotated[
    str | None,
    typer.Option("--older-than", "--until", metavar="AGE", help="Died before: 2h, or 2026-01-31."),
]
NewerThan = Annotated[
    str | None,
    typer.Option("--newer-than", "--since", metavar="AGE", help="Died after: 2h, or 2026-01-31."),
]


def _filters(
    channel: str | None, reason: str | None, older_than: str | None, newer_than: str | None
) -> Filters:
    return Filters(
        channel,
        None if reason is None else parse_reason(reason),
        options.parse_age(older_than, "--older-than"),
        options.parse_age(newer_than, "--newer-than"),
    )


@app.command("list")
def list_(
    channel: Channel = None,
    reason: Reason = None,
    older_than: OlderThan = None,
    newer_than: NewerThan = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
    as_json: Json = False,
    store: Store = None,
    broker: Broker = None,
    namespace: Namespace = None,
) -> None:
    """List dead letters, oldest first."""
    filters = _filters(channel, reason, older_than, newer_than)
    mq = options.connect(store, broker, namespace)
    letters = options.run(mq, lambda: mq.admin.dead_letters(**filters._asdict(), limit=limit))
    print_letters(letters, "dead letters", as_json)


def print_letters(letters: list[DeadLetter], what: str, as_json: bool) -> None:
    if as_json:
        print_json(letters)
    elif letters:
        rows = [
            (d.id, d.channel, d.key, d.reason, d.died_at, d.detail.partition("\n")[0][:120])
            for d in letters
        ]
        out.print(table(("id", "channel", "key", "reason", "since", "detail"), rows))
    else:
        out.print(f"No {what}.")


@app.command()
def show(
    handoff_id: Annotated[str, typer.Argument(metavar="ID")],
    state: Annotated[bool, typer.Option("--state", help="Print the state, or the bytes.")] = False,
    as_json: Json = False,
    store: Store = None,
    broker: Broker = None,
    namespace: Namespace = None,
) -> None:
    """Show why a handoff died, and what it had recorded."""
    first = options.parse_ids([handoff_id])[0]
    details.show(options.connect(store, broker, namespace), first, state=state, as_json=as_json)


@app.command()
def replay(
    ids: Ids = None,
    everything: All = False,
    dry_run: DryRun = False,
    extend: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Move the deadline to this long from now."),
    ] = None,
    rerun_step: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Repeat this step, whose outcome is unknown."),
    ] = None,
    from_checkpoint: Annotated[
        str | None,
        typer.Option(metavar="N|start", help="Roll back, dropping what was recorded since."),
    ] = None,
    channel: Channel = None,
    reason: Reason = None,
    older_than: OlderThan = None,
    newer_than: NewerThan = None,
    as_json: Json = False,
    store: Store = None,
    broker: Broker = None,
    namespace: Namespace = None,
) -> None:
    """Run dead letters again. Recorded steps are kept, and the checkpoint is checked first."""
    if extend is not None:
        to_ms(extend, "--extend", positive=True)
    rollback = _parse_checkpoint(from_checkpoint)
    selection = _Selection(ids, everything, _filters(channel, reason, older_than, newer_than))
    mq = options.connect(store, broker, namespace)

    def act(handoff_id: str) -> Awaitable[Repair]:
        return mq.admin.replay(
            handoff_id,
            extend=extend,
            rerun_steps=rerun_step or (),
            from_checkpoint=rollback,
            dry_run=dry_run,
        )

    report(options.run(mq, lambda: selection.apply(mq, act)), "replayed", as_json=as_json)


@app.command()
def discard(
    ids: Ids = None,
    everything: All = False,
    dry_run: DryRun = False,
    channel: Channel = None,
    reason: Reason = None,
    older_than: OlderThan = None,
    newer_than: NewerThan = None,
    as_json: Json = False,
    store: Store = None,
    broker: Broker = None,
    namespace: Namespace = None,
) -> None:
    """Give up on dead letters. They are pruned like finished handoffs."""
    selection = _Selection(ids, everything, _filters(channel, reason, older_than, newer_than))
    mq = options.connect(store, broker, namespace)
    repairs = options.run(
        mq, lambda: selection.apply(mq, lambda i: mq.admin.discard(i, dry_run=dry_run))
    )
    report(repairs, "discarded", as_json=as_json)


def _parse_checkpoint(value: str | None) -> int | Literal["start"] | None:
    if value is None:
        return None
    if value.strip().lower() == "start":
        return "start"
    if not value.strip().isdecimal():
        raise ConfigError(
            f"--from-checkpoint takes a checkpoint's number or 'start', not {value!r}"
        )
    return int(value)


class _Selection:
    def __init__(self, ids: list[str] | None, everything: bool, filters: Filters) -> None:
        self._ids = options.parse_ids(ids or [])
        self._filters = filters
        self._is_filtered = filters != Filters()
        if bool(self._ids) == everything:
            raise ConfigError("give either some ids, or --all for all that the filters match")

    async def apply(self, mq: HandoffMQ, act: Callable[[str], Awaitable[Repair]]) -> list[Repair]:
        ids, repairs = self._ids, []
        if self._is_filtered or not ids:
            matching = [
                letter.id for letter in await mq.admin.dead_letters(**self._filters._asdict())
            ]
            left_out = set(ids).difference(matching)
            repairs = [
                Repair(i, "skipped", "it is not a dead letter that matches the filters")
                for i in left_out
            ]
            ids = [i for i in ids if i not in left_out] if ids else matching
        with Progress(
            *Progress.get_default_columns(), MofNCompleteColumn(), console=err, disable=not ids
        ) as bar:
            task = bar.add_task("Dead letters", total=len(ids))
            for at in range(0, len(ids), _AT_ONCE):
                repairs += await asyncio.gather(*map(act, ids[at : at + _AT_ONCE]))
                bar.update(task, completed=min(at + _AT_ONCE, len(ids)))
        return repairs


def report(repairs: list[Repair], verb: str, *, as_json: bool) -> None:
    words = {
        "done": verb,
        "possible": f"would be {verb}",
        "skipped": "skipped",
        "refused": "refused",
    }
    if as_json:
        print_json(repairs)
    else:
        for repair in repairs:
            if repair.outcome != "done":
                out.print(
                    text(
                        f"{repair.id} {words[repair.outcome]}: {repair.detail}".removesuffix(": ")
                    ),
                    soft_wrap=True,
                )
        counts = Counter(repair.outcome for repair in repairs)
        out.print(
            ", ".join(f"{count} {words[outcome]}" for outcome, count in counts.items())
            or "No dead letters."
        )
    if any(repair.outcome == "refused" for repair in repairs):
        raise SystemExit(1)
