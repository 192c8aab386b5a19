"""`handoff-mq migrate`, `prune`, `erase`, `stop-encrypting`, `stop-signing` and `resolve`."""

from typing import Annotated

import typer

from handoff_mq.admin.letters import Filters
from handoff_mq.admin.repairs import Repair
from handoff_mq.cli import options
from handoff_mq.cli.options import GROUP, Json, Target, with_groups
from handoff_mq.cli.output import out, print_json, text
from handoff_mq.cli.repairing import Extend, Seen, Selection, report
from handoff_mq.errors import ConfigError
from handoff_mq.records.durations import to_ms

app = typer.Typer()

Sql = Annotated[bool, typer.Option("--sql", help="Print the SQL instead, without connecting.")]
_RETENTION_HELP = "Default: HANDOFF_MQ_RETENTION, then 7d"
Retention = Annotated[
    str | None,
    typer.Option("--older-than", metavar="DURATION", help=_RETENTION_HELP),
]


@app.command()
@with_groups
def migrate(sql: Sql = False, target: Target = GROUP) -> None:
    """Create the store, or bring an older one up to date. First use does this too."""
    mq = target.mq()
    if sql:
        return print(mq.admin.schema_sql(), end="")
    out.print(f"The schema is at version {options.run(mq, mq.admin.migrate)}.")


@app.command()
@with_groups
def prune(older_than: Retention = None, as_json: Json = False, target: Target = GROUP) -> None:
    """Remove finished handoffs and abandoned publisher calls. Their keys are forgotten too."""
    age = None if older_than is None else options.age(older_than, "--older-than")
    mq = target.connect()
    count = options.run(mq, lambda: mq.admin.prune(older_than=age))
    if as_json:
        print_json({"pruned": count})
    else:
        out.print(f"{count} pruned")


@app.command()
@with_groups
def erase(
    subject: Annotated[str, typer.Argument(metavar="SUBJECT")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: Json = False,
    target: Target = GROUP,
) -> None:
    """Cancel one person's live work, and delete their content. Exits 1 if something is left."""
    mq = target.connect()
    erased = options.run(mq, lambda: mq.admin.erase(subject, dry_run=dry_run))
    if as_json:
        print_json(erased)
    else:
        out.print(text("\n".join(erased.sentences()), lines=True), soft_wrap=True)
    if erased.unfinished:
        raise SystemExit(1)


@app.command()
@with_groups
def stop_encrypting(target: Target = GROUP) -> None:
    """Let processes write without the store's encryption keys. Nothing is decrypted."""
    mq = target.connect()
    if options.run(mq, mq.admin.stop_encrypting):
        out.print("Any process may now write, until one that has keys opens the store.")
    else:
        out.print("The store is not encrypted.")


@app.command()
@with_groups
def stop_signing(target: Target = GROUP) -> None:
    """Let processes write without the store's signing keys."""
    mq = target.connect()
    if options.run(mq, mq.admin.stop_signing):
        out.print("Any process may now write, until one that has keys opens the store.")
    else:
        out.print("The store is not signed.")


@app.command()
@with_groups
def resolve(
    ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    delivered: Annotated[bool, typer.Option("--delivered", help="It did arrive.")] = False,
    resend: Annotated[bool, typer.Option("--resend", help="It did not, so send it again.")] = False,
    extend: Extend = None,
    seen: Seen = None,
    as_json: Json = False,
    target: Target = GROUP,
) -> None:
    """Settle a sink's delivery whose outcome is unknown."""
    if delivered == resend:
        raise ConfigError("give one of --delivered and --resend")
    if extend is not None:
        to_ms(extend, "--extend", positive=True)
        if delivered:
            raise ConfigError("--extend is for --resend, so it cannot go with --delivered")
    selection = Selection(ids, everything=False, filters=Filters(), seen=seen)
    mq = target.connect()

    async def resolve_all() -> list[Repair]:
        return [
            await mq.admin.resolve(handoff_id, delivered=delivered, extend=extend, seen=stamp)
            for handoff_id, stamp in (await selection.stamps(mq)).items()
        ]

    report(options.run(mq, resolve_all), "resolved", as_json=as_json)
