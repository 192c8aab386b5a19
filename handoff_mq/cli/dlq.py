"""`handoff-mq dlq`: list, show, replay and discard dead letters."""

from collections.abc import Awaitable
from dataclasses import asdict
from typing import Annotated, NamedTuple

import typer

from handoff_mq.admin.letters import DeadLetter, Filters, etag_of_letter, parse_reason
from handoff_mq.admin.repairs import Repair
from handoff_mq.admin.rewind import parse_checkpoint
from handoff_mq.cli import details, options
from handoff_mq.cli.options import GROUP, Json, Target, with_groups
from handoff_mq.cli.output import out, print_json, table
from handoff_mq.cli.repairing import Extend, Seen, Selection, report
from handoff_mq.records.durations import to_ms
from handoff_mq.steps.failures import headline

app = typer.Typer(help="List, show, replay and discard dead letters.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(metavar="ID")]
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
    typer.Option("--older-than", metavar="AGE", help="Died before: 2h, or 2026-01-31."),
]
NewerThan = Annotated[
    str | None,
    typer.Option("--newer-than", metavar="AGE", help="Died after: 2h, or 2026-01-31."),
]
State = Annotated[bool, typer.Option("--state", help="Print the state, or the bytes.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Stop after this many.")]


class FilterOptions(NamedTuple):
    """The group of options that chooses dead letters, as they were typed."""

    channel: Channel = None
    reason: Reason = None
    older_than: OlderThan = None
    newer_than: NewerThan = None

    def parse(self) -> Filters:
        reason = None if self.reason is None else parse_reason(self.reason)
        older_than = options.parse_age(self.older_than, "--older-than")
        newer_than = options.parse_age(self.newer_than, "--newer-than")
        return Filters(self.channel, reason, older_than, newer_than)


@app.command("list")
@with_groups
def list_(
    only: FilterOptions = GROUP, limit: Limit = None, as_json: Json = False, target: Target = GROUP
) -> None:
    """List dead letters, oldest first."""
    filters = only.parse()
    mq = target.connect()
    letters = options.run(mq, lambda: mq.admin.dead_letters(**filters._asdict(), limit=limit))
    print_letters(letters, "dead letters", as_json)


def print_letters(letters: list[DeadLetter], what: str, as_json: bool) -> None:
    if as_json:
        print_json([asdict(letter) | {"stamp": etag_of_letter(letter)} for letter in letters])
    elif letters:
        rows = [(d.id, d.channel, d.key, d.reason, d.died_at, headline(d.detail)) for d in letters]
        out.print(table(("id", "channel", "key", "reason", "since", "detail"), rows))
    else:
        out.print(f"No {what}.")


@app.command()
@with_groups
def show(
    handoff_id: Id, state: State = False, as_json: Json = False, target: Target = GROUP
) -> None:
    """Show why a handoff died, and what it had recorded."""
    first = options.parse_ids([handoff_id])[0]
    details.show(target.connect(), first, state=state, as_json=as_json)


@app.command()
@with_groups
def replay(
    ids: Ids = None,
    everything: All = False,
    dry_run: DryRun = False,
    seen: Seen = None,
    extend: Extend = None,
    rerun_step: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Repeat a step that is unknown, raised or mismatched."),
    ] = None,
    from_checkpoint: Annotated[
        str | None,
        typer.Option(metavar="N|start", help="Roll back, dropping what was recorded since."),
    ] = None,
    accept_changes: Annotated[
        bool,
        typer.Option("--accept-changes", help="Match its records by name, whatever has changed."),
    ] = False,
    only: FilterOptions = GROUP,
    as_json: Json = False,
    target: Target = GROUP,
) -> None:
    """Run dead letters again. Recorded steps are kept, and the checkpoint is checked first."""
    if extend is not None:
        to_ms(extend, "--extend", positive=True)
    rollback = parse_checkpoint(from_checkpoint, "--from-checkpoint")
    selection = Selection(ids, everything, only.parse(), seen)
    mq = target.connect()

    def act(handoff_id: str, etag: str) -> Awaitable[Repair]:
        return mq.admin.replay(
            handoff_id,
            extend=extend,
            rerun_steps=rerun_step or (),
            from_checkpoint=rollback,
            accept_changes=accept_changes,
            dry_run=dry_run,
            seen=etag,
        )

    report(options.run(mq, lambda: selection.apply(mq, act)), "replayed", as_json=as_json)


@app.command()
@with_groups
def discard(
    ids: Ids = None,
    everything: All = False,
    dry_run: DryRun = False,
    seen: Seen = None,
    only: FilterOptions = GROUP,
    as_json: Json = False,
    target: Target = GROUP,
) -> None:
    """Give up on dead letters. They are pruned like finished handoffs."""
    selection = Selection(ids, everything, only.parse(), seen)
    mq = target.connect()

    def act(handoff_id: str, etag: str) -> Awaitable[Repair]:
        return mq.admin.discard(handoff_id, dry_run=dry_run, seen=etag)

    report(options.run(mq, lambda: selection.apply(mq, act)), "discarded", as_json=as_json)
