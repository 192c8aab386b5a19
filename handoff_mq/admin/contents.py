"""A handoff's states and result, as plain data that needs none of the application's classes."""

import base64
from typing import Any

from handoff_mq.errors import MissingKey
from handoff_mq.payloads.fetching import Fetcher
from handoff_mq.payloads.packed import Role, head_name, role_of
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import PayloadRef
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import Record
from handoff_mq.records.status import Kind, Reason, Refused
from handoff_mq.state.faults import Fault
from handoff_mq.state.outline import outline
from handoff_mq.store.repository import Repository


async def states(repository: Repository, payloads: Payloads, record: Record) -> dict[str, Any]:
    """The state that the handoff would go on with and, if that is a later one, the sent one too."""
    sent = await _read(repository, payloads, record, Role.SENT, record.envelope.checkpoint)
    is_consumer = isinstance(record, Execution) and record.kind is Kind.CONSUMER
    if not (isinstance(record, Execution) and is_consumer and role_of(record) is not Role.SENT):
        return sent | {"state_is": "as it was sent"}
    latest = await _read(repository, payloads, record, role_of(record), record.latest)
    which = (
        f"of checkpoint {record.checkpoints[-1].number}" if record.checkpoints else "as refreshed"
    )
    return latest | {"state_is": which, "sent": sent}


async def result(
    repository: Repository, payloads: Payloads, execution: Execution
) -> dict[str, Any]:
    """Of an execution that has completed."""
    if execution.result_error:
        return {
            "result_error": "it could not be stored: {} ({}, {})".format(*execution.result_error)
        }
    if execution.result is None:
        return {"result_error": execution.detail} if execution.reason else {"result": None}
    found = await _read(repository, payloads, execution, Role.RESULT, execution.result)
    return (
        {"result": found["state"]} if "state" in found else {"result_error": found["state_error"]}
    )


def plain(data: bytes) -> Any:
    """A step's value."""
    try:
        return outline(data)
    except Fault as fault:
        return f"(unreadable: {fault.problem})"


async def _read(
    repository: Repository, payloads: Payloads, record: Record, role: Role, ref: PayloadRef
) -> dict[str, Any]:
    """The value; or its bytes, if they make none."""
    try:
        if role is not Role.SENT:
            payloads.signer.verify_ref(record.envelope.id, role, ref)
        elif not (isinstance(record, Delivery) and record.is_quarantined):
            payloads.signer.verify(record.envelope)
        data = (await payloads.fetch(repository.load, record.envelope, role, ref)).data
    except MissingKey as lack:
        return {"state_error": str(lack), "bytes_base64": ""}
    except Refused as damage:
        key = record.envelope.id, head_name(role, ref)
        data = await Fetcher(repository.load, payloads.cipher).remains(key, ref)
        return {"state_error": damage.detail, "bytes_base64": _base64(data)}
    if record.reason is Reason.BAD_SIGNATURE:
        return {"state_error": record.detail, "bytes_base64": _base64(data)}
    try:
        return {"state": outline(data)} if ref.version else {"bytes_base64": _base64(data)}
    except Fault as fault:
        return {"state_error": fault.problem, "bytes_base64": _base64(data)}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
