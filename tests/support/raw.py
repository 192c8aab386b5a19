"""Reads a store past the library, as someone with a copy of it would."""

import asyncio
import sqlite3
import subprocess
from contextlib import closing

import asyncpg
import redis.asyncio
import zstandard

from tests.support import servers


async def tables(mq):
    """The bodies of its rows and its parts, each by id and kind or name."""
    settings = mq._engine.settings
    queries = (
        f'SELECT id, kind, body FROM "{settings.namespace}_records"',
        f'SELECT id, name, data FROM "{settings.namespace}_parts"',
    )
    if settings.store_kind == "redis":
        return await _hashes(settings)
    if settings.store_kind == "sqlite":
        with closing(sqlite3.connect(settings.sqlite_path)) as db:
            found = [db.execute(query).fetchall() for query in queries]
    else:
        db = await asyncpg.connect(settings.store)
        found = [await db.fetch(query) for query in queries]
        await db.close()
    return [{(id_, name): data for id_, name, data in table} for table in found]


async def _hashes(settings):
    rows, parts = {}, {}
    async with redis.asyncio.from_url(settings.store) as client:
        async for key in client.scan_iter(f"{{{settings.namespace}}}:*", 10_000, "hash"):
            _, what, *names = key.decode().split(":")
            if what == "row":
                if body := await client.hget(key, "body"):  # or it has just been pruned
                    rows[tuple(names)] = body
            elif what == "parts":
                found = await client.hgetall(key)
                parts |= {(names[0], name.decode()): data for name, data in found.items()}
    return rows, parts


async def parts(mq, prefix=""):
    return {key: data for key, data in (await tables(mq))[1].items() if key[1].startswith(prefix)}


async def size(mq):
    return sum(len(name) + len(data) for (_, name), data in (await parts(mq)).items())


async def leftovers(mq):
    """All but the cells that processes keep for each other."""
    settings = mq._engine.settings
    return await asyncio.to_thread(servers.contents, settings.store, settings.namespace)


async def everything(mq, *, with_keys=False):
    """All its bytes, with chunks expanded. For SQLite that includes the free space of its files."""
    rows, found = await tables(mq)
    cipher, settings = mq._engine.payloads.cipher, mq._engine.settings
    values = [cipher.decrypt(key, data) if with_keys else data for key, data in found.items()]
    values = [
        zstandard.decompress(v) if v.startswith(zstandard.FRAME_HEADER) else v for v in values
    ]
    if with_keys:
        opened = await mq._engine.repository().rows(list({id_ for id_, _ in rows}))
        values += [row.body for row in opened]
    if settings.store_kind == "sqlite":
        values += [_files(settings.sqlite_path)]
    return b"\n".join([repr([*rows, *found]).encode(), *rows.values(), *values])


def _files(path):
    """By another process, since closing a file here would drop this one's locks on it."""
    return subprocess.check_output(["cat", path, *path.parent.glob(f"{path.name}-wal")])
