"""Signals and cancels on their way to the service that runs a handoff, and its answers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from handoff_mq.records import stored, wire


class SignalRef(NamedTuple):
    """A signal, whose value is in the transit."""

    name: str
    token: int
    sha256: bytes
    size: int
    is_json: bool
    answers: str = ""


class Requests(NamedTuple):
    """The field `requests` of an envelope."""

    signals: Sequence[SignalRef]
    cancel: Sequence[Any]
    """The reason and `chain`, or nothing."""

    def to_map(self) -> dict[str, Any]:
        return _to_map(self.signals, list(self.cancel))

    @classmethod
    def from_map(cls, fields: Mapping[str, Any]) -> "Requests":
        """Raises `Refused`."""
        signals, cancel = fields.get(stored.SIGNALS_KEY, []), fields.get(stored.CANCEL_KEY, [])
        is_sound = _are_arrays_of(signals, str, int, bytes, int, bool) and (
            cancel == [] or _are_arrays_of([cancel], str, bool)
        )
        wire.require(is_sound, "the envelope's requests are malformed")
        return cls([SignalRef(*one[: len(SignalRef._fields)]) for one in signals], cancel[:2])


class Verdicts(NamedTuple):
    """The field `verdicts` of a receipt."""

    signals: Sequence[Sequence[Any]]
    """The name and token of each, and whether it won."""
    cancel: Sequence[Any]
    """The `chain` that was asked for and whether the cancel won, or nothing."""

    def to_map(self) -> dict[str, Any]:
        return _to_map(self.signals, list(self.cancel))

    @classmethod
    def from_map(cls, fields: Mapping[str, Any]) -> "Verdicts":
        return cls(fields.get(stored.SIGNALS_KEY, []), fields.get(stored.CANCEL_KEY, []))


def are_verdicts(fields: Mapping[str, Any]) -> bool:
    signals, cancel = Verdicts.from_map(fields)
    is_cancel_sound = cancel == [] or _are_arrays_of([cancel], bool, bool)
    return is_cancel_sound and _are_arrays_of(signals, str, int, bool)


def _to_map(signals: Sequence[Sequence[Any]], cancel: list[Any]) -> dict[str, Any]:
    fields = {stored.SIGNALS_KEY: list(map(list, signals)), stored.CANCEL_KEY: cancel}
    return {key: value for key, value in fields.items() if value}


def _are_arrays_of(arrays: object, *types: type) -> bool:
    return type(arrays) is list and all(
        type(one) is list and tuple(map(type, one[: len(types)])) == types for one in arrays
    )
