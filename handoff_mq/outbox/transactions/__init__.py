"""Joins a caller's own transaction. We never commit, roll back or close what is theirs.

An adapter, and so its library, is imported only when a `tx` of that library is passed.
"""

from functools import cache
from importlib import import_module
from typing import Any

from handoff_mq.concurrency.threads import Caller
from handoff_mq.errors import TransactionError
from handoff_mq.outbox.access import Access, OwnStore

_LIBRARIES = {
    "sqlite3": "sqlite",
    "asyncpg": "asyncpg",
    "psycopg": "psycopg",
    "psycopg_pool": "psycopg",
    "psycopg2": "psycopg2",
    "sqlalchemy": "sqlalchemy",
    "django": "django",
    "redis": "redis",
}


@cache
def _adapter(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


def library_of(cls: type) -> str | None:
    """The name of the adapter for a class."""
    packages = (str(base.__module__).partition(".")[0] for base in cls.__mro__)
    return next(filter(None, map(_LIBRARIES.get, packages)), None)


def holds_locks(tx: object) -> bool:
    """Whether it is a SQL transaction. A Redis pipeline holds none."""
    return tx is not None and library_of(type(tx)) != "redis"


async def join(own: OwnStore, tx: Any, caller: Caller) -> Access:
    """`caller` is where the blocking calls on `tx` must run."""
    if adapter := library_of(type(tx)):
        access: Access = await _adapter(adapter).join(own, tx, caller)
        return access
    raise TransactionError(
        f"tx cannot be a {type(tx).__module__}.{type(tx).__qualname__}; it takes a connection of "
        "sqlite3, asyncpg, psycopg, psycopg2 or Django, a SQLAlchemy session or connection, "
        "or a Redis pipeline"
    )
