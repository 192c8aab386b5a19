"""The store port and its implementations. A driver is imported when its store is opened."""

from handoff_mq.settings import Settings
from handoff_mq.store.port import Store


def make_store(settings: Settings) -> Store:
    if settings.store_kind == "sqlite":
        from handoff_mq.store.sqlite.store import SqliteStore

        return SqliteStore(settings.sqlite_path, settings.namespace)
    if settings.store_kind == "redis":
        from handoff_mq.store.redis.store import RedisStore

        return RedisStore(settings.store, settings.namespace)
    from handoff_mq.store.postgres.store import PostgresStore

    return PostgresStore(settings.store, settings.namespace)
