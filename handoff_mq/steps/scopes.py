"""`ctx.scope`: a name that is put before those of the steps, waits and agent runs inside it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from handoff_mq.records.names import Key, check_key


class NameScope(NamedTuple):
    """The prefix in force. It holds for one attempt, and not for a publisher inside it."""

    owner: object = None
    prefix: str = ""
    is_loose: bool = False
    """A framework keeps its own record of this code, so a replay may not run it again."""

    def name(self, own: Key, what: str = "step name") -> str:
        return check_key(self.prefix + check_key(own, what), what)


_NONE = NameScope()
_current: ContextVar[NameScope] = ContextVar("handoff_mq_name_scope", default=_NONE)


def current(owner: object) -> NameScope:
    scope = _current.get()
    return scope if scope.owner is owner else _NONE


def left(owner: object) -> AbstractContextManager[None]:
    """Returns a block with no prefix, for names that have theirs already."""
    return _inside(current(owner)._replace(owner=owner, prefix=""))


def entered(
    owner: object, name: Key | None = None, *, is_loose: bool = False
) -> AbstractContextManager[None]:
    outer = current(owner)
    prefix = outer.prefix if name is None else outer.name(name, "scope's name") + "/"
    return _inside(NameScope(owner, prefix, is_loose or outer.is_loose))


@contextmanager
def _inside(scope: NameScope) -> Iterator[None]:
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)
