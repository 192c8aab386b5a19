"""An erased child's result, which its parent keeps for as long as it may be replayed."""

from collections.abc import Sequence
from typing import Any

from handoff_mq.errors import HandoffFailed
from handoff_mq.execution.results import read_result
from handoff_mq.model import stored
from handoff_mq.model.envelope import Envelope, PayloadRef
from handoff_mq.model.execution import Execution
from handoff_mq.model.records import Record
from handoff_mq.model.rows import PartKey, Parts
from handoff_mq.model.status import Refused
from handoff_mq.outbox.route import Route
from handoff_mq.state.schema import Encoded
from handoff_mq.storage.packed import Role
from handoff_mq.storage.payloads import Payloads
from handoff_mq.storage.pools import Load


def key(parent: str, child: str) -> PartKey:
    return parent, stored.ANSWER_PART + child


async def keep(load: Load, payloads: Payloads, child: Record) -> Parts:
    """The result keeps its own signature, so an erase needs no signing key."""
    envelope, place = child.envelope, key(child.envelope.parent or "", child.envelope.id)
    ref, error = (child.result, child.result_error) if type(child) is Execution else (None, ())
    try:
        data = (await payloads.fetch(load, envelope, Role.RESULT, ref)).data if ref else b""
    except Refused:  # the parent could not have read it again either
        return {}
    return {place: payloads.seal(place, [ref, data, error])}


async def read(
    load: Load, payloads: Payloads, route: Route, envelope: Envelope, loss: HandoffFailed
) -> Any:
    """What `read_result` gave before an erase. Raises `loss` if no erase has kept anything."""
    [part] = await load([place := key(envelope.parent or "", envelope.id)], 0)
    if part is None:
        raise loss
    try:
        fields, data, error = payloads.unseal(place, part, trusting=True)[:3]
    except Refused as damage:
        raise HandoffFailed(damage.reason, damage.detail) from damage
    ref, parts = fields and PayloadRef(*fields), {}
    if ref:
        parts = (await payloads.pack_copy(Encoded(ref, data))).parts(envelope.id, Role.RESULT)

    async def load_kept(keys: Sequence[PartKey], _size: int) -> list[bytes | None]:
        return list(map(parts.get, keys))

    child = Execution.accepted(envelope, 0)._replace(result=ref, result_error=error)
    return await read_result(load_kept, payloads, route, child)
