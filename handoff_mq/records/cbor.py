"""CBOR decoding for bytes that cannot be trusted."""

from collections.abc import Callable, Mapping
from io import BytesIO
from typing import Any, NoReturn

import cbor2

from handoff_mq.records.status import Reason, Refused

TagDecoders = Mapping[int, Callable[[Any, bool], Any]]

# cbor2 interprets these unasked. They can compile patterns, build cycles, or take quadratic time.
_BUILT_IN = (0, 1, 4, 5, 25, 28, 29, 30, 35, 36, 37, 52, 54, 100, 256, 258, 260, 261, 1004)
_BUILT_IN_HIGH = (43000, 55799)


def _refuse_tag(_value: object, _immutable: bool) -> NoReturn:
    raise ValueError("a CBOR tag that this format does not use")


NO_TAGS: TagDecoders = dict.fromkeys(_BUILT_IN + _BUILT_IN_HIGH, _refuse_tag)
"""Refuses every tag but 2 and 3, the big integers."""


def loads(data: bytes, decoders: TagDecoders = NO_TAGS) -> Any:
    """Decode exactly one item, or raise `Refused`."""
    stream = BytesIO(data)
    try:
        value = cbor2.load(
            stream, semantic_decoders=decoders, tag_hook=_refuse_tag, allow_duplicate_keys=False
        )
    except cbor2.CBORDecodeError as error:
        raise Refused(Reason.UNDECODABLE, f"not valid CBOR: {error}") from error
    if stream.tell() != len(data):
        raise Refused(Reason.UNDECODABLE, "stray bytes follow the CBOR item")
    return value


def loads_own(data: bytes) -> Any:
    """For our own envelopes, where stray bytes at the end would change nothing."""
    try:
        return cbor2.loads(data, semantic_decoders=NO_TAGS, tag_hook=_refuse_tag)
    except cbor2.CBORDecodeError as error:
        raise Refused(Reason.UNDECODABLE, f"not valid CBOR: {error}") from error
