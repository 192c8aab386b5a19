"""The type that a wait expects, and how a signal from code or from an operator is read as it."""

import json
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, Any

from handoff_mq.errors import SerializationError, TooLarge
from handoff_mq.model.status import Reason, Refused
from handoff_mq.state.allowlist import AllowList
from handoff_mq.state.faults import Fault
from handoff_mq.state.migration import Rebuilder
from handoff_mq.state.schema import Schema

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_ANY_SIZE = 2**31


class SignalType:
    """Holds a signal to the same contract as a state."""

    def __init__(self, hint: Any, allowed: AllowList) -> None:
        self.schema = Schema(hint, allowed)
        self.name = "" if hint is Any else hint.__name__ if isinstance(hint, type) else str(hint)
        self._allowed = allowed

    @cached_property
    def _adapter(self) -> "TypeAdapter[Any] | None":
        """None for a class that we can store and pydantic cannot describe, such as attrs'."""
        from pydantic import PydanticUserError, TypeAdapter  # it is slow to import

        try:
            adapter = TypeAdapter(self.schema.hint)
            adapter.json_schema()
        except PydanticUserError:
            return None
        return adapter

    @cached_property
    def json_schema(self) -> str:
        """For the command and the console, which have none of the application's classes."""
        return json.dumps(self._adapter.json_schema()) if self.name and self._adapter else ""

    def read(self, data: bytes, *, is_json: bool) -> Any:
        """Raises `Refused` if the value does not fit."""
        try:
            if is_json:
                data = self.schema.encode(self._from_json(data), _ANY_SIZE).data
            return self.schema.decode(data, self.schema.version)
        except Refused as refusal:
            problem = refusal.detail
        except Fault as fault:
            problem = f"{fault.path}: {fault.problem}"
        except (SerializationError, TooLarge) as error:
            problem = str(error)
        raise Refused(Reason.SCHEMA_MISMATCH, problem.replace("state", "value", 1))

    def _from_json(self, data: bytes) -> Any:
        from pydantic import ValidationError

        if self._adapter is None:
            return Rebuilder(self._allowed, Counter()).rebuild(json.loads(data), self.schema.hint)
        try:
            return self._adapter.validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]
            raise SerializationError(
                first["msg"], ".".join(["state", *map(str, first["loc"])])
            ) from None
