"""`handoff-mq worker`, `relay` and `demo`: the commands that run."""

import asyncio
import logging
import signal
from typing import Annotated

import typer

from handoff_mq.cli import options
from handoff_mq.cli.apps import load_app
from handoff_mq.cli.options import Broker, Namespace, Store
from handoff_mq.errors import ConfigError
from handoff_mq.mq import HandoffMQ
from handoff_mq.runtime.tasks import race
from handoff_mq.service import Service

app = typer.Typer()
log = logging.getLogger("handoff_mq")

Grace = Annotated[
    str, typer.Option(metavar="DURATION", help="How long running work may go on after SIGTERM.")
]


@app.command()
def worker(
    application: Annotated[str, typer.Argument(metavar="APP", help="module:attribute")],
    relay: Annotated[bool, typer.Option(help="Also run a relay.")] = True,
    grace: Grace = "15s",
) -> None:
    """Run an application's consumers and sinks."""
    grace_seconds = options.seconds(grace, "--grace")
    mq = load_app(application)
    if not (mq._registry.consumers or mq._registry.sinks):
        raise ConfigError(f"{application} has no consumers or sinks; are their modules imported?")
    _serve(mq, "worker", grace_seconds, consumers=True, relay=relay)


@app.command()
def relay(
    application: Annotated[
        str | None,
        typer.Argument(
            metavar="[APP]", help="module:attribute, to use its settings and run its sinks"
        ),
    ] = None,
    grace: Grace = "15s",
    store: Store = None,
    broker: Broker = None,
    namespace: Namespace = None,
) -> None:
    """Move handoffs from the store to the broker. Any number may run."""
    grace_seconds = options.seconds(grace, "--grace")
    if application and (store or broker or namespace):
        raise ConfigError(
            "APP brings its own settings; leave out --store, --broker and --namespace"
        )
    mq = load_app(application) if application else HandoffMQ(store, broker, namespace=namespace)
    _serve(mq, "relay", grace_seconds, consumers=False, relay=True)


@app.command()
def demo(store: Store = None, broker: Broker = None) -> None:
    """Kill real processes part-way through their work, and check what survives."""
    from handoff_mq.demo import run_demo

    if not run_demo(store, broker):
        raise SystemExit(1)


def _serve(mq: HandoffMQ, role: str, grace_seconds: float, **parts: bool) -> None:
    if not logging.getLogger().handlers:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)

    async def announce(service: Service) -> None:
        await service.until_ready()
        log.info("%s ready: %r", role, mq)
        await service.until_failure()

    async def serve() -> None:
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        service = Service(mq._outbox, mq._registry, **parts)
        service.start()
        try:
            await race(announce(service), signalled.wait())
            log.info("stopping; running work has %g s, or until a second signal", grace_seconds)
        finally:
            signalled.clear()
            await race(service.stop(grace_seconds), signalled.wait())
        log.info("%s stopped", role)

    options.run(mq, serve)
