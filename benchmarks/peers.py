"""The systems that we are compared with."""

from benchmarks.lineup import Entry

PEERS = {
    "bare": Entry("aio-pika alone", "bare", 6000),
    "txoutbox": Entry("txoutbox, 10 ms poll", "with_txoutbox", 3500),
    "txoutbox-notify": Entry("txoutbox, NOTIFY", "with_txoutbox", 2500, variant="notify"),
    "pgqueuer": Entry("pgqueuer", "with_pgqueuer", 2800),
    "celery": Entry("Celery", "with_celery", 1600),
    "faststream": Entry("faststream-outbox", "with_faststream", 1400),
    "dbos": Entry("DBOS", "with_dbos", 1100),
}
