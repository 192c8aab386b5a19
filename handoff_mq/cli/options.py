"""Options that several commands share, read as people type and paste them."""

import asyncio
import gc
import inspect
import re
import sys
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime, timedelta
from functools import wraps
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

from handoff_mq.cli.output import fail
from handoff_mq.errors import ConfigError, HandoffError
from handoff_mq.mq import HandoffMQ, engine_of
from handoff_mq.records.durations import age_to_ms
from handoff_mq.records.names import check_id, check_key, check_name, derive_id

T = TypeVar("T")

_STORE_HELP = "The store. Default: HANDOFF_MQ_STORE, then sqlite:///handoff_mq.db"
_BROKER_HELP = "The broker. Default: HANDOFF_MQ_BROKER, then embedded"
_NAMESPACE_HELP = "Default: HANDOFF_MQ_NAMESPACE, then handoff_mq"

Store = Annotated[str | None, typer.Option(metavar="URL", help=_STORE_HELP)]
Broker = Annotated[str | None, typer.Option(metavar="URL", help=_BROKER_HELP)]
Namespace = Annotated[str | None, typer.Option(metavar="NAME", help=_NAMESPACE_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


GROUP: Any = object()
"""The default of a command's parameter that stands for several options. See `with_groups`."""


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets commands share a group of options, which Typer cannot do by itself.

    A parameter whose default is `GROUP` is annotated with a named tuple of options. Typer sees the
    tuple's fields in that parameter's place, and the command is given them as one tuple.
    """
    own = inspect.signature(command).parameters
    groups = {name: one.annotation for name, one in own.items() if one.default is GROUP}
    spread: dict[str, inspect.Parameter] = {}
    for name, one in own.items():
        spread |= inspect.signature(groups[name]).parameters if name in groups else {name: one}

    @wraps(command)
    def gather(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(*(given.pop(field) for field in group._fields))
        command(**given)

    vars(gather)["__signature__"] = inspect.Signature(list(spread.values()))
    return gather


class Target(NamedTuple):
    """The group of options that says which store, broker and namespace a command works on."""

    store: Store = None
    broker: Broker = None
    namespace: Namespace = None

    def mq(self) -> HandoffMQ:
        return HandoffMQ(self.store, self.broker, namespace=self.namespace)

    def connect(self) -> HandoffMQ:
        """As `mq`, for a command that needs a store to be there, and must not create one."""
        mq = self.mq()
        engine_of(mq).creates_store = False
        return mq


def run(mq: HandoffMQ, work: Callable[[], Awaitable[T]]) -> T:
    """Run a command's work and close `mq`. Its arguments were accepted, so an error exits 1."""

    async def then_close() -> T:
        try:
            return await work()
        finally:
            await mq.close()

    try:
        import uvloop

        new_loop: Callable[[], asyncio.AbstractEventLoop] = uvloop.new_event_loop
    except ImportError:
        new_loop = asyncio.new_event_loop
    gc.freeze()  # collecting what has been imported, at exit, is a quarter of a short command
    try:
        with asyncio.Runner(loop_factory=new_loop) as runner:
            return runner.run(then_close())
    except HandoffError as error:
        fail(error, 1)


def age(text: str, name: str) -> timedelta:
    return timedelta(milliseconds=age_to_ms(text, name))


def parse_age(text: str | None, name: str) -> timedelta | datetime | None:
    """A duration, or an ISO date and time, which is local unless it names a zone."""
    if text is None:
        return None
    cleaned = text.strip().strip("\"'")
    if not re.match(r"\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d{2}", cleaned):
        return age(re.sub(r"(?i)\s+ago$", "", cleaned), name)
    year_first = r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
    iso = re.sub(year_first, lambda m: f"{m[1]}-{m[2]:0>2}-{m[3]:0>2}", cleaned)
    iso = re.sub(r"\s*(UTC|GMT|Z)$", "+00:00", iso.upper())
    iso = re.sub(r"^(.{10})(?:T|,?\s+)(\d\d?):", lambda m: f"{m[1]} {m[2]:0>2}:", iso)
    try:
        return datetime.fromisoformat(re.sub(r"\s+(?=[+-]\d)", "", iso)).astimezone()
    except ValueError:
        forms = "a duration, or a date with the year first such as 2026-01-31 14:00"
        raise ConfigError(f"{name} takes {forms}, not {text!r}") from None


def parse_handoff(words: Sequence[str], *, is_id_allowed: bool = True) -> str:
    """The id that these words name: by itself, or as a channel and a key."""
    match words:
        case [channel, key]:
            return derive_id(check_name(channel, "channel"), check_key(key))
        case [pasted] if is_id_allowed:
            return parse_ids([pasted])[0]
    raise ConfigError("give a handoff's id, or its channel and key")


def parse_ids(arguments: Sequence[str]) -> list[str]:
    """Ids with any usual separators, quotes or brackets. `-` reads more from standard input."""
    text = " ".join(standard_input() if argument == "-" else argument for argument in arguments)
    words = re.split(r"""[\s,;|\[\]()"'`\u200b\u2018\u2019\u201c\u201d\ufeff]+""", text)
    ids = [check_id(word) for word in words if word.lower() not in ("", "-", "id", "ids")]
    if arguments and not ids:
        raise ConfigError("no handoff id was given")
    return list(dict.fromkeys(ids))


def standard_input() -> str:
    data = sys.stdin.buffer.read()
    is_utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    return data.decode("utf-16" if is_utf16 else "utf-8", errors="replace")
