"""`handoff-mq worker`, `relay`, `console` and `demo`: the commands that keep running."""

import gc
import importlib
import logging
import os
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from handoff_mq.cli import options, telemetry
from handoff_mq.cli.options import GROUP, Broker, Store, Target, with_groups
from handoff_mq.cli.output import note
from handoff_mq.cli.stopping import ABORT_AFTER_SECONDS, Stopper
from handoff_mq.concurrency.tasks import race
from handoff_mq.errors import ConfigError
from handoff_mq.mq import HandoffMQ, engine_of
from handoff_mq.processes.supervisor import Supervisor
from handoff_mq.records.durations import to_ms
from handoff_mq.telemetry import providers

app = typer.Typer()
log = logging.getLogger("handoff_mq")

_YOUNG_OBJECTS = 50_000
_YOUNG_COLLECTIONS = 2
"""How many collections of a generation come before one of the next. With Python's 10, the oldest
garbage would wait for six million objects."""

App = Annotated[str, typer.Argument(metavar="APP", help="module:attribute")]
WithRelay = Annotated[bool, typer.Option(help="Also run a relay.")]
Reload = Annotated[
    bool, typer.Option("--reload", help="Restart when a Python file in this folder changes.")
]
RelayApp = Annotated[
    str | None,
    typer.Argument(
        metavar="[APP]",
        help="module:attribute, to use its settings and run its sinks and schedules",
    ),
]
Grace = Annotated[
    str, typer.Option(metavar="DURATION", help="How long running work may go on after SIGTERM.")
]
MetricsPort = Annotated[
    int | None, typer.Option(min=1, max=65535, help="Serve /metrics, /healthz and /readyz here.")
]
MetricsHost = Annotated[str, typer.Option(metavar="ADDRESS", help="Where --metrics-port listens.")]


class Serving(NamedTuple):
    """The group of options that a worker and a relay share."""

    grace: Grace = "15s"
    metrics_port: MetricsPort = None
    metrics_host: MetricsHost = "127.0.0.1"


@app.command()
@with_groups
def worker(
    application: App, relay: WithRelay = True, reload: Reload = False, serving: Serving = GROUP
) -> None:
    """Run an application's consumers, sinks and schedules."""
    grace_seconds = to_ms(serving.grace, "--grace") / 1000
    if reload:
        return _run_reloading(grace_seconds)
    mq = _load_app(application)
    registry = engine_of(mq).registry
    if not (registry.consumers or registry.sinks or registry.schedules):
        raise ConfigError(f"{application} has no consumers or sinks; are their modules imported?")
    _serve(mq, "worker", grace_seconds, serving, consumers=True, relay=relay)


@app.command()
@with_groups
def relay(application: RelayApp = None, serving: Serving = GROUP, target: Target = GROUP) -> None:
    """Move handoffs from the store to the broker. Any number may run."""
    grace_seconds = to_ms(serving.grace, "--grace") / 1000
    if application and any(target):
        flags = "--store, --broker and --namespace"
        raise ConfigError(f"APP brings its own settings; leave out {flags}")
    mq = _load_app(application) if application else target.mq()
    _serve(mq, "relay", grace_seconds, serving, consumers=False, relay=True)


@app.command()
@with_groups
def console(
    host: Annotated[str, typer.Option(help="Anywhere but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8377,
    token: Annotated[
        str | None, typer.Option(envvar="HANDOFF_MQ_CONSOLE_TOKEN", help="Asked for at sign-in.")
    ] = None,
    read_only_token: Annotated[
        str | None,
        typer.Option(envvar="HANDOFF_MQ_CONSOLE_READ_ONLY_TOKEN", help="One that can only look."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name that browsers reach it by.")
    ] = None,
    target: Target = GROUP,
) -> None:
    """Serve the web console."""
    from handoff_mq.console import is_loopback, listen

    if not (token or read_only_token or is_loopback(host)):
        fix = "set HANDOFF_MQ_CONSOLE_TOKEN or --token"
        raise ConfigError(f"--host {host} is not loopback, so {fix}")
    mq = target.connect()
    site = mq.console(
        token=token, read_only_token=read_only_token, hosts=[host, *(allow_host or ())]
    )

    async def serve() -> None:
        await mq.admin.migrate()
        await listen(site, host, port)

    options.run(mq, serve)


@app.command()
def demo(store: Store = None, broker: Broker = None) -> None:
    """Kill real processes part-way through their work, and check what survives."""
    from handoff_mq.demo import run_demo

    if not run_demo(store, broker):
        raise SystemExit(1)


def _load_app(spec: str) -> HandoffMQ:
    """Import the application's `HandoffMQ` from `module:attribute`."""
    path, _, attribute = spec.strip().partition(":")
    name = path.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(name.split(".")):
        raise ConfigError(f"APP is module:attribute, such as agents:mq, not {spec!r}")
    sys.path.insert(0, os.getcwd())
    try:
        found: object = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # it is the application's own import that fails, and its traceback will help
        raise ConfigError(f"there is no module {name!r} in {os.getcwd()} or on the path") from None
    for part in (attribute or "mq").split("."):
        if not hasattr(found, part):
            raise ConfigError(f"{name} has no attribute {attribute or 'mq'!r}")
        found = getattr(found, part)
    if not isinstance(found, HandoffMQ):
        raise ConfigError(f"{spec} is a {type(found).__name__}, not a HandoffMQ")
    return found


def _run_reloading(grace_seconds: float) -> None:
    """Run the worker as a child process, and start it again whenever code changes."""
    try:
        import watchfiles
    except ModuleNotFoundError:
        raise ConfigError("--reload needs watchfiles; install handoff-mq[reload]") from None

    def announce(changes: set[tuple[watchfiles.Change, str]]) -> None:
        note(f"Restarting for {', '.join(sorted({os.path.relpath(path) for _, path in changes}))}")

    logging.getLogger("watchfiles").setLevel(logging.ERROR)  # it reports each stop as a warning
    arguments = [argument for argument in sys.argv[1:] if argument != "--reload"]
    note(f"Watching the Python files in {Path.cwd()}")
    watchfiles.run_process(
        Path.cwd(),
        target=shlex.join([sys.executable, "-m", "handoff_mq", *arguments]),
        target_type="command",
        watch_filter=watchfiles.PythonFilter(),
        callback=announce,
        sigint_timeout=int(grace_seconds) + ABORT_AFTER_SECONDS + 1,
    )


def _serve(mq: HandoffMQ, role: str, grace_seconds: float, serving: Serving, **parts: bool) -> None:
    host, port = serving.metrics_host, serving.metrics_port
    telemetry.set_up(role, prometheus=port is not None, port=port)
    for name in engine_of(mq).registry.routes if providers.has_metrics() else ():
        engine_of(mq).metrics.start_at_zero(name)
    if not logging.getLogger().handlers:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)

    async def announce(supervisor: Supervisor) -> None:
        await supervisor.until_ready()
        _spare_the_collector()
        log.info("%s ready: %r", role, mq)
        await supervisor.until_failure()

    async def serve() -> None:
        supervisor = Supervisor(engine_of(mq), **parts)
        stopper = Stopper(supervisor, grace_seconds)
        stopper.install()
        signalled = stopper.signalled
        supervisor.start()
        try:
            with telemetry.serving_probes(supervisor, host, port) if port else nullcontext():
                await race(announce(supervisor), signalled.wait())
            log.info("stopping; running work has %g s, or until a second signal", grace_seconds)
        finally:
            signalled.clear()
            await race(supervisor.stop(grace_seconds), signalled.wait())
        stopper.has_stopped = True
        log.info("%s stopped", role)

    options.run(mq, serve)


def _spare_the_collector() -> None:
    """Collect garbage less often, as each collection walks the thousands of objects of a batch."""
    if gc.get_threshold()[0] < _YOUNG_OBJECTS:
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS, _YOUNG_COLLECTIONS, _YOUNG_COLLECTIONS)
