"""A stored state as JSON-ready data, for reading it without the application's classes."""

import copy
import math
import re
from contextlib import suppress
from typing import Any

from handoff_mq.errors import SerializationError
from handoff_mq.state.allowlist import LoadedClasses
from handoff_mq.state.decoder import parse
from handoff_mq.state.exceptions import name_of_stored
from handoff_mq.state.faults import Fault
from handoff_mq.state.forms import BY_NAME, MAX_DEPTH, SCALARS
from handoff_mq.state.migration import PlainDecoder


def outline(data: bytes, depth: int = 0) -> Any:
    """An instance becomes a dict of its fields and `$class`; any other tag, `{"$tag": ...}`."""
    return _outline(parse(data), depth)


def _outline(node: Any, depth: int) -> Any:
    if depth > 2 * MAX_DEPTH:
        raise Fault("it is nested too deeply")
    depth += 1
    match node:
        case dict():
            return {str(key): _outline(value, depth) for key, value in node.items()}
        case list():
            return [_outline(item, depth) for item in node]
        case ("object", name, dict(fields), *_):
            return {"$class": str(name), **_outline(fields, depth - 1)}
        case ("custom", name, encoded, *_):
            return {"$custom": _outline([name, encoded], depth - 1)}
        case ("lazy", bytes(encoded)):
            return outline(encoded, depth)
        case ("str", bytes(text)):  # It has half an emoji, which no page or terminal takes.
            return re.sub("\ufffd+", "\ufffd", text.decode(errors="replace"))
        case ("uuid", bytes(raw)) if len(raw) == 16:
            return {"$uuid": str(BY_NAME["uuid"].join(raw))}
        case ("pattern", int(flags), pattern) if 0 <= flags < 512:
            return {"$pattern": _outline(pattern, depth), "flags": repr(re.RegexFlag(flags))}
        case ("exception", str(name), list(arguments), dict(attributes), dict(more)):
            parts = {"args": arguments, **attributes, **more}
            return {"$exception": name.rpartition(":")[2], **_outline(parts, depth - 1)}
        case (tag, *arguments):
            # What is damaged, or needs a library that is missing here, is shown as it is stored.
            with suppress(Fault, SerializationError):
                if tag == "exception" and [type(a) for a in arguments] == [str, bytes]:
                    return {"$exception": name_of_stored(arguments[1])}
                if tag.startswith("pandas."):
                    return {f"${tag}": _pandas(tag, node)}
            shown = _outline(arguments, depth - 1)
            return {f"${tag}": shown[0] if len(shown) == 1 and tag in BY_NAME else shown}
        case bytes():
            return {"$bytes": node.hex()}
        case int() if node.bit_length() > 4096:
            return {"$int": hex(node)}
        case float() if not math.isfinite(node):
            return {"$float": repr(node)}
        case None | str() | int() | float():
            return node
    raise Fault("it holds a CBOR value that this format does not use")


def _pandas(tag: str, node: tuple[Any, ...]) -> Any:
    """Builds the pandas value first, since its Arrow stream cannot be read in any other way.

    The decoder gets a copy of the node, because it changes the tree that it is given.
    """
    value = PlainDecoder(LoadedClasses()).from_tree(copy.deepcopy(node), 0)
    if tag == "pandas.frame":
        columns = [_column(series) for _, series in value.items()]
        return {"index": _column(value.index), "columns": columns, "attrs": _cell(value.attrs)}
    if tag == "pandas.series":
        return {"index": _column(value.index), **_column(value), "attrs": _cell(value.attrs)}
    return _column(value) if tag.endswith("index") else str(value)


def _column(column: Any) -> dict[str, Any]:
    name = column.names if getattr(type(column), "levels", None) else column.name
    is_range = type(column).__name__ == "RangeIndex"  # It may be of any length, and take no room.
    values = str(range(column.start, column.stop, column.step)) if is_range else column.tolist()
    return {"name": _cell(name), "dtype": str(column.dtype), "values": _cell(values)}


def _cell(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _cell(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cell(item) for item in value]
    return _outline(value, 0) if type(value) in SCALARS else str(value)
