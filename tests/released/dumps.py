"""Copies stores, transits and queues to plain data and back, with none of the library's code.

A dump is made in `NAMESPACE`. Loading renames that, since tests share their servers. It occurs
only in the names of tables, keys, folders and queues, and never in the stored bytes.
"""

import json
import re
import sqlite3
import subprocess
import uuid
from contextlib import closing
from pathlib import Path

import aio_pika
import psycopg
import redis

from tests.support.servers import sql

NAMESPACE = "released_sample"


def kind_of(url):
    return url.partition(":")[0].replace("postgresql", "postgres")


def another_store(url):
    """A second store of the same kind, as a separate service has."""
    if kind_of(url) == "sqlite":
        return f"{url}.{uuid.uuid4().hex}"
    server = url.rpartition("/")[0]
    if kind_of(url) == "redis":
        return f"{server}/1"
    name = f"d{uuid.uuid4().hex}"
    sql(url, f"CREATE DATABASE {name}")
    return f"{server}/{name}"


def transit_beside(store_url, folder):
    """The samples of Redis have a Redis transit, and the others a folder."""
    is_redis = kind_of(store_url) == "redis"
    return f"{store_url.rpartition('/')[0]}/2" if is_redis else f"file://{folder}/transit"


def dump(url):
    """SQL text for a database, and a map for Redis or a folder."""
    match kind_of(url):
        case "sqlite":
            with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
                return "\n".join(database.iterdump())
        case "postgres":
            from integration.servers.programs import find

            command = [find("pg_dump"), "--inserts", "--no-owner", "--no-privileges", url]
            text = subprocess.check_output(command, text=True)
            # These are psql's own commands, and settings that an older server may not know.
            return re.sub(r"(?m)^(\\.*|SET \w+_timeout = 0;)\n", "", text)
        case "redis":
            with redis.from_url(url) as client:
                return {key.decode(): _redis_value(client, key) for key in sorted(client.keys())}
        case "file":
            folder = Path(url.removeprefix("file://"))
            files = sorted(path for path in folder.rglob("*") if path.is_file())
            return {str(path.relative_to(folder)): path.read_bytes().hex() for path in files}


def _redis_value(client, key):
    match kind := client.type(key).decode():
        case "string":
            return kind, client.get(key).decode()
        case "hash":
            return kind, {name.decode(): data.hex() for name, data in client.hgetall(key).items()}
        case "zset":
            return kind, {m.decode(): at for m, at in client.zrange(key, 0, -1, withscores=True)}
        case "set":
            return kind, sorted(member.decode() for member in client.smembers(key))
    raise ValueError(f"cannot dump the {kind} {key}")


def load(url, dumped, namespace):
    dumped = _renamed(dumped, namespace)
    match kind_of(url):
        case "sqlite":
            with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
                database.execute("PRAGMA journal_mode = WAL")
                database.executescript(dumped)
        case "postgres":
            with psycopg.connect(url) as database:
                database.execute(dumped)
        case "redis":
            with redis.from_url(url) as client, client.pipeline() as writes:
                for key, (kind, value) in dumped.items():
                    if kind == "hash":
                        writes.hset(key, mapping={n: bytes.fromhex(v) for n, v in value.items()})
                    elif kind == "zset":
                        writes.zadd(key, value)
                    elif kind == "set":
                        writes.sadd(key, *value)
                    else:
                        writes.set(key, value)
                writes.execute()
        case "file":
            for name, data in dumped.items():
                path = Path(url.removeprefix("file://"), name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(bytes.fromhex(data))


def contents(kind, dumped):
    """Of a dumped store of format 1: the fields of each row, and each part's name and bytes."""
    if kind == "redis":
        values = [(*key.split(":", 2)[1:], value) for key, (_, value) in dumped.items()]
        due = {m: at for of, *rest in values if of == "queue" for m, at in rest[1].items()}
        rows = [
            (*member.split(":"), bytes.fromhex(row["queue"]).decode(), due[member], row["body"])
            for member, row in (rest for of, *rest in values if of == "record")
        ]
        parts = [part for of, *rest in values if of == "parts" for part in rest[1].items()]
    else:
        data, text = r""" ?(?:X'|'\\x)(\w*)'""", " ?'([^']+)',"
        rows = re.findall(rf"""_records"? VALUES ?\({text * 3} ?(\d+),[^,]+,[^,]+,{data}""", dumped)
        parts = re.findall(rf"""_parts"? VALUES ?\('\w+',{text}{data}""", dumped)
    rows = [(*row, int(due_at), None, 1, bytes.fromhex(body)) for *row, due_at, body in rows]
    return rows, [(name, bytes.fromhex(data)) for name, data in parts]


def _renamed(dumped, namespace):
    return json.loads(json.dumps(dumped).replace(NAMESPACE, namespace))


async def take_queues(rabbit):
    """Deletes each durable queue, and returns its arguments and the messages that it held."""
    listed = rabbit.control("list_queues", "name", "durable", "arguments", "--formatter", "json")
    queues = {}
    async with await aio_pika.connect(rabbit.url) as connection:
        channel = await connection.channel()
        for found in filter(lambda found: found["durable"], json.loads(listed)):
            queue, messages = await channel.get_queue(found["name"]), []
            while message := await queue.get(fail=False):
                await message.ack()
                messages.append(_plain(message))
            await queue.delete(if_unused=False, if_empty=False)
            arguments = {name: value for name, _, value in found["arguments"]}
            queues[found["name"]] = {"arguments": arguments, "messages": messages}
    return queues


def _plain(message):
    names = ("content_type", "delivery_mode", "message_id", "expiration")
    # The headers that start with x- are the broker's own.
    headers = {name: value for name, value in message.headers.items() if name[:2] != "x-"}
    properties = {name: getattr(message, name) for name in names} | {"headers": headers}
    return {"body": message.body.hex(), "properties": properties}


async def load_queues(channel, dumped, namespace):
    for name, queue in _renamed(dumped, namespace).items():
        await channel.declare_queue(name, durable=True, arguments=queue["arguments"])
        for message in queue["messages"]:
            again = aio_pika.Message(bytes.fromhex(message["body"]), **message["properties"])
            await channel.default_exchange.publish(again, routing_key=name)
