"""`ctx.uuid`: the same in every replay, until a step that used it is undone.

A provider answers an idempotency key with what it did the first time, and that was taken back.
"""

from contextlib import suppress
from itertools import count
from uuid import UUID

from handoff_mq.records.names import derive_id
from handoff_mq.steps.journal import Entry
from handoff_mq.steps.open_steps import OpenStep


class Uuids:
    """Those that one attempt has given out."""

    def __init__(self, origin: str, entries: list[Entry]) -> None:
        self._origin = origin
        self._spent = {one for entry in entries if not entry.undo for one in entry.uuids}
        self._askers: dict[UUID, set[str]] = {}

    def named(self, name: str, inside: OpenStep | None) -> UUID:
        names = (derive_id("", self._origin, "uuid", name, *["again"] * n) for n in count())
        uuid = next(u for one in names if (u := UUID(one, version=4)).hex not in self._spent)
        self._askers.setdefault(uuid, set()).update(inside.path if inside else ())
        return uuid

    def used_by(self, step: OpenStep) -> list[str]:
        """Those that its function has asked for, or was given in any form that can be read."""
        call, given = step.call, ""
        with suppress(Exception):  # of some object's `__repr__`
            given = repr([call.function, [one.value for one in call.made.members.values()]])
        return [
            uuid.hex
            for uuid, askers in self._askers.copy().items()
            if call.name in askers or str(uuid) in given or uuid.hex in given
        ]
