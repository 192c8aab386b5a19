"""A problem inside a state. It collects its own path while the walk that met it unwinds."""

from typing import Self

from handoff_mq.records.names import printable


class Fault(Exception):
    """A value cannot be stored, or stored bytes make no value. Never quotes the value."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.steps: list[str] = []
        """The parts of the path to the problem, with the innermost first."""

    def at_item(self, key: object) -> Self:
        shown = printable(repr(key), 80) if isinstance(key, str) else _brief(key)
        self.steps.append(f"[{shown}]")
        return self

    def at_field(self, name: str) -> Self:
        self.steps.append(f".{printable(name, 80)}")
        return self

    @property
    def path(self) -> str:
        return "state" + "".join(reversed(self.steps))


class Mismatch(Fault):
    """A value is sound, but does not fit the classes, types or constraints declared here."""


def _brief(key: object) -> str:
    return repr(key) if type(key) is int and abs(key) < 2**63 else f"<{type(key).__name__} key>"
