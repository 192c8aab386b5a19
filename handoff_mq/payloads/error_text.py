"""Encrypts the text of errors and cancels in rows on their way into a store, and decrypts it again.

Only that text is touched. So a process with no key can still read a record and move it on.
"""

import base64
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import cbor2
from msgspec.structs import astuple, replace

from handoff_mq.errors import MissingKey
from handoff_mq.payloads.rules.encryption import Cipher
from handoff_mq.records import cbor, stored
from handoff_mq.records.execution import Execution
from handoff_mq.records.obituaries import Obituary
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import RECORD_KINDS, Record, from_row, to_row
from handoff_mq.records.rows import Change, Put, Row
from handoff_mq.records.status import ERASED, Refused
from handoff_mq.store.port import Store
from handoff_mq.waits.rules.mailbox import MAILBOXES

_MARK = "(encrypted; reading it needs encryption_keys)\n"
_OUR_OWN_WORDS = ("dead", "suspended", "receipt")
"""The events whose details are only a reason, a status or names."""

Convert = Callable[[str, Any], Any]
"""From a handoff's id and a text."""


def encrypt_text(cipher: Cipher, handoff_id: str, text: Any) -> Any:
    """The reason of an erase stays plain, since a relay with no key acts on it."""
    if not (cipher.key_id and text and type(text) is str):
        return text
    if text == ERASED or text.startswith(_MARK):
        return text
    return _MARK + base64.b64encode(cipher.encrypt((handoff_id, "text"), text.encode())).decode()


def _decrypt_text(cipher: Cipher, handoff_id: str, text: Any) -> Any:
    """What cannot be read stays as it is, and says so itself."""
    if type(text) is str and text.startswith(_MARK):
        with suppress(MissingKey, Refused, ValueError):
            data = base64.b64decode(text.removeprefix(_MARK))
            return cipher.decrypt((handoff_id, "text"), data, is_required=True).decode()
    return text


def encrypted(cipher: Cipher, change: Change) -> Change:
    if not cipher.key_id:
        return change
    convert = partial(encrypt_text, cipher)
    return change._replace(puts=[Put(_converted(row, convert), old) for row, old in change.puts])


def _converted(row: Row, convert: Convert) -> Row:
    """A damaged row passes as it is, for its reader to report."""
    with suppress(Refused, AttributeError, LookupError, TypeError):
        if row.kind in RECORD_KINDS and row.body:
            record = from_row(row)
            if texts := _texts(record, partial(convert, row.id)):
                return row._replace(body=to_row(record.changed(**texts)).body)
        elif row.queue == MAILBOXES.name:
            if cancel := (fields := cbor.loads(row.body)).get(stored.CANCEL_KEY):
                cancel[0] = convert(row.id, cancel[0])
                return row._replace(body=cbor2.dumps(fields))
        elif Queue.named(row.queue).stage == stored.OBITUARY_CHORE:
            obituary = Obituary(*cbor.loads(row.body))
            obituary = replace(obituary, detail=convert(obituary.id, obituary.detail))
            return row._replace(body=cbor2.dumps(astuple(obituary)))
    return row


def _texts(record: Record, convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Those of the record's fields that hold the application's text, converted."""
    fields: dict[str, Any] = {
        "detail": convert(record.detail),
        "history": tuple(
            one if one.what in _OUR_OWN_WORDS else one._replace(detail=convert(one.detail))
            for one in record.history
        ),
    }
    if isinstance(record, Execution):
        error, cancel, ending = record.result_error, record.cancel, record.ending
        fields |= {
            "result_error": [*error[:1], *map(convert, error[1:])],
            "waits": tuple(one._replace(problem=convert(one.problem)) for one in record.waits),
            "cancel": cancel and cancel._replace(reason=convert(cancel.reason)),
            "ending": ending and ending._replace(detail=convert(ending.detail)),
            "failed_step": convert(record.failed_step),
            "reruns": tuple(map(convert, record.reruns)),
        }
    return {name: value for name, value in fields.items() if value}


class EncryptingStore:
    """Stands in for a store, and passes on any of its calls."""

    def __init__(self, store: Store, cipher: Cipher) -> None:
        self._store = store
        self._cipher = cipher

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._store, name)
        if name not in ("claim", "read", "scan", "newest", "overdue"):
            return found

        async def rows(*args: Any, **kwargs: Any) -> list[Row]:
            convert, mark = partial(_decrypt_text, self._cipher), _MARK.encode()
            read = await found(*args, **kwargs)
            return [_converted(row, convert) if mark in row.body else row for row in read]

        return rows

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        return await self._store.write([encrypted(self._cipher, one) for one in changes])
