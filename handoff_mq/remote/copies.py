"""Copies states between our store and the transit, checking them on the way."""

import asyncio
from collections.abc import Sequence
from hashlib import sha256

from handoff_mq.concurrency.retries import ENDLESS, with_retries
from handoff_mq.errors import ConfigError
from handoff_mq.model.envelope import Envelope, PayloadRef
from handoff_mq.model.rows import Parts
from handoff_mq.model.status import Refused
from handoff_mq.remote.transit.port import Place, Transit
from handoff_mq.state.schema import Encoded
from handoff_mq.storage import chunks
from handoff_mq.storage.packed import Role
from handoff_mq.storage.payloads import Payloads
from handoff_mq.storage.repository import Repository
from handoff_mq.telemetry.metrics import Count

Wanted = Sequence[tuple[Envelope, PayloadRef]]
"""Each envelope names the handoff and its sender."""


def _place(envelope: Envelope, role: Role, checkpoint: PayloadRef) -> Place:
    return Place.of(envelope.sender, envelope.id, role, checkpoint.sha256)


class Copies:
    """The only code that puts a payload in the transit or takes one from it."""

    def __init__(self, repository: Repository, payloads: Payloads, transit: Transit | None) -> None:
        self.has_transit = transit is not None
        self._repository = repository
        self._payloads = payloads
        self._transit = transit

    async def send_out(self, role: Role, wanted: Wanted) -> list[Refused | None]:
        """For each, what is wrong with our own copy, if anything."""
        if self._transit is None:
            raise ConfigError("a result must go to another service, and transit is not set")
        loaded = await asyncio.gather(*(self._load(one, role, ref) for one, ref in wanted))
        places = [_place(envelope, role, ref) for envelope, ref in wanted]
        sound = {p: data for p, data in zip(places, loaded, strict=True) if type(data) is bytes}
        await self._transit.put(sound)
        return [data if isinstance(data, Refused) else None for data in loaded]

    async def bring_home(self, role: Role, wanted: Wanted) -> list[Parts | None]:
        """The parts to store for each; None for a lost or damaged copy. Waits out an outage."""
        if (transit := self._transit) is None:
            return [None] * len(wanted)
        places = [(_place(envelope, role, ref), ref.size) for envelope, ref in wanted]
        copies = await with_retries(lambda: transit.get(places), ENDLESS)
        return [
            None if data is None else await self._unpack(envelope, role, Encoded(ref, data))
            for (envelope, ref), data in zip(wanted, copies, strict=True)
        ]

    async def put_bytes(self, envelope: Envelope, what: str, values: Sequence[bytes]) -> None:
        """For signals and prompts, which are not cut into chunks."""
        if self._transit is None:
            raise ConfigError(f"a {what} must go to another service, and transit is not set")
        sender, handoff_id = envelope.sender, envelope.id
        await self._transit.put(
            {Place.of(sender, handoff_id, what, sha256(data).digest()): data for data in values}
        )

    async def get_bytes(
        self, envelope: Envelope, what: str, digest: bytes, size: int
    ) -> bytes | None:
        """None for a lost or damaged copy. Waits out an outage."""
        if (transit := self._transit) is None:
            return None
        wanted = [(Place.of(envelope.sender, envelope.id, what, digest), size)]
        [data] = await with_retries(lambda: transit.get(wanted), ENDLESS)
        return data if data is not None and sha256(data).digest() == digest else None

    async def withdraw_state(self, envelope: Envelope) -> None:
        """Without its copy, a receiver cannot accept an envelope that is still in the broker."""
        if self._transit:
            place = _place(envelope, Role.SENT, envelope.checkpoint)
            await self._transit.delete(place.service, [place.name])

    async def _load(self, envelope: Envelope, role: Role, ref: PayloadRef) -> bytes | Refused:
        try:
            if role is Role.RESULT:
                self._payloads.signer.verify_ref(envelope.id, role, ref)
            return (await self._payloads.fetch(self._repository.load, envelope.id, role, ref)).data
        except Refused as damage:
            self._payloads.count_damage(envelope.channel, damage)
            return damage

    async def _unpack(self, envelope: Envelope, role: Role, copy: Encoded) -> Parts | None:
        try:
            chunks.verify(copy.checkpoint, copy.data)
        except Refused:
            self._repository.metrics.count(Count.CHECKSUM_MISMATCH, envelope.channel)
            return None
        return (await self._payloads.split(copy)).parts(envelope.id, role)
