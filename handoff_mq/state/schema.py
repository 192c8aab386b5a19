"""A declared type with its version, migrations and invariants: the way in and out of bytes."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, get_origin

from handoff_mq.errors import SchemaError, SerializationError, TooLarge
from handoff_mq.records.envelope import PayloadRef
from handoff_mq.records.status import Reason, Refused, TooNew
from handoff_mq.state import hints
from handoff_mq.state.allowlist import AllowList
from handoff_mq.state.checks import Check, check_for
from handoff_mq.state.compare import Comparison
from handoff_mq.state.decoder import parse
from handoff_mq.state.encoder import OverLimit
from handoff_mq.state.exceptions import StateDecoder, StateEncoder
from handoff_mq.state.faults import Fault, Mismatch
from handoff_mq.state.layouts.models import layout_of
from handoff_mq.state.migration import PlainDecoder, Rebuilder
from handoff_mq.state.packages import Packages
from handoff_mq.state.versions import Newer


class Encoded(NamedTuple):
    """A state's bytes, with the checksum, size and version that identify them."""

    checkpoint: PayloadRef
    data: bytes


class ReadBackError(SerializationError):
    """The state was encoded, but did not come back the same."""


class StructureError(SerializationError):
    """The state has a cycle, or is nested too deeply."""


class Schema:
    """Encodes and decodes the states of one declared type, with its migrations and invariants.

    `encode` returns only bytes that it has read back as the same state. `decode` returns only a
    state that fits the type and the invariants.
    """

    def __init__(
        self, hint: Any, allowed: AllowList, version: int = 1, *, partial: bool = False
    ) -> None:
        self.hint = hint
        self.version = version
        self.migrations: dict[int, Callable[[Any], Any]] = {}
        self.invariants: list[Callable[[Any], object]] = []
        self.customs = allowed.customs
        self.versions = allowed.declarations.versions
        self._allowed = allowed
        self._compile = check_for_partial if partial else check_for
        self._is_state = False

    def serve(self, channel: str) -> None:
        """Makes this the schema of the channel's states."""
        self._is_state = True
        self.versions.declare(channel, self)

    def is_of_its_class(self, value: Any) -> bool:
        """A dict is of a `TypedDict` if it fits that in full."""
        if type(value) is dict and value and hints.is_typed_dict(self.hint):
            with suppress(Fault):
                self._check_in_full(value)
                return True
        return type(value) is self.hint

    @cached_property
    def _check_in_full(self) -> Check:
        return check_for(self.hint, self._allowed.packages)

    @cached_property
    def _check_type(self) -> Check:
        """The check is compiled on first use, when every forward reference can be resolved."""
        return self._compile(self.hint, self._allowed.packages)

    @property
    def oldest_version(self) -> int:
        """The oldest version from which the migrations lead here."""
        version = self.version
        while version - 1 in self.migrations:
            version -= 1
        return version

    def encode(self, state: Any, limit: int, channel: str | None = None) -> Encoded:
        """Encode, read back and check. What this returns, a receiver gets exactly."""
        encoder = StateEncoder(self._allowed, limit, None if self._is_state else channel)
        try:
            data = encoder.encode(state)
        except OverLimit as over:
            if over.size is not None:
                raise TooLarge("state", over.size, limit, "max_state_bytes") from None
            raise StructureError(over.problem, over.path) from None
        except Fault as fault:
            raise SerializationError(fault.problem, fault.path) from fault.__cause__
        try:
            self._read_back(state, data, encoder.is_plain)
        except Fault as fault:
            error = SchemaError if isinstance(fault, Mismatch) else ReadBackError
            raise error(fault.problem, fault.path) from fault.__cause__
        return Encoded(PayloadRef(hashlib.sha256(data).digest(), len(data), self.version), data)

    def _read_back(self, state: Any, data: bytes, is_plain: bool) -> None:
        """Decodes `data`, and checks the copy against the type, the original and the invariants.

        A plain state is one that needed no tag. The encoder has just seen the exact type of each of
        its values, so `==` is enough to compare it.
        """
        copy = parse(data) if is_plain else StateDecoder(self._allowed).decode(data)
        try:
            self._check_type(copy)
        except Mismatch as mismatch:
            if self._would_pass_as_partial(copy):
                mismatch.problem += "; for a graph's state, declare the channel with partial=True"
            raise
        if not (is_plain and copy == state):
            Comparison(self._allowed.customs).require_same(state, copy)
        self._check_invariants(copy)

    def _would_pass_as_partial(self, state: Any) -> bool:
        try:
            check_for_partial(self.hint, self._allowed.packages)(state)
        except Fault:
            return False
        return "langgraph" in sys.modules

    def decode(self, data: bytes, version: int) -> Any:
        """Decode, migrate and check verified bytes. Raises `Refused`."""
        try:
            if version == self.version:
                state = StateDecoder(self._allowed).decode(data)
            else:
                state = self.migrate(parse(data), version, self._allowed)
            self._check_type(state)
            self._check_invariants(state)
        except Newer as newer:
            raise TooNew(f"{newer.path}: {newer.problem}", newer.versions) from None
        except Fault as fault:
            reason = Reason.SCHEMA_MISMATCH if isinstance(fault, Mismatch) else Reason.UNDECODABLE
            raise Refused(reason, f"{fault.path}: {fault.problem}") from fault.__cause__
        return state

    def migrate(self, tree: Any, version: int, allowed: AllowList) -> Any:
        """Makes today's value of a parsed state or instance. Raises `Fault`."""
        decoder = PlainDecoder(allowed)
        state = self.upgrade(decoder.from_tree(tree, 0), version)
        try:
            rebuilt = Rebuilder(allowed, decoder.class_names).rebuild_whole(state, self.hint)
        except RecursionError:
            raise Mismatch("the migrated state has a cycle") from None
        # A trip through the codec checks any instances that the migration built itself.
        return StateDecoder(allowed).decode(StateEncoder(allowed, 2**31).encode(rebuilt))

    def upgrade(self, plain: Any, version: int) -> Any:
        """Takes plain data through the migrations. Raises `Mismatch`."""
        if version > self.version:
            raise Newer(version, self.version, {})
        if version < self.oldest_version:
            lacking = f"there is no migration from version {self.oldest_version - 1}"
            raise Mismatch(f"it is at version {version}, and {lacking}")
        for step in range(version, self.version):
            try:
                plain = self.migrations[step](plain)
            except Exception as error:
                problem = f"the migration from version {step} raised {error!r}"
                raise Mismatch(problem) from error
            if plain is None:
                raise Mismatch(f"the migration from version {step} returned nothing")
        return plain

    def _check_invariants(self, state: Any) -> None:
        for invariant in self.invariants:
            name = getattr(invariant, "__name__", "an invariant")
            try:
                holds = invariant(state)
            except Exception as error:
                raise Mismatch(f"the invariant {name} raised {error!r}") from error
            if holds is not None and not holds:
                raise Mismatch(f"the invariant {name} does not hold")


def check_for_partial(hint: Any, packages: Packages) -> Check:
    """The check for a channel that takes what a graph returns: only the keys written so far.

    It also passes a dict with only some fields, and keys like `__interrupt__`.
    """
    whole, cls = check_for(hint, packages), get_origin(hints.bare(hint)) or hints.bare(hint)
    layout = layout_of(cls) if isinstance(cls, type) else None
    if layout:
        declared = {name: field.hint for name, field in layout.fields.items()}
    elif hints.is_typed_dict(cls) and not packages.has(cls):
        declared = hints.class_hints(cls)
    else:
        return whole
    checks = {name: check_for(one, packages) for name, one in declared.items()}

    def check(value: Any) -> None:
        if not isinstance(value, dict):
            return whole(value)
        for key, item in value.items():
            try:
                if key in checks:
                    checks[key](item)
                elif not _is_frameworks_key(key):
                    raise Mismatch(f"{cls.__name__} has no such key")
            except Fault as fault:
                raise fault.at_item(key) from None

    return check


def _is_frameworks_key(key: object) -> bool:
    return isinstance(key, str) and key.startswith("__") and key.endswith("__")
