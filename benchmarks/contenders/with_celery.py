"""Celery with late acknowledgements and publisher confirms, on a quorum queue."""

import warnings
from contextlib import asynccontextmanager

from celery import Celery
from celery.exceptions import SecurityWarning

from benchmarks.contenders import BROKER, NAME, arrived
from benchmarks.contenders.common import in_threads

DAEMONS = ("worker",)

app = Celery(broker=BROKER)
app.conf.update(
    broker_pool_limit=16,
    broker_transport_options={"confirm_publish": True},
    task_acks_late=True,
    task_default_delivery_mode=2,
    task_default_queue=NAME,
    task_default_queue_type="quorum",
    task_ignore_result=True,
    worker_enable_remote_control=False,
    worker_prefetch_multiplier=256,
)


@app.task
def handle(state):
    arrived(state)


def setup():
    with app.connection_for_write() as connection:
        app.amqp.queues[NAME].declare(channel=connection.default_channel)


@asynccontextmanager
async def sender():
    with in_threads(lambda state: handle.apply_async((state,), argsrepr="")) as send:
        yield send


def worker():
    """The solo pool runs tasks in this process, which suits an empty handler best."""
    warnings.simplefilter("ignore", SecurityWarning)  # About running as root.
    options = "--pool=solo", "--concurrency=1", "--loglevel=ERROR"
    alone = "--without-gossip", "--without-mingle", "--without-heartbeat"
    app.worker_main(["--quiet", "worker", *options, *alone])
