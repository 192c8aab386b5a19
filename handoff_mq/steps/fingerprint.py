"""Takes a call apart, so that a replay can tell whether it is making the same one.

A call has *members*, each with a name and a digest: its arguments, what a lambda has captured, and
the attributes of the application's objects among them, as in `order.total` or `self.owner`. A
member *counts* if a replay must give it the same value. It is *watched* if the step's changes to it
are recorded. An object is *shared* if another attempt has used it too, as happens to a client.
"""

import inspect
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from handoff_mq.outbox.transactions.probes import connections_among
from handoff_mq.state.compare import is_same
from handoff_mq.state.layouts.models import layout_of
from handoff_mq.steps.digests import FUNCTIONS, Digester, counts, is_immutable, made_from, name_of

RUN = "agent run"
"""Stands for the function of an agent's run."""
PATCHED = "ctx.patched"

_KINDS = {"ctx.wait": "wait", "ctx.ask": "ask", "ctx.sleep": "sleep", RUN: RUN}
_LARGEST_CAPTURE = 10_000
_NO_DEFAULT: Any = object()

_met: dict[tuple[str, int], tuple[weakref.ref[Any], weakref.ref[Digester]]] = {}
"""The objects that steps have been given, by their ids, each with the first attempt's digester."""


class Fingerprint(NamedTuple):
    """What a record keeps of the call that made it."""

    function: str
    """A short name without the module, such as "refund", "Payments.refund" or "<lambda>"."""
    whole: bytes = b""
    """One digest of the whole call, by which a renamed step is recognised. It is empty if too
    little of the call can be seen."""
    members: Mapping[str, bytes] | None = None
    """The digest of each member. An empty one matches anything. This is None in a record of format
    1, whose digests were made otherwise."""


class Member(NamedTuple):
    """One part of a call, as it was when the call was made."""

    value: Any
    digest: bytes
    counts: bool
    """Whether a replay must give the same value. If not, it is only watched for a change."""
    owner: Any = None
    """The object that it is an attribute of."""


class Call:
    """A function with its arguments."""

    def __init__(self, digester: Digester, function: str) -> None:
        self.function = function[:200]
        self.members: dict[str, Member] = {}
        self.objects: dict[str, Any] = {}
        """The arguments whose attributes are members, and watched."""
        self.live: list[object] = []
        self.connections: list[Any] = []
        """The database connections that its function can reach, of the kinds that `tx=` takes."""
        self.digester = digester
        self._at_default: set[str] = set()
        self._shared: set[str] = set()
        self._left_out: list[str] = []
        """The attributes of shared objects that would otherwise count."""
        self._captured: dict[str, bytes] = {}
        self._cells: dict[str, Any] = {}
        self._is_whole = True

    @classmethod
    def about(cls, digester: Digester, function: str, **values: Any) -> "Call":
        """Describes a wait or an agent's run by the values that a replay must give again."""
        call = cls(digester, function)
        for name, value in values.items():
            call.members[name] = Member(None, digester.digest(value), True)
        call._is_whole = function == "ctx.ask"
        return call

    @classmethod
    def of(
        cls, digester: Digester, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "Call":
        fn, receiver, args, kwargs = _unwrap(fn, args, kwargs)
        call = cls(digester, name_of(fn))
        if receiver is not None:
            call._add_receiver(receiver)
        named, defaults = _bind(fn, receiver is not None, args, kwargs)
        is_own = not digester.is_library(fn)
        for name, value in (defaults | named).items():
            default = defaults.get(name, _NO_DEFAULT)
            if value is default or (is_immutable(value) and is_same(value, default)):
                call._at_default.add(name)
                if value is None or not (is_own and is_immutable(value)):
                    if value is not None and is_own:  # as in `lambda order=order: ...`
                        call._capture(name, value)
                    continue
            call._add_argument(name, value)
        if type(fn) is FunctionType and (fn.__name__ == "<lambda>" or not (args or kwargs)):
            call._add_closure(fn)
        within_reach = [*call.live, *named.values(), *(_variables(fn) if is_own else ())]
        call.connections = connections_among(within_reach)
        return call

    @classmethod
    def of_publisher(
        cls, digester: Digester, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "Call":
        """Describes a publisher's call, of which only the arguments count.

        A method is decorated in its class, before it is bound, so `self` comes among them.
        """
        code = getattr(inspect.unwrap(fn), "__code__", None)
        if args and type(fn) is FunctionType and code and code.co_varnames[:1] == ("self",):
            fn, args = MethodType(fn, args[0]), args[1:]
        call = cls.of(digester, fn, args, kwargs)
        for name in call._cells:
            del call.members[name]
        call._cells.clear()
        return call

    def watch(self, name: str, value: Any) -> None:
        """Adds a value whose changes are recorded, but which does not count."""
        known = set(self.members)
        self._add_argument(name, value)
        for added in self.members.keys() - known:
            self.members[added] = self.members[added]._replace(counts=False)

    def fingerprint(self) -> Fingerprint:
        """Returns what the record keeps of this call.

        A captured variable that the step has set does not count, since it is the step's own output.
        """
        members = {name: one.digest for name, one in self.members.items() if one.counts}
        members |= dict.fromkeys(self._left_out, b"")
        is_whole = self._is_whole and all(one.digest for one in self.members.values())
        for name, cell in self._cells.items():
            if cell.cell_contents is not self.members[name].value:
                members[name] = b""
        if self.live and len(self.live) >= len(members):  # it may be about any one of them
            is_whole = False
        counted = {name: digest for name, digest in members.items() if digest}
        whole = self.digester.digest([self.function, counted, self._captured]) if is_whole else b""
        return Fingerprint(self.function, whole, members)

    def mutable(self) -> dict[str, Any]:
        """Returns the arguments that the step could change."""
        direct = {name: one.value for name, one in self.members.items() if one.owner is None}
        return {name: v for name, v in direct.items() if not is_immutable(v)} | self.objects

    def differences(self, recorded: Fingerprint) -> list[str]:
        """Returns the names of the members that are not as they were recorded."""
        was = recorded.members or {}
        now = {name: one.digest for name, one in self.members.items() if one.counts}
        return sorted(
            name
            for name in was.keys() | now.keys()
            if was.get(name) != now.get(name) and b"" not in (was.get(name), now.get(name))
            if name in was or name not in self._at_default
            if name in now or name.partition(".")[0] not in self._shared
        )

    def _add_argument(self, name: str, value: Any) -> None:
        held = self._attributes(value)
        if held is None:
            self.members[name] = Member(value, self.digester.digest(value, self.live), True)
        else:
            is_service = not layout_of(type(value)) and _is_shared(value, self.digester)
            self._add_object(name, value, held, by_identity=is_service, is_watched=not is_service)

    def _add_receiver(self, receiver: Any) -> None:
        """Adds a method's `self`, of which only the attributes that it was made from count.

        It is often a client or a log, whose other attributes change from call to call.
        """
        if (held := self._attributes(receiver)) is not None:
            is_watched = not _is_shared(receiver, self.digester)
            self._add_object("self", receiver, held, by_identity=True, is_watched=is_watched)
        elif not isinstance(receiver, list | dict | set):
            self.members["self"] = Member(None, self.digester.digest(receiver, self.live), True)

    def _add_object(
        self, name: str, value: Any, held: dict[str, Any], *, by_identity: bool, is_watched: bool
    ) -> None:
        cls, digest = type(value), self.digester.digest
        if is_watched:
            self.objects[name] = value
        else:
            self._shared.add(name)
        self.members[name] = Member(None, digest(cls.__name__), True)
        identity = _identity(cls, held, only_immutable=not is_watched) if by_identity else held
        for attribute, part in held.items():
            is_counted = attribute in identity and counts(cls, attribute, part)
            if is_counted or is_watched:
                member = Member(part, digest(part, self.live), is_counted, value)
                self.members[f"{name}.{attribute}"] = member
            else:
                self._left_out.append(f"{name}.{attribute}")

    def _add_closure(self, fn: FunctionType) -> None:
        if fn.__name__ == "<lambda>":  # it has no name of its own to be told from others by
            self._capture("<names>", sorted(_names_in(fn.__code__)))
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                if is_immutable(value := cell.cell_contents) or id(value) in self.digester.undoable:
                    self.members[name] = Member(value, self.digester.digest(value), True)
                    self._cells[name] = cell
                else:
                    self._capture(name, value)

    def _capture(self, name: str, value: Any) -> None:
        """Adds a mutable variable that the function has captured.

        It may be a log or a cache, so it does not count. It only helps to tell a renamed step from
        a different call.
        """
        if (held := self._attributes(value)) is not None and not layout_of(type(value)):
            value = _identity(type(value), held, only_immutable=True)
        if isinstance(value, list | dict | set) and len(value) > _LARGEST_CAPTURE:
            self._is_whole = False
        else:
            self._captured[name] = self.digester.digest(value, self.live)

    def _attributes(self, value: Any) -> dict[str, Any] | None:
        try:
            return self.digester.attributes(value)
        except Exception:
            return None


def label_of(function: str, name: str) -> str:
    return f"the {_KINDS.get(function, 'step')} {name!r}"


def _identity(cls: type, held: dict[str, Any], *, only_immutable: bool) -> dict[str, Any]:
    """Returns the attributes that say which object this is: those that it was made from.

    If its constructor does not tell, all its immutable attributes stand in for them.
    """
    parameters, kept = made_from(cls), {name.lstrip("_") for name in held}
    if any(is_required and name not in kept for name, is_required in parameters.items()):
        return {name: value for name, value in held.items() if is_immutable(value)}
    return {
        name: value
        for name, value in held.items()
        if (is_required := parameters.get(name.lstrip("_"))) is not None
        if is_required or (is_immutable(value) and not isinstance(value, int | float))
        if is_immutable(value) or not only_immutable
    }


def _is_shared(value: object, digester: Digester) -> bool:
    """Whether another attempt has used this very object, as happens to a client."""
    if (key := (digester.callee, id(value))) not in _met and type(value).__weakrefoffset__:
        _met[key] = weakref.ref(value, lambda _: _met.pop(key, None)), weakref.ref(digester)
    return key in _met and _met[key][1]() is not digester


def _names_in(code: CodeType) -> set[str]:
    """Returns the names in the code and in its comprehensions, which some Pythons compile apart."""
    inner = (_names_in(one) for one in code.co_consts if type(one) is CodeType)
    return set(code.co_names).union(*inner)


def _variables(fn: Any) -> Iterator[Any]:
    """Yields the values of the captured and global variables that a function names."""
    if type(fn) is FunctionType:
        yield from map(fn.__globals__.get, _names_in(fn.__code__))
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                yield cell.cell_contents


def _unwrap(
    fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, object, Sequence[Any], Mapping[str, Any]]:
    """Returns the function under any partials and decorators, its `self`, and all its arguments."""
    while issubclass(type(fn), partial):
        fn, args, kwargs = fn.func, (*fn.args, *args), {**fn.keywords, **kwargs}
    receiver = None
    if type(fn) is MethodType:
        fn, receiver = fn.__func__, fn.__self__
    elif type(fn) is BuiltinMethodType and not isinstance(fn.__self__, ModuleType):
        receiver = fn.__self__
    elif not issubclass(type(fn), FUNCTIONS):
        receiver = fn
    return inspect.unwrap(fn) if type(fn) is FunctionType else fn, receiver, args, kwargs


def _bind(
    fn: Any, is_bound: bool, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arguments and the defaults by name, so that `f(1)` and `f(x=1)` are one call."""
    names: Sequence[str] = ()
    defaults: dict[str, Any] = {}
    if type(fn) is FunctionType:
        names = fn.__code__.co_varnames[is_bound : fn.__code__.co_argcount]
        defaults = dict(zip(reversed(names), reversed(fn.__defaults__ or ()), strict=False))
        defaults |= fn.__kwdefaults__ or {}
    named = dict(zip(names, args, strict=False))
    named |= {f"#{number}": value for number, value in enumerate(args[len(names) :], 1)}
    return named | dict(kwargs), defaults
