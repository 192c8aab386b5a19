"""Every error the library raises."""


class HandoffError(Exception):
    """Base of every error raised by handoff_mq."""

    key: str | None = None
    """If a send may have landed despite this error, the key with which it is safe to repeat."""

    def __reduce__(self) -> tuple[object, ...]:
        """Subclasses take other arguments than they pass up, which breaks default pickling."""
        return _restore, (type(self), self.args), self.__dict__


def _restore(cls: type[HandoffError], args: tuple[object, ...]) -> HandoffError:
    return cls.__new__(cls, *args)


class ConfigError(HandoffError, ValueError):
    """A setting, an argument or a declaration is wrong. Waiting will not help."""


class MissingKey(ConfigError):
    """Something is encrypted with a key that this process has not been given."""

    def __init__(self, key_id: bytes, *, has_keys: bool, is_for_store: bool = False) -> None:
        lack = "is not among encryption_keys" if has_keys else "is needed as encryption_keys"
        what, way_out = "this", ""
        if is_for_store:
            what, way_out = "this store", "; to go on without that key: handoff-mq stop-encrypting"
        super().__init__(
            f"{what} is encrypted, and its key ({key_id.hex()}) {lack} "
            f"(HANDOFF_MQ_ENCRYPTION_KEYS){way_out}"
        )


class MissingSigningKey(MissingKey):
    """The store is signed with a key that this process has not been given."""

    def __init__(self, key_id: bytes) -> None:
        ConfigError.__init__(
            self,
            f"this store is signed, and its key ({key_id.hex()}) is not among signing_keys "
            "(HANDOFF_MQ_SIGNING_KEYS); to go on without that key: handoff-mq stop-signing",
        )


class StoreUnavailable(HandoffError):
    """The store cannot be reached, or cannot take writes right now."""


class SerializationError(HandoffError):
    """A state cannot be stored exactly. `path` locates the value, as in `state.plan[2]`."""

    def __init__(self, problem: str, path: str = "state") -> None:
        super().__init__(f"{path}: {problem}")
        self.problem = problem
        self.path = path


class SchemaError(SerializationError):
    """A state does not fit its declared type, a constraint or an invariant."""


class TooLarge(HandoffError):
    """A state or an envelope is past its limit. `size` may be a lower bound."""

    def __init__(self, what: str, size: int, limit: int, setting: str) -> None:
        super().__init__(
            f"the {what} takes at least {size:,} bytes, and {setting} allows {limit:,}"
        )
        self.size = size
        self.limit = limit


class TooManyEvents(TooLarge):
    """A handoff has emitted as many events as it may."""

    def __init__(self, limit: int) -> None:
        HandoffError.__init__(self, f"a handoff can emit {limit:,} events, and this one has")
        self.size, self.limit = limit + 1, limit


class KeyConflict(HandoffError):
    """The key already names a handoff with another state, tenant, subject or arguments."""

    def __init__(self, channel: str, key: str, difference: str = "state") -> None:
        super().__init__(
            f"key {key!r} on {channel!r} already names a different {difference}; "
            "use one key per request, or pass keep_first=True to keep the first"
        )
        self.channel = channel
        self.key = key


class UnknownHandoff(HandoffError, LookupError):
    """A signal or cancel names a key that the store has no handoff under. Nothing was stored."""

    def __init__(self, channel: str, key: str) -> None:
        super().__init__(
            f"nothing has been sent to {channel!r} under the key {key!r}, or it has been pruned; "
            "check the key, or pass early=True if the send is still to come"
        )
        self.channel = channel
        self.key = key


class StoreBusy(StoreUnavailable):
    """Someone's open transaction holds a lock that the write needs. Nothing was written."""


class RowLocked(StoreBusy):
    """The lock covers only some rows, so the rest of a batch can go on without them."""


class BrokerUnavailable(HandoffError):
    """The broker cannot be reached, or takes no messages right now."""


class TransactionError(HandoffError):
    """The caller's transaction cannot be joined, or an open transaction is in the way."""


class ReceiverNotReady(HandoffError):
    """`require_ready` was set, and no worker can take the handoff now. `state` says why."""

    def __init__(self, channel: str, state: str) -> None:
        why = {
            "nobody": "no worker is consuming it",
            "busy": "all of its workers are busy",
            "incompatible": "none of its workers can read this schema version",
        }
        super().__init__(f"{channel!r} is not ready: {why[state]}")
        self.channel = channel
        self.state = state


class Stale(HandoffError):
    """The handoff's deadline has passed, or is closer than the margin asked for."""

    margin_ms = 0  # set by `require_fresh`


class LeaseLost(HandoffError):
    """This attempt no longer owns its execution, and can record nothing more."""


class Reject(HandoffError):
    """Raise this in a handler or sink to make a dead letter at once, without retries."""


class NotDelivered(HandoffError):
    """Raise this in a sink or step when the outside system certainly did not act."""


class HandoffFailed(HandoffError):
    """The handoff is a dead letter, or was discarded or cancelled. `reason` says why."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else str(reason))
        self.reason = reason
        self.detail = detail
