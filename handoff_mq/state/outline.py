"""A stored state as JSON-ready data, for reading it without the application's classes."""

import math
from typing import Any

from handoff_mq.state.decoder import parse
from handoff_mq.state.faults import Fault
from handoff_mq.state.forms import BY_NAME, MAX_DEPTH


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
        case ("lazy", bytes(encoded)):
            return outline(encoded, depth)
        case ("uuid", bytes(raw)) if len(raw) == 16:
            return {"$uuid": str(BY_NAME["uuid"].join(raw))}
        case (tag, *arguments):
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
