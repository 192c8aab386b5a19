"""Prints the public surface of whichever `handoff_mq` is on the path, as JSON.

A class that is not exported is listed under the call that returns it, so it is free to be renamed.
"""

import asyncio
import dataclasses
import inspect
import json
import os
import re
import sys
from contextlib import redirect_stdout
from enum import Enum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack, get_args, get_origin
from unittest import mock

import httpx
import typer

import handoff_mq
import handoff_mq.testing
from handoff_mq import HandoffMQ
from handoff_mq.cli import app as command_line
from integration.servers.process import free_port
from tests.support.apps import App
from tests.support.waiting import result, until

_MADE_BY_THE_LIBRARY = {"Channel", "Context", "Handoff", "Sink", "SyncContext"}
_NEVER_RETURNED = ("chore", "cell")  # kinds of row that no dead letter has
_HOMES_OF_ENUMS = ("handoff.status()", "admin.dead_letters()[].record")  # each is listed once
_PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__call__", "__class_getitem__"}


def signature(fn):
    """Each parameter is its name, its kind, and the repr of its default or None."""
    parameters = [
        [one.name, one.kind.name.lower(), None if one.default is one.empty else _shown(one.default)]
        for one in inspect.signature(fn).parameters.values()
    ]
    if parameters and parameters[-1][1] == "var_keyword":
        parameters[-1:-1] = _unpacked(
            inspect.signature(fn).parameters[parameters[-1][0]].annotation
        )
    return {"awaited": inspect.iscoroutinefunction(fn), "parameters": parameters}


def _unpacked(hint):
    """The keywords that `**options: Unpack[...]` stands for. One that is left out is off."""
    options = get_args(hint)[0].__annotations__ if get_origin(hint) is Unpack else {}
    return [
        [name, "keyword_only", repr(False if kind is bool else None)]
        for name, kind in options.items()
    ]


def _shown(default):
    """Without the address that a sentinel has in this process."""
    return re.sub(" at 0x[0-9a-f]+", "", repr(default))


def members(label, cls, instance=None):
    if issubclass(cls, Enum):
        shown = [member for member in cls if member.value not in _NEVER_RETURNED]
        return {f"{label}.{member.name}": {"value": member.value} for member in shown}
    foreign = [base for base in cls.__mro__ if base.__module__ == "builtins"]
    names = {
        *dir(cls),
        *getattr(cls, "__dataclass_fields__", ()),
        *getattr(instance, "__dict__", ()),
    }
    found = {}
    for name in names.difference(*map(dir, foreign)):
        if not name.startswith("_") or name in _PROTOCOLS:
            value = getattr(cls, name, None)
            found[f"{label}.{name}"] = signature(value) if inspect.isfunction(value) else {}
    for index, name in enumerate(getattr(cls, "_fields", ())):
        found[f"{label}.{name}"] = {"index": index}
    return found


def exports():
    found = {}
    for module in (handoff_mq, handoff_mq.testing):
        for name in module.__all__:
            label, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                found |= _exported_class(label, value)
            else:
                found[label] = signature(value) if callable(value) else {}
    return found


def _exported_class(label, cls):
    bases = [base.__name__ for base in cls.__mro__[1:-1]]
    about, instance = {}, None
    if inspect.isfunction(cls.__init__) and cls.__name__ not in _MADE_BY_THE_LIBRARY:
        about = signature(cls)
    if issubclass(cls, BaseException):
        # Its attributes exist only on an instance.
        examples = {"size": 2, "limit": 1, "state": "busy", "duration": 1}
        required = [name for name, _, default in about.get("parameters", ()) if default is None]
        instance = cls(*(examples.get(name, "text") for name in required))
        about["bases"] = bases
    return {label: about} | members(label, cls, instance)


def returned(label, value):
    """The members of a value, and of all the values in it."""
    if isinstance(value, list):
        return returned(f"{label}[]", value[0]) if value else {}
    if isinstance(value, dict):
        found, inside = {}, {f"{label}[{key!r}]": item for key, item in value.items()}
    elif isinstance(value, Enum) and not label.startswith(_HOMES_OF_ENUMS):
        return {}
    elif type(value).__module__.startswith("handoff_mq"):
        found, fields = members(label, type(value)), getattr(value, "_fields", ())
        if dataclasses.is_dataclass(value):
            fields = [field.name for field in dataclasses.fields(value)]
        inside = {f"{label}.{name}": getattr(value, name) for name in fields}
    else:
        return {}
    for name, item in inside.items():
        found = {name: {}} | found | returned(name, item)
    return found


async def leave_a_dead_letter(mq):
    channel = mq.channel("c")

    @channel.consumer
    async def handler(state, ctx):
        await ctx.step("step", int)
        await ctx.checkpoint(state)
        raise handoff_mq.Reject

    handoff = await channel.send(0, key="key", ttl="1h")
    await mq.drain()
    return handoff


async def reached(mq, handoff):
    admin = mq.admin
    status = await admin.status()
    values = {
        "handoff.status()": await handoff.status(),
        "admin": admin,
        "admin.status()": status,
        "admin.doctor()": await admin.doctor(),
        "admin.find()": await admin.find(handoff.key),
        "admin.chain()": await admin.chain(handoff.id),
        "admin.dead_letters()": await admin.dead_letters(),
        "admin.show()": await admin.show(handoff.id, state=True),
        "admin.replay()": await admin.replay(handoff.id, dry_run=True),
    }
    if hasattr(admin, "erase"):  # the first release has none
        values["admin.erase()"] = await admin.erase("nobody", dry_run=True)
    found = {k: v for label, value in values.items() for k, v in returned(label, value).items()}
    # Which signals have a reading depends on the moment, and the metrics list their names.
    # `of` makes a summary or a letter from a record, which no program can get hold of.
    return {k: about for k, about in found.items() if not re.search(r"\.signals\[|\.of$", k)}


def commands(label, command):
    """Arguments are known by their position, and options by each of their spellings."""
    found, position = {label: {"required": sum(one.required for one in command.params)}}, 0
    for one in command.params:
        about = {"default": repr(one.default), "nargs": one.nargs, "repeats": one.multiple}
        if one.param_type_name == "argument":
            found[f"{label} <argument {(position := position + 1)}>"] = about
            continue
        for spelling in (*one.opts, *one.secondary_opts):
            found[f"{label} {spelling}"] = about | {"is_flag": one.is_flag}
        if one.envvar:
            found[f"${one.envvar}"] = {}
    for name, subcommand in getattr(command, "commands", {}).items():
        found |= commands(f"{label} {name}", subcommand)
    return found


def variables():
    """Those that making a `HandoffMQ` looks up."""
    look_up = type(os.environ).__getitem__
    with mock.patch.object(type(os.environ), "__getitem__", autospec=True) as spy:
        spy.side_effect = look_up
        HandoffMQ()
    return {f"${call.args[1]}": {} for call in spy.call_args_list if "HANDOFF" in call.args[1]}


async def console_routes(mq, handoff):
    pages = ["/", "/dead-letters", "/dead-letters?channel=c", "/search?key=key", "/style.css"]
    pages += ["/handoffs/{id}", "/handoffs/{id}?state"]
    transport = httpx.ASGITransport(mq.console(token="sesame"))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        answers = {"POST /sign-in": await client.post("/sign-in", data={"token": "sesame"})}
        for page in pages:
            answers[f"GET {page}"] = await client.get(page.format(id=handoff.id))
        answers["POST /repair"] = await client.post("/repair", data={"action": "discard"})
    return {f"console {route}": {"status": got.status_code} for route, got in answers.items()}


async def probes_and_metrics(mq, app):
    port = free_port()
    app.write('mq.channel("timed").consumer(lambda state: None)')
    await app.worker("--metrics-port", str(port))
    await result(await mq.channel("timed").send(0, ttl="1h"))
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:

        async def metrics():
            """A histogram shows once it has a value, and a gauge after the worker's next look."""
            text = (await client.get("/metrics")).text
            return "process_duration" in text and "tightest_ttl" in text and text

        kinds = re.findall(
            r"(?m)^# TYPE (?!python_|process_|target_)(\w+) (\w+)", await until(metrics)
        )
        found = {f"metric {name}": {"kind": kind} for name, kind in kinds}
        for path in ("/metrics", "/healthz", "/readyz"):
            found[f"probe GET {path}"] = {"status": (await client.get(path)).status_code}
    return found


async def listing(folder):
    found = exports() | variables()
    found |= commands("handoff-mq", typer.main.get_command(command_line))
    mq = HandoffMQ(store := f"sqlite:///{folder}/store.db")
    handoff = await leave_a_dead_letter(mq)
    found |= await reached(mq, handoff) | await console_routes(mq, handoff)
    with redirect_stdout(sys.stderr), App(folder, store=store) as app:
        found |= await probes_and_metrics(mq, app)
    await mq.close()
    return found


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        listed = sorted(asyncio.run(listing(Path(scratch))).items())
    print("{", ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in listed), "}", sep="\n")
