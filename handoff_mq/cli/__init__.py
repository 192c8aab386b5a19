"""The `handoff-mq` command."""

import logging
import os
from importlib.metadata import version
from typing import Annotated

import typer

from handoff_mq.cli import dlq, inspect, maintain, serve, steer
from handoff_mq.cli.options import GROUP, Target, with_groups
from handoff_mq.cli.output import fail
from handoff_mq.errors import ConfigError

app = typer.Typer(
    help="Run, watch and repair handoffs. Exit codes: 0 success, 1 failure or finding, 2 usage.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print local variables, and so state
)
app.add_typer(serve.app)
app.add_typer(inspect.app)
app.add_typer(steer.app)
app.add_typer(maintain.app)
app.add_typer(dlq.app, name="dlq")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"handoff-mq {version('handoff-mq')}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Print the version."
)


@app.callback()
@with_groups
def _before_any_command(
    target: Target = GROUP, show_version: Annotated[bool, _VERSION] = False
) -> None:
    for name, value in target._asdict().items():
        if value is not None:
            os.environ[f"HANDOFF_MQ_{name.upper()}"] = value


def main() -> None:
    # Each error that these drivers log also reaches us, and we report it once, without credentials.
    for driver in ("aiormq", "aio_pika"):
        logging.getLogger(driver).setLevel(logging.CRITICAL)
    try:
        app(prog_name="handoff-mq")
    except ConfigError as error:
        fail(error, 2)
