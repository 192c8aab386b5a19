"""What a transit store must do: hold copies of states, for a while, where two services reach them.

It need not be durable. A copy that is lost is made again.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

T = TypeVar("T")

_BATCH_BYTES = 8 << 20


class Location(NamedTuple):
    """Where a copy is kept in the transit store.

    It is made only of checked names and hex digits, so no message can point outside the transit.
    """

    service: str
    """The handoff's sender, which alone knows when a copy is no longer needed."""
    name: str

    @classmethod
    def of(cls, service: str, handoff_id: str, role: str, sha256: bytes) -> "Location":
        return cls(service, f"{handoff_id}.{role}.{sha256.hex()}")


class Transit(Protocol):
    """Holds copies of states where the sending and the receiving service both reach them.

    Any method may raise `StoreUnavailable`, or `ConfigError` where waiting cannot help.
    """

    async def put(self, copies: Mapping[Location, bytes]) -> None: ...

    async def get(self, wanted: Sequence[tuple[Location, int]]) -> list[bytes | None]:
        """Read copies, each given with the most bytes that it may have.

        The answer is None for a copy that is missing or larger than that.
        """

    async def names(self, service: str) -> list[str]:
        """The names of a service's copies, and of whatever unfinished writes have left.

        Such a leftover has the name of its copy, followed by `#` and a number.
        """

    async def delete(self, service: str, names: Sequence[str]) -> None: ...

    async def close(self) -> None: ...


def batches(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Group items so that each group is small enough to hold in memory at once."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and total + size(item) > _BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch
