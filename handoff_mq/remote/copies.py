"""Copies states between our store and the transit, checking them on the way."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from hashlib import sha256

from handoff_mq.concurrency.retries import ENDLESS, with_retries
from handoff_mq.concurrency.threads import offload
from handoff_mq.errors import ConfigError, MissingKey
from handoff_mq.payloads import chunks
from handoff_mq.payloads.packed import Role
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.rules.encryption import OVERHEAD
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.records.rows import Parts
from handoff_mq.records.status import Refused
from handoff_mq.remote.transit.port import Location, Transit
from handoff_mq.state.schema import Encoded
from handoff_mq.store.repository import Repository
from handoff_mq.telemetry.metrics import Count

log = logging.getLogger("handoff_mq")

Wanted = Sequence[tuple[Envelope, PayloadRef]]
"""Each envelope names the handoff and its sender."""


def _location(envelope: Envelope, role: Role, checkpoint: PayloadRef) -> Location:
    return Location.of(envelope.sender, envelope.id, role, checkpoint.sha256)


class Copies:
    """The only code that puts a payload in the transit or takes one from it."""

    def __init__(self, repository: Repository, payloads: Payloads, transit: Transit | None) -> None:
        self.has_transit = transit is not None
        self._repository = repository
        self._payloads = payloads
        self._transit = transit

    async def send_out(self, role: Role, wanted: Wanted) -> list[Refused | None]:
        """Copy payloads to the transit. Returns for each its damage in our store, if any."""
        if self._transit is None:
            raise ConfigError("a result must go to another service, and transit is not set")
        loaded = await asyncio.gather(*(self._load(one, role, ref) for one, ref in wanted))
        locations = [_location(envelope, role, ref) for envelope, ref in wanted]
        sound = {p: data for p, data in zip(locations, loaded, strict=True) if type(data) is bytes}
        await self._transit.put(await self._encrypted(sound))
        return [data if isinstance(data, Refused) else None for data in loaded]

    async def bring_home(self, role: Role, wanted: Wanted) -> list[Parts | None]:
        """Read payloads from the transit as parts to store, waiting out any outage.

        A copy that is lost or damaged gives None.
        """
        if (transit := self._transit) is None:
            return [None] * len(wanted)
        locations = [
            (_location(envelope, role, ref), ref.size + OVERHEAD) for envelope, ref in wanted
        ]
        copies = await with_retries(lambda: transit.get(locations), ENDLESS)
        return [
            None if data is None else await self._unpack(envelope, role, ref, data)
            for (envelope, ref), data in zip(wanted, copies, strict=True)
        ]

    async def put_bytes(self, envelope: Envelope, what: str, values: Mapping[bytes, bytes]) -> None:
        """Copy signals or prompts, which have no chunks, to the transit under their hashes."""
        if self._transit is None:
            raise ConfigError(f"a {what} must go to another service, and transit is not set")
        copies = {
            Location.of(envelope.sender, envelope.id, what, one): values[one] for one in values
        }
        await self._transit.put(await self._encrypted(copies))

    async def get_bytes(
        self, envelope: Envelope, what: str, digest: bytes, size: int
    ) -> bytes | None:
        """Read a signal or prompt, waiting out any outage. None if it is lost or damaged."""
        if (transit := self._transit) is None:
            return None
        location = Location.of(envelope.sender, envelope.id, what, digest)
        [copy] = await with_retries(lambda: transit.get([(location, size + OVERHEAD)]), ENDLESS)
        if copy is None or (data := self._decrypted(envelope, location, copy)) is None:
            return None
        return data if self._payloads.cipher.is_hash_of(digest, sha256(data).digest()) else None

    async def withdraw_state(self, envelope: Envelope) -> None:
        """Delete a state's copy, so that no receiver can accept an envelope still on its way."""
        if self._transit:
            location = _location(envelope, Role.SENT, envelope.checkpoint)
            await self._transit.delete(location.service, [location.name])

    async def _load(self, envelope: Envelope, role: Role, ref: PayloadRef) -> bytes | Refused:
        try:
            if role is Role.RESULT:
                self._payloads.signer.verify_ref(envelope.id, role, ref)
            return (await self._payloads.fetch(self._repository.load, envelope, role, ref)).data
        except Refused as damage:
            self._payloads.count_damage(envelope.channel, damage)
            return damage

    async def _unpack(
        self, envelope: Envelope, role: Role, ref: PayloadRef, copy: bytes
    ) -> Parts | None:
        if (data := self._decrypted(envelope, _location(envelope, role, ref), copy)) is None:
            return None
        try:
            chunks.verify(ref, data, self._payloads.cipher)
        except Refused:
            self._repository.metrics.count(Count.CHECKSUM_MISMATCH, envelope.channel)
            return None
        return (await self._payloads.pack_copy(Encoded(ref, data))).parts(envelope.id, role)

    async def _encrypted(self, copies: dict[Location, bytes]) -> dict[Location, bytes]:
        cipher = self._payloads.cipher
        if not cipher.key_id:
            return copies
        return await offload(lambda: {at: cipher.encrypt(at, data) for at, data in copies.items()})

    def _decrypted(self, envelope: Envelope, location: Location, copy: bytes) -> bytes | None:
        """None if it cannot be decrypted. It then counts as lost, and is sent again."""
        try:
            return self._payloads.cipher.decrypt(location, copy, envelope.key_id)
        except MissingKey as lack:
            log.error("%s: the copy of %s cannot be read: %s", envelope.channel, envelope.id, lack)
        except Refused:
            self._repository.metrics.count(Count.CHECKSUM_MISMATCH, envelope.channel)
        return None
