"""The store port and its implementations. A driver is imported when its store is opened."""

from handoff_mq.settings import Settings
from handoff_mq.store.port import Durability, Store


def make_store(settings: Settings) -> Store:
    if settings.store_kind == "sqlite":
        from handoff_mq.store.sqlite.store import SqliteStore

        return SqliteStore(settings.sqlite_path, settings.namespace)
    durability = None if settings.allow_data_loss else Durability()
    if settings.store_kind == "redis":
        from handoff_mq.store.redis.store import RedisStore

        return RedisStore(settings.store, settings.namespace, durability)
    from handoff_mq.store.postgres.store import PostgresStore

    return PostgresStore(settings.store, settings.namespace, durability)
