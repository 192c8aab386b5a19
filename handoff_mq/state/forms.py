"""The tagged forms of the standard types that CBOR would change or refuse.

A tagged value is CBOR tag 27 around `[name, *arguments]`. `docs/formats.md` lists them.
"""

import importlib
import ipaddress
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from types import SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from handoff_mq.state import exception_parts
from handoff_mq.state.faults import Fault
from handoff_mq.state.type_forms import pandas_forms, zone_forms
from handoff_mq.state.type_forms.form import Form

TAG = 27
MAX_DEPTH = 100
SCALARS = frozenset({type(None), bool, int, float, str, bytes})


_BUILT_INS = (list, dict, set, int, float, str, bool, tuple)
_FACTORIES: dict[str | None, Any] = {None: None} | {cls.__name__: cls for cls in _BUILT_INS}


def _split_defaultdict(value: defaultdict[Any, Any]) -> Sequence[Any]:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return dict(value.items()), name
    raise Fault("a defaultdict can be stored only with a built-in factory such as list or int")


def _split_timezone(zone: timezone) -> Sequence[Any]:
    return zone.__getinitargs__()  # type: ignore[attr-defined,no-any-return]


def _split_zone(zone: ZoneInfo) -> Sequence[Any]:
    if zone.key is None:
        raise Fault("a ZoneInfo read from a file has no name to store")
    return (zone.key,)


def _split_time(moment: datetime | time) -> Sequence[Any]:
    return moment.replace(tzinfo=None).isoformat(), moment.tzinfo, moment.fold


def _join_time(cls: type[datetime] | type[time]) -> Callable[..., Any]:
    return lambda text, zone, fold: cls.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _as_text(name: str, cls: type) -> Form:
    return Form(name, lambda value: (str(value),), cls, (str,))


_BASIC: dict[type, Form] = {
    deque: Form("deque", lambda d: (list(d), d.maxlen), deque, (list,)),
    OrderedDict: Form("ordereddict", lambda d: (dict(d.items()),), OrderedDict, (dict,)),
    Counter: Form("counter", lambda d: (dict(d.items()),), Counter, (dict,)),
    defaultdict: Form(
        "defaultdict", _split_defaultdict, lambda d, f: defaultdict(_FACTORIES[f], d), (dict,)
    ),
    bytearray: Form("bytearray", lambda b: (bytes(b),), bytearray, (bytes,)),
    complex: Form("complex", lambda z: (z.real, z.imag), complex, (float, float)),
    range: Form("range", lambda r: (r.start, r.stop, r.step), range, (int, int, int)),
    Decimal: _as_text("decimal", Decimal),
    UUID: Form("uuid", lambda u: (u.bytes,), lambda b: UUID(bytes=b), (bytes,)),
    PosixPath: _as_text("posixpath", PosixPath),
    WindowsPath: _as_text("windowspath", WindowsPath),
    PurePosixPath: _as_text("pureposixpath", PurePosixPath),
    PureWindowsPath: _as_text("purewindowspath", PureWindowsPath),
    date: Form("date", lambda d: (d.isoformat(),), date.fromisoformat, (str,)),
    time: Form("time", _split_time, _join_time(time), (str,)),
    datetime: Form("datetime", _split_time, _join_time(datetime), (str,)),
    timedelta: Form(
        "timedelta", lambda t: (t.days, t.seconds, t.microseconds), timedelta, (int, int, int)
    ),
    timezone: Form("timezone", _split_timezone, timezone, (timedelta,)),
    ZoneInfo: Form("zoneinfo", _split_zone, ZoneInfo, (str,)),
}


def _split_array(array: Any) -> Sequence[Any]:
    from numpy.lib.format import dtype_to_descr

    if array.dtype.hasobject:
        raise Fault("a NumPy array of objects cannot be stored; convert it with tolist()")
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    return array.tobytes(order), list(array.shape), order, dtype_to_descr(array.dtype)


def _join_array(data: bytes, shape: list[int], order: Any, description: Any) -> Any:
    import numpy as np
    from numpy.lib.format import descr_to_dtype

    dtype = descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of objects")
    array = np.ndarray(shape, dtype, buffer=bytearray(data), order=order)
    if array.nbytes != len(data):
        raise ValueError("the shape does not match the data")
    return array


def _join_offset(seconds: int) -> Any:
    from pydantic_core import TzInfo

    return TzInfo(seconds)


def _join_url(name: str, text: str) -> Any:
    from pydantic import networks

    cls = vars(networks)[name]
    if not _is_url(cls):
        raise ValueError("not a URL class")
    return cls(text)


def _is_url(cls: type) -> bool:
    return cls.__module__ == "pydantic.networks" and cls.__name__.endswith(("Url", "Dsn"))


_ARRAY = Form("ndarray", _split_array, _join_array, (bytes, list, str), lambda array: array.nbytes)
_ARRAY_ITEM = Form("npscalar", _split_array, lambda *a: _join_array(*a)[()], (bytes, list, str))
_OFFSET = Form(
    "tzoffset", lambda z: (int(z.utcoffset(None).total_seconds()),), _join_offset, (int,)
)
_URL = Form("url", lambda url: (type(url).__name__, str(url)), _join_url, (str, str))


_UNSET = Form("msgspec.unset", lambda _: (), lambda: importlib.import_module("msgspec").UNSET)


def _join_namespace(attributes: dict[str, Any]) -> SimpleNamespace:
    namespace = SimpleNamespace()
    vars(namespace).update(attributes)
    return namespace


def _join_pattern(flags: int, pattern: str | bytes) -> re.Pattern[Any]:
    try:
        return re.compile(pattern, flags)
    except (re.error, RecursionError) as error:
        raise ValueError("not a regular expression") from error


_IPV4 = (ipaddress.IPv4Address, ipaddress.IPv4Interface, ipaddress.IPv4Network)
_IPV6 = (ipaddress.IPv6Address, ipaddress.IPv6Interface, ipaddress.IPv6Network)
_OTHER_STANDARD: dict[type, Form] = {
    SimpleNamespace: Form("namespace", lambda n: (vars(n),), _join_namespace, (dict,)),
    re.Pattern: Form("pattern", lambda p: (p.flags, p.pattern), _join_pattern, (int,)),
    **{cls: _as_text(cls.__name__.lower(), cls) for cls in _IPV4 + _IPV6},
}


_EXCEPTION = Form("exception", exception_parts.split, exception_parts.join, (str,))

_SINGLE_FORMS = (_ARRAY, _ARRAY_ITEM, _OFFSET, _URL, _UNSET, _EXCEPTION)
_OWN_FORMS = (*_BASIC.values(), *_OTHER_STANDARD.values(), *_SINGLE_FORMS)

BY_NAME = {form.name: form for form in (*_OWN_FORMS, *zone_forms.FORMS, *pandas_forms.FORMS)}
"""Every form, by the name that its stored values carry."""


def form_of(cls: type) -> Form | None:
    """Matches exact classes only, since a subclass may hold more than its parent's form keeps.

    Exceptions of every class share one form, which keeps the class and all that it holds.
    """
    if form := _BASIC.get(cls) or _OTHER_STANDARD.get(cls) or basic_form_of(cls):
        return form
    if issubclass(cls, BaseException):
        return _EXCEPTION
    if (cls.__module__, cls.__name__) == ("msgspec", "UnsetType"):
        return _UNSET
    return zone_forms.form_of(cls) if issubclass(cls, tzinfo) else pandas_forms.form_of(cls)


def basic_form_of(cls: type) -> Form | None:
    """The forms of the classes that a step's fingerprint counts by their value."""
    if form := _BASIC.get(cls):
        return form
    if cls.__module__ == "numpy":
        numpy = sys.modules["numpy"]
        if cls is numpy.ndarray:
            return _ARRAY
        return _ARRAY_ITEM if issubclass(cls, numpy.generic) else None
    if cls.__name__ == "TzInfo" and cls.__module__.startswith("pydantic_core"):
        return _OFFSET
    return _URL if _is_url(cls) else None
