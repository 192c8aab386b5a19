"""`make reference` writes docs/reference.md from the public names and their docstrings."""

import ast
import importlib
import inspect
import re
import textwrap
import typing
from enum import Enum
from pathlib import Path

from handoff_mq import Channel, Sink, Status, SyncContext
from handoff_mq.admin.api import Admin
from handoff_mq.outbox.outgoing import AskOptions, SendOptions

PAGE = Path(__file__).parents[1] / "docs/reference.md"
INTEGRATIONS = ("pydantic_ai", "langgraph", "openai_agents", "sse")
INTRODUCTION = """# Reference

Every public name. `make reference` writes this page from the docstrings, so change those instead.

A `Duration` is seconds, a `timedelta`, or text such as `"1h 30m"`. A `Key` is a `str`, an `int` or
a `UUID`. For an `Addressee`, an `Answering` or a `Destination`, pass a channel or a sink. A method
that is marked † has a blocking twin, whose name ends in `_sync`. The
[glossary](architecture.md#glossary) has the other words.
"""
_WIDTH = 100
_OPTIONS = {"Unpack[AskOptions]": [AskOptions], "Unpack[SendOptions]": [AskOptions, SendOptions]}


def _tree(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _type(annotation):
    """Nothing, where it would tell a reader nothing."""
    text = ast.unparse(annotation).strip("'") if annotation else "Any"
    text = re.sub(r"\b(builtins|typing_extensions)\.", "", text).replace("BaseContext", "Context")
    return "" if text in ("Any", "object") else text


def _parameter(argument, default=None, stars=""):
    text = stars + argument.arg + (f": {hint}" if (hint := _type(argument.annotation)) else "")
    value = default and ast.unparse(default)
    return text + ((" = " if hint else "=") + value if value and value[0] != "_" else "")


def _parameters(arguments):
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    yield from (_parameter(*one) for one in zip(positional, defaults, strict=True))
    if arguments.vararg or arguments.kwonlyargs:
        yield _parameter(arguments.vararg, stars="*") if arguments.vararg else "*"
    yield from map(_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg and (options := _OPTIONS.get(_type(arguments.kwarg.annotation))):
        for node in (node for cls in options for node in _tree(cls).body[1:]):
            hint = _type(node.annotation)
            yield f"{node.target.id}: {hint} = {False if hint == 'bool' else None}"
    elif arguments.kwarg:
        yield _parameter(arguments.kwarg, stars="**")


def _signature(name, node):
    parameters = [one for one in _parameters(node.args) if one != "self"]
    is_managed = "asynccontextmanager" in map(ast.unparse, node.decorator_list)
    start = "async with " if is_managed else "await " * isinstance(node, ast.AsyncFunctionDef)
    result = _type(node.returns) if not is_managed and node.name != "__init__" else ""
    end = f") -> {result}" if result else ")"
    text = f"{start}{name}({', '.join(parameters)}{end}"
    if len(text) > _WIDTH:
        glued = " ".join(one.replace(" ", "\0") + "," for one in parameters)
        lines = textwrap.fill(glued, _WIDTH, initial_indent="    ", subsequent_indent="    ")
        text = f"{start}{name}(\n{lines}\n{end}".replace("\0", " ")
    return f"```text\n{text}\n```"


def _docstring(name, node):
    if not (text := ast.get_docstring(node)):
        raise SystemExit(f"{name} has no docstring")
    return text


def _fields(body):
    """The annotated attributes of a class, each with the docstring that follows it."""
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            said = following.value.value if isinstance(following, ast.Expr) else ""
            hint = f": {text}" if (text := _type(node.annotation)) else ""
            yield f"- `{node.target.id}{hint}`" + (f": {' '.join(said.split())}" if said else "")


def _methods(cls):
    """By name, with its own bases' too. Of overloads, the last is the one that runs."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("handoff_mq")]
    methods = {}
    for body in (_tree(base).body for base in ours):
        own = {n.name: n for n in body if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)}
        methods |= {name: node for name, node in own.items() if name not in methods}
    return methods


def _class(name, cls, *, with_members):
    tree, methods = _tree(cls), _methods(cls)
    if "__init__" in methods and _is_made_by_users(cls):
        yield _signature(name, methods["__init__"])
    is_error = issubclass(cls, BaseException)
    bases = " and ".join(f"`{base.__name__}`" for base in cls.__bases__)
    yield _docstring(name, tree) + (f"\nIt descends from {bases}." if is_error else "")
    members = list(_fields(tree.body)) if with_members else []
    methods = {n: node for n, node in methods.items() if n[0] != "_" and with_members}
    if cls is Sink:
        shared = [n for n in methods if hasattr(Channel, n) and not n.endswith("_sync")]
        yield f"It has these as a [Channel](#channel) does: `{'`, `'.join(shared)}`."
        methods = {member: node for member, node in methods.items() if member not in shared}
    for member, node in list(methods.items()):
        if any("property" in ast.unparse(one) for one in node.decorator_list):
            said = " ".join(_docstring(f"{name}.{member}", methods.pop(member)).split())
            members.append(f"- `{member}: {_type(node.returns)}`: {said}")
    if members:
        yield "\n".join(members)
    for member, node in methods.items():
        if not member.endswith("_sync"):
            yield f"#### {name}.{member}" + " †" * (f"{member}_sync" in methods)
            yield _signature(member, node)
            yield _docstring(f"{name}.{member}", node)


def _is_made_by_users(cls):
    return cls.__name__ in ("HandoffMQ", "Lazy", "RetryAfter", "Sandbox", "Durable", "EventStream")


def _section(title, things, *, with_members=True):
    yield f"## {title}"
    yield ", ".join(f"[{name}](#{name.lower()})" for name in things) if len(things) > 2 else ""
    for name, thing in things.items():
        yield f"### {name}"
        if inspect.isclass(thing):  # a SyncContext's members are a Context's
            yield from _class(name, thing, with_members=with_members and thing is not SyncContext)
        else:
            yield from (_signature(name, _tree(thing)), _docstring(name, _tree(thing)))


def _exports(name):
    module = importlib.import_module(name)
    return {export: getattr(module, export) for export in module.__all__}


def _returned(hints, found):
    """Our classes that these types name, and those that their fields name in turn."""
    for hint in hints:
        _returned(typing.get_args(hint), found)
        is_ours = inspect.isclass(hint) and hint.__module__.startswith("handoff_mq")
        if is_ours and hint.__name__ not in found:
            found[hint.__name__] = hint
            _returned(typing.get_type_hints(hint).values(), found)
    return found


def _results(exported):
    yield "## What calls return"
    yield "You read these from a `Status` or from `mq.admin`, and do not import them."
    methods = [method for name, method in vars(Admin).items() if name[0] != "_"]
    found = _returned([Status, *(typing.get_type_hints(one)["return"] for one in methods)], {})
    for name in sorted(found.keys() - exported):
        cls, tree = found[name], _tree(found[name])
        yield from (f"### {name}", _docstring(name, tree), "\n".join(_fields(tree.body)))
        if issubclass(cls, Enum):
            yield f"Its values are `{'`, `'.join(member.value for member in cls)}`."


def text():
    names = _exports("handoff_mq")
    errors = {n: one for n, one in names.items() if Exception in getattr(one, "__mro__", ())}
    first = {name: names[name] for name in ("HandoffMQ", "Channel", "Context", "Handoff", "Sink")}
    rest = {name: one for name, one in names.items() if name not in errors}
    pieces = [
        *_section("handoff_mq", first | rest | {"Admin": Admin}),
        *_results(names),
        *_section("Errors in handoff_mq", errors),
        *_section("handoff_mq.testing", _exports("handoff_mq.testing")),
    ]
    for module in (f"handoff_mq.integrations.{name}" for name in INTEGRATIONS):
        pieces += _section(module, _exports(module), with_members=False)  # they are hooks
    return INTRODUCTION + "\n" + "\n\n".join(filter(None, pieces)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
