"""Passes workers' reports between services, so that `readiness` can go by the local store."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cbor2

from handoff_mq.brokers.port import EVERYONE, Transport
from handoff_mq.concurrency.tasks import race
from handoff_mq.payloads.rules.signing import Signer
from handoff_mq.records import wire
from handoff_mq.store import presence
from handoff_mq.store.presence import Presence
from handoff_mq.store.repository import Repository

log = logging.getLogger("handoff_mq")


@dataclass(eq=False)
class Neighbours:
    """Broadcasts this worker's heartbeat, and stores those of other services' workers."""

    _repository: Repository
    _service: str
    _signer: Signer
    _transport: Transport
    _on_call: Callable[[], None]
    """Called when another service asks every worker to report."""

    async def run(self) -> None:
        listening = asyncio.Event()

        async def ask_for_reports() -> None:
            await listening.wait()
            await self.tell(None)
            await asyncio.Future()

        await race(self._transport.consume(EVERYONE, listening.set), ask_for_reports())

    async def tell(self, worker: Presence | None) -> None:
        """Broadcast a worker's heartbeat. With None, ask every worker to report now."""
        content = {"service": self._service, "worker": worker and worker.to_map()}
        signature = self._signer.signature("presence", content)
        item = cbor2.dumps({"format": wire.FORMAT, "presence": content, "signature": signature})
        await self._transport.broadcast(wire.encode_message([item]))

    async def receive(self, body: bytes) -> None:
        """Store the reports in a broadcast. A bad one is only logged, as it is soon outdated."""
        reports, fault = wire.decode_message(body, self._read)
        if fault:
            log.warning("ignored another service's report of its workers: %s", fault)
        for service, worker in reports:
            if worker is None:
                self._on_call()
            elif service != self._service:
                await presence.record(self._repository, worker)

    def _read(self, item: Any) -> tuple[object, Presence | None]:
        wire.check_fields(item, "report", {"presence": dict, "signature": bytes}, ["presence"])
        content, signature = item["presence"], item.get("signature", b"")
        self._signer.require(signature, "presence", content)
        fields = content.get("worker")
        return content.get("service"), None if fields is None else Presence.from_map(fields)
