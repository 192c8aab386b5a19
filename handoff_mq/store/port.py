"""What a store must do. It keeps rows in queues, claims them, and makes guarded writes.

It never looks inside a row's body, and knows no rule about retries, deadlines or replays.
Times are integer milliseconds on the store's own clock.
"""

from collections.abc import Callable, Collection, Sequence
from time import monotonic
from typing import NamedTuple, Protocol

from handoff_mq.errors import ConfigError, StoreUnavailable
from handoff_mq.records.rows import Change, Row

_SOUND_SECONDS = 2
SCHEMA_VERSION = 2

RowKey = tuple[str, str]
"""A row's id and kind."""


class Take(NamedTuple):
    """Move up to `limit` due rows, the longest due first, from one queue to another."""

    source: str
    target: str
    limit: int


class Held(NamedTuple):
    """A lease to renew: the row, and the token that its holder believes it has."""

    id: str
    kind: str
    token: int


class Label(NamedTuple):
    """A part whose name begins with `label:`, which a store can find by that name."""

    name: str
    id: str


class Heads(NamedTuple):
    """What one poll of the store finds."""

    now: int
    due: dict[str, int]
    """The earliest `due_at` of each queue that has rows."""
    next_expiry: int | None


class Finding(NamedTuple):
    """Something about a server that puts work at risk, and what to do about it."""

    problem: str
    fix: str
    subject: str = "durability"
    is_fault: bool = True
    """False where the server would not tell us, which `doctor` reports without failing."""


class ReadOnly(StoreUnavailable):
    """A SQL server answers, but takes no writes."""


class OtherFormat(ConfigError):
    """The store is in a format that this release cannot use as it is."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem, self.fix = problem, fix

    def __reduce__(self) -> tuple[type["OtherFormat"], tuple[str, str]]:
        return type(self), (self.problem, self.fix)


class OlderFormat(OtherFormat):
    """The store must be migrated, or a migration of it has yet to finish."""


class Store(Protocol):
    """Any method may raise `StoreUnavailable`, or `ConfigError` where waiting cannot help."""

    idle_poll: float
    """Seconds between polls when there is no work."""

    @property
    def busy_poll(self) -> float:
        """The same while work is coming, which wake-ups announce sooner where there are any."""

    async def exists(self) -> bool:
        """Whether the namespace has a store. It creates nothing."""

    async def open(self) -> None:
        """Connect, and create the schema if it is not there. Raises `OlderFormat`.

        Only `exists`, `now`, `inspect` and `examine` may come before this.
        """

    async def now(self) -> int: ...

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        """Apply each change whose expectations hold, durably, and say which those were.

        A row that is replaced by one with `SAME_BODY` keeps its body.
        """

    async def claim(
        self, takes: Sequence[Take], token: int, lease_ms: int, durable: bool = True
    ) -> list[Row]:
        """Give the rows `token`, no expiry, and a `due_at` at the end of the lease.

        Unless `durable`, a store may answer before the claim is on its disk.
        """

    async def renew(self, held: Sequence[Held], lease_ms: int) -> list[bool]:
        """Extend the leases whose tokens still hold, and say which those are.

        A row that a transaction has locked is not extended and not waited for, and still holds.
        """

    async def tokens(self, rows: Sequence[RowKey]) -> list[int]:
        """Each row's token, or `ABSENT`. It is a cheap way to see which rows have changed."""

    async def read(self, ids: Sequence[str]) -> list[Row]:
        """Every row with one of these ids, as of one moment."""

    async def scan(
        self, queue: str, limit: int, *, due_by: int, after: tuple[int, str] = (-1, "")
    ) -> list[Row]:
        """Rows in the order of `(due_at, id)`, starting past `after`."""

    async def newest(self, queue: str, limit: int) -> list[Row]:
        """The rows with the latest `due_at`, latest first."""

    async def overdue(self, limit: int) -> list[Row]:
        """Rows whose `expires_at` has come."""

    async def heads(self, prefix: str) -> Heads:
        """One look at all the queues whose names start with `prefix`."""

    async def count(self, queues: Sequence[str], *, due_by: int, most: int) -> list[int]:
        """A store for which counting is slow may stop at `most` in each queue."""

    async def part_names(self, handoff_id: str, prefix: str) -> list[str]: ...

    async def labelled(self, prefix: str, before: Label, limit: int) -> list[Label]:
        """The labels below `before` whose names start with `prefix`, the last first."""

    async def load(self, parts: Sequence[tuple[str, str]]) -> list[bytes | None]: ...

    async def announce(self, message: str) -> None:
        """Tell the listeners. This only saves time, and may be lost."""

    async def listen(self, hear: Callable[[str], None]) -> None:
        """Pass on announcements until cancelled. Returns at once where there can be none."""

    async def inspect(self) -> list[Finding]:
        """What is wrong with the server's settings."""

    async def examine(self) -> list[Finding]:
        """What else `doctor` should say. It creates nothing."""

    async def purge(self) -> None:
        """Remove what has been deleted from the store's own files, where a client can do that."""

    async def destroy(self) -> None:
        """Remove the whole namespace."""

    async def close(self) -> None: ...


def is_refused(findings: Sequence[Finding], *, allow_data_loss: bool) -> bool:
    return bool(_risks(findings)) and not allow_data_loss


def _risks(findings: Sequence[Finding]) -> list[Finding]:
    return [one for one in findings if one.is_fault and one.subject == "durability"]


class Durability:
    """Judges the server at each new connection and every few seconds, since it can change."""

    def __init__(self) -> None:
        self._was_sound = False
        self._sound_until = 0.0

    @property
    def is_due(self) -> bool:
        return monotonic() > self._sound_until

    def require(self, findings: Sequence[Finding]) -> None:
        """Refuses a server that is known to lose acknowledged writes.

        If an earlier one was sound, this is an outage, so that running work waits and is not lost.
        """
        if risks := ". ".join(f"{fault.problem}; {fault.fix}" for fault in _risks(findings)):
            self._sound_until = 0.0
            raise (StoreUnavailable if self._was_sound else ConfigError)(
                f"{risks}. To accept the loss instead, pass allow_data_loss=True "
                "or set HANDOFF_MQ_ALLOW_DATA_LOSS=true"
            )
        self._was_sound, self._sound_until = True, monotonic() + _SOUND_SECONDS


def check_versions(found: Collection[int], where: str) -> None:
    """A store has two versions while it is being migrated from one to the other."""
    if (newest := max(found, default=SCHEMA_VERSION)) > SCHEMA_VERSION:
        raise OtherFormat(
            f"{where} has schema version {newest}, and this release of handoff_mq knows "
            f"version {SCHEMA_VERSION}",
            "upgrade handoff_mq",
        )
    if (oldest := min(found, default=SCHEMA_VERSION)) < SCHEMA_VERSION:
        raise OlderFormat(f"{where} is still in format {oldest}", "run handoff-mq migrate")
