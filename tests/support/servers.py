"""Talks to a store's server directly, as its administrator would."""

import sqlite3
from contextlib import closing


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
    """Each record and part that a namespace holds, apart from the notes of processes."""
    if url.startswith("redis"):
        keys = [key.partition(":")[2] for key in redis(url, "KEYS", f"{{{namespace}}}:*")]
        own = ("schema", "identity", "queues")
        return [key for key in keys if key not in own and "process" not in key]
    records = f"SELECT id, kind FROM {namespace}_records WHERE kind <> 'process'"
    return sql(url, f"{records} UNION ALL SELECT id, name FROM {namespace}_parts")
