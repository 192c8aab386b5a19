"""Encrypts the text of errors and cancels in rows on their way into a store, and decrypts it again.

Only that text is touched. So a process with no key can still read a record and move it on.
"""

import base64
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import cbor2

from handoff_mq.errors import MissingKey
from handoff_mq.payloads.rules.encryption import Cipher
from handoff_mq.records import cbor, stored
from handoff_mq.records.obituaries import Obituary
from handoff_mq.records.records import RECORD_KINDS
from handoff_mq.records.rows import Change, Put, Row
from handoff_mq.records.status import ERASED, Refused
from handoff_mq.store.port import Store
from handoff_mq.waits.rules.mailbox import MAILBOXES

_MARK = "(encrypted; reading it needs encryption_keys)\n"
_HAS_MARK = re.compile(re.escape(_MARK.encode()))
_HAS_TEXT = re.compile(rb"detail|history|result_error|waits|cancel|ending|failed_step|reruns")
_OUR_OWN_WORDS = ("dead", "suspended", "receipt")
"""The events whose details are only a reason, a status or names."""
_DETAIL, _PROBLEM = stored.EVENT.index("detail"), stored.WAIT.index("problem")
_IN_TRAILER = {"cancel": stored.CANCEL.index("reason"), "ending": stored.ENDING.index("detail")}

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
    puts = [Put(_converted(row, _HAS_TEXT, convert), expect) for row, expect in change.puts]
    return change._replace(puts=puts)


def _converted(row: Row, sign: re.Pattern[bytes], convert: Convert) -> Row:
    """A damaged row passes as it is, for its reader to report."""
    with suppress(Refused, AttributeError, LookupError, TypeError):
        if row.kind in RECORD_KINDS:
            if sign.search(row.body):
                return row._replace(body=_record(row.body, partial(convert, row.id)))
        elif row.queue == MAILBOXES.name:
            if cancel := (fields := cbor.loads(row.body)).get(stored.CANCEL_KEY):
                cancel[0] = convert(row.id, cancel[0])
                return row._replace(body=cbor2.dumps(fields))
        elif f"/{stored.OBITUARY_BOARD}" in row.queue and row.kind == "process":
            facts, at = cbor.loads(row.body), Obituary.__struct_fields__.index("detail")
            facts[at] = convert(facts[0], facts[at])
            return row._replace(body=cbor2.dumps(facts))
    return row


def _record(body: bytes, convert: Callable[[Any], Any]) -> bytes:
    fields, rest = cbor.loads_first(body)
    if "detail" in fields:
        fields["detail"] = convert(fields["detail"])
    if error := fields.get("result_error"):
        error[1:] = map(convert, error[1:])
    for event in fields.get("history", ()):
        if event[1] not in _OUR_OWN_WORDS:
            event[_DETAIL] = convert(event[_DETAIL])
    if _HAS_TEXT.search(rest):
        trailer, rest = cbor.loads_first(rest)
        for wait in trailer.get("waits", ()):
            wait[_PROBLEM] = convert(wait[_PROBLEM])
        for key in _IN_TRAILER.keys() & trailer.keys():
            trailer[key][_IN_TRAILER[key]] = convert(trailer[key][_IN_TRAILER[key]])
        if "failed_step" in trailer:
            trailer["failed_step"] = convert(trailer["failed_step"])
        if "reruns" in trailer:
            trailer["reruns"] = list(map(convert, trailer["reruns"]))
        rest = cbor2.dumps(trailer) + rest
    return cbor2.dumps(fields) + rest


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
            convert = partial(_decrypt_text, self._cipher)
            return [_converted(row, _HAS_MARK, convert) for row in await found(*args, **kwargs)]

        return rows

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        return await self._store.write([encrypted(self._cipher, one) for one in changes])
