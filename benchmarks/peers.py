"""The systems that we are compared with."""

from benchmarks.lineup import Entry

PEERS = {
    "bare": Entry("aio-pika alone", "bare", 6000),
}
