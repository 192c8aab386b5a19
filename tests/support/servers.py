"""Talks to a store's server directly, as its administrator would."""

import sqlite3
from contextlib import closing

from handoff_mq.records.queues import Queue


def sql(url, statement):
    if url.startswith("sqlite"):
        path = url.removeprefix("sqlite:///")
        connection = sqlite3.connect(path, isolation_level=None, timeout=30)
    else:
        import psycopg

        connection = psycopg.connect(url, autocommit=True)
    with closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def redis(url, *command):
    from redis import from_url

    with from_url(url, decode_responses=True) as client:
        return client.execute_command(*command)


def names_in(url, prefix):
    """The tables, functions or keys of the namespaces that start with `prefix`."""
    if url.startswith("redis"):
        return redis(url, "KEYS", f"{{{prefix}*")
    names = "SELECT relname AS name FROM pg_class UNION SELECT proname FROM pg_proc"
    if url.startswith("sqlite"):
        names = "SELECT name FROM sqlite_master"
    return sql(url, f"SELECT name FROM ({names}) AS found WHERE name LIKE '{prefix}%'")


def contents(url, namespace):
    """Each row and part that a namespace holds, but for the cells that expire by themselves."""
    if url.startswith("redis"):
        keys = [key.partition(":")[2] for key in redis(url, "KEYS", f"{{{namespace}}}:*")]
        queues = [key for key in keys if key.startswith("due:")]
        queues = [key for key in queues if not Queue.named(key[4:]).is_transient]
        rows = [
            key for key in keys if key.startswith("row:") and not _is_transient(url, namespace, key)
        ]
        return (
            queues
            + rows
            + [key for key in keys if key.startswith(("parts:", "labels", "expiring"))]
        )
    rows = sql(url, f"SELECT id, kind, queue FROM {namespace}_records")
    kept = [(id_, kind) for id_, kind, queue in rows if not Queue.named(queue).is_transient]
    return kept + sql(url, f"SELECT id, name FROM {namespace}_parts")


def _is_transient(url, namespace, key):
    queue = redis(url, "HGET", f"{{{namespace}}}:{key}", "queue")
    return queue is None or Queue.named(queue).is_transient
