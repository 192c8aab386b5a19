"""`handoff-mq signal`, `cancel`, `pause` and `resume`: the commands that steer work under way."""

from typing import Annotated

import typer

from handoff_mq.admin.repairs import Repair
from handoff_mq.cli import options
from handoff_mq.cli.options import GROUP, Json, Target, with_groups
from handoff_mq.cli.output import note, out, print_json, text
from handoff_mq.cli.repairing import json_of
from handoff_mq.errors import ConfigError
from handoff_mq.records.names import HANDOFF_ID

app = typer.Typer()

_Channel = Annotated[str, typer.Argument(metavar="CHANNEL")]


@app.command(context_settings={"ignore_unknown_options": True})  # a value may be negative
@with_groups
def signal(
    words: Annotated[list[str], typer.Argument(metavar="(ID | CHANNEL KEY) NAME [JSON]")],
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="With false: why an approval is refused.")
    ] = "",
    seen: Annotated[
        str | None,
        typer.Option(metavar="STAMP", help="Only the wait with this stamp, which `show` prints."),
    ] = None,
    early: Annotated[
        bool, typer.Option("--early", help="Keep it for a send or a wait that is still to come.")
    ] = False,
    as_json: Json = False,
    target: Target = GROUP,
) -> None:
    """Give a waiting handoff its value. A JSON of - is read from standard input.

    An approval takes true or false, or the words yes and no.
    Exits 1 if the value does not fit, or another signal or the timeout came first.
    """
    if unknown := [word for word in words if word.startswith("--")]:
        raise ConfigError(f"there is no option {unknown[0]}")
    named_by = 1 if HANDOFF_ID.fullmatch(words[0].strip().lower().replace("-", "")) else 2
    if not 1 <= len(rest := words[named_by:]) <= 2:
        what = "a handoff's id or its channel and key, the signal's name, and one JSON value"
        raise ConfigError(f"give {what}, in quotes if it has spaces")
    handoff_id, (name, value, *_) = options.parse_handoff(words[:named_by]), [*rest, "null"]
    typed = options.standard_input() if value == "-" else value
    mq = target.connect()
    outcome = options.run(
        mq, lambda: mq.admin.signal(handoff_id, name, typed, reason=reason, early=early, seen=seen)
    )
    _report(outcome, "signalled", as_json=as_json)


@app.command()
@with_groups
def cancel(
    words: Annotated[list[str], typer.Argument(metavar="ID | CHANNEL KEY")],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Kept with the handoff.")] = "",
    chain: Annotated[
        bool, typer.Option("--chain", help="All its descendants too, even if it has ended.")
    ] = False,
    early: Annotated[
        bool, typer.Option("--early", help="Also if nothing has been sent under the key yet.")
    ] = False,
    as_json: Json = False,
    target: Target = GROUP,
) -> None:
    """Stop a handoff for good, with the children that it asked. Exits 1 if it had ended."""
    if early and len(words) != 2:
        raise ConfigError("--early needs a channel and a key, not an id")
    handoff_id, mq = options.parse_handoff(words), target.connect()

    async def act() -> Repair:
        outcome = await mq.admin.cancel(handoff_id, reason, chain=chain)
        if not (early and outcome.outcome == "refused"):
            return outcome
        handoff = mq.channel(words[0]).handoff(words[1])
        if await handoff.cancel(reason, chain=chain, early=True):
            return Repair(handoff_id, "done")
        return Repair(handoff_id, "skipped", "it has ended")

    _report(options.run(mq, act), "cancelled", as_json=as_json)


@app.command()
@with_groups
def pause(channel: _Channel, as_json: Json = False, target: Target = GROUP) -> None:
    """Let nothing of a channel or sink start. Sends succeed, and running handlers go on."""
    _set_paused(target, channel.strip(), True, as_json=as_json)


@app.command()
@with_groups
def resume(channel: _Channel, as_json: Json = False, target: Target = GROUP) -> None:
    """End a pause."""
    _set_paused(target, channel.strip(), False, as_json=as_json)


def _set_paused(target: Target, channel: str, is_paused: bool, *, as_json: bool) -> None:
    mq = target.connect()

    async def act() -> tuple[list[str], bool]:
        known = [one.name for one in (await mq.admin.status()).channels if one.name]
        return known, await (mq.admin.pause if is_paused else mq.admin.resume)(channel)

    known, is_changed = options.run(mq, act)
    if as_json:
        print_json({"channel": channel, "paused": is_paused, "changed": is_changed})
    elif is_paused:
        out.print(text(f"{channel} {'is now' if is_changed else 'was already'} paused"))
    else:
        out.print(text(f"{channel} {'is resumed' if is_changed else 'was not paused'}"))
    if channel not in known:
        others = f" Its channels are {', '.join(known)}." if known else ""
        note(f"This store has no work or worker for {channel}, so check the name.{others}")


def _report(repair: Repair, verb: str, *, as_json: bool) -> None:
    if as_json:
        print_json(json_of(repair))
    elif repair.outcome == "done":
        out.print(text(f"{repair.id}: {repair.detail or verb}"), soft_wrap=True)
    else:
        out.print(text(f"{repair.id} was not {verb}: {repair.detail}"), soft_wrap=True)
    if repair.outcome != "done":
        raise SystemExit(1)
