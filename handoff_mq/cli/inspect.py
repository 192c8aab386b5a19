"""`handoff-mq status`, `list`, `show`, `unknown` and `doctor`: the commands that only look."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Annotated

import typer
from rich.console import Group, RenderableType

from handoff_mq.admin.listing import STATUSES, parse_status
from handoff_mq.admin.overview import MOST_COUNTED, Overview
from handoff_mq.admin.waiting import moment
from handoff_mq.cli import details, options
from handoff_mq.cli.dlq import Channel, print_letters
from handoff_mq.cli.options import GROUP, Json, Target, with_groups
from handoff_mq.cli.output import note, out, print_json, table, text
from handoff_mq.concurrency.clock import BEAT
from handoff_mq.records.durations import describe

app = typer.Typer()


@app.command()
@with_groups
def status(
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit 1 if an alert is firing.")] = False,
    as_json: Json = False,
    target: Target = GROUP,
) -> None:
    """Show every channel, and the alerts that are firing in any process."""
    mq = target.connect()

    async def look() -> Overview:
        while True:
            found = await mq.admin.status()
            if as_json:
                print_json({"at": found.at, "channels": found.channels, "alerts": found.alerts})
            else:
                if watch:
                    out.clear()
                out.print(_render(found))
            if not watch:
                return found
            await asyncio.sleep(2 * BEAT)

    if options.run(mq, look).alerts and check:
        raise SystemExit(1)


def _render(found: Overview) -> RenderableType:
    def counts(by_status: Mapping[str, int]) -> str | None:
        shown = (f"{n:,}{'+' * (n >= MOST_COUNTED)} {status}" for status, n in by_status.items())
        return ", ".join(shown) or None

    rows: list[tuple[object, ...]] = [
        (
            channel.name or None,
            counts(channel.publishers),
            counts(channel.deliveries),
            counts(channel.executions),
            None if channel.oldest_wait is None else describe(channel.oldest_wait * 1000),
            f"{channel.workers} ({channel.free_slots} free slots)" if channel.workers else 0,
        )
        for channel in found.channels
    ]
    headings = ["channel", "publishers", "deliveries", "executions", "oldest wait", "workers"]
    alerts = [text(a, "red" if a.severity == "high" else "yellow") for a in found.alerts]
    if not any(channel.publishers for channel in found.channels):
        headings, rows = headings[:1] + headings[2:], [row[:1] + row[2:] for row in rows]
    channels = table(headings, rows) if rows else "Nothing has been sent, and no worker is running."
    stuck = [
        text(f"A worker of {channel.name} is stuck, {worker}.", "red")
        for channel in found.channels
        for worker in channel.stuck_workers
    ]
    waits = [text(f"{c.name} has {group}.") for c in found.channels for group in c.waits]
    waits += [text(f"{c.name} has {one}.") for c in found.channels for one in c.schedules]
    waits += [
        text(f"{c.name} has {c.following:,} waiting behind an earlier handoff of their order key.")
        for c in found.channels
        if c.following
    ]
    paused = [
        text(f"{c.name} has been paused since {moment(c.paused_since)}.", "yellow")
        for c in found.channels
        if c.paused_since
    ]
    return Group(channels, "", *paused, *waits, *stuck, *alerts or [text("No alerts.")])


@app.command("list")
@with_groups
def list_(
    channel: Channel = None,
    status: Annotated[
        str | None, typer.Option("--status", metavar="STATUS", help=", ".join(STATUSES))
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Such as 2h, or 2026-01-31.")
    ] = None,
    after: Annotated[str | None, typer.Option(metavar="CURSOR", help="For the next page.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The size of the page.")] = 100,
    as_json: Json = False,
    target: Target = GROUP,
) -> None:
    """List handoffs, oldest first, and say why each is not done."""
    parse_status(status)
    age, mq = options.parse_age(older_than, "--older-than"), target.connect()
    look = partial(mq.admin.handoffs, channel=channel, status=status, older_than=age, after=after)
    found = options.run(mq, lambda: look(limit=limit + 1))
    if as_json:
        print_json(found[:limit])
    elif found:
        rows = [(h.id, h.channel, h.key, h.status, h.sent_at, h.why) for h in found[:limit]]
        out.print(table(("id", "channel", "key", "status", "sent", "why"), rows))
    else:
        out.print("No handoff matches." if channel or status or age or after else "No handoffs.")
    if len(found) > limit:
        note(f"There are more. For the next page, add --after {found[limit - 1].cursor}")


@app.command()
@with_groups
def show(
    words: Annotated[list[str] | None, typer.Argument(metavar="ID | CHANNEL KEY")] = None,
    channel: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    key: Annotated[str | None, typer.Option("--key", metavar="KEY")] = None,
    state: Annotated[bool, typer.Option("--state", help="Print the state too.")] = False,
    as_json: Json = False,
    target: Target = GROUP,
) -> None:
    """Show whether one handoff happened and, if not, why."""
    handoff_id = options.parse_handoff(
        [w for w in (channel, *(words or ()), key) if w is not None], is_id_allowed=bool(words)
    )
    details.show(target.connect(), handoff_id, state=state, as_json=as_json)


@app.command()
@with_groups
def unknown(channel: Channel = None, as_json: Json = False, target: Target = GROUP) -> None:
    """List the sinks' deliveries whose outcome is open."""
    mq = target.connect()
    found = options.run(mq, lambda: mq.admin.unknown_deliveries(channel=channel))
    print_letters(found, "unknown deliveries", as_json)


@app.command()
@with_groups
def doctor(as_json: Json = False, target: Target = GROUP) -> None:
    """Check the store, the broker and the transit, and say how to fix what is wrong."""
    mq = target.mq()
    checks = options.run(mq, mq.admin.doctor)
    if as_json:
        print_json(checks)
    for one in [] if as_json else checks:
        line = f"{'ok  ' if one.ok else 'FAIL'}  {one.subject}: {one.finding}"
        shown = text(line) if one.ok else text(f"{line}. Fix: {one.fix}", "red")
        out.print(shown, soft_wrap=True)
    if not all(one.ok for one in checks):
        raise SystemExit(1)
