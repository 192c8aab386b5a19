"""`ctx.scope`: a name that is put before those of the steps, waits and agent runs inside it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from handoff_mq.records.names import Key, check_key


class Scope(NamedTuple):
    """Holds for one attempt, and not for a publisher that is called inside it."""

    owner: object = None
    prefix: str = ""
    is_loose: bool = False
    """A framework keeps its own record of this code, so a replay may not run it again."""

    def name(self, own: Key, what: str = "step name") -> str:
        return check_key(self.prefix + check_key(own, what), what)


_NONE = Scope()
_current: ContextVar[Scope] = ContextVar("handoff_mq_name_scope", default=_NONE)


def current(owner: object) -> Scope:
    scope = _current.get()
    return scope if scope.owner is owner else _NONE


def left(owner: object) -> AbstractContextManager[None]:
    """For a name that has its prefix already."""
    return _inside(current(owner)._replace(owner=owner, prefix=""))


def entered(
    owner: object, name: Key | None = None, *, is_loose: bool = False
) -> AbstractContextManager[None]:
    outer = current(owner)
    prefix = outer.prefix if name is None else outer.name(name, "scope's name") + "/"
    return _inside(Scope(owner, prefix, is_loose or outer.is_loose))


@contextmanager
def _inside(scope: Scope) -> Iterator[None]:
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)
