"""The sends that an attempt has staged, and what each is waiting to be saved with."""

import threading
from collections.abc import Collection, Iterable

from handoff_mq.errors import KeyConflict
from handoff_mq.outbox.outgoing import Outgoing

OUTSIDE = object()
"""The owner of a send that was staged outside any step."""


class Staging:
    """Holds the staged sends. Any thread may use it.

    A send's *owners* are the steps that may have staged it. It is saved with the record of the
    first of them to return, or with any checkpoint. It is dropped if they all raise before that.
    """

    def __init__(self, saved: Iterable[Outgoing]) -> None:
        self._sends = {send.envelope.id: send for send in saved}
        self._inherited = set(self._sends)
        self._owners: dict[str, set[object]] = {}
        self._lock = threading.Lock()

    def __contains__(self, handoff_id: str) -> bool:
        return handoff_id in self._sends

    def add(self, send: Outgoing, owners: Collection[object]) -> None:
        envelope = send.envelope
        with self._lock:
            first = self._sends.get(envelope.id)
            difference = send.difference(first.envelope) if first else ""
            if first and (send.keep_first or not difference):
                self._owners.get(envelope.id, set()).update(owners)
                return
            # An earlier attempt's send has not left, so running its code again may replace it.
            if first and envelope.id not in self._inherited:
                raise KeyConflict(envelope.channel, envelope.key, difference)
            self._inherited.discard(envelope.id)
            self._sends[envelope.id], self._owners[envelope.id] = send, set(owners)

    def unsaved(self, owner: object = None) -> list[Outgoing]:
        with self._lock:
            ids = [i for i, owners in self._owners.items() if owner is None or owner in owners]
            return [self._sends[i] for i in ids]

    def mark_saved(self, sends: Iterable[Outgoing]) -> None:
        with self._lock:
            for send in sends:
                self._sends[send.envelope.id] = send
                self._owners.pop(send.envelope.id, None)

    def abandon(self, owner: object) -> None:
        with self._lock:
            for send_id, owners in list(self._owners.items()):
                owners.discard(owner)
                if not owners:
                    del self._owners[send_id], self._sends[send_id]

    def withdraw(self, sends: Iterable[Outgoing]) -> None:
        with self._lock:
            for send in sends:
                del self._sends[send.envelope.id]

    def everything(self) -> list[Outgoing]:
        with self._lock:
            return list(self._sends.values())
